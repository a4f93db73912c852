"""The ways to encode a fooling image. Only their operators import torch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args

from evo_attack.data.image_format import Shape
from evo_attack.errors import InputError, require_choice, require_integer
from evo_attack.settings import Described

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from cppn import Population

Parents = Literal["unfinished", "uniform"]


@dataclass(frozen=True, kw_only=True)
class Encoding(Described, ABC):
    """How a fooling image is encoded. A subclass gives `initialise`, `mutate` and `render`.

    Its genomes are a tensor with one row each, on the generator's device.

    Attributes:
        children: Children per generation. By default one per unfinished class, at most 400, and
            at least 4 for direct images or 64 for CPPNs.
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

    fewest_children: ClassVar[int] = 4

    children: int | None = None
    parents: Parents = "unfinished"

    def __post_init__(self) -> None:
        if self.children is not None:
            require_integer("children", self.children)
        require_choice("parents", self.parents, get_args(Parents))

    @abstractmethod
    def initialise(self, count: int, shape: Shape, generator: "Generator") -> Any:
        """So many random genomes, for images of this (channels, height, width)."""

    @abstractmethod
    def mutate(self, parents: Any, generation: int, generator: "Generator") -> Any:
        """One child per parent."""

    @abstractmethod
    def render(self, genomes: Any, shape: Shape) -> "Tensor":
        """uint8 (genomes, C, H, W) images."""


@dataclass(frozen=True, kw_only=True)
class Direct(Encoding):
    """Every value of the image is a gene. The result looks like noise.

    It also has the `children` and `parents` of every `Encoding`.

    Attributes:
        rate: For direct images, the share of the values that a mutation changes at first.
        halve_every: The generations after which that rate halves.
        least_rate: Where the halving stops.
        step_index: Polynomial mutation's index (eta), above -1. Larger takes smaller steps.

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

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("halve_every", self.halve_every)
        if not (0 < self.rate <= 1 and 0 <= self.least_rate <= 1):
            raise InputError(
                f"rate and least_rate are shares, not {self.rate} and {self.least_rate}."
            )
        if not self.step_index > -1:
            raise InputError(f"step_index must be above -1, not {self.step_index}.")

    @classmethod
    def paper(cls) -> "Direct":
        """The settings of Nguyen, Yosinski and Clune."""
        return cls(
            children=200, parents="uniform", rate=0.1, halve_every=1000, least_rate=0, step_index=15
        )

    def rate_at(self, generation: int) -> float:
        halved = self.rate * 0.5 ** (generation // self.halve_every)
        return max(halved, min(self.least_rate, self.rate))

    def initialise(self, count: int, shape: Shape, generator: "Generator") -> "Tensor":
        from evo_attack.evolve.operators import integers

        return integers(generator, 256, count, *shape).byte()

    def mutate(self, parents: "Tensor", generation: int, generator: "Generator") -> "Tensor":
        from evo_attack.evolve.operators import mutate_polynomial

        # Below one value per image, most children would repeat their parents.
        rate = max(self.rate_at(generation), 1 / parents[0].numel())
        return mutate_polynomial(parents, generator, rate, self.step_index)

    def render(self, genomes: "Tensor", shape: Shape) -> "Tensor":
        return genomes


@dataclass(frozen=True, kw_only=True)
class CPPN(Encoding):
    """A small network draws the image. The result is a regular pattern, at any size.

    It also has the `children` and `parents` of every `Encoding`.

    Attributes:
        max_hidden: For CPPNs, the most hidden nodes that a genome may grow.

    Raises:
        InputError: For a setting that is out of range.

    Example:
        >>> ea.CPPN.paper().children
        200
    """

    name: ClassVar[str] = "cppn"
    fewest_children: ClassVar[int] = 64  # laying them out costs as much as drawing dozens

    max_hidden: int = 40

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("max_hidden", self.max_hidden, least=0)
        if self.max_hidden > 1000:
            raise InputError(f"max_hidden is {self.max_hidden}, and the limit is 1,000.")

    @classmethod
    def paper(cls, children: int = 200) -> "CPPN":
        """The settings of Nguyen, Yosinski and Clune, who bred 400 children on ImageNet."""
        return cls(children=children, parents="uniform")

    def initialise(self, count: int, shape: Shape, generator: "Generator") -> "Population":
        import cppn

        return cppn.Population.minimal(count, shape[0], generator, self.max_hidden)

    def mutate(
        self, parents: "Population", generation: int, generator: "Generator"
    ) -> "Population":
        import cppn

        return cppn.mutate(parents, generator)

    def render(self, genomes: "Population", shape: Shape) -> "Tensor":
        import cppn

        return cppn.render(genomes, shape[1], shape[2])
