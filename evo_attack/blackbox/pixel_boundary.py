"""The pixel search by labels alone. It holds a set of pixels that fools, and makes it smaller."""

import torch
import torch.nn.functional as F
from torch import Tensor

from evo_attack.blackbox.extent import ShrinkingExtent
from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.operators import uniform
from evo_attack.evolve.toolbox import Operators
from evo_attack.proposals.gain_map import GainMap
from evo_attack.proposals.gradient_prior import pixel_prior
from evo_attack.proposals.painting import corner_colours

CLUSTER_BONUS = 4.0
FADE = 0.995
FAILURE = 0.2
"""What a pixel that failed is taken to lose, where one that fooled gains 1."""
ELSEWHERE, BESIDE, LAST, ITSELF = range(4)
"""What a pixel swaps its rank with: a likely one anywhere, or near the set; one of the set's last;
or none, and then its colour goes on to a corner."""


class PixelBoundary(ShrinkingExtent):
    """All positions are ranked, and the set is the first so many. A start's largest changes lead.

    Attributes:
        ranks: (searches, positions) the parent's, from 0.
    """

    per_search = (*ShrinkingExtent.per_search, "pixels", "map", "ranks")
    settings = (
        (0, 0.02, 0.06, 0.15),  # the share of the set that is swapped
        (ELSEWHERE, BESIDE, LAST, ITSELF),
        (0.4, 0.7, 1, 2),  # how much smaller the child is, in strides for each swap
    )
    strides, guesses, growth, opening, challenge = (0.2, 1, 8), 8, 1.6, 24, 0.7

    def __init__(self, evaluator: AttackEvaluator) -> None:
        originals, mask = evaluator.originals, evaluator.mask
        self.positions = originals[0, 0].numel()
        super().__init__(evaluator, self.positions, pixel_prior(evaluator))
        self.most_swaps = min(max(self.positions // 128, 1), 64)
        self.corners = corner_colours(self.channels, self.generator.device).float()
        self.pixels, self.map = (
            originals.flatten(2).float(),
            GainMap(originals, self.generator, mask),
        )
        change = (self.colours - self.pixels).square_().sum(1)
        change = change if mask is None else change * mask.flatten(1)
        self.ranks = change.argsort(dim=1, descending=True, stable=True).argsort(1).float()
        self.starting = (change > 0).sum(1, keepdim=True).float()

    def operators(self) -> Operators:
        return {"draw": self.draw}

    def draw(self, count: int, bias: Tensor | float = 0) -> tuple[Tensor, Tensor]:
        never = torch.zeros_like(self.extent[:, 0], dtype=torch.bool)
        gene_bias = self.prior.gene_bias() if self.prior else None
        return self.map.draw(count, self.queries, never, bias, gene_bias)

    def step_for(self, settings: Tensor) -> Tensor:
        self.whole = self.extent.clamp(max=self.positions).ceil_()
        self.swaps = (settings[:, :1] * self.whole).round_().clamp_(1, self.most_swaps)
        return self.swaps * settings[:, 2:]

    def varied(self, settings: Tensor, moving: Tensor, extent: Tensor) -> tuple[Tensor, Tensor]:
        ranks, colours = self._swapped(settings[:, 1:2], moving)
        if self.evaluator.some_opening:
            genes, _ = self.toolbox.draw(self.positions)
            order = genes % self.positions
            corners = colours.scatter(2, self._each_channel(order), self._colours_of(genes))
            ranks = order.argsort(1).float().where(self.fresh, ranks)
            colours = corners.where(self.fresh[:, None], colours)
        self.child_ranks = ranks
        return extent - ranks, colours

    def _swapped(self, kind: Tensor, moving: Tensor) -> tuple[Tensor, Tensor]:
        inside, drawn, most = self.ranks < self.whole, kind < LAST, self.most_swaps
        near = F.max_pool2d(inside.view(-1, 1, self.height, self.width).float(), 3, 1, 1).flatten(1)
        bias = near.mul_(CLUSTER_BONUS * (kind == BESIDE)).masked_fill_(inside, -torch.inf)
        self.genes, allowed = self.toolbox.draw(most, bias)
        last = self.ranks.masked_fill(~inside, -1).topk(most).indices
        eligible = self.ranks < self.whole - self.swaps * (kind == LAST)
        chance, own = (uniform(self.generator, *inside.shape) + eligible).topk(most)
        others = (self.genes % self.positions).where(drawn, last.where(kind == LAST, own))
        used = torch.arange(most, device=own.device) < self.swaps
        used &= (chance >= 1) & (allowed | ~drawn) & moving
        self.taught = used & drawn
        # Only differences are added, since the pairs that are not used may overlap the others.
        rise = (self.ranks.gather(1, others) - self.ranks.gather(1, own)).mul_(used)
        at = self._each_channel(others)
        before = self.colours.gather(2, at)
        further = 255.0 * ((before > self.pixels.gather(2, at)) | (before == 255))
        recoloured = self._colours_of(self.genes).where(drawn[:, None], further).sub_(before)
        return (
            self.ranks.scatter_add(1, own, rise).scatter_add_(1, others, -rise),
            self.colours.scatter_add(2, at, recoloured.mul_((used & (kind != LAST))[:, None])),
        )

    def _each_channel(self, positions: Tensor) -> Tensor:
        return positions[:, None].expand(-1, self.channels, -1)

    def _colours_of(self, genes: Tensor) -> Tensor:
        return self.corners[genes // self.positions].mT

    def keep(self, fooled: Tensor, moved: Tensor) -> None:
        outcome = torch.where(fooled, 1, -FAILURE).expand_as(self.genes)
        self.map.learn(self.genes, outcome, self.taught & moved, FADE)
        self.ranks = self.child_ranks.where(fooled, self.ranks)
