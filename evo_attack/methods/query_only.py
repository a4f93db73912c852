"""The methods that only ask the model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, get_args

from evo_attack.errors import InputError, Unsupported, require_choice, require_integer
from evo_attack.methods.base import L2Method, LinfMethod, Method, PixelMethod
from evo_attack.threats import Amount, PatchThreat

if TYPE_CHECKING:
    from evo_attack.evolve.attack_evaluator import AttackEvaluator
    from evo_attack.evolve.search import Search

PixelSearch = Literal["guided", "de", "random"]
L2Search = Literal["guided", "cma", "random"]
PlainSearch = Literal["guided", "random"]


class _GuidedByDefault(Method):
    """Its other searches are baselines, and stay as they were published."""

    search: str

    @property
    def takes_surrogate(self) -> bool:
        return self.search == "guided"


@dataclass(frozen=True)
class Pixel(PixelMethod, _GuidedByDefault):
    """Change one pixel, or a few, to any colour.

    Attributes:
        pixels: How many pixels may change.
        search: `guided` learns where to look from every answer, `de` is the one-pixel paper's
            differential evolution, and `random` is blind.
        population: The size of the population, for `de` alone.
        shrink: After a success, spend the rest of the budget on fooling with fewer pixels.

    Raises:
        InputError: For a setting that is out of range.

    Example:
        >>> print(ea.Pixel(3).threat)
        3 pixels
    """

    name: ClassVar[str] = "pixel"

    search: PixelSearch = "guided"
    population: int = 400
    shrink: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("search", self.search, get_args(PixelSearch))
        require_integer("population", self.population, least=4)

    def make_search(self, evaluator: AttackEvaluator) -> Search:
        from evo_attack.blackbox import pixel_boundary, pixel_de, pixel_shrinking, pixel_swaps

        if self.search == "de":
            return pixel_de.DifferentialEvolution(evaluator, self.population)
        if self.search == "random":
            return pixel_de.RandomPixels(evaluator)
        if evaluator.labels_only:
            return pixel_boundary.PixelBoundary(evaluator)
        if self.pixels == 1:
            return pixel_swaps.OnePixel(evaluator)
        kind = pixel_shrinking.ShrinkingPixels if self.shrink else pixel_swaps.FewPixels
        return kind(evaluator)

    @classmethod
    def paper(cls, pixels: int = 1) -> Pixel:
        """Su, Vargas and Sakurai's search. Their 100 generations take a budget of 40,402."""
        return cls(pixels, search="de", population=400)


@dataclass(frozen=True)
class Linf(LinfMethod, _GuidedByDefault):
    """Add small noise: every value may move by up to eps.

    Attributes:
        eps: How far each value may move, on the [0, 1] scale, such as 8/255. It is rounded down
            to whole levels.
        search: `guided` climbs the scores, or shrinks a larger noise if the model gives only
            labels; `random` is blind.
        shrink: After a success, spend the rest of the budget on fooling with fewer levels.

    Raises:
        InputError: For a setting that is out of range.

    Example:
        >>> print(ea.Linf("4/255").threat)
        L-infinity 4/255
    """

    name: ClassVar[str] = "linf"

    search: PlainSearch = "guided"
    shrink: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("search", self.search, get_args(PlainSearch))

    def make_search(self, evaluator: AttackEvaluator) -> Search:
        from evo_attack.blackbox import boundary, linf, random_search

        if self.search == "random":
            return random_search.RandomSearch(evaluator)
        return (boundary.LinfBoundary if evaluator.labels_only else linf.SignedNoise)(evaluator)


@dataclass(frozen=True)
class L2(L2Method, _GuidedByDefault):
    """Add a change whose Euclidean length is at most eps.

    Attributes:
        eps: The greatest Euclidean length of the change, on the [0, 1] scale.
        search: `guided` adds bumps and follows estimated slopes, or shrinks a larger change if
            the model gives only labels; `cma` is DEAP's CMA-ES on a coarse grid; and `random`
            is blind.
        shrink: After a success, spend the rest of the budget on fooling with a shorter change.

    Raises:
        InputError: For a setting that is out of range.

    Example:
        >>> print(ea.L2(0.5).threat)
        L2 0.5
    """

    name: ClassVar[str] = "l2"

    eps: Amount = 0.5
    search: L2Search = "guided"
    shrink: bool = False

    def __post_init__(self) -> None:
        if self.eps is None:
            raise InputError("L2 needs eps.")
        super().__post_init__()
        require_choice("search", self.search, get_args(L2Search))

    def make_search(self, evaluator: AttackEvaluator) -> Search:
        from evo_attack.blackbox import boundary, l2, l2_cma, random_search

        if self.search == "random":
            return random_search.RandomSearch(evaluator)
        if self.search == "guided":
            return (boundary.L2Boundary if evaluator.labels_only else l2.BumpsAndSlopes)(evaluator)
        if evaluator.labels_only:
            raise Unsupported(
                "CMA-ES needs scores, but the model gives only labels. The guided search can do "
                "without."
            )
        return l2_cma.CoarseCma(evaluator)


@dataclass(frozen=True)
class Patch(_GuidedByDefault):
    """Paint one square, anywhere in the image.

    Attributes:
        size: The square's side, in pixels.
        search: `guided` learns where to put the square and what to paint; `random` is blind.
        shrink: After a success, spend the rest of the budget on fooling with a smaller square.

    Raises:
        InputError: For a setting that is out of range.

    Example:
        >>> print(ea.Patch(5).threat)
        a 5x5 patch
    """

    name: ClassVar[str] = "patch"

    size: int = 20
    search: PlainSearch = "guided"
    shrink: bool = False

    def __post_init__(self) -> None:
        require_integer("size", self.size)
        require_choice("search", self.search, get_args(PlainSearch))

    @property
    def threat(self) -> PatchThreat:
        return PatchThreat(self.size)

    def make_search(self, evaluator: AttackEvaluator) -> Search:
        from evo_attack.blackbox import patch, patch_boundary, random_search

        if self.search == "random":
            return random_search.RandomSearch(evaluator)
        # Even with scores, the search by labels ends on smaller squares. A target needs a start.
        by_labels = evaluator.labels_only or (self.shrink and not evaluator.goals.targeted)
        return (patch_boundary.PatchBoundary if by_labels else patch.MovingPatch)(evaluator)
