"""An audit's few fooling images."""

from collections.abc import Callable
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

FOOLING_PART = "99-fooling"
SHARE, MOST_QUERIES, FEWEST_QUERIES = 0.05, 20_000, 20
CLASSES, CONFIDENCE = 3, 0.99
QUERIES_TO_EVOLVE = 600
"""For each class. With fewer, gradients do better, or else one class gets them all."""


def fooling_budget(allowance: int) -> int:
    return min(int(SHARE * allowance), MOST_QUERIES)


def fooling_images(
    subject: Subject,
    attack: Result,
    plan: dict[str, Any],
    has_gradients: bool,
    budget: float,
    room: int,
    seed: int,
    engine: EngineSettings,
    folder: RunFolder | None,
    save_plan: Callable[[], None],
) -> Fooled | None:
    """Of the commonest classes among the `attack`'s images. `room` is what the cap has left."""
    top_ups, budget = folder.top_ups if folder else 0, int(min(budget, room))
    if "fooling" not in plan:
        if budget < FEWEST_QUERIES or (folder and folder.finished):
            return None
        evolves = budget >= CLASSES * QUERIES_TO_EVOLVE or not has_gradients
        classes, counts = attack.labels.clamp(min=0).unique(return_counts=True)
        count = CLASSES if budget >= QUERIES_TO_EVOLVE or not evolves else 1
        chosen = classes[counts.argsort(descending=True, stable=True)[:count]].tolist()
        encoding = (Shapes if evolves else GradientAscent).name
        plan["fooling"] = {"encoding": encoding, "classes": chosen, "budget": 0, "top_ups": -1}
    own = plan["fooling"]
    if own["top_ups"] < top_ups:
        own.update(budget=max(budget, own["budget"]), top_ups=top_ups)
        save_plan()
    limits = FoolingLimits(own["budget"], None, CONFIDENCE, max(room, 2))
    task = FoolingTask(
        subject.source.shape, ENCODINGS[own["encoding"]](),
        torch.tensor(own["classes"], device="cpu"), limits, engine, None,
    )  # fmt: skip
    with run_folder(folder.path / FOOLING_PART if folder else None, "fooling", folder) as part:
        return run_fooling(subject.model, task, {seed: part}, None, is_a_part=True)[0]
