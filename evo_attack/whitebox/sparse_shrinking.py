"""The fewest pixels that fool, with gradients.

It opens as sigma-zero does (Cinà et al., 2025), which comes near in few steps but stalls on robust
networks. The pixel-swapping search, which is slow but does not, goes on from there.
"""

import math

import torch
from torch import Tensor

from evo_attack.blackbox.pixel_shrinking import DROPPED, ShrinkingPixels
from evo_attack.blackbox.pixel_swaps import FIRST_DRAWS
from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.search import PerSearch
from evo_attack.whitebox.gradients import evaluate_with_gradient
from evo_attack.whitebox.sparse_pgd import SparseGradient

RELAXED_SHARE, MOST_RELAXED_STEPS = 0.5, 250
SMOOTHING = 1e-3
"""A pixel counts as s / (s + this), where s is its squared change."""
FIRST_THRESHOLD, THRESHOLD_STEP = 0.3, 0.01
LAST_RATE = 0.1


class RelaxedCount(PerSearch):
    """Adam on the loss and a smooth count of the pixels. Changes below a threshold are dropped.

    Attributes:
        threshold: It rises while an image is fooled, and falls while it is not.
        best: The sparsest change that has fooled, of `fewest` pixels, or else the latest.
    """

    per_search = ("originals", "change", "mean", "square", "threshold", "best", "fewest")

    def __init__(self, originals: Tensor, steps: int) -> None:
        self.originals, self.steps, self.taken = originals, steps, 0
        self.change, self.mean, self.square = originals.new_zeros(3, *originals.shape)
        self.threshold = torch.full_like(originals[:, :1, :1, :1], FIRST_THRESHOLD)
        self.best, self.fewest = self.change, self.threshold + torch.inf

    def step(self, gradient: Tensor, fooled: Tensor) -> None:
        """From the loss's gradient at `change`, and (searches, 1, 1, 1) whether that fooled."""
        squares = self.change.square().sum(1, keepdim=True)
        count = (squares > 0).sum((2, 3), keepdim=True).where(fooled, torch.inf)
        self.best = self.change.where(count <= self.fewest, self.best)
        self.fewest = self.fewest.minimum(count)
        per_pixel = squares.add_(SMOOTHING).pow_(-2).mul_(2 * SMOOTHING / squares[0].numel())
        uphill = (gradient * ~fooled).addcmul_(self.change, per_pixel, value=-1)
        uphill /= uphill.abs().amax((1, 2, 3), keepdim=True).clamp_(min=1e-30)
        self.mean.lerp_(uphill, 0.1)
        self.square.lerp_(uphill.square_(), 0.001)
        rate = LAST_RATE + (1 - LAST_RATE) * math.cos(math.pi / 2 * self.taken / self.steps) ** 2
        self.taken += 1
        unbiased = math.sqrt(1 - 0.999**self.taken) / (1 - 0.9**self.taken)
        change = self.change.addcdiv(self.mean, self.square.sqrt() + 1e-9, value=rate * unbiased)
        change = change.add_(self.originals).clamp_(0, 1).sub_(self.originals)
        self.threshold.add_(2 * fooled - 1, alpha=THRESHOLD_STEP * rate).clamp_(1 / 255, 1)
        self.change = change.mul_(change.abs().amax(1, keepdim=True) >= self.threshold)


class FewestPixels(SparseGradient, ShrinkingPixels):
    per_search = (*SparseGradient.per_search, "needed", "relaxed")

    def __init__(self, evaluator: AttackEvaluator) -> None:
        super().__init__(evaluator)
        steps = min(int(RELAXED_SHARE * evaluator.oracle.budget), MOST_RELAXED_STEPS)
        self.relaxed = RelaxedCount(self.originals, steps)

    @property
    def relaxing(self) -> bool:
        return self.relaxed.taken < self.relaxed.steps

    def generate(self) -> Tensor:
        if self.relaxing:
            return (self.originals + self.relaxed.change)[:, None]
        return super().generate()

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        return (genes * 255).round_().byte() if self.relaxing else super().render(images, genes)

    def evaluate(self, genes: Tensor) -> Tensor:
        if not self.relaxing:
            return super().evaluate(genes)
        fitness, self.gradient = evaluate_with_gradient(
            self.evaluator, genes[:, 0], self.toolbox.render
        )
        self.remember(self.gradient)
        return fitness

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        if not self.relaxing:
            return super().update(genes, fitness)
        self.relaxed.step(self.gradient, (fitness > 0)[:, :, None, None])
        if not self.relaxing:
            self._start_swapping()

    def _start_swapping(self) -> None:
        """From the best change's largest pixels, one fewer than have fooled, in corner colours."""
        change = self.relaxed.best.flatten(2)
        sizes = change.square().sum(1)
        if (mask := self.evaluator.mask) is not None:
            sizes.masked_fill_(~mask.flatten(1), -1)
        sizes, positions = sizes.topk(self.pixels)
        rising = change.add(self.originals.flatten(2) - 0.5, alpha=1e-3) > 0
        bits = rising.long() << torch.arange(self.channels, device=change.device)[:, None]
        genes = bits.sum(1).gather(1, positions) * self.positions + positions
        ranks = torch.arange(1, self.pixels + 1, device=change.device)
        kept = (ranks < self.evaluator.least_found[:, None]) | (ranks == 1)
        self.parent, self.queries = genes.where(kept, DROPPED), FIRST_DRAWS
        self.values = sizes * 1e-6  # only their order is known
