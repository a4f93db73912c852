"""What surrogates tell the pixel and patch searches: where to paint, and in which colour.

Paint is a large change, of which a gradient says little. So it only tilts the search's own draws,
and by no more than has paid.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.search import PerSearch
from evo_attack.proposals.choices import Choices
from evo_attack.proposals.grid import unit
from evo_attack.proposals.guide import DISTORTED, EXACT, Guide, Transfer
from evo_attack.proposals.painting import corner_colours

TRANSFERS = 2
"""The first generations follow a transfer: from distorted views, and then an exact one."""
TRUSTS, FIRST_TRUST = (1, 2, 4, 10), 30
RENEWAL = 3
"""A fresh gradient's weight beside the running mean, as a multiple of the guide's step."""


class GradientPrior(PerSearch):
    """One source serves all of a search's children in a generation.

    Attributes:
        mean: (searches, C, H, W) a running mean of gradients. It starts from the `first` transfer.
        trust: (searches, 1) its weight in the latest generation; 0 where that is blind.
    """

    per_search = ("guide", "trusts", "mean", "first", "originals")

    def __init__(
        self, evaluator: AttackEvaluator, paint: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        self.guide = Guide(evaluator, manners=(EXACT, EXACT, DISTORTED, DISTORTED))
        self.originals, self._paint = evaluator.originals, paint
        self.mean = self.first = self.guide.transfer(partial(paint, self.originals))
        self.trusts = Choices(len(self.mean), [TRUSTS], evaluator.generator)
        self._generation = 0

    @property
    def guided(self) -> Tensor:
        return self.trust > 0

    def draw(self, parents: Tensor, wanted: Tensor | bool = True) -> None:
        """Choose the next generation's source. The first `TRANSFERS` need no `parents`."""
        self._generation += 1
        if self._generation == TRANSFERS:
            self.mean = self.guide.transfer(
                partial(self._paint, self.originals), Transfer(exact=True)
            )
        if self._generation <= TRANSFERS:
            self.trust = self.mean.new_full((len(self.mean), 1), FIRST_TRUST) * wanted
            return
        self.guide.draw(1)
        fresh = self.guide.directions(parents, wanted)[:, 0]
        mean = self.first if self._generation == TRANSFERS + 1 else self.mean
        self.mean = unit(mean.addcmul(fresh, RENEWAL * self.guide.step[:, :, None, None]))
        self.trust = self.trusts.draw(1)[:, 0] * self.guide.guided

    def learn(self, gains: Tensor, known: Tensor) -> None:
        """From the (searches, offspring) gains of that generation, 0 or more."""
        if self._generation > TRANSFERS:
            gains, known = (gains * known).amax(1, keepdim=True), known.any(1, keepdim=True)
            self.guide.learn(gains, known)
            self.trusts.learn(gains * self.guided, known & self.guided)

    def gene_bias(self) -> Tensor:
        """(searches, corners, positions), to be added to the scores of a `GainMap`."""
        slopes = self.mean.flatten(2)
        corners = corner_colours(slopes.shape[1], slopes.device).float()
        gains = (corners @ slopes).sub_((slopes * self.originals.flatten(2)).sum(1, keepdim=True))
        typical = gains.square().mean((1, 2), keepdim=True).sqrt_()
        return gains.div_(typical).nan_to_num_(0).asinh_().mul_(self.trust[:, :, None])

    def best_square(self, side: int) -> Tensor:
        return _best_square(self.originals, self.mean, side)


def pixel_prior(evaluator: AttackEvaluator) -> GradientPrior | None:
    """None without surrogates."""
    paint = partial(_painted_pixels, count=int(evaluator.threat.bound))
    return GradientPrior(evaluator, paint) if evaluator.surrogates else None


def patch_prior(evaluator: AttackEvaluator) -> GradientPrior | None:
    paint = partial(_painted_square, side=int(evaluator.threat.bound))
    return GradientPrior(evaluator, paint) if evaluator.surrogates else None


def _painted_pixels(originals: Tensor, slopes: Tensor, count: int) -> Tensor:
    """With the `count` pixels that gain most along these slopes."""
    gains = _gains(originals, slopes)
    chosen = gains.flatten(1).topk(count).indices
    painting = torch.zeros_like(gains, dtype=torch.bool).flatten(1).scatter_(1, chosen, True)
    return (255.0 * (slopes > 0)).where(painting.view_as(gains), originals)


def _painted_square(originals: Tensor, slopes: Tensor, side: int) -> Tensor:
    """With the square that gains most along these slopes."""
    first = _best_square(originals, slopes, side)[:, :, None]
    offsets = torch.arange(max(slopes.shape[2:]), device=slopes.device) - first
    rows, columns = ((offsets >= 0) & (offsets < side)).unbind(1)
    inside = rows[:, None, : slopes.shape[2], None] & columns[:, None, None, : slopes.shape[3]]
    return (255.0 * (slopes > 0)).where(inside, originals)


def _best_square(originals: Tensor, slopes: Tensor, side: int) -> Tensor:
    """(N, 2) its top row and left column."""
    gains = F.avg_pool2d(F.avg_pool2d(_gains(originals, slopes), (side, 1), 1), (1, side), 1)
    best = gains.flatten(1).argmax(1)
    return torch.stack([best // gains.shape[3], best % gains.shape[3]], 1)


def _gains(originals: Tensor, slopes: Tensor) -> Tensor:
    """(N, 1, H, W), of each pixel in its best colour."""
    return (255.0 * (slopes > 0)).sub_(originals).mul_(slopes).sum(1, keepdim=True)
