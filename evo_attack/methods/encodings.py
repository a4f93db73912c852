"""The settings of each way to encode a fooling image."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Literal, get_args

from evo_attack.errors import InputError, require_choice, require_integer

Parents = Literal["unfinished", "uniform"]


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """What all encodings share.

    Attributes:
        children: Children per generation. By default one per unfinished class, at most 400, and
            at least 4 for direct images or 64 for CPPNs.
        parents: `unfinished` breeds from each class that is still short of the confidence, in
            turn; `uniform` draws from all classes, as the paper does.
    """

    name: ClassVar[str]

    children: int | None = None
    parents: Parents = "unfinished"

    def __post_init__(self) -> None:
        if self.children is not None:
            require_integer("children", self.children)
        require_choice("parents", self.parents, get_args(Parents))

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, **asdict(self)}


@dataclass(frozen=True, kw_only=True)
class Direct(Encoding):
    """Every value of the image is a gene. The result looks like noise.

    Attributes:
        rate: For direct images, the share of the values that a mutation changes at first.
        halve_every: The generations after which that rate halves.
        least_rate: Where the halving stops.
        step_index: Polynomial mutation's index (eta), above -1. Larger takes smaller steps.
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


@dataclass(frozen=True, kw_only=True)
class CPPN(Encoding):
    """A small network draws the image. The result is a regular pattern, at any size.

    Attributes:
        max_hidden: For CPPNs, the most hidden nodes that a genome may grow.
    """

    name: ClassVar[str] = "cppn"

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
