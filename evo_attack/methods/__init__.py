"""The settings of each method. Nothing here imports torch, so that `--help` is instant."""

from evo_attack.methods.query_only import L2, Linf, Patch, Pixel
from evo_attack.methods.threats import Method
from evo_attack.methods.training import Training
from evo_attack.methods.with_gradients import FGSM, LBFGS, PGD, SparsePGD, UniversalPatch

METHODS: tuple[type[Method], ...] = (
    Pixel,
    Linf,
    L2,
    Patch,
    FGSM,
    PGD,
    SparsePGD,
    LBFGS,
    UniversalPatch,
)

__all__ = [
    "FGSM",
    "L2",
    "LBFGS",
    "METHODS",
    "PGD",
    "Linf",
    "Method",
    "Patch",
    "Pixel",
    "SparsePGD",
    "Training",
    "UniversalPatch",
]
