"""The robust accuracy that a comparison would give, from its two decisive searches alone."""

import warnings
from typing import Any

from evo_attack.criteria import WrongClass
from evo_attack.data.source import ImageSource
from evo_attack.errors import EvoAttackWarning
from evo_attack.executors.progress import OnProgress
from evo_attack.methods import APGD, Linf
from evo_attack.methods.suites import LAST_BUDGET_FACTOR, Entry, Suite
from evo_attack.models.model import Model
from evo_attack.results.formatting import wilson_interval
from evo_attack.settings import AttackSettings, EngineSettings
from evo_attack.tasks.class_learning import Subject
from evo_attack.tasks.compare import CompareRun
from evo_attack.threats import Amount

PASSES_PER_IMAGE = 2000
"""About what an image that holds out costs, in passes there and back."""


def robust_accuracy(
    model: Model,
    source: ImageSource,
    eps: Amount,
    seed: int,
    device: str | None,
    progress: OnProgress | None,
) -> dict[str, Any]:
    """Under APGD, and then a last search by queries. Only conclusive searches count."""
    settings = AttackSettings(seed=seed)
    last_budget = LAST_BUDGET_FACTOR * settings.budget
    suite = Suite([Entry(APGD(eps))], [Entry(Linf(eps), last=True)], last_budget)
    engine = EngineSettings(device=device)
    run = CompareRun(
        [Subject(model, lambda _: source, engine)],
        suite,
        WrongClass(),
        None,
        settings,
        engine,
        progress,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", EvoAttackWarning)  # an untrained network is near chance
        (case,) = run.run({}).summary()["worst_case"]
    return {
        **{key: case[key] for key in ("judged", "robust", "robust_accuracy")},
        "robust_interval": wilson_interval(case["robust"], case["judged"]),
        "undecided": case["inconclusive"] + case["errors"],
        "budget": settings.budget,
        "last_budget": last_budget,
    }
