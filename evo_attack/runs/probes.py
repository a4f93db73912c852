"""Images saved with the model's answers to them, by which a run later knows its model."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from evo_attack.runs.checkpoints import Checkpoint
from evo_attack.runs.folder import WITNESS, RunFolder

MOST_PROBES = 8
"""Of each kind."""
NEAREST, SUCCESSES, LATEST = (f"{WITNESS}-{kind}" for kind in ("nearest", "successes", "latest"))


class Probes(NamedTuple):
    images: Tensor
    outputs: Tensor

    @classmethod
    def of(cls, images: Tensor, outputs: Tensor) -> Self:
        return cls(*(part[:MOST_PROBES].to("cpu", copy=True) for part in (images, outputs)))

    def after(self, earlier: "Probes | None") -> "Probes":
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
