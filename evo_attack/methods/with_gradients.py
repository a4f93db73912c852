"""The methods that need the model's gradients. A pass there and back counts as one query."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from evo_attack.errors import InputError, require_integer
from evo_attack.methods.threats import (
    Amount,
    L2Threat,
    LinfThreat,
    Method,
    PixelThreat,
    changed_pixels,
    parse_amount,
)

if TYPE_CHECKING:
    from torch import Tensor

    from evo_attack.image_format import Shape


@dataclass(frozen=True)
class FGSM(LinfThreat):
    """Move every value by eps in one step (Goodfellow et al.)."""

    name: ClassVar[str] = "fgsm"
    query_only_twin: ClassVar[str] = "Linf"


@dataclass(frozen=True)
class PGD(LinfThreat):
    """Many small steps within eps, from a random start (Madry et al.).

    Attributes:
        steps: The steps from each start.
        restarts: How many starts an image gets, unless it is fooled sooner.
        step_size: On the [0, 1] scale. By default 5 eps / steps.
    """

    name: ClassVar[str] = "pgd"
    query_only_twin: ClassVar[str] = "Linf"

    steps: int = 40
    restarts: int = 1
    step_size: Amount | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("steps", self.steps)
        require_integer("restarts", self.restarts)
        if self.step_size is not None:
            object.__setattr__(self, "step_size", parse_amount("step_size", self.step_size))


@dataclass(frozen=True)
class SparsePGD(PixelThreat):
    """Change a few pixels, for as many steps as the budget allows."""

    name: ClassVar[str] = "sparse-pgd"
    query_only_twin: ClassVar[str] = "Pixel"


@dataclass(frozen=True)
class LBFGS(L2Threat):
    """The smallest change that fools, by L-BFGS-B (Szegedy et al.)."""

    name: ClassVar[str] = "lbfgs"
    query_only_twin: ClassVar[str] = "L2"


@dataclass(frozen=True)
class UniversalPatch(Method):
    """One round, printable patch for all images (Brown et al.).

    It is trained on the first, third, fifth... image and judged on the others.

    Attributes:
        area: The share of an image that the patch covers.
        steps: The training steps.
        images_per_step: How many images each step pastes the patch on.
    """

    name: ClassVar[str] = "universal-patch"
    query_only_twin: ClassVar[str] = "Patch"

    area: float = 0.1
    steps: int = 1000
    images_per_step: int = 8

    def __post_init__(self) -> None:
        if not 0 < self.area <= 0.5:
            raise InputError(f"area is a share of the image, up to 0.5, not {self.area}.")
        require_integer("steps", self.steps)
        require_integer("images_per_step", self.images_per_step)

    @property
    def threat(self) -> str:
        return f"a universal patch on {100 * self.area:g}% of the image"

    @property
    def bound(self) -> float:
        return self.area

    def distance(self, originals: Tensor, changed: Tensor) -> Tensor:
        return changed_pixels(originals, changed).double() / originals[0, 0].numel()

    def check_shape(self, shape: Shape) -> None:
        _, height, width = shape
        if not 1 <= self.area * height * width <= 0.785 * min(height, width) ** 2:
            raise InputError(f"A round patch of area {self.area} does not fit {height}x{width}.")
