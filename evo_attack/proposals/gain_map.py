"""What a guided search believes about each (corner colour, position) gene of each image."""

import math

import torch
from torch import Generator, Tensor

from evo_attack.evolve.operators import gaussian_kernel, gumbel
from evo_attack.evolve.search import PerSearch
from evo_attack.proposals.painting import corner_colours

# A gene's score is the logarithm of its weight in a draw, times the temperature.
TEMPERATURE = 0.6
FIRST_CONTRAST_WEIGHT, LAST_CONTRAST_WEIGHT = 9.0, 3.0
CENTRE_WEIGHT = 2.5
PRIOR_HALF_LIFE = 60
"""Queries, after which the prior has lost half its weight to the evidence."""
GAIN_WEIGHT = 2.0
SENSITIVITY_WEIGHT = 2.0
REVISIT_PENALTY = 0.7
# Pixels at 32x32. Both grow with the root of the side.
GAIN_REACH, SENSITIVITY_REACH = 1.3, 5.0
COLOUR_DECAY = 1.2
"""Per channel in which two corners differ."""
PSEUDO_COUNT = 0.2
"""The weight, in answers, of the belief that a gene gains nothing."""
LEAST_GAIN = 1e-12


class GainMap(PerSearch):
    """A prior over genes, plus kernel-weighted means of the gains seen so far.

    A gene is `corner * H * W + position`. The kernels are separable, so one batched matrix
    product spreads a whole generation's answers.

    Attributes:
        typical_gain: (searches,) the root mean square of the gains; never zero.
    """

    per_search = (
        "contrast",
        "gain",
        "weight",
        "sensitivity",
        "coverage",
        "visits",
        "squares",
        "answers",
        "typical_gain",
    )

    def __init__(self, images: Tensor, generator: Generator, mask: Tensor | None) -> None:
        count, channels, self.height, self.width = images.shape
        self.generator, self.positions, device = generator, self.height * self.width, images.device
        corners = corner_colours(channels, device) / 255
        pixels = images.flatten(2) / 255
        squared = corners @ (1 - pixels) ** 2 + (1 - corners) @ pixels**2
        # Minus infinity for a pixel's own colour, which is no change.
        self.contrast = squared.log_().div_(2)
        if mask is not None:
            self.contrast.masked_fill_(~mask.flatten(2), -torch.inf)
        self.gain, self.weight = torch.zeros_like(squared), torch.full_like(squared, PSEUDO_COUNT)
        self.sensitivity = torch.zeros(count, self.height, self.width, device=device)
        self.coverage = torch.zeros_like(self.sensitivity)
        self.visits = torch.zeros(count, self.positions, device=device)
        self.squares, self.answers = torch.zeros(2, count, device=device)
        self.typical_gain = self.squares + LEAST_GAIN

        scale = math.sqrt(math.sqrt(self.positions) / 32)
        sides = (self.height, self.width)
        self._near = [gaussian_kernel(side, GAIN_REACH * scale, device) for side in sides]
        self._wide = [gaussian_kernel(side, SENSITIVITY_REACH * scale, device) for side in sides]
        self._similar = (-COLOUR_DECAY * (corners[:, None] - corners).abs().sum(2)).exp()
        down, across = (torch.linspace(-1, 1, side, device=device) ** 2 for side in sides)
        self._off_centre = (down[:, None] + across).flatten()
        on_border = (down[:, None].maximum(across) == 1).flatten()
        self._sweep_order = 50 * self._off_centre.where(on_border, -self._off_centre)

    def draw(
        self,
        count: int,
        queries: int,
        sweeping: Tensor,
        bias: Tensor | float = 0,
        gene_bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """(searches, count) genes at different positions, and whether each may still be tried.

        `bias` is added to the score of each position, and `gene_bias` to that of each gene.
        A search that is `sweeping` gives every position one try in its most contrasting colour:
        the border first, where the prior never looks, and then from the centre outwards.
        """
        prior_weight = 1 / (1 + queries / PRIOR_HALF_LIFE)
        contrast_weight = LAST_CONTRAST_WEIGHT + prior_weight * (
            FIRST_CONTRAST_WEIGHT - LAST_CONTRAST_WEIGHT
        )
        typical = self.typical_gain[:, None, None]
        scores = torch.div(self.gain, self.weight).mul_(GAIN_WEIGHT / typical)
        scores.addcmul_(self.contrast, torch.where(sweeping, 25, contrast_weight)[:, None, None])
        if gene_bias is not None:
            scores += gene_bias
        # One sheet of noise serves all images: drawing it is dearer than all the rest.
        scores.add_(gumbel(self.generator, *scores.shape[1:]), alpha=TEMPERATURE)

        sensitivity = (self.sensitivity / typical + PSEUDO_COUNT) / (self.coverage + PSEUDO_COUNT)
        usual = sensitivity.flatten(1).log_().mul_(SENSITIVITY_WEIGHT).add_(bias)
        usual.sub_(self._off_centre, alpha=CENTRE_WEIGHT * prior_weight).sub_(
            self.visits, alpha=REVISIT_PENALTY
        )
        sweep = self._sweep_order.sub(self.visits, alpha=300)
        best, positions = scores.amax(1).add_(sweep.where(sweeping[:, None], usual)).topk(count)
        corners = scores.gather(2, positions[:, None].expand(-1, scores.shape[1], -1)).argmax(1)
        return corners * self.positions + positions, best > -torch.inf

    def learn(self, genes: Tensor, gains: Tensor, known: Tensor, fade: float = 1.0) -> None:
        """Take in the `known` (searches, count) gains, after multiplying the past by `fade`."""
        corners, positions = genes // self.positions, genes % self.positions
        rows, columns = positions // self.width, positions % self.width
        gains, weights = gains.where(known, 0)[:, :, None], known.float()[:, :, None]
        self.visits.scatter_add_(1, positions, weights[:, :, 0])

        down = (self._similar[corners][..., None] * self._near[0][rows][:, :, None]).flatten(2).mT
        across, sheets = self._near[1][columns], (len(genes), -1, self.width)
        self.gain.view(sheets).baddbmm_(down, across * gains, beta=fade)
        self.weight.view(sheets).baddbmm_(down, across * weights, beta=fade)
        if fade < 1:
            self.weight += PSEUDO_COUNT * (1 - fade)

        down, across = self._wide[0][rows].mT, self._wide[1][columns]
        self.sensitivity.baddbmm_(down, across * gains.abs(), beta=fade)
        self.coverage.baddbmm_(down, across * weights, beta=fade)
        self.squares = gains.square().sum((1, 2)).add_(self.squares, alpha=fade)
        self.answers = weights.sum((1, 2)).add_(self.answers, alpha=fade)
        self.typical_gain = (self.squares / self.answers.clamp(min=1e-6)).sqrt_().clamp_(LEAST_GAIN)

    def forbid(self, genes: Tensor) -> None:
        self.contrast.flatten(1).scatter_(1, genes, -torch.inf)

    def discourage(self, genes: Tensor, penalty: float) -> None:
        """Lower these genes' scores by `penalty`, in a way that fades with the gains."""
        gain = self.gain.flatten(1)
        step = self.weight.flatten(1).gather(1, genes) * self.typical_gain[:, None]
        gain.scatter_(1, genes, gain.gather(1, genes) - step * (penalty / GAIN_WEIGHT))

    def forget_gains(self, searches: Tensor) -> None:
        self.gain.index_fill_(0, searches, 0)
        self.weight.index_fill_(0, searches, PSEUDO_COUNT)

    def nearness(self, genes: Tensor) -> Tensor:
        """(searches, positions): 1 at these genes' positions, falling to 0 a few pixels away."""
        positions = genes % self.positions
        down, across = self._near[0][positions // self.width], self._near[1][positions % self.width]
        return (down.mT @ across).flatten(1).clamp_(max=1)
