"""Images saved with the model's answers, and asked again before any of a run's results is used.

No checksum shows that a server was redeployed, but its answers do. Two models may agree on every
clean image, so most probes are successes and near misses: those lie at one model's boundary.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from evo_attack.data.image_format import shape_of
from evo_attack.data.pictures import read_picture
from evo_attack.errors import QueriesExhausted
from evo_attack.models.model import Model
from evo_attack.models.session import Session
from evo_attack.oracle.answers import OutputKind, unit_of
from evo_attack.oracle.counting import Oracle
from evo_attack.oracle.statistics import QueryStats, Recorder
from evo_attack.randomness import private_global_generators
from evo_attack.settings import EngineSettings
from evo_attack.storage.checkpoints import Checkpoint
from evo_attack.storage.folder import CHECKPOINTS, PROBES, AnotherRun, RunFolder
from evo_attack.storage.identity import has_known_weights

MOST_PROBES = 8
"""Of each kind."""
NEAREST, SUCCESSES, LATEST = (f"{PROBES}-{kind}" for kind in ("nearest", "successes", "latest"))


class Probes(NamedTuple):
    images: Tensor
    outputs: Tensor

    @classmethod
    def of(cls, images: Tensor, outputs: Tensor) -> Self:
        return cls(*(part[:MOST_PROBES].to("cpu", copy=True) for part in (images, outputs)))

    def after(self, earlier: Probes | None) -> Probes:
        """Half of the room goes to these, so that later units have their say."""
        if earlier is None:
            return self
        room = max(MOST_PROBES // 2, MOST_PROBES - len(self.images))
        return Probes.of(*(torch.cat([a[:room], b]) for a, b in zip(earlier, self, strict=True)))


def save_probes(folder: RunFolder | None, name: str, probes: Probes, **values: object) -> None:
    Checkpoint(folder, name).save({"image": probes.images, "outputs": probes.outputs}, values)


def load_probes(folder: RunFolder | None, name: str) -> tuple[Probes | None, dict]:
    tensors, values = Checkpoint(folder, name).load() or ({}, {})
    return Probes(tensors["image"], tensors["outputs"]) if tensors else None, values


CAUSE = "checking the model on resuming"
NOISE_ALLOWANCE = 4
"""How many times further a random model's answers may lie from the saved ones than from its own."""
MOST_ROUNDS = 4
"""One round may show little noise by chance."""


@dataclass(frozen=True, repr=False)
class ResumeProbe:
    """`steady`: the run found that its model's answers repeat. `room`: the queries allowed."""

    probes: list[Probes]
    steady: bool
    room: int | None
    reads_classes: bool

    def answers_alike(self, session: Session, recorder: Recorder) -> bool | None:
        """None if there is no room to tell."""
        shape = shape_of(self.probes[0].images)
        oracle = Oracle(
            session,
            shape,
            EngineSettings(),
            max_queries=self.room,
            recorder=recorder,
            reads_classes=self.reads_classes,
        )
        oracle.open(1, 0)
        parts = [probes.images for probes in self.probes]
        if any(part.is_floating_point() for part in parts):  # as some gradient methods send
            parts = [part if part.is_floating_point() else part / 255 for part in parts]
        images = torch.cat(parts)[: max(oracle.left_in_run, 0)].to(oracle.device)
        if len(images) == 0:
            return None
        saved = torch.cat([probes.outputs for probes in self.probes])[: len(images)]
        unit = unit_of(saved)
        try:
            with private_global_generators():
                fresh = oracle.outputs(images).cpu()
                if fresh.shape != saved.shape:
                    return False
                same = bool((oracle.discrepancy(saved, fresh, unit) <= oracle.rounding).all())
                return same or (
                    not self.steady and _within_noise(oracle, images, saved, fresh, unit)
                )
        except QueriesExhausted:
            return None if oracle.answered == 0 else False


def check_same_model(
    call: Callable[..., Any],
    model: Model,
    folder: RunFolder | None,
    room: int | None,
    reads_classes: bool = True,
) -> QueryStats:
    """The cost of all such checks so far. `room` is what `max_queries` has left beside them.

    `call` is an executor's, so that the model is asked where it runs.
    """
    first, values = load_probes(folder, PROBES)
    if folder and first is None and any(folder.file(CHECKPOINTS).glob("*.safetensors")):
        raise folder.lost_checkpoint()
    if folder is None or first is None:
        return QueryStats()
    spent, recorder = values.get("spent", 0), Recorder()
    if folder.within and folder.within.knows_model:
        return QueryStats.of_overhead(CAUSE, spent)
    (nearest, found), (successes, _) = (load_probes(folder, name) for name in (NEAREST, SUCCESSES))
    latest = None if nearest and folder.finished else load_probes(folder, LATEST)[0]
    kept = [probes for probes in (nearest, successes, latest) if probes]
    probes = [*(kept or _from_the_table(folder, first)), first]
    probe = ResumeProbe(
        probes, found.get("steady", False), None if room is None else room - spent, reads_classes
    )
    try:
        same = call(probe.answers_alike, recorder)
    finally:
        spent += recorder.sent
        save_probes(folder, PROBES, first, spent=spent)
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
    return QueryStats.of_overhead(CAUSE, spent)


def _from_the_table(folder: RunFolder, first: Probes) -> list[Probes]:
    """Format 1 saved one clean image, which says little if its answer is only a label."""
    kind = OutputKind("auto")
    kind.observe(first.outputs)
    if not (kind.read(first.outputs).are_labels and folder.file("results.csv").exists()):
        return []
    rows = [row for row in folder.rows() if row.get("adversarial")][:MOST_PROBES]
    if not rows or first.outputs.shape[1] == 1:
        return []
    images = torch.stack([read_picture(folder.file(row["adversarial"])) for row in rows])
    classes = torch.tensor([[int(row["predicted"])] for row in rows])
    return [Probes(images, (classes == torch.arange(first.outputs.shape[1])).float())]


def _within_noise(
    oracle: Oracle, images: Tensor, saved: Tensor, fresh: Tensor, unit: float
) -> bool:
    """Whether the model disagrees with itself about as much as with the saved answers."""
    copies = math.ceil(MOST_PROBES / len(images))
    images, saved, fresh = (torch.cat([part] * copies) for part in (images, saved, fresh))
    for _ in range(MOST_ROUNDS):
        earlier, fresh = fresh, oracle.outputs(images, alone=True).cpu()
        change, noise = (
            oracle.discrepancy(other, fresh, unit).norm() for other in (saved, earlier)
        )
        if change <= NOISE_ALLOWANCE * noise:
            return True
    return False
