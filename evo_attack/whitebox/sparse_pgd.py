"""Gradient steps, projected onto k pixels in corner colours.

A full-range change to one pixel is far from linear, so the gradient only proposes: a step is
kept if the model's answer improves. That fools many more images than following a relaxed mask.
"""

import torch
from torch import Generator, Tensor

from evo_attack.evolve.operators import gumbel, normal
from evo_attack.evolve.painting import paint
from evo_attack.evolve.referee import Referee
from evo_attack.methods import SparsePGD
from evo_attack.whitebox.gradients import GradientSearch

MOMENTUM = 0.85
CONTRAST_WEIGHT = 1.0
TEMPERATURE = 0.3
REVISIT_PENALTY, REVISIT_FADE = 0.5, 0.97
PATIENCE = 30
"""Steps without progress before a restart, per pixel."""


class SparseGradient(GradientSearch):
    """Each step swaps the weakest of the kept pixels for those that the gradient favours.

    Attributes:
        values: (searches, k) what each of the kept pixels seems to be worth.
        fitness: Of the kept pixels; minus infinity for a search that is to start afresh.
    """

    per_search = (
        "originals",
        "positions",
        "colours",
        "values",
        "fitness",
        "stalled",
        "momentum",
        "visits",
    )

    def __init__(self, method: SparsePGD, referee: Referee, generator: Generator) -> None:
        super().__init__(method, referee, generator)
        self.pixels, self.swaps, self.started = method.pixels, max(1, method.pixels // 10), False
        self.momentum = torch.zeros_like(self.originals.flatten(2))
        self.visits = torch.zeros_like(self.momentum[:, 0])
        self.colours = torch.zeros_like(self.momentum[:, :, : self.pixels])
        self.values = torch.zeros_like(self.colours[:, 0])
        self.positions = self.values.long()
        self.stalled = torch.zeros_like(self.values[:, 0])
        self.fitness = self.stalled - torch.inf

    def generate(self) -> Tensor:
        if not self.started:
            return self.originals[:, None]
        corners, promise = self._best_corners()
        best = promise.topk(self.pixels).indices
        luck = (
            normal(self.generator, *self.values.shape) * self.values.abs().mean(1, keepdim=True) / 2
        )
        worth = (self.values + luck).masked_fill(self.positions == best[:, :1], -torch.inf)
        slots = worth.topk(self.swaps, largest=False).indices
        afresh = self.fitness.isinf()[:, None]
        self.swapped = torch.zeros_like(best, dtype=torch.bool).scatter_(1, slots, True) | afresh
        positions = best.where(afresh, self.positions.scatter(1, slots, best[:, : self.swaps]))
        colours = corners.gather(2, positions[:, None].expand_as(self.colours))
        self.tried = positions, colours.where(self.swapped[:, None], self.colours)
        self.visits.mul_(REVISIT_FADE).scatter_add_(1, positions, self.swapped.float())
        return paint(self.originals.clone(), positions, self.tried[1].mT)[:, None]

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        self.momentum.lerp_(_unit_rms(self.gradient.flatten(2), (1, 2)), 1 - MOMENTUM)
        if not self.started:
            self.started = True
            return
        fitness = fitness[:, 0]
        kept = (fitness >= self.fitness)[:, None]
        change = (fitness - self.fitness).nan_to_num(0, 0, 0)[:, None] / self.swaps
        revalued = (self.values + change).where(kept, self.values.lerp(-change, 0.4))
        self.positions = self.tried[0].where(kept, self.positions)
        self.colours = self.tried[1].where(kept[:, None], self.colours)
        self.stalled = (self.stalled + 1).masked_fill(
            fitness > self.fitness + 0.03 * fitness.abs(), 0
        )
        stuck = self.stalled > PATIENCE * self.pixels
        self.fitness = self.fitness.maximum(fitness).masked_fill(stuck, -torch.inf)
        self.values = revalued.where(self.swapped, self.values).masked_fill(stuck[:, None], 0)

    def _best_corners(self) -> tuple[Tensor, Tensor]:
        """For each position, a (C,) corner colour and the noisy logarithm of its promise."""
        pixels = self.originals.flatten(2)
        noise = normal(self.generator, *pixels.shape[1:]) / 2
        pull = _unit_rms(self.momentum, (1,)) + CONTRAST_WEIGHT * (1 - 2 * pixels) + noise
        corners = (pull > 0).float()
        change = corners - pixels
        gain = (self.momentum * change).sum(1).clamp(min=1e-20).log()
        contrast = change.square().sum(1).clamp(min=1e-6).log()
        luck = TEMPERATURE * gumbel(self.generator, pixels.shape[2])
        return corners, gain + CONTRAST_WEIGHT * contrast - REVISIT_PENALTY * self.visits + luck


def _unit_rms(values: Tensor, axes: tuple[int, ...]) -> Tensor:
    return values / values.square().mean(axes, keepdim=True).sqrt().clamp(min=1e-20)
