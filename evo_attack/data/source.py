"""What every origin of images offers to a run."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from evo_attack.data.image_format import Shape
from evo_attack.data.sampling import Selection, stratified


class ImageSource(ABC):
    """Images of one shape, read a slice at a time.

    Attributes:
        names: One per image: its file's name, or else its index.
        labels: int64 (N,), where they are known before the images are read.
        origin: The path or spec that the images came from; None for objects in memory.
        places: Each image's place among the `total` that were given.
        classes_given: How many classes those had, where that is known.
        reopened: Gives another selection of those.
    """

    shape: Shape
    names: Sequence[str]
    labels: Tensor | None = None
    origin: str | None = None
    labels_origin: str | None = None
    selection = Selection()
    places: Sequence[int]
    total: int
    classes_given: int | None = None
    in_memory = False
    reopened: Callable[[Selection], ImageSource]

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
        if list(indices) == list(range(indices[0], indices[-1] + 1)):
            return self.read(indices[0], indices[-1] + 1)
        images, labels = zip(*(self.read(index, index + 1) for index in indices), strict=True)
        return torch.cat(images), None if labels[0] is None else torch.cat(labels)

    def describe(self) -> dict[str, Any]:
        return {
            "source": self.origin,
            "labels_source": self.labels_origin,
            "limit": self.selection.limit,
            "first": self.selection.first,
            "seed": self.selection.seed,
            "count": len(self),
            "shape": self.shape,
        }

    def checksums(self) -> dict[str, int]:
        """What tells these pixels from any others."""
        total = 0
        for part in self.stored_parts():
            total = zlib.crc32(part, total)
        return {"pixels checksum": total}

    def stored_parts(self) -> Iterator[Any]:
        """All the images as buffers, in whatever form is quickest to read."""
        for index in range(len(self)):
            yield from (
                part.numpy().data for part in self.read(index, index + 1) if part is not None
            )

    def sample(self, most: int) -> list[int]:
        """Indices that stand for all the images, which may be sorted by class."""
        return stratified(len(self), most, self.labels)

    def place_among_given(self, indices: Tensor) -> Tensor:
        return indices.new_tensor([self.places[index] for index in indices.tolist()])


class Subset(ImageSource):
    """Some images of another source."""

    def __init__(self, source: ImageSource, chosen: Sequence[int]) -> None:
        self._source, self._chosen = source, chosen
        self.shape, self.origin, self.in_memory = source.shape, source.origin, source.in_memory
        self.names = [source.names[index] for index in chosen]
        self.labels = None if source.labels is None else source.labels[list(chosen)]
        self.places, self.total = [source.places[index] for index in chosen], source.total
        self.classes_given = source.classes_given

    def images(self, start: int, stop: int) -> Tensor:
        return self.read(start, stop)[0]

    def read(self, start: int, stop: int) -> tuple[Tensor, Tensor | None]:
        return self._source.take(self._chosen[start:stop])

    def describe(self) -> dict[str, Any]:
        return self._source.describe()
