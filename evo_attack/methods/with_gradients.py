"""The methods that need the model's gradients. A pass there and back counts as one query."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args

from evo_attack.errors import parse_amount, require_choice, require_integer
from evo_attack.methods.base import L2Method, LinfMethod, Method, PixelMethod
from evo_attack.threats import Amount, L2Threat, LinfThreat, UniversalPatchThreat

if TYPE_CHECKING:
    from evo_attack.evolve.attack_evaluator import AttackEvaluator
    from evo_attack.evolve.search import Search

Norm = Literal["linf", "l2"]


@dataclass(frozen=True)
class FGSM(LinfMethod):
    """Move every value by eps in one step (Goodfellow et al.).

    Attributes:
        eps: How far each value may move, on the [0, 1] scale, such as 8/255. It is rounded down
            to whole levels.

    Raises:
        InputError: For a setting that is out of range.

    Example:
        >>> print(ea.FGSM(0.25).threat)
        L-infinity 63/255
    """

    name: ClassVar[str] = "fgsm"
    needs_gradients: ClassVar[bool] = True

    def make_search(self, evaluator: AttackEvaluator) -> Search:
        from evo_attack.whitebox.sign_steps import FastGradientSign

        return FastGradientSign(evaluator)


@dataclass(frozen=True)
class PGD(LinfMethod):
    """Many small steps within eps, from a random start (Madry et al.).

    Attributes:
        eps: How far each value may move, on the [0, 1] scale, such as 8/255. It is rounded down
            to whole levels.
        steps: The steps from each start.
        restarts: How many starts an image gets, unless it is fooled sooner.
        step_size: On the [0, 1] scale. By default 5 eps / steps.

    Raises:
        InputError: For a setting that is out of range.

    Example:
        >>> print(ea.PGD(8 / 255, steps=10).threat)
        L-infinity 8/255
    """

    name: ClassVar[str] = "pgd"
    needs_gradients: ClassVar[bool] = True

    steps: int = 40
    restarts: int = 1
    step_size: Amount | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("steps", self.steps)
        require_integer("restarts", self.restarts)
        if self.step_size is not None:
            object.__setattr__(self, "step_size", parse_amount("step_size", self.step_size))

    def make_search(self, evaluator: AttackEvaluator) -> Search:
        from evo_attack.whitebox.sign_steps import ProjectedGradient

        return ProjectedGradient(evaluator, self.steps, self.restarts, self.step_size)


@dataclass(frozen=True)
class APGD(Method):
    """The strongest gradient attack, with no step size to tune (Croce and Hein).

    One run follows the cross-entropy, and one more aims at each of the nine nearest classes.

    Attributes:
        eps: The bound, on the [0, 1] scale. By default 8/255 for `linf` and 0.5 for `l2`.
        norm: How the change is measured.
        steps: The steps of each run. By default the runs share the budget.
        runs: By default 10, or as many as leave each 40 steps.
        shrink: After a success, spend the rest of the steps on fooling with a smaller change.

    Raises:
        InputError: For a setting that is out of range.

    Example:
        >>> print(ea.APGD(2, norm="l2").threat)
        L2 2
    """

    name: ClassVar[str] = "apgd"
    needs_gradients: ClassVar[bool] = True

    eps: Amount | None = None
    norm: Norm = "linf"
    steps: int | None = None
    runs: int | None = None
    shrink: bool = False

    def __post_init__(self) -> None:
        require_choice("norm", self.norm, get_args(Norm))
        if self.eps is None:
            object.__setattr__(self, "eps", 0.5 if self.norm == "l2" else "8/255")
        object.__setattr__(self, "eps", self.threat.eps)
        for name in ("steps", "runs"):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name))

    @property
    def threat(self) -> LinfThreat | L2Threat:
        assert self.eps is not None
        return L2Threat(self.eps) if self.norm == "l2" else LinfThreat(self.eps)

    def make_search(self, evaluator: AttackEvaluator) -> Search:
        from evo_attack.whitebox import apgd, apgd_shrinking

        kind = apgd_shrinking.ShrinkingBall if self.shrink else apgd.AutoProjectedGradient
        return kind(evaluator, self.steps, self.runs)


@dataclass(frozen=True)
class SparsePGD(PixelMethod):
    """Change a few pixels, for as many steps as the budget allows.

    Attributes:
        pixels: How many pixels may change.
        shrink: After a success, spend the rest of the budget on fooling with fewer pixels.

    Raises:
        InputError: For a setting that is out of range.

    Example:
        >>> print(ea.SparsePGD(1).threat)
        1 pixel
    """

    name: ClassVar[str] = "sparse-pgd"
    needs_gradients: ClassVar[bool] = True

    shrink: bool = False

    def make_search(self, evaluator: AttackEvaluator) -> Search:
        from evo_attack.whitebox.sparse_pgd import SparseGradient
        from evo_attack.whitebox.sparse_shrinking import FewestPixels

        return (FewestPixels if self.shrink and self.pixels > 1 else SparseGradient)(evaluator)


@dataclass(frozen=True)
class LBFGS(L2Method):
    """The smallest change that fools, by L-BFGS-B (Szegedy et al.).

    Attributes:
        eps: The greatest Euclidean length of the change, on the [0, 1] scale. By default any.

    Raises:
        InputError: For a setting that is out of range.

    Example:
        >>> print(ea.LBFGS().threat)
        least L2
    """

    name: ClassVar[str] = "lbfgs"
    needs_gradients: ClassVar[bool] = True

    def make_search(self, evaluator: AttackEvaluator) -> Search:
        from evo_attack.whitebox.lbfgs import BoxConstrained

        return BoxConstrained(evaluator)


@dataclass(frozen=True)
class UniversalPatch(Method):
    """One round, printable patch for all images (Brown et al.).

    It is trained on the first, third, fifth... image and judged on the others.

    Attributes:
        area: The share of an image that the patch covers.
        steps: The training steps.
        images_per_step: How many images each step pastes the patch on.

    Raises:
        InputError: For a setting that is out of range.

    Example:
        >>> print(ea.UniversalPatch(0.05).threat)
        a universal patch on 5% of the image
    """

    name: ClassVar[str] = "universal-patch"
    needs_gradients: ClassVar[bool] = True

    area: float = 0.1
    steps: int = 1000
    images_per_step: int = 8

    def __post_init__(self) -> None:
        UniversalPatchThreat(self.area)
        require_integer("steps", self.steps)
        require_integer("images_per_step", self.images_per_step)

    @property
    def threat(self) -> UniversalPatchThreat:
        return UniversalPatchThreat(self.area)

    def make_search(self, evaluator: AttackEvaluator, **trained: Any) -> Search:
        from evo_attack.whitebox.universal_patch import PatchTrial

        return PatchTrial(evaluator, **trained)
