"""The settings of each attack. Nothing here imports torch, so that `--help` is instant."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args

from evo_attack.errors import InputError, require_choice, require_integer

if TYPE_CHECKING:
    from torch import Tensor

    from evo_attack.image_format import Shape

PixelSearch = Literal["guided", "de", "random"]


@dataclass(frozen=True)
class Method(ABC):
    """A threat, and a way to search within it."""

    name: ClassVar[str]

    @property
    @abstractmethod
    def threat(self) -> str:
        """What the attacker may do, in a few words."""

    @property
    @abstractmethod
    def bound(self) -> float:
        """The largest `distance` that a success may have."""

    @abstractmethod
    def distance(self, originals: Tensor, changed: Tensor) -> Tensor:
        """(N,) sizes of the changes between two uint8 (N, C, H, W) tensors."""

    def check_shape(self, shape: Shape) -> None:  # noqa: B027 (most threats fit any image)
        """Refuse images that the threat does not fit."""

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, **asdict(self)}


@dataclass(frozen=True)
class Pixel(Method):
    """Change one pixel, or a few, to any colour.

    Attributes:
        pixels: How many pixels may change.
        search: `guided` learns where to look from every answer, `de` is the one-pixel paper's
            differential evolution, and `random` is blind.
        population: The size of the population, for `de` alone.
    """

    name: ClassVar[str] = "pixel"

    pixels: int = 1
    search: PixelSearch = "guided"
    population: int = 400

    def __post_init__(self) -> None:
        require_integer("pixels", self.pixels)
        require_choice("search", self.search, get_args(PixelSearch))
        require_integer("population", self.population, least=4)

    @classmethod
    def paper(cls, pixels: int = 1) -> Pixel:
        """Su, Vargas and Sakurai's search. Their 100 generations take a budget of 40,402."""
        return cls(pixels, search="de", population=400)

    @property
    def threat(self) -> str:
        return "1 pixel" if self.pixels == 1 else f"{self.pixels} pixels"

    @property
    def bound(self) -> float:
        return self.pixels

    def distance(self, originals: Tensor, changed: Tensor) -> Tensor:
        return (originals != changed).any(1).sum((1, 2))

    def check_shape(self, shape: Shape) -> None:
        _, height, width = shape
        if self.pixels > height * width:
            raise InputError(f"pixels is {self.pixels}, but the images are {height}x{width}.")


METHODS: tuple[type[Method], ...] = (Pixel,)
