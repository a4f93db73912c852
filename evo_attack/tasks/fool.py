"""Whole fooling runs, one per seed."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from evo_attack.data.classes import FOOLING_CLASS, OTHER_CLASS, require_known
from evo_attack.data.jpeg import decoded
from evo_attack.data.labels import to_indices
from evo_attack.errors import InputError, NoGradients, Unsupported
from evo_attack.evolve.archive_evaluator import MOST_IMAGE_BYTES, check_room
from evo_attack.executors import open_executor
from evo_attack.executors.jobs import Executor
from evo_attack.executors.progress import OnProgress, Progress, announce
from evo_attack.fooling.encodings import Direct, Encoding, Shapes
from evo_attack.fooling.map_elites import MOST_CHILDREN
from evo_attack.models.devices import batch_size_for
from evo_attack.models.model import Model
from evo_attack.oracle.statistics import LEARNING, QueryStats, Recorder
from evo_attack.results.fooling import Fooled
from evo_attack.results.notes import about_model
from evo_attack.settings import FoolingLimits
from evo_attack.storage.checkpoints import Checkpoint
from evo_attack.storage.folder import RunFolder
from evo_attack.storage.identity import (
    code_identity,
    customise_identity,
    model_identity,
    own_code_identity,
)
from evo_attack.storage.journal import recorder_for
from evo_attack.storage.probes import check_same_model
from evo_attack.storage.tables import save_fooled
from evo_attack.tasks.fool_job import FoolingTask, fool_once

USUAL_MOST_CLASSES = 1000


def default_encoding(folders: Iterable[RunFolder | None]) -> Encoding:
    """Shapes, unless a folder holds a run of `Direct()`, which was the default of format 1."""
    begun = [folder.record().get("identity", {}).get("encoding") for folder in folders if folder]
    return Direct() if Direct().describe() in begun else Shapes()


def chosen_classes(given: Any, model: Model) -> Tensor | None:
    if given is None:
        has_extra = model.class_names[-1:] in ((FOOLING_CLASS,), (OTHER_CLASS,))
        return torch.arange(len(model.class_names) - 1, device="cpu") if has_extra else None
    classes = to_indices(given, model.classes, "classes")
    if len(classes) == 0 or len(classes.unique()) < len(classes):
        raise InputError("classes must name at least one class, and none twice.")
    if model.class_names:
        require_known(classes, len(model.class_names), "The chosen classes")
    return classes


def most_queries(encoding: Encoding, limits: FoolingLimits) -> int:
    """At worst, every child is confirmed too."""
    return limits.budget or 2 * (encoding.children or MOST_CHILDREN) * (limits.generations or 0)


def run_fooling(
    model: Model,
    task: FoolingTask,
    folders: Mapping[int, RunFolder | None],
    progress: OnProgress | None,
    is_a_part: bool = False,
) -> list[Fooled]:
    """One run for each seed in `folders`. They share `max_queries` equally.

    A part of a larger run leaves it to that to announce its cost, and to count learned classes.
    """
    learning = 0 if is_a_part else model.learning_cost
    limits, results = task.limits, list[Fooled]()
    classes = len(model.class_names if task.classes is None else task.classes)
    check_room(classes, task.shape)
    if task.needs_gradients and not (model.differentiable and limits.access == "scores"):
        raise _lacks_gradients(f"{model.name} gives none, or access hides its scores")
    if model.remote and not is_a_part:
        announce(model, limits.max_queries, most_queries(task.encoding, limits) * len(folders))
    if limits.max_queries is not None:
        each = (limits.max_queries - learning) // len(folders)
        task = replace(task, limits=replace(limits, max_queries=each))
    under_way: deque[Callable[[], Fooled]] = deque()
    shares: dict[Recorder, float] = {}

    def report(recorder: Recorder, share: float, finished: int) -> None:
        shares[recorder] = share
        if progress:
            done = sum(shares.values()) / len(folders)
            progress(Progress.of_search(done, sum(own.sent for own in shares), finished))

    def pooled(device: torch.device) -> int:
        """As many runs as fill a batch twice, since they finish their classes one by one."""
        children = task.encoding.children or task.encoding.usual_children(classes or 10, task.shape)
        filling = 2 * batch_size_for(model, task.shape, device, task.engine) // children
        fitting = MOST_IMAGE_BYTES // (math.prod(task.shape) * (classes or USUAL_MOST_CLASSES))
        return 1 if task.needs_gradients else min(len(folders), filling, fitting)

    with open_executor(model, task.engine, pooled=pooled) as executor:
        for seed, folder in folders.items():
            if len(under_way) >= executor.slots:
                results.append(under_way.popleft()())
            under_way.append(
                _start(model, replace(task, seed=seed), folder, executor, report, learning)
            )
            learning = 0
        while under_way:
            results.append(under_way.popleft()())
    return results


def _lacks_gradients(reason: object) -> Unsupported:
    return Unsupported(
        f"Gradient ascent needs gradients, but {reason}. The encodings shapes, direct and cppn "
        "need only answers."
    )


def _start(
    model: Model,
    task: FoolingTask,
    folder: RunFolder | None,
    executor: Executor,
    report: Callable[[Recorder, float, int], None],
    learning: int,
) -> Callable[[], Fooled]:
    """Begin or resume one run, which counts `learning`. The function returned waits, and saves."""
    if folder:
        classes = None if task.classes is None else task.classes.tolist()
        decisive = {
            "seed": task.seed,
            "classes": classes,
            "device": executor.device.type,
            **customise_identity(task.customise),
            **own_code_identity(task.encoding),
        }
        limits = asdict(task.limits)
        if folder.within:  # the cap is then what a larger run has left
            del limits["max_queries"]
        folder.begin(
            ("budget", "max_queries", "generations", "confidence"),
            model=model_identity(model),
            encoding=task.encoding.describe(),
            settings=limits | decisive,
            code=code_identity(model),
        )
    saved = Checkpoint(folder).load()
    if folder and "summary" in folder.record():
        if saved is None:
            raise folder.lost_checkpoint()
        folder.require_unchanged(folder.record().get("files", {}))
    recorder = recorder_for(folder, "run", answers=not task.needs_gradients)
    sent = max(recorder.sent, saved[1]["tally"]["sent"] if saved else 0)
    most = task.limits.max_queries
    if folder and not folder.within:
        folder.require_room(most, sent)
    checks = check_same_model(executor.call, model, folder, most and most - sent)
    if folder and folder.raised:
        folder.reopen()
    left = replace(task.limits, max_queries=most and most - checks.sent)
    task = replace(task, limits=left, saved=saved, goes_on=bool(folder and not folder.finished))
    wait = executor.start(partial(fool_once, task), recorder, partial(report, recorder))

    def finish() -> Fooled:
        try:
            fooled, stats, state = wait()
        except NoGradients as reason:
            raise _lacks_gradients(reason) from reason
        overhead = stats.then(checks).then(QueryStats.of_overhead(LEARNING, learning)).overhead
        jpegs = model.jpeg.files(fooled.images) if model.jpeg else None
        fooled = replace(
            fooled,
            images=decoded(jpegs) if jpegs else fooled.images,
            overhead=overhead,
            names=model.classes,
            notes=[*fooled.notes, *about_model(model, overhead)],
        )
        if folder and folder.finished:
            fooled = folder.read_back(replace(fooled, folder=folder.path))
        elif folder:
            Checkpoint(folder).save(*state)
            fooled = replace(fooled, folder=folder.path)
            needs_python = bool(task.customise) or not task.encoding.built_in
            folder.update(
                model=model.describe() | stats.about_model(),
                class_names=model.class_names,
                needs_python=needs_python,
            )
            save_fooled(fooled, folder, jpegs)
        recorder.close()
        return fooled

    return finish
