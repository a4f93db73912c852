"""What an attacker may do to an image, and how a change is measured."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from evo_attack.errors import InputError, parse_amount, require_integer
from evo_attack.settings import Described

if TYPE_CHECKING:
    from torch import Tensor

    from evo_attack.data.image_format import Shape

Amount = float | str
"""A number, or a fraction as text, such as "8/255"."""
TIGHTENING = 0.95
"""Each success costs a confirmation, so the next must be clearly smaller."""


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
    return _squared_levels(originals, changed).float().sqrt() / 255


def _squared_levels(originals: Tensor, changed: Tensor) -> Tensor:
    return (changed.int() - originals.int()).square().flatten(1).sum(1)


def _keeps_to(mask: Tensor | None, originals: Tensor, changed: Tensor) -> Tensor | bool:
    return mask is None or ((changed == originals) | mask).flatten(1).all(1)


class Threat(Described, ABC):
    """What may change in an image: a distance, and its bound.

    A subclass gives `distance` and `bound`. `str()` of it names it in reports.

    Attributes:
        name: The kind of threat. In a comparison, a success also counts at its larger bounds.
        whole: Whether every distance is a whole number.

    Example:
        >>> @dataclass(frozen=True)
        ... class L1(ea.Threat):
        ...     bound: float = 10
        ...
        ...     def distance(self, originals, changed):
        ...         return (changed / 255 - originals / 255).abs().sum((1, 2, 3))
        >>> print(L1(2.5))
        L1 2.5
    """

    whole: ClassVar[bool] = False

    if TYPE_CHECKING:  # at run time a property would keep a subclass from making it a field

        @property
        def bound(self) -> float:
            """The largest `distance` that a success may have."""

    def __str__(self) -> str:
        return f"{self.name} {self.bound:g}"

    @abstractmethod
    def distance(self, originals: Tensor, changed: Tensor) -> Tensor:
        """(N,) sizes of the changes between two uint8 (N, C, H, W) tensors."""

    def tightened(self, distance: Tensor) -> Tensor:
        """(N,) the bounds to try next, after successes at these distances. 0 ends a search."""
        return distance - 1 if self.whole else TIGHTENING * distance

    def contains(
        self, originals: Tensor, changed: Tensor, bounds: Tensor | float, mask: Tensor | None
    ) -> Tensor:
        """(N,) whether each change keeps to its bound, and to a bool (N, 1, H, W) mask."""
        return (self.distance(originals, changed) <= bounds) & _keeps_to(mask, originals, changed)

    def project(self, originals: Tensor, changed: Tensor, bounds: Tensor) -> Tensor:
        """uint8 images like `changed`, within (N,) bounds. Here each change is scaled down."""
        change = changed.float() - originals
        fitting, best = change.new_zeros(len(change), 1, 1, 1), originals
        for halving in range(1, 11):
            scale = fitting + 0.5**halving
            tried = (change * scale).round_().add_(originals).byte()
            fits = (self.distance(originals, tried) <= bounds).view_as(scale)
            fitting, best = scale.where(fits, fitting), tried.where(fits, best)
        return changed.where((self.distance(originals, changed) <= bounds).view_as(fitting), best)

    def check_shape(self, shape: Shape) -> None:
        """Raise an `InputError` for a (channels, height, width) that the threat does not fit."""


@dataclass(frozen=True)
class PixelThreat(Threat):
    """So many `pixels` may take any colour."""

    name, whole = "pixel", True
    pixels: int

    def __post_init__(self) -> None:
        require_integer("pixels", self.pixels)

    def __str__(self) -> str:
        return "1 pixel" if self.pixels == 1 else f"{self.pixels} pixels"

    @property
    def bound(self) -> int:
        return self.pixels

    def distance(self, originals: Tensor, changed: Tensor) -> Tensor:
        return changed_pixels(originals, changed)

    def project(self, originals: Tensor, changed: Tensor, bounds: Tensor) -> Tensor:
        """The largest changes stay."""
        sizes = (changed.int() - originals).square_().sum(1).flatten(1)
        ranks = sizes.argsort(dim=1, descending=True, stable=True).argsort(1)
        return changed.where((ranks < bounds[:, None]).view_as(originals[:, :1]), originals)

    def check_shape(self, shape: Shape) -> None:
        _, height, width = shape
        if self.pixels > height * width:
            raise InputError(f"pixels is {self.pixels}, but the images are {height}x{width}.")


@dataclass(frozen=True)
class LinfThreat(Threat):
    """Every value may move by `eps`, on the [0, 1] scale. Distances are in whole 8-bit levels."""

    name, whole = "linf", True
    eps: Amount

    def __post_init__(self) -> None:
        object.__setattr__(self, "eps", parse_eps(self.eps))

    def __str__(self) -> str:
        return f"L-infinity {self.bound}/255"

    @property
    def bound(self) -> int:
        return whole_levels(float(self.eps))

    def distance(self, originals: Tensor, changed: Tensor) -> Tensor:
        return (changed.maximum(originals) - changed.minimum(originals)).flatten(1).amax(1)


@dataclass(frozen=True)
class L2Threat(Threat):
    """The change's Euclidean length is at most `eps`, on the [0, 1] scale. None is any length."""

    name = "l2"
    eps: Amount | None

    def __post_init__(self) -> None:
        if self.eps is not None:
            object.__setattr__(self, "eps", parse_amount("eps", self.eps))
        if self.bound * 255 < 1:
            raise InputError(f"eps is {self.bound:g}, which is under one 8-bit level (1/255).")

    def __str__(self) -> str:
        return "least L2" if self.eps is None else f"L2 {self.bound:g}"

    @property
    def bound(self) -> float:
        return math.inf if self.eps is None else float(self.eps)

    def distance(self, originals: Tensor, changed: Tensor) -> Tensor:
        return l2_distance(originals, changed)

    def contains(
        self, originals: Tensor, changed: Tensor, bounds: Tensor | float, mask: Tensor | None
    ) -> Tensor:
        """One bound for all is judged in whole numbers, which leaves rounding no say."""
        if not isinstance(bounds, int | float):
            return super().contains(originals, changed, bounds, mask)
        most = math.floor(min(255 * bounds, 2**30) ** 2 + 1e-6)
        return (_squared_levels(originals, changed) <= most) & _keeps_to(mask, originals, changed)


@dataclass(frozen=True)
class PatchThreat(Threat):
    """The change fits in a square of side `size`. The distance is the least such side."""

    name, whole = "patch", True
    size: int

    def __post_init__(self) -> None:
        require_integer("size", self.size)

    def __str__(self) -> str:
        return f"a {self.size}x{self.size} patch"

    @property
    def bound(self) -> int:
        return self.size

    def distance(self, originals: Tensor, changed: Tensor) -> Tensor:
        differs = (originals != changed).any(1)
        height, width = (
            ((line.cumsum(1) > 0) & (line.flip(1).cumsum(1).flip(1) > 0)).sum(1)
            for line in (differs.any(2), differs.any(1))
        )
        return height.maximum(width)

    def project(self, originals: Tensor, changed: Tensor, bounds: Tensor) -> Tensor:
        """The change is cropped, from its first row and column on."""
        differs = (originals != changed).any(1)
        rows, columns = (
            (line.cumsum(1) > 0).cumsum(1) <= bounds[:, None]
            for line in (differs.any(2), differs.any(1))
        )
        return changed.where(rows[:, None, :, None] & columns[:, None, None], originals)

    def check_shape(self, shape: Shape) -> None:
        _, height, width = shape
        if self.size > min(height, width):
            raise InputError(f"size is {self.size}, but the images are {height}x{width}.")


@dataclass(frozen=True)
class UniversalPatchThreat(Threat):
    """A round patch covers a share of the image, its `area`."""

    name = "universal-patch"
    area: float

    def __post_init__(self) -> None:
        if not 0 < self.area <= 0.5:
            raise InputError(f"area is a share of the image, up to 0.5, not {self.area}.")

    def __str__(self) -> str:
        return f"a universal patch on {100 * self.area:g}% of the image"

    @property
    def bound(self) -> float:
        return self.area

    def distance(self, originals: Tensor, changed: Tensor) -> Tensor:
        return changed_pixels(originals, changed) / originals[0, 0].numel()

    def check_shape(self, shape: Shape) -> None:
        _, height, width = shape
        if not 1 <= self.area * height * width <= 0.785 * min(height, width) ** 2:
            raise InputError(f"A round patch of area {self.area} does not fit {height}x{width}.")
