"""The ways to encode a fooling image. Only their operators import torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args

from evo_attack.data.image_format import Shape
from evo_attack.errors import InputError, require_choice, require_integer
from evo_attack.settings import Described

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from cppn import Population

Parents = Literal["unfinished", "uniform"]
Mutation = Literal["single", "paper"]
Moves = Mapping[str, Sequence[float]]
LARGE_SIDE = 64
"""From here on, changing single values does too little."""
FIRST_CHANGES, FIRST_SHAPES = 6, 20


@dataclass(frozen=True, kw_only=True)
class Encoding(Described, ABC):
    """How a fooling image is encoded. A subclass gives `initialise`, `mutate` and `render`.

    Its genomes are a tensor with one row each, on the generator's device.

    Attributes:
        children: Children per generation. By default one per unfinished class, or eight for large
            shapes; at most 400, and at least 4, or 64 for small CPPNs.
        parents: `unfinished` breeds from each class that is still short of the confidence, in
            turn; `uniform` draws from all classes, as the paper does.

    Example:
        >>> class Colour(ea.Encoding):
        ...     def initialise(self, count, shape, generator):
        ...         return torch.rand(count, shape[0], generator=generator, device=generator.device)
        ...
        ...     def mutate(self, parents, generation, generator):
        ...         return torch.normal(parents, 0.1, generator=generator).clamp(0, 1)
        ...
        ...     def render(self, genomes, shape):
        ...         return (255 * genomes).byte()[:, :, None, None].expand(-1, *shape)
        >>> ea.fool("demo:cifar10", encoding=Colour(), budget=100).genomes.shape
        torch.Size([10, 3])
    """

    children: int | None = None
    parents: Parents = "unfinished"

    def __post_init__(self) -> None:
        if self.children is not None:
            require_integer("children", self.children)
        require_choice("parents", self.parents, get_args(Parents))

    def usual_children(self, classes: int, shape: Shape) -> int:
        """For a generation with so many unfinished classes, unless `children` is given."""
        return max(classes, 4)

    @abstractmethod
    def initialise(self, count: int, shape: Shape, generator: Generator) -> Any:
        """So many random genomes, for images of this (channels, height, width)."""

    @abstractmethod
    def mutate(self, parents: Any, generation: int, generator: Generator) -> Any:
        """One child per parent."""

    @abstractmethod
    def render(self, genomes: Any, shape: Shape) -> Tensor:
        """uint8 (genomes, C, H, W) images."""


@dataclass(frozen=True, kw_only=True)
class Adaptive(Encoding):
    """An encoding whose mutation has settings, of which the search learns the ones that pay."""

    @abstractmethod
    def moves(self, large: bool) -> Moves:
        """Each setting's values, equally many for all. One that is repeated is drawn more often."""

    @abstractmethod
    def vary(self, parents: Any, moves: Tensor, generator: Generator) -> Any:
        """One child per parent, by (parents, settings) values from `moves`."""

    def mutate(self, parents: Any, generation: int, generator: Generator) -> Any:
        moves = self.moves(is_large(getattr(parents, "shape", (0, 0))))
        return self._vary_at_random(parents, moves, generator)

    def _vary_at_random(self, parents: Any, moves: Moves, generator: Generator) -> Any:
        from evo_attack.proposals.choices import Choices

        at_random = Choices(1, list(moves.values()), generator)
        return self.vary(parents, at_random.draw(len(parents))[0], generator)

    @property
    def learns(self) -> bool:
        return type(self).mutate is Adaptive.mutate  # a subclass's own is never passed over


@dataclass(frozen=True, kw_only=True)
class Canvas(Encoding):
    """An encoding whose genome is the image itself, so that children's changes can be added up."""

    def initialise(self, count: int, shape: Shape, generator: Generator) -> Tensor:
        import torch

        grey = torch.full((count, *shape), 128, dtype=torch.uint8, device=generator.device)
        return self.mutate(grey, 0, generator)

    def render(self, genomes: Tensor, shape: Shape) -> Tensor:
        return genomes


@dataclass(frozen=True, kw_only=True)
class Shapes(Canvas, Adaptive):
    """Each child paints one shape on its parent. The result is an abstract painting.

    The search learns which sizes, outlines, opacities and tilings pay on the model. It has the
    `children` and `parents` of every `Encoding`.

    Raises:
        InputError: For a setting that is out of range.

    Example:
        >>> ea.fool("demo:cifar10", encoding=ea.Shapes(), classes=["cat"]).success.tolist()
        [True]
    """

    name: ClassVar[str] = "shapes"

    def moves(self, large: bool) -> Moves:
        moves = {
            "side": (1 / 75, 1 / 37, 1 / 19, 1 / 9, 1 / 5, 1 / 2.3),  # as a share of the image's
            "aspect": (1, 1, 3, 3, 10, 10),
            "opacity": (0.1, 0.2, 0.2, 0.4, 0.7, 1),
            "outline": (0, 0, 1, 2, 3, 3),  # rectangle, ellipse, blur, stripes
            "contrast": (1, 1, 1, 1, 1000, 1000),  # which pushes a colour to a corner of the cube
            "tiling": (-2, -2, -2, -2, 2, 1),  # the tiles a side, negative if they are mirrored
        }
        bolder = {
            "side": (0.07, 0.1, 0.14, 0.2, 0.28, 0.4),
            "opacity": (0.3, 0.6, 1, 1, 1, 1),
            "contrast": (1, 1000, 1000, 1000, 1000, 1000),
            "tiling": (-2, -2, 2, 1, 1, 1),
        }
        return moves if large else moves | bolder

    def initialise(self, count: int, shape: Shape, generator: Generator) -> Tensor:
        """On a large canvas that is nearly bare, the search would settle for faint specks."""
        images = super().initialise(count, shape, generator)
        moves = {**self.moves(True), "side": (0.05, 0.1, 0.1, 0.2, 0.2, 0.4), "tiling": (-2,) * 6}
        for _ in range(FIRST_SHAPES if is_large(shape) else 0):
            images = self._vary_at_random(images, moves, generator)
        return images

    def usual_children(self, classes: int, shape: Shape) -> int:
        """Shapes on a large image seldom overlap, so the gains of siblings add up."""
        return 8 * classes if is_large(shape) else super().usual_children(classes, shape)

    def vary(self, parents: Tensor, moves: Tensor, generator: Generator) -> Tensor:
        from evo_attack.fooling.painting import paint_shapes

        return paint_shapes(parents, moves, generator)


@dataclass(frozen=True, kw_only=True)
class Tiled(Encoding):
    """An encoding that evolves only half a tile of a large image.

    Attributes:
        tiles: An image of 64 pixels a side or more has so many tiles a side, each mirrored from
            left to right. With 1, nothing is repeated or mirrored.
    """

    tiles: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_within("tiles", self.tiles, 1, 64)


@dataclass(frozen=True, kw_only=True)
class Direct(Canvas, Tiled):
    """The values of the image are the genes. The result looks like noise.

    On a large image, a gene is a cell of a grid that is refined as the run goes. It also has
    `tiles`, and the `children` and `parents` of every `Encoding`.

    Attributes:
        rate: For direct images, the share of the genes that a mutation changes at first.
        halve_every: The generations after which that rate halves.
        least_rate: Where the halving stops.
        step_index: Polynomial mutation's index (eta), above -1. Larger takes smaller steps.
        grid: On an image of 64 pixels a side or more, the cells along a tile at first. With 0,
            every value of the image is a gene, and nothing is tiled.
        refine_at: The generation at which the grid doubles. It does again at 4 and 16 times that,
            and so on.

    Raises:
        InputError: For a setting that is out of range.

    Example:
        >>> ea.Direct(rate=0.2, halve_every=10).rate_at(10)
        0.1
    """

    name: ClassVar[str] = "direct"

    rate: float = 0.2
    halve_every: int = 25
    least_rate: float = 0.007
    step_index: float = -0.7
    grid: int = 14
    refine_at: int = 125

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("halve_every", self.halve_every)
        require_integer("refine_at", self.refine_at)
        _require_within("grid", self.grid, 0, 1024)
        if not (0 < self.rate <= 1 and 0 <= self.least_rate <= 1):
            raise InputError(
                f"rate and least_rate are shares, not {self.rate} and {self.least_rate}."
            )
        if not self.step_index > -1:
            raise InputError(f"step_index must be above -1, not {self.step_index}.")

    @classmethod
    def paper(cls) -> Direct:
        """The settings of Nguyen, Yosinski and Clune."""
        return cls(
            children=200, parents="uniform", tiles=1, grid=0,
            rate=0.1, halve_every=1000, least_rate=0, step_index=15,
        )  # fmt: skip

    def rate_at(self, generation: int) -> float:
        halved = self.rate * 0.5 ** (generation // self.halve_every)
        return max(halved, min(self.least_rate, self.rate))

    def grid_at(self, generation: int) -> int:
        return self.grid << ((generation // self.refine_at).bit_length() + 1) // 2

    def initialise(self, count: int, shape: Shape, generator: Generator) -> Tensor:
        from evo_attack.evolve.operators import integers

        if self.grid and is_large(shape):
            return super().initialise(count, shape, generator)
        return integers(generator, 256, count, *shape).byte()

    def mutate(self, parents: Tensor, generation: int, generator: Generator) -> Tensor:
        from evo_attack.evolve.operators import mutate_polynomial
        from evo_attack.fooling.painting import mutate_cells

        rate = self.rate_at(generation)
        if self.grid and is_large(parents.shape):
            # A share of the first grid, since a finer one pays no more for changing more cells.
            count = max(1, round(rate * self.grid**2 / min(self.tiles, 2)))
            grid = self.grid_at(generation)
            return mutate_cells(parents, generator, count, grid, self.tiles, self.step_index)
        # Below one value per image, most children would repeat their parents.
        rate = max(rate, 1 / parents[0].numel())
        return mutate_polynomial(parents, generator, rate, self.step_index)


@dataclass(frozen=True, kw_only=True)
class CPPN(Adaptive, Tiled):
    """A small network draws the image. The result is a regular pattern, at any size.

    It also has `tiles`, and the `children` and `parents` of every `Encoding`.

    Attributes:
        max_hidden: For CPPNs, the most hidden nodes that a genome may grow. By default 40, or 200
            on an image of 64 pixels a side or more.
        mutation: `single` makes one small change per child, of a kind that the search learns;
            `paper` makes many large ones.

    Raises:
        InputError: For a setting that is out of range.

    Example:
        >>> ea.CPPN.paper().children
        200
    """

    name: ClassVar[str] = "cppn"

    max_hidden: int | None = None
    mutation: Mutation = "single"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("mutation", self.mutation, get_args(Mutation))
        if self.max_hidden is not None:
            _require_within("max_hidden", self.max_hidden, 0, 1000)

    @classmethod
    def paper(cls, children: int = 200) -> CPPN:
        """The settings of Nguyen, Yosinski and Clune, who bred 400 children on ImageNet."""
        return cls(children=children, parents="uniform", tiles=1, max_hidden=40, mutation="paper")

    @property
    def learns(self) -> bool:
        return self.mutation == "single" and type(self).mutate is CPPN.mutate

    def moves(self, large: bool) -> Moves:
        return {
            "change": (0, 0, 1, 1, 1, 2),  # a weight moves, a node grows, a node is pruned
            "step": (0.03, 0.06, 0.12, 0.25, 0.6, 2),
            "sharpness": (3, 3, 6, 6, 12, 12),
        }

    def usual_children(self, classes: int, shape: Shape) -> int:
        """Laying out the networks costs as much as drawing dozens of small pictures."""
        return max(classes, 4 if is_large(shape) else 64)

    def initialise(self, count: int, shape: Shape, generator: Generator) -> Population:
        import cppn

        large = is_large(shape)
        room = (200 if large else 40) if self.max_hidden is None else self.max_hidden
        start = cppn.Population.soft if self.mutation == "single" else cppn.Population.minimal
        genomes = replace(start(count, shape[0], generator, room), tiles=self.tiles if large else 1)
        for _ in range(FIRST_CHANGES if self.mutation == "single" else 0):
            genomes = super().mutate(genomes, 0, generator)
        return genomes

    def mutate(self, parents: Population, generation: int, generator: Generator) -> Population:
        import cppn

        if self.mutation == "paper":
            return cppn.mutate(parents, generator)
        return super().mutate(parents, generation, generator)

    def vary(self, parents: Population, moves: Tensor, generator: Generator) -> Population:
        import cppn

        return cppn.nudge(parents, generator, *moves.T)

    def render(self, genomes: Population, shape: Shape) -> Tensor:
        import cppn

        return cppn.render(genomes, shape[1], shape[2])


@dataclass(frozen=True, kw_only=True)
class GradientAscent(Canvas):
    """The white-box yardstick: each class climbs its own gradient, from a nearly grey image.

    A pass there and back counts as one query. Its `children` are the most classes that climb at a
    time.

    Raises:
        InputError: For a setting that is out of range.

    Example:
        >>> ea.fool("demo:mnist", encoding=ea.GradientAscent()).queries < 1000
        True
    """

    name: ClassVar[str] = "gradient"

    def mutate(self, parents: Tensor, generation: int, generator: Generator) -> Tensor:
        """Faint noise, since a flat image may have no gradient."""
        from evo_attack.evolve.operators import normal

        return (
            normal(generator, *parents.shape).mul_(4).add_(parents).round_().clamp_(0, 255).byte()
        )


ENCODINGS: dict[str, type[Encoding]] = {
    kind.name: kind for kind in (Shapes, Direct, CPPN, GradientAscent)
}


def is_large(shape: Sequence[int]) -> bool:
    return min(shape[-2:]) >= LARGE_SIDE


def _require_within(name: str, value: int, least: int, most: int) -> None:
    require_integer(name, value, least=least)
    if value > most:
        raise InputError(f"{name} is {value}, and the limit is {most:,}.")
