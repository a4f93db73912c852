"""Evolutionary black-box attacks that show how an image classifier fails."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from evo_attack.errors import EvoAttackError, EvoAttackWarning, InputError, ModelError, Unsupported
from evo_attack.fooling.encodings import CPPN, Direct, Encoding, GradientAscent, Shapes
from evo_attack.methods.base import Method
from evo_attack.methods.query_only import L2, Linf, Patch, Pixel
from evo_attack.methods.suites import Threats
from evo_attack.methods.with_gradients import APGD, FGSM, LBFGS, PGD, SparsePGD, UniversalPatch
from evo_attack.threats import L2Threat, LinfThreat, PatchThreat, PixelThreat, Threat
from evo_attack.whitebox.training_settings import Training

if TYPE_CHECKING:
    from evo_attack.api.attacking import attack, attack_many
    from evo_attack.api.folders import load_result, replay, write_report
    from evo_attack.api.fooling import fool, fool_many
    from evo_attack.api.inputs import load_images
    from evo_attack.api.judging import audit, before_and_after, check, compare
    from evo_attack.api.training import train
    from evo_attack.criteria import (
        Criterion,
        Goal,
        LabelCrosses,
        OutOfTopK,
        TargetClass,
        WrongClass,
    )
    from evo_attack.evolve.attack_evaluator import AttackEvaluator
    from evo_attack.evolve.deap_adapters import deap_operator
    from evo_attack.evolve.search import Search
    from evo_attack.models.loading import load_model
    from evo_attack.models.model import Model
    from evo_attack.results.attack import Result, Status
    from evo_attack.results.audit import Audit
    from evo_attack.results.base import BaseResult, Note
    from evo_attack.results.before_after import BeforeAfter
    from evo_attack.results.check import Checked
    from evo_attack.results.comparison import Comparison
    from evo_attack.results.fooling import Fooled
    from evo_attack.results.replay import Replayed
    from evo_attack.results.training import Trained
    from evo_attack.whitebox.external import ExternalSearch
    from evo_attack.whitebox.gradients import GradientSearch

# These import torch, so each is fetched when it is first used.
_HOMES = {
    "api.attacking": "attack attack_many",
    "api.folders": "load_result replay write_report",
    "api.fooling": "fool fool_many",
    "api.inputs": "load_images",
    "api.judging": "audit before_and_after check compare",
    "api.training": "train",
    "criteria": "Criterion Goal LabelCrosses OutOfTopK TargetClass WrongClass",
    "evolve.attack_evaluator": "AttackEvaluator",
    "evolve.deap_adapters": "deap_operator",
    "evolve.search": "Search",
    "models.loading": "load_model",
    "models.model": "Model",
    "results.attack": "Result Status",
    "results.audit": "Audit",
    "results.before_after": "BeforeAfter",
    "results.base": "BaseResult Note",
    "results.check": "Checked",
    "results.comparison": "Comparison",
    "results.fooling": "Fooled",
    "results.replay": "Replayed",
    "results.training": "Trained",
    "whitebox.external": "ExternalSearch",
    "whitebox.gradients": "GradientSearch",
}

__all__ = [
    "APGD",
    "CPPN",
    "FGSM",
    "L2",
    "LBFGS",
    "PGD",
    "AttackEvaluator",
    "Audit",
    "BaseResult",
    "BeforeAfter",
    "Checked",
    "Comparison",
    "Criterion",
    "Direct",
    "Encoding",
    "EvoAttackError",
    "EvoAttackWarning",
    "ExternalSearch",
    "Fooled",
    "Goal",
    "GradientAscent",
    "GradientSearch",
    "InputError",
    "L2Threat",
    "LabelCrosses",
    "Linf",
    "LinfThreat",
    "Method",
    "Model",
    "ModelError",
    "Note",
    "OutOfTopK",
    "Patch",
    "PatchThreat",
    "Pixel",
    "PixelThreat",
    "Replayed",
    "Result",
    "Search",
    "Shapes",
    "SparsePGD",
    "Status",
    "TargetClass",
    "Threat",
    "Threats",
    "Trained",
    "Training",
    "UniversalPatch",
    "Unsupported",
    "WrongClass",
    "attack",
    "attack_many",
    "audit",
    "before_and_after",
    "check",
    "compare",
    "deap_operator",
    "fool",
    "fool_many",
    "load_images",
    "load_model",
    "load_result",
    "replay",
    "train",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("evo-attack")
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
