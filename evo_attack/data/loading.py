"""From whatever names some images and their labels to an `ImageSource`."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from evo_attack.data.archives import StoredArray, open_archive
from evo_attack.data.arrays import ArraySource
from evo_attack.data.classes import Classes
from evo_attack.data.datasets import DatasetSource, dataset_of
from evo_attack.data.files import FileSource, list_images
from evo_attack.data.image_format import ImageFormat
from evo_attack.data.labels import to_indices
from evo_attack.data.labels_file import TABLE_SUFFIXES, NoLabelColumn, read_labels_file
from evo_attack.data.published import demo_archive, torchvision_arrays
from evo_attack.data.sampling import Selection
from evo_attack.data.source import ImageSource
from evo_attack.errors import InputError, listed
from evo_attack.redaction import looks_like_url

PREDICTED = "predicted"
"""In place of labels: ignore any that the images come with, and use the model's predictions."""


def open_images(
    images: Any, labels: Any, image_format: ImageFormat, classes: Classes, selection: Selection
) -> ImageSource:
    """Check the images and their labels, and keep those of the `selection`."""
    reopened = partial(open_images, images, labels, image_format, classes)
    own_labels, table = labels is None, None
    labels_origin = str(labels) if isinstance(labels, str | Path | int) else None
    if isinstance(labels, str) and labels == PREDICTED:
        labels = None
    elif isinstance(labels, Path) or (isinstance(labels, str) and _is_table(Path(labels))):
        table, labels = Path(labels).expanduser(), None

    origin = str(images) if isinstance(images, str | Path) else None
    if origin is not None and origin.startswith("torchvision:"):
        images, published = torchvision_arrays(origin.removeprefix("torchvision:"))
        labels = published if own_labels else labels
    elif origin is not None:
        images = _locate(origin)
        if images.suffix.lower() == ".npz":
            images, stored = open_archive(images, own_labels)
            labels = stored if own_labels else labels
    indices = None if labels is None else to_indices(labels, classes)

    source: ImageSource
    if isinstance(images, Path):
        folder, names, found = _files(images, table, classes, own_labels)
        if indices is not None and isinstance(labels, str | int):  # one class for all the files
            indices = indices.expand(len(names))
        indices = found if indices is None else indices
        _require_one_each(len(names), indices)
        strata = _subfolders(names) if indices is None else indices
        source = FileSource(folder, names, selection.places(len(names), strata), image_format)
    elif table is not None:
        raise InputError(f"A labels file such as {table} goes with a folder of image files.")
    else:
        source = _in_memory(images, indices, image_format, classes, selection, own_labels)
    if indices is not None:
        source.labels, source.classes_given = indices[list(source.places)], len(indices.unique())
    source.origin, source.labels_origin, source.selection = origin, labels_origin, selection
    source.reopened = reopened
    return source


def _require_one_each(images: int, labels: Tensor | None) -> None:
    if labels is not None and len(labels) != images:
        raise InputError(f"There are {images} images, but {len(labels)} labels.")


def _subfolders(names: list[str]) -> list[str] | None:
    """They may be classes even where the model's predictions take the labels' place."""
    folders = [name.rpartition("/")[0].partition("/")[0] for name in names]
    return folders if len(set(folders)) > 1 else None


def _in_memory(
    images: Any,
    labels: Tensor | None,
    image_format: ImageFormat,
    classes: Classes,
    selection: Selection,
    own_labels: bool,
) -> ImageSource:
    def choose(total: int) -> Sequence[int]:
        _require_one_each(total, labels)
        return selection.places(total, labels)

    if hasattr(images, "columns") and hasattr(images, "to_numpy"):  # a data frame of flat rows
        images = images.to_numpy()
    if isinstance(images, Tensor | np.ndarray | StoredArray):
        return ArraySource(images, image_format, None if labels is None else len(labels), choose)
    if isinstance(images, torch.utils.data.DataLoader):
        images = dataset_of(images)
    if isinstance(images, Image.Image):
        images = [images]
    if not (hasattr(images, "__len__") and hasattr(images, "__getitem__")):
        raise InputError(f"Images are an array, a path or a dataset, not {type(images).__name__}.")
    _require_one_each(len(images), labels)
    return DatasetSource(images, image_format, classes, selection, labels, own_labels)


def _locate(origin: str) -> Path:
    if origin.startswith("demo:"):
        return demo_archive(origin.removeprefix("demo:"))
    path = Path(origin).expanduser()
    if os.path.exists(path):  # noqa: PTH110 (Path.exists fails on a name as long as a token)
        return path
    if looks_like_url(origin):
        raise InputError(
            "The images are given as a URL, which only a model can be. It comes first."
        )
    raise InputError(f"There is no file or folder {path}.")


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in (*TABLE_SUFFIXES, ".xlsx", ".json")


def _files(
    path: Path, table: Path | None, classes: Classes, own_labels: bool
) -> tuple[Path, list[str], Tensor | None]:
    """The folder, the images' names within it, and their labels if any were found."""
    if path.is_file() and _is_table(path):
        rows = read_labels_file(path, list_images(path.parent), classes)
        return path.parent, list(rows), torch.tensor(list(rows.values())) if own_labels else None
    folder = path if path.is_dir() else path.parent
    names = list_images(path) if path.is_dir() else [path.name]
    if table is not None:
        rows = read_labels_file(table, names if path.is_dir() else list_images(folder), classes)
        return folder, names, _in_order(rows, names, table)
    return (
        folder,
        names,
        _own_labels(folder, names, classes) if own_labels and path.is_dir() else None,
    )


def _own_labels(folder: Path, names: list[str], classes: Classes) -> Tensor | None:
    """From a labels.csv; otherwise from the subfolders or another table, which must agree."""
    table = _labels_file_in(folder)
    if table is None:
        return _by_subfolder(folder, names, classes)
    meant, by_subfolder = table.stem.lower() == "labels", None
    if not meant:
        with suppress(InputError):  # subfolders such as images/ name no class
            by_subfolder = _by_subfolder(folder, names, classes)
    try:
        rows = read_labels_file(table, names, classes, meant)
    except NoLabelColumn:
        if by_subfolder is None:
            raise
        return by_subfolder
    if by_subfolder is None:
        return _in_order(rows, names, table)
    pairs = zip(names, by_subfolder.tolist(), strict=True)
    if disputed := [name for name, label in pairs if rows.get(name, label) != label]:
        raise InputError(
            f"{table.name} and the subfolders of {folder} give different labels to "
            f"{listed(disputed)}. Name the table (labels= or --labels), or move it away."
        )
    return by_subfolder


def _in_order(rows: dict[str, int], names: list[str], table: Path) -> Tensor:
    if unlabelled := [name for name in names if name not in rows]:
        raise InputError(
            f"{table} has no label for {listed(unlabelled)}. To take only the images that it "
            "lists, name it in place of the folder."
        )
    return torch.tensor([rows[name] for name in names])


def _by_subfolder(folder: Path, names: list[str], classes: Classes) -> Tensor | None:
    if not any("/" in name for name in names):
        return None
    if loose := [name for name in names if "/" not in name]:
        raise InputError(f"{folder} has class folders, but no class for {listed(loose)}.")
    class_folders = [name.partition("/")[0] for name in names]
    return torch.tensor(classes.indices(class_folders, f"A subfolder of {folder}"))


def _labels_file_in(folder: Path) -> Path | None:
    files = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "~$")))
    tables = [path for path in files if path.stem.lower() == "labels" and _is_table(path)]
    tables = [path for path in tables if path.suffix.lower() in TABLE_SUFFIXES] or tables
    tables = tables or [path for path in files if path.suffix.lower() in (".csv", ".tsv")]
    if len(tables) > 1:
        raise InputError(
            f"{folder} holds several tables: {listed([path.name for path in tables])}. "
            "Name the one with the labels (labels= or --labels)."
        )
    return tables[0] if tables else None
