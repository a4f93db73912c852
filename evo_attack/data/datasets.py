"""Images that come one by one: a torch or Hugging Face dataset, or a list."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from evo_attack.data.arrays import ArraySource
from evo_attack.data.classes import Classes
from evo_attack.data.image_format import ImageFormat, shape_text
from evo_attack.data.labels import to_indices
from evo_attack.data.pictures import as_viewed, open_picture
from evo_attack.data.sampling import Selection
from evo_attack.data.source import ImageSource
from evo_attack.errors import InputError, described

LEAST_POOL, POOL_PER_IMAGE = 1000, 10


class DatasetSource(ImageSource):
    """Each item is an image, an (image, label) pair, or a mapping with those keys."""

    def __init__(
        self,
        dataset: Any,
        image_format: ImageFormat,
        classes: Classes,
        selection: Selection,
        labels: Tensor | None,
        own_labels: bool,
    ) -> None:
        self._dataset, self._format, self._classes = dataset, image_format, classes
        self._own_labels, self.total = own_labels, len(dataset)
        if not self.total:
            raise InputError("There are no images.")
        if labels is None and selection.samples(self.total):
            self.places = self._sampled(selection)
        else:
            self.places = selection.places(self.total, labels)
        self.names = list(map(str, self.places))
        channels, height, width = self._item(self.places[0])[0].shape
        self.shape = (channels, height, width)

    def images(self, start: int, stop: int) -> Tensor:
        return self.read(start, stop)[0]

    def read(self, start: int, stop: int) -> tuple[Tensor, Tensor | None]:
        images, labels = zip(*map(self._item, self.places[start:stop]), strict=True)
        for index, image in zip(self.places[start:stop], images, strict=True):
            if image.shape != self.shape:
                raise InputError(
                    f"Image {index} is {shape_text(image.shape)}, but image {self.places[0]} is "
                    f"{shape_text(self.shape)}. Give the model its shape (shape=)."
                )
        if self._own_labels and labels[0] is not None:
            return torch.stack(images), to_indices(labels, self._classes)
        return torch.stack(images), None if self.labels is None else self.labels[start:stop]

    def checksums(self) -> dict[str, int]:
        """Run folders of format 1 know a dataset by the first of these alone."""
        count = min(16, len(self))
        some = self.take([place * len(self) // count for place in range(count)])[0]
        return {
            "pixels checksum": zlib.crc32(some.numpy().data),
            "pixels and labels checksum": super().checksums()["pixels checksum"],
        }

    def _sampled(self, selection: Selection) -> Sequence[int]:
        """A label may cost an image's decoding, so a large dataset is sampled from a wide pool."""
        size = max(LEAST_POOL, POOL_PER_IMAGE * (selection.limit or 0))
        pool: Sequence[int] = range(self.total)
        classes = getattr(self._dataset, "targets", None)  # as torchvision's datasets have
        if not isinstance(classes, list | Tensor | np.ndarray) or np.shape(classes) != (
            self.total,
        ):
            if self._item(0)[1] is None:
                return selection.places(self.total)
            pool = replace(selection, limit=size, including=()).places(self.total)
            classes = [str(self._item(place)[1]) for place in pool]
        self.classes_given = len(np.unique(np.asarray(classes)))
        chosen = replace(selection, including=()).places(len(pool), classes)
        return selection.completed([pool[place] for place in chosen], self.total)

    def _item(self, index: int) -> tuple[Tensor, Any]:
        try:
            image, label = _image_and_label(self._dataset[index])
            if isinstance(image, str | Path):
                image = open_picture(Path(image))
            if isinstance(image, Image.Image):
                image = np.asarray(as_viewed(image))
            array = image if isinstance(image, Tensor) else np.asarray(image)
            source = ArraySource(array, self._format, count=1)
        except Exception as error:
            cause = error if isinstance(error, InputError) else described(error)
            raise InputError(f"Cannot read image {index}: {cause}") from error
        if len(source) != 1:
            raise InputError(f"Item {index} holds {len(source)} images, not one.")
        return source.images(0, 1)[0], label.tolist() if isinstance(label, Tensor) else label


def _image_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        keys = [key for key in ("image", "img", "pixel_values") if key in item]
        if not keys:
            raise InputError(f"it has no key `image`, only {', '.join(map(str, item))}.")
        return item[keys[0]], item.get("label", item.get("labels"))
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def dataset_of(loader: DataLoader) -> Any:
    """The items that a loader yields. They stay lazy, unless only the loader can make them."""
    dataset = loader.dataset
    plain = loader.collate_fn is default_collate and loader.batch_size is not None
    if plain and not isinstance(dataset, IterableDataset):
        return Subset(dataset, sorted(map(int, loader.sampler)))
    return [item for batch in loader for item in zip(*_image_and_label(batch), strict=True)]
