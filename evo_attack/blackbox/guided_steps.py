"""How surrogates vary the parent of a noise search with scores.

Their steps are far finer than one level. So they add up in an unrounded direction, and the parent
is what that direction comes to on the grid.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.operators import pick
from evo_attack.evolve.search import PerSearch
from evo_attack.proposals.grid import unit
from evo_attack.proposals.guide import DISTORTED, EXACT, Guide

OPENING = (DISTORTED, EXACT)
"""The manners of the first children, which are transferred from the surrogates."""
FOLLOWING, MEMORY = 0.5, 0.7
Follow = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps (N, C, H, W) originals and directions, and (N,) bounds, to uint8 images."""


class GuidedSteps(PerSearch):
    """A child is the parent's direction, plus a step along a fresh gradient, plus `pending`.

    Attributes:
        direction: (searches, C, H, W) the parent's, of length 1.
        pending: What the children since the parent's birth have shown to pay: mostly the opposite
            of those that lost.
        usual_change: (searches, 1) the running mean square of the guided children's slopes.
    """

    per_search = ("guide", "direction", "pending", "usual_change")

    def __init__(self, evaluator: AttackEvaluator, follow: Follow) -> None:
        self.guide, self._evaluator, self._follow = Guide(evaluator), evaluator, follow
        self.direction = torch.zeros_like(evaluator.originals, dtype=torch.float32)
        self.pending = torch.zeros_like(self.direction)
        self.usual_change = self.direction.new_zeros(len(self.direction), 1)
        self.generation = 0

    def propose(self, parents: Tensor, bounds: Tensor, offspring: int) -> Tensor:
        """(searches, offspring) the place of each child in `images`, or -1 if it is to be blind."""
        originals = self._evaluator.originals
        self.guided = self.guide.draw(offspring)
        if self.generation < len(OPENING):
            direction = self.guide.transfer(
                lambda total: self._follow(originals, total, bounds), OPENING[self.generation]
            )
            self.aims = direction[:, None].expand(-1, offspring, -1, -1, -1)
            self.guided = torch.ones_like(self.guided)
        else:
            self.steps = self.guide.directions(parents).mul_(_each(self.guide.step))
            self.aims = self.steps + (self.direction + self.pending)[:, None]
        search, child = self.guided.nonzero().unbind(1)
        # One more than are needed, so that there is always one to index.
        self.images = originals[:1]
        if len(search):
            self.images = self._follow(originals[search], self.aims[search, child], bounds[search])
        return self.guided.flatten().cumsum(0).view_as(self.guided) * self.guided - 1

    def update(
        self, changes: Tensor, known: Tensor, best: Tensor, wins: Tensor, if_blind: Tensor
    ) -> None:
        """`changes` in fitness, and whether each search's `best` child has replaced its parent."""
        pending = self.pending * MEMORY ** (self.guided.sum(1).view(-1, 1, 1, 1) > 0)
        if self.generation >= len(OPENING):
            self.guide.learn(changes.clamp(min=0), known)
            answered = self.guided & known
            slopes = changes * answered / self.guide.step
            count = answered.sum(1, keepdim=True)
            mean = slopes.square().sum(1, keepdim=True) / count.clamp(min=1)
            rate = torch.where(self.usual_change > 0, 0.15 * (count > 0), 1)
            self.usual_change = self.usual_change.lerp(mean, rate)
            weights = (FOLLOWING * slopes * self.usual_change.rsqrt()).nan_to_num_(0, 0, 0)
            pending = pending * ~wins.view(-1, 1, 1, 1)
            pending += (weights[:, None] @ self.steps.flatten(2)).view_as(pending)
        self.pending = pending
        by_guide = pick(self.guided, best).view(-1, 1, 1, 1)
        direction = pick(self.aims, best).where(by_guide, if_blind)
        self.direction = unit(direction.where(wins.view(-1, 1, 1, 1), self.direction))
        self.generation += 1


def _each(values: Tensor) -> Tensor:
    return values[..., None, None, None]
