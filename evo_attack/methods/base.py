"""What every method has: a threat, and a search that it makes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from evo_attack.data.image_format import Shape
from evo_attack.errors import InputError, Unsupported, require_integer
from evo_attack.settings import Described
from evo_attack.threats import Amount, L2Threat, LinfThreat, PixelThreat, Threat

if TYPE_CHECKING:
    from evo_attack.evolve.attack_evaluator import AttackEvaluator
    from evo_attack.evolve.search import Search

_QUERY_ONLY = {"pixel": "Pixel", "linf": "Linf", "l2": "L2", "universal-patch": "Patch"}


class Method(Described, ABC):
    """Frozen settings that name a threat and make a search.

    A subclass gives `make_search`, and `threat` as an attribute, a field or a property. Its
    fields, or else its public attributes, are saved with the run and bind a resumed one.

    Attributes:
        needs_gradients: Whether its search takes the model's gradients.
        shrink: Whether to go on after a success, towards the least distance. Make it a field.

    Example:
        >>> @dataclass(frozen=True)
        ... class LeastPGD(ea.PGD):
        ...     shrink: bool = True
        >>> print(LeastPGD("32/255").threat)
        L-infinity 32/255
    """

    needs_gradients: ClassVar[bool] = False
    shrink = False

    if TYPE_CHECKING:  # at run time a property would keep a subclass from making it a field

        @property
        def threat(self) -> Threat:
            """What the attacker may do."""

    @property
    def takes_surrogate(self) -> bool:
        """Whether its search draws on `evaluator.surrogates`. If not, a surrogate is refused."""
        return False

    @abstractmethod
    def make_search(self, evaluator: AttackEvaluator) -> Search:
        """A search of the evaluator's images. It is called afresh for each work unit.

        Raises:
            Unsupported: If the model tells too little, as `evaluator.labels_only` may show. A
                comparison then skips the method.
        """

    def check(self, shape: Shape) -> None:
        """Raise an `InputError` unless it has a threat that fits images of this shape."""
        threat = getattr(self, "threat", None)
        if not (isinstance(threat, Threat) and hasattr(threat, "bound")):
            raise InputError(f"{self.name}.threat must be a Threat with a bound, not {threat!r}.")
        threat.check_shape(shape)

    def describe(self) -> dict[str, Any]:
        if self.built_in:
            return super().describe()
        # A run folder must open without the user's code.
        threat = self.threat
        kept = {"name": threat.name, "bound": min(threat.bound, 1e9), "text": str(threat)}
        return super().describe() | {"threat": kept, "needs_gradients": self.needs_gradients}

    def lacks_gradients(self, reason: object) -> Unsupported:
        message = f"{type(self).__name__} needs gradients, but {reason}."
        if twin := _QUERY_ONLY.get(self.threat.name):
            message += (
                f" The query-only method for this threat is {twin} (evo-attack {twin.lower()})."
            )
        return Unsupported(message)


@dataclass(frozen=True)
class PixelMethod(Method):
    """A few pixels may take any colour."""

    pixels: int = 1

    def __post_init__(self) -> None:
        require_integer("pixels", self.pixels)

    @property
    def threat(self) -> PixelThreat:
        return PixelThreat(self.pixels)


@dataclass(frozen=True)
class LinfMethod(Method):
    """Every value may move a little."""

    eps: Amount = "8/255"

    def __post_init__(self) -> None:
        object.__setattr__(self, "eps", self.threat.eps)

    @property
    def threat(self) -> LinfThreat:
        return LinfThreat(self.eps)


@dataclass(frozen=True)
class L2Method(Method):
    """The change as a whole must be short."""

    eps: Amount | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "eps", self.threat.eps)

    @property
    def threat(self) -> L2Threat:
        return L2Threat(self.eps)
