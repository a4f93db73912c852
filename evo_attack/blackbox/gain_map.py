"""What a guided search believes about each (corner colour, position) gene of each image."""

import math

import torch
from torch import Generator, Tensor

from evo_attack.blackbox.painting import corner_colours
from evo_attack.evolve.operators import gumbel
from evo_attack.evolve.search import PerSearch

GAIN_WEIGHT = 2.0
SENSITIVITY_WEIGHT = 2.0
# Pixels at 32x32. Both grow with the root of the side.
GAIN_REACH = 1.3
SENSITIVITY_REACH = 5.0
COLOUR_DECAY = 1.5
"""Per channel in which two corners differ."""
DOUBT = 0.2
"""The weight, in answers, of the belief that a gene gains nothing."""


def off_centre(height: int, width: int, device: torch.device) -> Tensor:
    """(H * W,) squared distances from the centre: 1 at the middle of an edge, 2 in a corner."""
    rows, columns = (torch.linspace(-1, 1, side, device=device) ** 2 for side in (height, width))
    return (rows[:, None] + columns).flatten()


def _gaussian(side: int, reach: float, device: torch.device) -> Tensor:
    steps = torch.arange(side, device=device)
    exponents = ((steps[:, None] - steps) / reach) ** 2 / 2
    # Far tails would become denormal numbers, on which CPUs are very slow.
    return (-exponents).exp().where(exponents < 12, 0)


class GainMap(PerSearch):
    """A prior over genes, plus kernel-weighted means of the gains seen so far.

    A gene is `corner * H * W + position`. The kernels are separable, so one batched matrix
    product spreads a whole generation's answers.
    """

    per_search = ("prior", "gain", "weight", "sensitivity", "coverage", "squares", "answers")

    def __init__(self, images: Tensor, generator: Generator) -> None:
        count, channels, self.height, self.width = images.shape
        self.generator, self.positions, device = generator, self.height * self.width, images.device
        corners = corner_colours(channels, device) / 255
        pixels = images.flatten(2) / 255
        squared = corners @ (1 - pixels) ** 2 + (1 - corners) @ pixels**2
        # Minus infinity for a pixel's own colour, which is no change.
        self.prior = squared.log_().div_(2)
        self.gain, self.weight = torch.zeros_like(self.prior), torch.full_like(self.prior, DOUBT)
        self.sensitivity = torch.zeros(count, self.height, self.width, device=device)
        self.coverage = torch.zeros_like(self.sensitivity)
        self.squares, self.answers = torch.zeros(2, count, device=device)

        scale = math.sqrt(math.sqrt(self.positions) / 32)
        sides = (self.height, self.width)
        self._near = [_gaussian(side, GAIN_REACH * scale, device) for side in sides]
        self._wide = [_gaussian(side, SENSITIVITY_REACH * scale, device) for side in sides]
        self._similar = (-COLOUR_DECAY * (corners[:, None] - corners).abs().sum(2)).exp()

    @property
    def typical_gain(self) -> Tensor:
        """(searches,) the root mean square of the gains; never zero."""
        return (self.squares / self.answers.clamp(min=1e-6)).sqrt().clamp(min=1e-12)

    def draw(
        self, count: int, position_bias: Tensor, contrast: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """(searches, count) genes at different positions, and whether each may still be tried."""
        typical = self.typical_gain[:, None, None]
        # One sheet of noise serves all images: drawing it is dearer than all the rest.
        noise = temperature * gumbel(self.generator, *self.prior.shape[1:])
        scores = torch.div(self.gain, self.weight).mul_(GAIN_WEIGHT / typical)
        scores.addcmul_(self.prior, contrast[:, None, None]).add_(noise)
        sensitivity = (self.sensitivity / typical + DOUBT) / (self.coverage + DOUBT)
        by_position = scores.amax(1).add_(sensitivity.flatten(1).log_(), alpha=SENSITIVITY_WEIGHT)
        best, positions = by_position.add_(position_bias).topk(count)
        corners = scores.gather(2, positions[:, None].expand(-1, scores.shape[1], -1)).argmax(1)
        return corners * self.positions + positions, best > -torch.inf

    def learn(self, genes: Tensor, gains: Tensor, weights: Tensor, fade: float = 1.0) -> None:
        """Take in the (searches, count) gains of genes, after multiplying the past by `fade`."""
        corners, positions = genes // self.positions, genes % self.positions
        rows, columns = positions // self.width, positions % self.width
        gains = gains.where(weights > 0, 0)
        weighted = (gains * weights)[:, :, None]

        down = (self._similar[corners][..., None] * self._near[0][rows][:, :, None]).flatten(2).mT
        across = self._near[1][columns]
        sheets = (len(genes), -1, self.width)
        self.gain.view(sheets).baddbmm_(down, across * weighted, beta=fade)
        self.weight.view(sheets).baddbmm_(down, across * weights[:, :, None], beta=fade)
        if fade < 1:
            self.weight += DOUBT * (1 - fade)

        down, across = self._wide[0][rows].mT, self._wide[1][columns]
        self.sensitivity.baddbmm_(down, across * weighted.abs(), beta=fade)
        self.coverage.baddbmm_(down, across * weights[:, :, None], beta=fade)
        self.squares = fade * self.squares + (weights * gains**2).sum(1)
        self.answers = fade * self.answers + weights.sum(1)

    def forbid(self, genes: Tensor) -> None:
        self.prior.flatten(1).scatter_(1, genes, -torch.inf)

    def discourage(self, genes: Tensor, penalty: float) -> None:
        """Lower these genes' scores by `penalty`, in a way that fades with the gains."""
        gain = self.gain.flatten(1)
        step = self.weight.flatten(1).gather(1, genes) * self.typical_gain[:, None]
        gain.scatter_(1, genes, gain.gather(1, genes) - step * (penalty / GAIN_WEIGHT))
