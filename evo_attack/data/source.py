"""What every origin of images offers to a run."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from evo_attack.image_format import Shape


class ImageSource(ABC):
    """Images of one shape, read a slice at a time.

    Attributes:
        names: One per image: its file's name, or else its index.
        labels: int64 (N,), where they are known before the images are read.
        origin: The path or spec that the images came from; None for objects in memory.
    """

    shape: Shape
    names: Sequence[str]
    labels: Tensor | None = None
    origin: str | None = None
    labels_origin: str | None = None
    limit: int | None = None
    in_memory = False

    def __len__(self) -> int:
        return len(self.names)

    @abstractmethod
    def images(self, start: int, stop: int) -> Tensor:
        """uint8 (stop - start, C, H, W), contiguous, and sharing no memory with the user's."""

    def read(self, start: int, stop: int) -> tuple[Tensor, Tensor | None]:
        """Those images, and their labels if they have any."""
        return self.images(start, stop), None if self.labels is None else self.labels[start:stop]

    def take(self, indices: Sequence[int]) -> tuple[Tensor, Tensor | None]:
        """As `read`, for images in any order."""
        images, labels = zip(*(self.read(index, index + 1) for index in indices), strict=True)
        return torch.cat(images), None if labels[0] is None else torch.cat(labels)

    def describe(self) -> dict[str, Any]:
        return {
            "source": self.origin,
            "labels_source": self.labels_origin,
            "limit": self.limit,
            "count": len(self),
            "shape": self.shape,
        }

    def checksum(self) -> int:
        """Of the pixels. Here of a sample, since a dataset may be costly to read."""
        return zlib.crc32(self.take(self.spread(16))[0].numpy().data)

    def spread(self, most: int) -> list[int]:
        """Indices spread evenly through the images, which may be sorted by class."""
        count = min(most, len(self))
        return [place * len(self) // count for place in range(count)]

    def place_among_given(self, indices: Tensor) -> Tensor:
        return indices


class Subset(ImageSource):
    """Evenly spaced images of another source."""

    def __init__(self, source: ImageSource, chosen: range) -> None:
        self._source, self._chosen = source, chosen
        self.shape, self.origin, self.in_memory = source.shape, source.origin, source.in_memory
        self.names = [source.names[index] for index in chosen]
        self.labels = None if source.labels is None else source.labels[list(chosen)]

    def images(self, start: int, stop: int) -> Tensor:
        return self.read(start, stop)[0]

    def read(self, start: int, stop: int) -> tuple[Tensor, Tensor | None]:
        return self._source.take(self._chosen[start:stop])

    def describe(self) -> dict[str, Any]:
        return self._source.describe()

    def place_among_given(self, indices: Tensor) -> Tensor:
        return self._chosen.start + self._chosen.step * indices
