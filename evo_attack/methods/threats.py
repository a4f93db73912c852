"""What an attacker may do to an image, and how a change is measured."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from evo_attack.errors import InputError, require_integer

if TYPE_CHECKING:
    from torch import Tensor

    from evo_attack.image_format import Shape

Amount = float | str
"""A number, or a fraction as text, such as "8/255"."""


def parse_amount(name: str, amount: Any) -> float:
    try:
        above, _, below = amount.partition("/") if isinstance(amount, str) else (amount, "", "")
        value = float(above) / float(below or 1)
    except (TypeError, ValueError, ZeroDivisionError):
        value = math.nan
    if not 0 < value < math.inf:
        raise InputError(f"{name} must be a positive number or a fraction, not {amount!r}.")
    return value


def parse_eps(eps: Any) -> float:
    """A bound on the change to each value, on the [0, 1] scale."""
    value = parse_amount("eps", eps)
    if value >= 1:
        raise InputError(f"eps is on the [0, 1] scale. For {value:g} levels, write {value:g}/255.")
    if whole_levels(value) == 0:
        raise InputError(f"eps is {value:g}, which is under one 8-bit level (1/255).")
    return value


def whole_levels(eps: float) -> int:
    # The slack keeps 8/255 at 8 levels, whichever way its float was rounded.
    return math.floor(eps * 255 + 1e-3)


def changed_pixels(originals: Tensor, changed: Tensor) -> Tensor:
    return (originals != changed).any(1).sum((1, 2))


def l2_distance(originals: Tensor, changed: Tensor) -> Tensor:
    """Summed in whole levels, so that it is exact."""
    squares = (changed.int() - originals.int()).square().flatten(1).sum(1)
    return squares.double().sqrt() / 255


@dataclass(frozen=True)
class Method(ABC):
    """A threat, and a way to search within it.

    Attributes:
        query_only_twin: For a method that needs gradients, the one that does without.
    """

    name: ClassVar[str]
    query_only_twin: ClassVar[str | None] = None

    @property
    @abstractmethod
    def threat(self) -> str:
        """What the attacker may do, in a few words."""

    @abstractmethod
    def distance(self, originals: Tensor, changed: Tensor) -> Tensor:
        """(N,) sizes of the changes between two uint8 (N, C, H, W) tensors."""

    @property
    @abstractmethod
    def bound(self) -> float:
        """The largest `distance` that a success may have."""

    @property
    def shrinks(self) -> bool:
        """Whether a search goes on after a success, for one of a smaller whole `distance`."""
        return False

    def check_shape(self, shape: Shape) -> None:  # noqa: B027 (most threats fit any image)
        """Refuse images that the threat does not fit."""

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, **asdict(self)}


@dataclass(frozen=True)
class PixelThreat(Method):
    """A few pixels may take any colour.

    Attributes:
        pixels: How many pixels may change.
    """

    pixels: int = 1

    def __post_init__(self) -> None:
        require_integer("pixels", self.pixels)

    @property
    def threat(self) -> str:
        return "1 pixel" if self.pixels == 1 else f"{self.pixels} pixels"

    @property
    def bound(self) -> float:
        return self.pixels

    def distance(self, originals: Tensor, changed: Tensor) -> Tensor:
        return changed_pixels(originals, changed)

    def check_shape(self, shape: Shape) -> None:
        _, height, width = shape
        if self.pixels > height * width:
            raise InputError(f"pixels is {self.pixels}, but the images are {height}x{width}.")


@dataclass(frozen=True)
class LinfThreat(Method):
    """Every value may move a little. Distances are in 8-bit levels.

    Attributes:
        eps: How far each value may move, on the [0, 1] scale, such as 8/255. It is rounded down
            to whole levels.
    """

    eps: Amount = "8/255"

    def __post_init__(self) -> None:
        object.__setattr__(self, "eps", parse_eps(self.eps))

    @property
    def threat(self) -> str:
        return f"L-infinity {self.bound}/255"

    @property
    def bound(self) -> int:
        return whole_levels(float(self.eps))

    def distance(self, originals: Tensor, changed: Tensor) -> Tensor:
        return (changed.maximum(originals) - changed.minimum(originals)).flatten(1).amax(1)


@dataclass(frozen=True)
class L2Threat(Method):
    """The change as a whole must be short.

    Attributes:
        eps: The greatest Euclidean length of the change, on the [0, 1] scale.
    """

    eps: Amount | None = None

    def __post_init__(self) -> None:
        if self.eps is not None:
            object.__setattr__(self, "eps", parse_amount("eps", self.eps))
        if self.bound * 255 < 1:
            raise InputError(f"eps is {self.bound:g}, which is under one 8-bit level (1/255).")

    @property
    def threat(self) -> str:
        return "least L2" if self.eps is None else f"L2 {self.bound:g}"

    @property
    def bound(self) -> float:
        return math.inf if self.eps is None else float(self.eps)

    def distance(self, originals: Tensor, changed: Tensor) -> Tensor:
        return l2_distance(originals, changed)
