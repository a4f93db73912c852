"""The settings of each method. Only making a search imports torch, so `--help` is instant."""

from evo_attack.methods.base import Method
from evo_attack.methods.query_only import L2, Linf, Patch, Pixel
from evo_attack.methods.with_gradients import APGD, FGSM, LBFGS, PGD, SparsePGD, UniversalPatch

METHODS: tuple[type[Method], ...] = (
    Pixel,
    Linf,
    L2,
    Patch,
    FGSM,
    PGD,
    APGD,
    SparsePGD,
    LBFGS,
    UniversalPatch,
)
