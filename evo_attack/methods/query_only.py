"""The methods that only ask the model."""

from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

from evo_attack.errors import require_choice, require_integer
from evo_attack.methods.threats import PixelThreat

PixelSearch = Literal["guided", "de", "random"]


@dataclass(frozen=True)
class Pixel(PixelThreat):
    """Change one pixel, or a few, to any colour.

    Attributes:
        search: `guided` learns where to look from every answer, `de` is the one-pixel paper's
            differential evolution, and `random` is blind.
        population: The size of the population, for `de` alone.
    """

    name: ClassVar[str] = "pixel"

    search: PixelSearch = "guided"
    population: int = 400

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("search", self.search, get_args(PixelSearch))
        require_integer("population", self.population, least=4)

    @classmethod
    def paper(cls, pixels: int = 1) -> "Pixel":
        """Su, Vargas and Sakurai's search. Their 100 generations take a budget of 40,402."""
        return cls(pixels, search="de", population=400)
