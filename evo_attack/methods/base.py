"""What every method has: a threat, and a search that it makes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from evo_attack.errors import Unsupported, require_integer
from evo_attack.threats import Amount, L2Threat, LinfThreat, PixelThreat, Threat

if TYPE_CHECKING:
    from evo_attack.evolve.attack_evaluator import AttackEvaluator
    from evo_attack.evolve.search import Search

_QUERY_ONLY = {"pixel": "Pixel", "linf": "Linf", "l2": "L2", "universal-patch": "Patch"}


class Method(ABC):
    """Frozen settings that name a threat and make a search."""

    name: ClassVar[str]
    needs_gradients: ClassVar[bool] = False
    shrink = False

    @property
    @abstractmethod
    def threat(self) -> Threat:
        """What the attacker may do."""

    @abstractmethod
    def make_search(self, evaluator: AttackEvaluator) -> Search:
        """A search of the evaluator's images. It is called once for each work unit."""

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, **vars(self)}

    def lacks_gradients(self, reason: object) -> Unsupported:
        message = f"{type(self).__name__} needs gradients, but {reason}."
        if twin := _QUERY_ONLY.get(self.threat.name):
            message += (
                f" The query-only method for this threat is {twin} (evo-attack {twin.lower()})."
            )
        return Unsupported(message)


@dataclass(frozen=True)
class PixelMethod(Method):
    """A few pixels may take any colour.

    Attributes:
        pixels: How many pixels may change.
    """

    pixels: int = 1

    def __post_init__(self) -> None:
        require_integer("pixels", self.pixels)

    @property
    def threat(self) -> PixelThreat:
        return PixelThreat(self.pixels)


@dataclass(frozen=True)
class LinfMethod(Method):
    """Every value may move a little.

    Attributes:
        eps: How far each value may move, on the [0, 1] scale, such as 8/255. It is rounded down
            to whole levels.
    """

    eps: Amount = "8/255"

    def __post_init__(self) -> None:
        object.__setattr__(self, "eps", self.threat.eps)

    @property
    def threat(self) -> LinfThreat:
        return LinfThreat(self.eps)


@dataclass(frozen=True)
class L2Method(Method):
    """The change as a whole must be short.

    Attributes:
        eps: The greatest Euclidean length of the change, on the [0, 1] scale.
    """

    eps: Amount | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "eps", self.threat.eps)

    @property
    def threat(self) -> L2Threat:
        return L2Threat(self.eps)
