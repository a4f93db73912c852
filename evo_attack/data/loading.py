"""From whatever names some images and their labels to an `ImageSource`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from evo_attack.classes import Classes
from evo_attack.data.archives import StoredArray, open_archive
from evo_attack.data.arrays import ArraySource
from evo_attack.data.datasets import DatasetSource, dataset_of
from evo_attack.data.files import FileSource, list_images
from evo_attack.data.labels import to_indices
from evo_attack.data.labels_file import TABLE_SUFFIXES, read_labels_file
from evo_attack.data.published import demo_archive, torchvision_arrays
from evo_attack.data.source import ImageSource
from evo_attack.errors import InputError, listed, require_integer
from evo_attack.image_format import ImageFormat

PREDICTED = "predicted"
"""In place of labels: ignore any that the images come with, and use the model's predictions."""


def open_images(
    images: Any, labels: Any, image_format: ImageFormat, classes: Classes, limit: int | None = None
) -> ImageSource:
    """Check the images and their labels, and keep the first `limit`."""
    if limit is not None:
        require_integer("limit", limit)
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
        total, indices = len(names), found if indices is None else indices
        source = FileSource(folder, names[:limit], image_format)
    elif table is not None:
        raise InputError(f"A labels file such as {table} goes with a folder of image files.")
    else:
        source = _in_memory(images, indices, image_format, classes, limit, own_labels)
        total = source.total
    if indices is not None and len(indices) != total:
        raise InputError(f"There are {total} images, but {len(indices)} labels.")
    source.labels, source.origin = None if indices is None else indices[:limit], origin
    source.labels_origin, source.limit = labels_origin, limit
    return source


def _in_memory(
    images: Any,
    labels: Tensor | None,
    image_format: ImageFormat,
    classes: Classes,
    limit: int | None,
    own_labels: bool,
) -> ArraySource | DatasetSource:
    if isinstance(images, Tensor | np.ndarray | StoredArray):
        return ArraySource(images, image_format, None if labels is None else len(labels), limit)
    if isinstance(images, torch.utils.data.DataLoader):
        images = dataset_of(images)
    if isinstance(images, Image.Image):
        images = [images]
    if not (hasattr(images, "__len__") and hasattr(images, "__getitem__")):
        raise InputError(f"Images are an array, a path or a dataset, not {type(images).__name__}.")
    return DatasetSource(images, image_format, classes, limit, own_labels)


def _locate(origin: str) -> Path:
    if origin.startswith("demo:"):
        return demo_archive(origin.removeprefix("demo:"))
    path = Path(origin).expanduser()
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    return path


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
    if own_labels and path.is_dir():
        table = _labels_file_in(folder)
    if table is not None:
        rows = read_labels_file(table, names if path.is_dir() else list_images(folder), classes)
        if unlabelled := [name for name in names if name not in rows]:
            raise InputError(
                f"{table} has no label for {listed(unlabelled)}. To take only the images that it "
                "lists, name it in place of the folder."
            )
        return folder, names, torch.tensor([rows[name] for name in names])
    if not own_labels or not any("/" in name for name in names):
        return folder, names, None
    if loose := [name for name in names if "/" not in name]:
        raise InputError(f"{folder} has class folders, but no class for {listed(loose)}.")
    class_folders = [name.partition("/")[0] for name in names]
    return folder, names, torch.tensor(classes.indices(class_folders, f"A subfolder of {folder}"))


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
