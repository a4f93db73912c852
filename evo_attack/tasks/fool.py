"""Whole fooling runs, one per seed."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from torch import Tensor

from evo_attack.data.classes import require_known
from evo_attack.data.labels import to_indices
from evo_attack.errors import InputError
from evo_attack.evolve.archive_evaluator import check_room
from evo_attack.executors import open_executor
from evo_attack.executors.jobs import Executor
from evo_attack.executors.progress import OnProgress, Progress, announce
from evo_attack.fooling.map_elites import MOST_CHILDREN
from evo_attack.models.model import Model
from evo_attack.oracle.statistics import Recorder
from evo_attack.results.fooling import Fooled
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


def chosen_classes(given: Any, model: Model) -> Tensor | None:
    if given is None:
        return None
    classes = to_indices(given, model.classes, "classes")
    if len(classes) == 0 or len(classes.unique()) < len(classes):
        raise InputError("classes must name at least one class, and none twice.")
    if model.class_names:
        require_known(classes, len(model.class_names), "The chosen classes")
    return classes


def run_fooling(
    model: Model,
    task: FoolingTask,
    folders: Mapping[int, RunFolder | None],
    progress: OnProgress | None,
) -> list[Fooled]:
    """One run for each seed in `folders`. They share `max_queries` equally."""
    limits, results = task.limits, list[Fooled]()
    check_room(len(model.class_names if task.classes is None else task.classes), task.shape)
    if model.remote:
        # At worst, every child is confirmed too.
        per_generation = 2 * (task.encoding.children or MOST_CHILDREN)
        worst = limits.budget or per_generation * (limits.generations or 0)
        announce(model, limits.max_queries, worst * len(folders))
    if limits.max_queries is not None:
        task = replace(task, limits=replace(limits, max_queries=limits.max_queries // len(folders)))
    under_way: deque[Callable[[], Fooled]] = deque()

    def report(recorder: Recorder, share: float, finished: int) -> None:
        if progress:
            progress(
                Progress.of_search((len(results) + share) / len(folders), recorder.sent, finished)
            )

    with open_executor(model, task.engine) as executor:
        for seed, folder in folders.items():
            if len(under_way) >= executor.slots:
                results.append(under_way.popleft()())
            under_way.append(_start(model, replace(task, seed=seed), folder, executor, report))
        while under_way:
            results.append(under_way.popleft()())
    return results


def _start(
    model: Model,
    task: FoolingTask,
    folder: RunFolder | None,
    executor: Executor,
    report: Callable[[Recorder, float, int], None],
) -> Callable[[], Fooled]:
    """Begin or resume one run. The function returned waits for it, and saves it."""
    if folder:
        classes = None if task.classes is None else task.classes.tolist()
        decisive = {
            "seed": task.seed,
            "classes": classes,
            "device": executor.device.type,
            **customise_identity(task.customise),
            **own_code_identity(task.encoding),
        }
        folder.begin(
            model=model_identity(model),
            encoding=task.encoding.describe(),
            settings=asdict(task.limits) | decisive,
            code=code_identity(model),
        )
    saved = Checkpoint(folder).load()
    if folder and folder.finished:
        if saved is None:
            raise folder.lost_checkpoint()
        folder.require_unchanged(folder.record().get("files", {}))
    recorder = recorder_for(folder, "run")
    sent = max(recorder.sent, saved[1]["tally"]["sent"] if saved else 0)
    most = task.limits.max_queries
    checks = check_same_model(executor.call, model, folder, most and most - sent)
    limits = replace(task.limits, max_queries=most and most - checks.sent)
    task = replace(task, limits=limits, saved=saved)
    wait = executor.start(partial(fool_once, task), recorder, partial(report, recorder))

    def finish() -> Fooled:
        fooled, stats, state = wait()
        fooled = replace(fooled, overhead=stats.then(checks).overhead, names=model.classes)
        if folder and folder.finished:
            seconds, notes = folder.record()["summary"]["seconds"], folder.read_back_notes()
            fooled = replace(
                fooled, folder=folder.path, seconds=seconds, notes=fooled.notes + notes
            )
            folder.update(summary=fooled.summary())
        elif folder:
            Checkpoint(folder).save(*state)
            fooled = replace(fooled, folder=folder.path)
            needs_python = bool(task.customise) or not task.encoding.built_in
            folder.update(
                model=model.describe() | stats.about_model(),
                class_names=model.class_names,
                needs_python=needs_python,
            )
            save_fooled(fooled, folder)
        recorder.remove()
        return fooled

    return finish
