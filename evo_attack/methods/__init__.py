"""The settings of each method. Nothing here imports torch, so that `--help` is instant."""

from evo_attack.methods.query_only import Pixel
from evo_attack.methods.threats import Method
from evo_attack.methods.training import Training
from evo_attack.methods.with_gradients import FGSM, LBFGS, PGD, SparsePGD, UniversalPatch

METHODS: tuple[type[Method], ...] = (Pixel, FGSM, PGD, SparsePGD, LBFGS, UniversalPatch)

__all__ = [
    "FGSM",
    "LBFGS",
    "METHODS",
    "PGD",
    "Method",
    "Pixel",
    "SparsePGD",
    "Training",
    "UniversalPatch",
]
