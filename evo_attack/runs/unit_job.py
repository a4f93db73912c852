"""A work unit as a job: all that goes to where it runs, and all that comes back."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from evo_attack.classes import require_known
from evo_attack.errors import InputError
from evo_attack.evolve.referee import Referee
from evo_attack.image_format import shape_of
from evo_attack.oracle import Oracle
from evo_attack.randomness import derived_seed, private_global_generators
from evo_attack.results import NONE
from evo_attack.runs import notes
from evo_attack.runs.executors import Bench
from evo_attack.runs.unit import Finished, Plan, Unit
from evo_attack.tally import Tally


@dataclass(frozen=True)
class Accuracy:
    """Of the labelled images so far, and the warning if that has looked like chance."""

    correct: int = 0
    answered: int = 0
    warning: str | None = None


@dataclass(frozen=True)
class UnitTask:
    """`earlier` and `accuracy` are what the units before have shown about the model."""

    plan: Plan
    number: int
    images: Tensor = field(repr=False)
    labels: Tensor | None = field(repr=False)
    highest_label: Tensor | None
    max_queries: int | None
    earlier: Tally
    accuracy: Accuracy


@dataclass(frozen=True)
class UnitOutcome:
    finished: list[Finished]
    tally: Tally
    accuracy: Accuracy


def attack_unit(bench: Bench, task: UnitTask) -> UnitOutcome:
    plan, seed = task.plan, task.plan.settings.seed
    shape = shape_of(task.images)
    oracle = Oracle(
        bench.session,
        shape,
        plan.engine,
        access=plan.settings.access,
        max_queries=task.max_queries,
        recorder=bench.recorder,
        earlier=task.earlier.without_counts(),
    )
    generator = torch.Generator(oracle.device).manual_seed(derived_seed(seed, task.number))
    reading, parts = oracle.reading.kind, list[Finished]()

    def report(referee: Referee) -> None:
        if bench.report:
            searches = len(task.images) * plan.targets.per_image_searches(oracle.classes)
            ahead = int(oracle.remaining(referee.active).sum()) / oracle.budget
            done = sum(len(part.rows) for part in parts) + len(referee.fooled) - ahead
            bench.report(done / searches, int(referee.fooled.sum()))

    with private_global_generators(derived_seed(seed, task.number, 1)):
        unit = Unit(plan, oracle, task.number * plan.unit_size, task.images, task.labels)
        if oracle.columns:
            require_known(task.highest_label, oracle.classes, "The labels")
        accuracy = _watched(task.accuracy, unit, bench)
        for finished in unit.attack(generator, report):
            parts.append(finished)
            if finished.failure:
                bench.recorder.flush()
                break
    if task.earlier.columns == 1 and oracle.reading.kind != reading:
        raise InputError(
            "The model's one output looked like a probability, and then left [0, 1]. "
            "Say that it is a logit: outputs='logits' or --outputs logits."
        )
    return UnitOutcome(parts, oracle.tally(), accuracy)


def _watched(before: Accuracy, unit: Unit, bench: Bench) -> Accuracy:
    if unit.given_labels is None or before.warning:
        return before
    correct = before.correct + int((unit.predicted == unit.given_labels).sum())
    answered = before.answered + int((unit.predicted != NONE).sum())
    if warning := notes.near_chance(correct, answered, unit.oracle.classes):
        bench.warn(warning)
    return Accuracy(correct, answered, warning)
