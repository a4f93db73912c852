"""A whole fooling run, and its part of the run folder."""

import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from deap.base import Toolbox
from deap.tools import Logbook
from torch import Tensor

import cppn
from evo_attack.classes import require_known
from evo_attack.data.labels import to_indices
from evo_attack.data.pictures import save_png
from evo_attack.errors import InputError, ModelError, QueriesExhausted
from evo_attack.evolve.loop import evolve
from evo_attack.evolve.referee import REPEATS, REPEATS_TO_FOOL
from evo_attack.fooling.curator import Curator
from evo_attack.fooling.direct import DirectSearch
from evo_attack.fooling.map_elites import MOST_CHILDREN
from evo_attack.fooling.patterns import PatternSearch
from evo_attack.fooling_results import Fooled
from evo_attack.image_format import Shape
from evo_attack.methods.encodings import Direct, Encoding
from evo_attack.models.model import Model
from evo_attack.models.session import open_session
from evo_attack.oracle import Oracle
from evo_attack.randomness import derived_seed, private_global_generators
from evo_attack.runs.folder import RunFolder, file_stem
from evo_attack.runs.progress import OnProgress, Progress, announce
from evo_attack.settings import EngineSettings, FoolingLimits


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
    shape: Shape,
    encoding: Encoding,
    classes: Tensor | None,
    limits: FoolingLimits,
    seed: int,
    engine: EngineSettings,
    folder: RunFolder | None,
    customise: Callable[[Toolbox], None] | None,
    progress: OnProgress | None,
) -> Fooled:
    began = time.perf_counter()
    with (
        open_session(model, engine.device, engine.compile) as session,
        private_global_generators(derived_seed(seed, 0, 1)),
    ):
        oracle = Oracle(session, shape, engine, max_queries=limits.max_queries)
        if model.remote:
            brood = encoding.children or MOST_CHILDREN
            announce(
                model, limits.max_queries, limits.budget or 2 * brood * (limits.generations or 0)
            )
        used = asdict(limits) | asdict(engine) | {"seed": seed, "shape": list(shape)}
        used.update(oracle.describe_engine())
        used["classes"] = None if classes is None else classes.tolist()
        curator = Curator(oracle, classes, limits)
        generator = torch.Generator(oracle.device).manual_seed(derived_seed(seed, 0))
        search = DirectSearch if isinstance(encoding, Direct) else PatternSearch
        toolbox = search(encoding, curator, generator).toolbox
        if customise:
            customise(toolbox)
        history = Logbook()
        try:
            evolve(
                toolbox,
                curator,
                lambda _: progress(_progress(curator)) if progress else None,
                history,
            )
        except QueriesExhausted:
            curator.cut_off = True
    if not history:
        raise InputError("max_queries ran out before the first generation was answered.")
    elites = curator.archive.genomes
    if curator.archive.fitness.isinf().all():
        raise ModelError("The model gave NaN or infinite scores for every image.")
    fooled = Fooled(
        classes=curator.classes.cpu(),
        images=toolbox.render(elites).cpu(),
        confidence=curator.archive.fitness.exp().float().cpu(),
        predicted=curator.predicted.cpu(),
        queries=oracle.answered,
        overhead=dict(oracle.overhead),
        history=history,
        genomes=elites.to("cpu") if isinstance(elites, cppn.Population) else None,
        encoding=encoding,
        settings=used,
        notes=_notes(curator),
        seconds=time.perf_counter() - began,
        folder=folder.path if folder else None,
    )
    if folder:
        _save(fooled, model, folder)
        folder.update(model=oracle.describe_model())
    return fooled


def _progress(curator: Curator) -> Progress:
    limits, queries = curator.limits, curator.oracle.answered
    finished = len(curator.classes) - len(curator.unfinished)
    shares = [queries / curator.oracle.budget, finished / len(curator.classes)]
    shares.append(curator.generation / limits.generations if limits.generations else 0)
    return Progress.of_search(max(shares), queries, finished)


def _notes(curator: Curator) -> list[str]:
    notes = {
        "Some images got NaN or infinite scores, and were discarded.": curator.saw_invalid,
        "max_queries ran out before the images were confirmed.": curator.cut_off,
        "The scores never moved, so the search was blind. The model may be constant, or its "
        "answers rounded or reduced to a label.": not curator.moved,
        "The model's answers to the same image vary, as if at random. Each confidence is what "
        f"{REPEATS_TO_FOOL} of {REPEATS} repeats reached, or the lowest if the budget allowed "
        "fewer.": curator.oracle.varies,
    }
    return [note for note, applies in notes.items() if applies]


def _save(fooled: Fooled, model: Model, folder: RunFolder) -> None:
    rows = []
    for cell, index in enumerate(fooled.classes.tolist()):
        name, predicted = model.classes.name(index), int(fooled.predicted[cell])
        stem = f"{index:04d}" if name == str(index) else f"{index:04d}-{file_stem(name)}"
        image, genome = f"images/{stem}.png", ""
        save_png(fooled.images[cell], folder.new_file(image))
        if fooled.genomes is not None:
            genome = f"genomes/{stem}.json"
            cppn.save(fooled.genomes[cell], folder.new_file(genome))
        rows.append({
            "class": index,
            "class_name": name,
            "fooled": int(fooled.success[cell]),
            "confidence": f"{float(fooled.confidence[cell]):.8g}",
            "predicted": predicted,
            "predicted_name": model.classes.name(predicted),
            "image": image,
            "genome": genome,
        })  # fmt: skip
    folder.write_rows(rows)
    folder.write_rows(fooled.history, "history.csv")
    folder.update(
        encoding=fooled.encoding.describe(),
        settings=fooled.settings,
        summary=fooled.summary(),
    )
