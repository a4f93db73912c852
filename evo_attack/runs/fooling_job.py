"""One fooling run as a job, with snapshots from which it can go on."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field

import torch
from deap.base import Toolbox
from deap.tools import Logbook
from torch import Generator, Tensor

import cppn
from evo_attack.errors import InputError, ModelError, QueriesExhausted
from evo_attack.evolve.loop import evolve, release
from evo_attack.evolve.repeats import REPEATS, REPEATS_TO_FOOL
from evo_attack.fooling.curator import Curator
from evo_attack.fooling.direct import DirectSearch
from evo_attack.fooling.patterns import PatternSearch
from evo_attack.fooling_results import Fooled
from evo_attack.image_format import Shape
from evo_attack.methods.encodings import Direct, Encoding
from evo_attack.oracle import UNLIMITED, Oracle
from evo_attack.randomness import derived_seed, private_global_generators
from evo_attack.results import NONE
from evo_attack.runs.checkpoints import Checkpoint, State, prefixed, under
from evo_attack.runs.executors import Bench
from evo_attack.runs.journal import Journal
from evo_attack.settings import EngineSettings, FoolingLimits
from evo_attack.tally import Tally

LEAST_JOURNAL_ROOM = 2**24
_STATISTICS = ("generation", "queries", "median", "least", "most")


@dataclass(frozen=True)
class FoolingTask:
    shape: Shape
    encoding: Encoding
    classes: Tensor | None
    limits: FoolingLimits
    engine: EngineSettings
    customise: Callable[[Toolbox], None] | None
    seed: int = 0
    saved: State | None = field(default=None, repr=False)


def fool_once(bench: Bench, task: FoolingTask) -> tuple[Fooled, Tally, State]:
    began, limits, history = time.perf_counter(), task.limits, Logbook()
    earlier = Tally(**task.saved[1]["tally"]) if task.saved else Tally()
    journal = bench.recorder if isinstance(bench.recorder, Journal) else None
    if journal:
        journal.start_at(earlier.answered)
    oracle = Oracle(
        bench.session, task.shape, task.engine, max_queries=limits.max_queries,
        recorder=bench.recorder, earlier=earlier,
    )  # fmt: skip
    used = asdict(limits) | asdict(task.engine) | {"seed": task.seed, "shape": list(task.shape)}
    used.update(batch_size=oracle.batch_size, device=str(oracle.device))
    used["classes"] = None if task.classes is None else task.classes.tolist()
    curator, checkpoint = Curator(oracle, task.classes, limits), Checkpoint(bench.folder)
    generator = Generator(oracle.device).manual_seed(derived_seed(task.seed, 0))
    search = DirectSearch if isinstance(task.encoding, Direct) else PatternSearch
    toolbox = search(task.encoding, curator, generator).toolbox
    if task.customise:
        task.customise(toolbox)
    if task.saved:
        _restore(task.saved, curator, generator, history)

    def after_generation(_: Curator) -> None:
        # Every class's score counts here, so snapshots are what keeps the journal small.
        room = max(LEAST_JOURNAL_ROOM, 2 * len(curator.classes) * math.prod(task.shape))
        if journal and (checkpoint.due or journal.bytes_recorded > room) and not journal.pending:
            journal.save_latest_as_probes()
            checkpoint.save(*_snapshot(curator, generator, history))
            journal.forget(oracle.answered)
        if bench.report:
            finished = len(curator.classes) - len(curator.unfinished)
            shares = [oracle.answered / oracle.budget, finished / len(curator.classes)]
            bench.report(
                max(*shares, curator.generation / (limits.generations or UNLIMITED)), finished
            )

    try:
        with private_global_generators(derived_seed(task.seed, 0, 1)):
            evolve(toolbox, curator, after_generation, history)
    except QueriesExhausted:
        curator.cut_off, curator.running = True, False
    if journal:
        journal.save_latest_as_probes()
    if not history:
        raise InputError("max_queries ran out before the first generation was answered.")
    if curator.archive.fitness.isinf().all():
        raise ModelError("The model gave NaN or infinite scores for every image.")
    elites, tally = curator.archive.genomes, oracle.tally()
    distinct, places = curator.archive.distinct(torch.arange(len(elites), device=oracle.device))
    images = toolbox.render(distinct).index_select(0, places).cpu()
    release(toolbox)
    fooled = Fooled(
        classes=curator.classes.cpu(),
        images=images,
        confidence=curator.confidence.float().cpu(),
        predicted=curator.predicted.where(curator.is_confirmed, NONE).cpu(),
        queries=oracle.answered,
        overhead=tally.overhead,
        history=history,
        genomes=elites.to("cpu") if isinstance(elites, cppn.Population) else None,
        encoding=task.encoding,
        settings=used,
        notes=_notes(curator),
        seconds=time.perf_counter() - began,
        folder=None,
    )
    return fooled, tally, _snapshot(curator, generator, history)


def _snapshot(curator: Curator, generator: Generator, history: Logbook) -> State:
    tensors, values = curator.state()
    genomes = curator.archive.genomes
    arrays = {"images": genomes} if isinstance(genomes, Tensor) else genomes.arrays()
    lines = [[line[name] for name in _STATISTICS] for line in history]
    tensors |= prefixed("genomes", arrays) | {"generator": generator.get_state()}
    tensors["history"] = torch.tensor(lines, dtype=torch.float64, device="cpu")
    values["tally"] = asdict(curator.oracle.tally())
    return {name: tensor.cpu() for name, tensor in tensors.items()}, values


def _restore(saved: State, curator: Curator, generator: Generator, history: Logbook) -> None:
    generator.set_state(saved[0]["generator"])
    tensors = {name: tensor.to(generator.device) for name, tensor in saved[0].items()}
    curator.restore(tensors, saved[1])
    arrays, channels = under("genomes", tensors), curator.oracle.shape[0]
    curator.archive.genomes = (
        arrays["images"] if "images" in arrays else cppn.Population(channels, **arrays)
    )
    for generation, queries, *confidences in saved[0]["history"].tolist():
        history.record(
            **dict(zip(_STATISTICS, [int(generation), int(queries), *confidences], strict=True))
        )


def _notes(curator: Curator) -> list[str]:
    notes = {
        "Some images got NaN or infinite scores, and were discarded.": curator.saw_invalid,
        "max_queries ran out before some images were confirmed as fooling.": curator.cut_off,
        "The model gives only labels, so there is no confidence to reach or to report.": (
            not curator.oracle.graded
        ),
        "The scores never moved, so the search was blind. The model may be constant, or its "
        "answers rounded or reduced to a label.": not curator.moved,
        "The model's answers to the same image vary, as if at random. Each confidence is what "
        f"{REPEATS_TO_FOOL} of {REPEATS} repeats reached, or the lowest if the budget allowed "
        "fewer.": curator.oracle.varies,
    }
    return [note for note, applies in notes.items() if applies]
