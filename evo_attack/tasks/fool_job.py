"""One fooling run as a job, with snapshots from which it can go on."""

import math
import time
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from deap.tools import Logbook
from torch import Generator, Tensor

import cppn
from evo_attack.data.classes import NONE
from evo_attack.data.image_format import Shape
from evo_attack.errors import InputError, ModelError, QueriesExhausted
from evo_attack.evolve.archive_evaluator import ArchiveEvaluator
from evo_attack.evolve.search import evolve
from evo_attack.evolve.toolbox import Customise
from evo_attack.executors.jobs import JobContext
from evo_attack.fooling.encodings import Canvas, Encoding, GradientAscent
from evo_attack.fooling.map_elites import MapElites, Parts
from evo_attack.oracle.counting import UNLIMITED, Oracle
from evo_attack.oracle.statistics import QueryStats
from evo_attack.randomness import derived_seed, private_global_generators
from evo_attack.results.base import Note
from evo_attack.results.fooling import Fooled
from evo_attack.results.notes import FOOLING_NOTES
from evo_attack.settings import EngineSettings, FoolingLimits
from evo_attack.storage.checkpoints import Checkpoint, State, prefixed, under
from evo_attack.storage.journal import Journal
from evo_attack.whitebox.ascent import Ascent

LEAST_JOURNAL_ROOM = 2**24
RISING = 1.05
_STATISTICS = ("generation", "queries", "median", "least", "most")


@dataclass(frozen=True, repr=False)
class FoolingTask:
    """`goes_on`: whether the `saved` run may go further, as it may if its limits were raised."""

    shape: Shape
    encoding: Encoding
    classes: Tensor | None
    limits: FoolingLimits
    engine: EngineSettings
    customise: Customise | None
    seed: int = 0
    saved: State | None = None
    goes_on: bool = False

    @property
    def needs_gradients(self) -> bool:
        return isinstance(self.encoding, GradientAscent)


def fool_once(task: FoolingTask, context: JobContext) -> tuple[Fooled, QueryStats, State]:
    began, limits, history = time.perf_counter(), task.limits, Logbook()
    earlier = _stats_in(task.saved) if task.saved else QueryStats()
    journal = context.recorder if isinstance(context.recorder, Journal) else None
    if journal:
        journal.start_at(earlier.answered)
    oracle = Oracle(
        context.session, task.shape, task.engine, access=limits.access,
        max_queries=limits.max_queries, recorder=context.recorder, earlier=earlier,
    )  # fmt: skip
    used = asdict(limits) | asdict(task.engine) | {"seed": task.seed, "shape": list(task.shape)}
    used["device"] = str(oracle.device)
    used["classes"] = None if task.classes is None else task.classes.tolist()
    generator = Generator(oracle.device).manual_seed(derived_seed(task.seed, 0))
    evaluator = ArchiveEvaluator(oracle, generator, task.classes, limits)
    search = (Ascent if task.needs_gradients else MapElites)(evaluator, task.encoding)
    checkpoint = Checkpoint(journal.folder if journal else None)
    toolbox = search.make_toolbox(task.customise)
    if task.saved:
        _restore(task.saved, search, history)
        if task.goes_on:
            evaluator.reconsider_limits()

    def after_generation() -> None:
        # Every class's score counts here, so snapshots are what keeps the journal small.
        room = max(LEAST_JOURNAL_ROOM, 2 * len(evaluator.classes) * math.prod(task.shape))
        if journal and (checkpoint.due or journal.bytes_recorded > room) and not journal.pending:
            journal.save_latest_as_probes()
            checkpoint.save(*_snapshot(search, history))
            journal.forget(oracle.answered)
        if context.report:
            finished = len(evaluator.classes) - len(evaluator.unfinished)
            shares = [oracle.answered / oracle.budget, finished / len(evaluator.classes)]
            context.report(
                max(*shares, evaluator.generation / (limits.generations or UNLIMITED)), finished
            )

    try:
        with private_global_generators(derived_seed(task.seed, 0, 1)):
            evolve(search, toolbox, after_generation, history)
    except QueriesExhausted:
        evaluator.cut_off = evaluator.over = True
    if journal:
        journal.save_latest_as_probes()
    if not history:
        raise InputError("max_queries ran out before the first generation was answered.")
    if evaluator.archive.fitness.isinf().all():
        raise ModelError("The model gave NaN or infinite scores for every image.")
    elites, stats = evaluator.archive.genomes, oracle.stats()
    distinct, places = evaluator.archive.distinct(torch.arange(len(elites), device=oracle.device))
    images = toolbox.render(distinct).index_select(0, places).cpu()
    fooled = Fooled(
        classes=evaluator.classes.cpu(),
        images=images,
        confidence=evaluator.confidence.float(),
        predicted=evaluator.predicted.where(evaluator.is_confirmed, NONE).cpu(),
        queries=oracle.answered,
        overhead=stats.overhead,
        history=history,
        genomes=None if isinstance(task.encoding, Canvas) else elites.to("cpu"),
        encoding=task.encoding,
        settings=used | {"batch_size": oracle.batch_size},
        notes=_notes(search, history),
        seconds=time.perf_counter() - began,
        folder=None,
    )
    return fooled, stats, _snapshot(search, history) if journal else ({}, {})


def _snapshot(search: MapElites, history: Logbook) -> State:
    evaluator = search.evaluator
    tensors, values = evaluator.state()
    genomes = evaluator.archive.genomes
    parts = {"genomes": {"images": genomes} if isinstance(genomes, Tensor) else genomes}
    tensors |= _flattened(parts | {"search": search.state()})
    lines = [[line[name] for name in _STATISTICS] for line in history]
    tensors["generator"] = evaluator.generator.get_state()
    tensors["history"] = torch.tensor(lines, dtype=torch.float64, device="cpu")
    values |= {"tally": asdict(evaluator.oracle.stats()), "tiles": getattr(genomes, "tiles", 1)}
    return {name: tensor.cpu() for name, tensor in tensors.items()}, values


def _stats_in(saved: State) -> QueryStats:
    """Format 1 never noted that a model gave more than labels, but its history shows that."""
    stats, confidences = QueryStats(**saved[1]["tally"]), saved[0]["history"][:, 2:]
    between = (confidences > 1e-30) & (confidences < 1)
    return replace(stats, graded=stats.graded or bool(between.any()))


def _restore(saved: State, search: MapElites, history: Logbook) -> None:
    evaluator = search.evaluator
    evaluator.generator.set_state(saved[0]["generator"])
    tensors = {  # format 1 kept its fitness in doubles, which some devices lack
        name: (tensor.float() if tensor.is_floating_point() else tensor).to(evaluator.oracle.device)
        for name, tensor in saved[0].items()
    }
    evaluator.restore(tensors, saved[1])
    parts = _nested(tensors, search.channels, saved[1].get("tiles", 1))
    genomes = parts["genomes"]
    evaluator.archive.genomes = genomes["images"] if isinstance(genomes, dict) else genomes
    search.restore(parts.get("search", {}))
    for generation, queries, *confidences in saved[0]["history"].tolist():
        history.record(
            **dict(zip(_STATISTICS, [int(generation), int(queries), *confidences], strict=True))
        )


def _flattened(parts: Parts) -> dict[str, Tensor]:
    tensors = {}
    for name, part in parts.items():
        if isinstance(part, Tensor):
            tensors[name] = part
        else:
            tensors |= prefixed(name, _flattened(part) if isinstance(part, dict) else part.arrays())
    return tensors


def _nested(tensors: dict[str, Tensor], channels: int, tiles: int) -> Any:
    if "activation" in tensors:
        return cppn.Population(channels, **tensors, tiles=tiles)
    return {
        name: tensors[name] if name in tensors else _nested(under(name, tensors), channels, tiles)
        for name in {path.partition("/")[0] for path in tensors}
    }


def _is_still_rising(history: Logbook, goal: float) -> bool:
    """Whether the median class is short of the goal, and the second half raised its odds."""
    halfway = sum(2 * line["queries"] <= history[-1]["queries"] for line in history[1:])
    earlier, last = history[halfway]["median"], history[-1]["median"]
    return last < goal and last * (1 - earlier) > RISING * earlier * (1 - last)


def _notes(search: MapElites, history: Logbook) -> list[Note]:
    evaluator, oracle = search.evaluator, search.evaluator.oracle
    holding = {
        "invalid": evaluator.saw_invalid,
        "cut_off": evaluator.cut_off,
        "labels_only": not oracle.graded,
        "flat": not evaluator.moved,
        "zero_gradients": search.is_blind,
        "hidden": evaluator.hidden.any(),
        "answers_vary": oracle.varies,
        "still_rising": _is_still_rising(history, evaluator.limits.confidence or 0.99),
    }
    return [Note(FOOLING_NOTES[code], code) for code, holds in holding.items() if holds]
