"""An audit's few fooling images."""

from typing import Any

import torch

from evo_attack.fooling.encodings import ENCODINGS, GradientAscent, Shapes
from evo_attack.results.attack import Result
from evo_attack.results.fooling import Fooled
from evo_attack.settings import EngineSettings, FoolingLimits
from evo_attack.storage.folder import RunFolder, run_folder
from evo_attack.tasks.class_learning import Subject
from evo_attack.tasks.fool import run_fooling
from evo_attack.tasks.fool_job import FoolingTask

FOOLING_PART = "fooling"
SHARE, MOST_QUERIES, FEWEST_QUERIES = 0.05, 20_000, 20
CLASSES, CONFIDENCE = 3, 0.99
QUERIES_TO_EVOLVE = 600
"""For each class. With fewer, gradients do better, or else one class gets them all."""


def fooling_budget(allowance: int) -> int:
    return min(int(SHARE * allowance), MOST_QUERIES)


def fooling_choices(attack: Result, budget: int, has_gradients: bool) -> dict[str, Any] | None:
    """The encoding, and the commonest classes of the attack's images. None if too few queries."""
    if budget < FEWEST_QUERIES:
        return None
    evolves = budget >= CLASSES * QUERIES_TO_EVOLVE or not has_gradients
    classes, counts = attack.labels.clamp(min=0).unique(return_counts=True)
    count = CLASSES if budget >= QUERIES_TO_EVOLVE or not evolves else 1
    return {
        "encoding": (Shapes if evolves else GradientAscent).name,
        "classes": classes[counts.argsort(descending=True, stable=True)[:count]].tolist(),
    }


def make_fooling_images(
    subject: Subject,
    chosen: dict[str, Any],
    limits: FoolingLimits,
    seed: int,
    engine: EngineSettings,
    audit: RunFolder | None,
) -> Fooled:
    classes, encoding = torch.tensor(chosen["classes"], device="cpu"), ENCODINGS[chosen["encoding"]]
    task = FoolingTask(subject.source.shape, encoding(), classes, limits, engine, None)
    with run_folder(audit.path / FOOLING_PART if audit else None, "fooling", audit) as folder:
        return run_fooling(subject.model, task, {seed: folder}, None, is_a_part=True)[0]
