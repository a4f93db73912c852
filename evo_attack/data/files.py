"""Images that come as files."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from evo_attack.data.image_format import ImageFormat, Shape, shape_text
from evo_attack.data.pictures import IMAGE_SUFFIXES, each_in_parallel, fitted, open_picture
from evo_attack.data.source import ImageSource
from evo_attack.errors import InputError, listed, warn

_NO_PICTURES = frozenset({
    ".csv", ".db", ".html", ".ini", ".ipynb", ".json", ".jsonl", ".log", ".md", ".npz", ".onnx",
    ".pt", ".pt2", ".pth", ".py", ".pyc", ".safetensors", ".toml", ".tsv", ".txt", ".xlsx", ".xml",
    ".yaml", ".yml", ".zip",
})  # fmt: skip


def list_images(folder: Path) -> list[str]:
    """The paths of the images below a folder, relative to it, with 2.png before 10.png."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list the images in {folder}: {error}")

    names, left_out = list[str](), list[str]()
    for parent, subfolders, files in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        if here != folder and "run.json" in files:  # an earlier run's output is no input
            subfolders.clear()
            continue
        subfolders[:] = [name for name in subfolders if not _is_clutter(here / name)]
        for name in files:
            suffix = Path(name).suffix.lower()
            if not (name.startswith((".", "LICENSE", "README")) or suffix in _NO_PICTURES):
                group = names if suffix in IMAGE_SUFFIXES else left_out
                group.append((here / name).relative_to(folder).as_posix())
    unread = (
        f"{len(left_out):,} file(s) in {folder} are of no type that is read as a picture, and are "
        f"left out: {listed(sorted(left_out))}. Save any images among them as PNG."
    )
    if not names:
        raise InputError(f"There are no images in {folder}. {unread * bool(left_out)}".strip())
    if left_out:
        warn(unread)
    return sorted(names, key=_natural_order)


def _is_clutter(folder: Path) -> bool:
    loops_back = folder.is_symlink() and folder.parent.resolve().is_relative_to(folder.resolve())
    return folder.name.startswith((".", "__MACOSX", "@eaDir")) or loops_back


def _natural_order(name: str) -> tuple[str, str]:
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name.casefold()), name


class _Survey(NamedTuple):
    size: tuple[int, int]
    looks_grey: bool


class FileSource(ImageSource):
    """Decodes every file once on creation, so that a bad one is named before any query."""

    def __init__(
        self, folder: Path, given: Sequence[str], places: Sequence[int], image_format: ImageFormat
    ) -> None:
        self.places, self.total, names = places, len(given), [given[place] for place in places]
        self._folder, self.names, self._format = folder, names, image_format
        outcomes = each_in_parallel(self._survey, names)
        if faults := [outcome for outcome in outcomes if isinstance(outcome, str)]:
            raise InputError(f"Cannot read {len(faults)} image(s): {listed(faults)}.")
        surveys = [outcome for outcome in outcomes if isinstance(outcome, _Survey)]
        self.shape = image_format.shape or self._common_shape(surveys)

    def images(self, start: int, stop: int) -> Tensor:
        def load(name: str) -> Tensor:
            return fitted(open_picture(self._folder / name), self.shape, self._format)

        return torch.stack(each_in_parallel(load, self.names[start:stop])).contiguous()

    def stored_parts(self) -> Iterator[bytes]:
        return ((self._folder / name).read_bytes() for name in self.names)

    def _survey(self, name: str) -> _Survey | str:
        try:
            picture = open_picture(self._folder / name)
        except InputError as error:
            return str(error)
        looks_grey = picture.mode == "L"
        if not looks_grey and self._format.likely_channels == 1:
            levels = np.asarray(picture)
            looks_grey = bool((levels == levels[:, :, :1]).all())
        return _Survey((picture.height, picture.width), looks_grey)

    def _common_shape(self, surveys: list[_Survey]) -> Shape:
        examples = {survey.size: name for survey, name in zip(surveys, self.names, strict=True)}
        if len(examples) > 1:
            sizes = [f"{shape_text(size)} ({name})" for size, name in examples.items()]
            raise InputError(
                f"The images differ in size: {listed(sizes, 3)}. The model does not say which it "
                "takes, so give its shape, such as shape=(3, 224, 224) or --shape 3x224x224."
            )
        grey = self._format.likely_channels != 3 and all(survey.looks_grey for survey in surveys)
        return (1 if grey else 3, *surveys[0].size)
