"""Evolutionary black-box attacks that show how an image classifier fails."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from evo_attack.errors import EvoAttackError, EvoAttackWarning, InputError, ModelError
from evo_attack.fooling.encodings import CPPN, Direct
from evo_attack.methods.query_only import L2, Linf, Patch, Pixel
from evo_attack.methods.suites import Threats
from evo_attack.methods.with_gradients import FGSM, LBFGS, PGD, SparsePGD, UniversalPatch
from evo_attack.whitebox.training_settings import Training

if TYPE_CHECKING:
    from evo_attack.api import (
        attack,
        check,
        compare,
        fool,
        fool_many,
        load_images,
        replay,
        train,
        write_report,
    )
    from evo_attack.models.loading import load_model
    from evo_attack.models.model import Model
    from evo_attack.results.attack import Result, Status
    from evo_attack.results.fooling import Fooled

# These import torch, so each is fetched when it is first used.
_HOMES = {
    "Fooled": "results.fooling",
    "check": "api",
    "compare": "api",
    "fool": "api",
    "fool_many": "api",
    "write_report": "api",
    "train": "api",
    "replay": "api",
    "Model": "models.model",
    "Result": "results.attack",
    "Status": "results.attack",
    "attack": "api",
    "load_images": "api",
    "load_model": "models.loading",
}

__all__ = [
    "CPPN",
    "FGSM",
    "L2",
    "LBFGS",
    "PGD",
    "Direct",
    "EvoAttackError",
    "EvoAttackWarning",
    "Fooled",
    "InputError",
    "Linf",
    "Model",
    "ModelError",
    "Patch",
    "Pixel",
    "Result",
    "SparsePGD",
    "Status",
    "Threats",
    "Training",
    "UniversalPatch",
    "attack",
    "check",
    "compare",
    "fool",
    "fool_many",
    "load_images",
    "load_model",
    "replay",
    "train",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("evo-attack")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
