"""What every origin of images offers to a run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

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

    def __len__(self) -> int:
        return len(self.names)

    @abstractmethod
    def images(self, start: int, stop: int) -> Tensor:
        """uint8 (stop - start, C, H, W), contiguous, and sharing no memory with the user's."""

    def read(self, start: int, stop: int) -> tuple[Tensor, Tensor | None]:
        """Those images, and their labels if they have any."""
        return self.images(start, stop), None if self.labels is None else self.labels[start:stop]
