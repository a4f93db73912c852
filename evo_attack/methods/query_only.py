"""The methods that only ask the model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, get_args

from evo_attack.errors import InputError, require_choice, require_integer
from evo_attack.methods.threats import Amount, L2Threat, LinfThreat, Method, PixelThreat

if TYPE_CHECKING:
    from torch import Tensor

    from evo_attack.image_format import Shape

PixelSearch = Literal["guided", "de", "random"]
L2Search = Literal["guided", "cma", "random"]
PlainSearch = Literal["guided", "random"]


@dataclass(frozen=True)
class Pixel(PixelThreat):
    """Change one pixel, or a few, to any colour.

    Attributes:
        search: `guided` learns where to look from every answer, `de` is the one-pixel paper's
            differential evolution, and `random` is blind.
        population: The size of the population, for `de` alone.
        shrink: After a success, spend the rest of the budget on fooling with fewer pixels.
    """

    name: ClassVar[str] = "pixel"

    search: PixelSearch = "guided"
    population: int = 400
    shrink: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("search", self.search, get_args(PixelSearch))
        require_integer("population", self.population, least=4)
        if self.shrink and self.search != "guided":
            raise InputError("shrink needs the guided search.")

    @property
    def shrinks(self) -> bool:
        return self.shrink

    @classmethod
    def paper(cls, pixels: int = 1) -> Pixel:
        """Su, Vargas and Sakurai's search. Their 100 generations take a budget of 40,402."""
        return cls(pixels, search="de", population=400)


@dataclass(frozen=True)
class Linf(LinfThreat):
    """Add small noise: every value may move by up to eps.

    Attributes:
        search: `guided` climbs the scores, or shrinks a larger noise if the model gives only
            labels; `random` is blind.
    """

    name: ClassVar[str] = "linf"

    search: PlainSearch = "guided"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("search", self.search, get_args(PlainSearch))


@dataclass(frozen=True)
class L2(L2Threat):
    """Add a change whose Euclidean length is at most eps.

    Attributes:
        search: `guided` follows slopes that it estimates, `cma` is DEAP's CMA-ES on a coarse
            grid, and `random` is blind.
    """

    name: ClassVar[str] = "l2"

    eps: Amount = 0.5
    search: L2Search = "guided"

    def __post_init__(self) -> None:
        if self.eps is None:
            raise InputError("L2 needs eps.")
        super().__post_init__()
        require_choice("search", self.search, get_args(L2Search))


@dataclass(frozen=True)
class Patch(Method):
    """Paint one square, anywhere in the image.

    Attributes:
        size: The square's side, in pixels.
        search: `guided` learns where to put the square and what to paint; `random` is blind.
    """

    name: ClassVar[str] = "patch"

    size: int = 20
    search: PlainSearch = "guided"

    def __post_init__(self) -> None:
        require_integer("size", self.size)
        require_choice("search", self.search, get_args(PlainSearch))

    @property
    def threat(self) -> str:
        return f"a {self.size}x{self.size} patch"

    @property
    def bound(self) -> float:
        return self.size

    def distance(self, originals: Tensor, changed: Tensor) -> Tensor:
        """The side of the smallest square that holds the change."""
        differs = (originals != changed).any(1)
        height, width = (
            ((line.cumsum(1) > 0) & (line.flip(1).cumsum(1).flip(1) > 0)).sum(1)
            for line in (differs.any(2), differs.any(1))
        )
        return height.maximum(width)

    def check_shape(self, shape: Shape) -> None:
        _, height, width = shape
        if self.size > min(height, width):
            raise InputError(f"size is {self.size}, but the images are {height}x{width}.")
