"""A run's saved probes, asked again before any of its results is used.

No checksum shows that a server was redeployed, but its answers do. Two models may agree on every
clean image, so most probes are successes and near misses: those lie at one model's boundary.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from evo_attack.answers import Reading, discrepancy, unit_of
from evo_attack.data.pictures import read_png
from evo_attack.errors import QueriesExhausted
from evo_attack.image_format import shape_of
from evo_attack.models.model import Model
from evo_attack.oracle import Oracle
from evo_attack.randomness import private_global_generators
from evo_attack.recorder import Recorder
from evo_attack.runs.executors import Bench, Executor, Job
from evo_attack.runs.fingerprints import has_known_weights
from evo_attack.runs.folder import CHECKPOINTS, WITNESS, AnotherRun, RunFolder
from evo_attack.runs.probes import (
    LATEST,
    MOST_PROBES,
    NEAREST,
    SUCCESSES,
    Probes,
    load_probes,
    save_probes,
)
from evo_attack.settings import EngineSettings
from evo_attack.tally import Tally

CAUSE = "checking the model on resuming"
NOISE_ALLOWANCE = 4
"""How many times further a random model's answers may lie from the saved ones than from its own."""
MOST_ROUNDS = 4
"""One round may show little noise by chance."""


class _Check(NamedTuple):
    """`steady`: the run found that its model's answers repeat. `room`: the queries allowed."""

    probes: list[Probes]
    steady: bool
    room: int | None


def check_same_model(
    executor: Executor, model: Model, folder: RunFolder | None, room: int | None
) -> Tally:
    """The cost of all such checks so far. `room` is what `max_queries` has left beside them."""
    first, values = load_probes(folder, WITNESS)
    if folder and first is None and any(folder.file(CHECKPOINTS).glob("*.safetensors")):
        raise folder.lost_checkpoint()
    if folder is None or first is None:
        return Tally()
    spent, recorder = values.get("spent", 0), Recorder()
    (nearest, found), (successes, _) = (load_probes(folder, name) for name in (NEAREST, SUCCESSES))
    latest = None if nearest and folder.finished else load_probes(folder, LATEST)[0]
    kept = [probes for probes in (nearest, successes, latest) if probes]
    probes = [*(kept or _from_the_table(folder, first)), first]
    check = _Check(probes, found.get("steady", False), None if room is None else room - spent)
    try:
        same = executor.start(Job(_answers_alike, check, recorder))()
    finally:
        spent += recorder.sent
        save_probes(folder, WITNESS, first, spent=spent)
    if same is None and not has_known_weights(model):
        raise AnotherRun(
            f"max_queries leaves no room to check that the model is still that of the run in "
            f"{folder.path}. `evo-attack report` shows a finished run without asking the model."
        )
    if same is False:
        raise AnotherRun(
            f"The model has changed since the run in {folder.path} was saved: it gives other "
            "answers to the same images. Choose a new folder."
        )
    return Tally(spent, {CAUSE: spent} if spent else {})


def _from_the_table(folder: RunFolder, first: Probes) -> list[Probes]:
    """Format 1 saved one clean image, which says little if its answer is only a label."""
    reading = Reading("auto")
    reading.observe(first.outputs)
    if not (reading.read(first.outputs).are_labels and folder.file("results.csv").exists()):
        return []
    rows = [row for row in folder.rows() if row.get("adversarial")][:MOST_PROBES]
    if not rows or first.outputs.shape[1] == 1:
        return []
    images = torch.stack([read_png(folder.file(row["adversarial"])) for row in rows])
    classes = torch.tensor([[int(row["predicted"])] for row in rows])
    return [Probes(images, (classes == torch.arange(first.outputs.shape[1])).float())]


def _answers_alike(bench: Bench, check: _Check) -> bool | None:
    """None if there is no room to tell."""
    shape = shape_of(check.probes[0].images)
    oracle = Oracle(
        bench.session, shape, EngineSettings(), max_queries=check.room, recorder=bench.recorder
    )
    oracle.open(1, 0)
    parts = [probes.images for probes in check.probes]
    if any(part.is_floating_point() for part in parts):  # as some gradient methods send
        parts = [part if part.is_floating_point() else part / 255 for part in parts]
    images = torch.cat(parts)[: max(oracle.left_in_run, 0)].to(oracle.device)
    if len(images) == 0:
        return None
    saved = torch.cat([probes.outputs for probes in check.probes])[: len(images)]
    unit = unit_of(saved)
    try:
        with private_global_generators():
            fresh = oracle.outputs(images).cpu()
            if fresh.shape != saved.shape:
                return False
            same = bool((discrepancy(saved, fresh, unit) <= oracle.rounding).all())
            return same or (not check.steady and _within_noise(oracle, images, saved, fresh, unit))
    except QueriesExhausted:
        return None if oracle.answered == 0 else False


def _within_noise(
    oracle: Oracle, images: Tensor, saved: Tensor, fresh: Tensor, unit: float
) -> bool:
    """Whether the model disagrees with itself about as much as with the saved answers."""
    copies = math.ceil(MOST_PROBES / len(images))
    images, saved, fresh = (torch.cat([part] * copies) for part in (images, saved, fresh))
    for _ in range(MOST_ROUNDS):
        earlier, fresh = fresh, oracle.outputs(images, alone=True).cpu()
        change, noise = (discrepancy(other, fresh, unit).norm() for other in (saved, earlier))
        if change <= NOISE_ALLOWANCE * noise:
            return True
    return False
