"""The few-pixel search that goes on after a success, towards the fewest pixels."""

import torch
from torch import Tensor

from evo_attack.blackbox.pixel_swaps import FewPixels
from evo_attack.criteria import Goal
from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.operators import normal, pick

DROPPED = -1


class ShrinkingPixels(FewPixels):
    """While a parent fools the model, its children each drop one pixel.

    Once no pixel can go, the one that is missed least goes anyway, and the usual search looks
    for a success with one fewer.

    Attributes:
        needed: (searches, k) the pixels without which the present parent no longer fools.
    """

    per_search = (*FewPixels.per_search, "needed")

    def __init__(self, evaluator: AttackEvaluator) -> None:
        evaluator.measure, evaluator.projects = Goal.margin, False
        super().__init__(evaluator)
        self.needed = torch.zeros_like(self.parent, dtype=torch.bool)

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        return super().render(images, genes.where(genes != DROPPED, genes.amax(1, keepdim=True)))

    def generate(self) -> Tensor:
        dropped = self.parent == DROPPED
        self.values = self.values.masked_fill(dropped, 1e9)  # so that mutation leaves them be
        children = super().generate()
        if self.queries < self.first_draws:
            return children
        noise = normal(self.generator, *self.values.shape) * 1e-6
        order = (self.values + noise).masked_fill(self.needed | dropped, torch.inf).argsort(1)
        turns = torch.arange(children.shape[1], device=order.device) % (~dropped).sum(
            1, keepdim=True
        )
        self.slots = order.gather(1, turns)
        fewer = self.parent[:, None].expand_as(children).scatter(2, self.slots[:, :, None], DROPPED)
        children = children.masked_fill(dropped[:, None], DROPPED)
        return fewer.where(self._pruning[:, None, None], children)

    @property
    def _pruning(self) -> Tensor:
        return (self.fitness > 0) & ((self.parent != DROPPED).sum(1) > 1)

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        if self.queries < self.first_draws:
            super().update(genes, fitness)
            return
        pruning, parent, before = self._pruning, self.parent, self.fitness
        dropped, values = parent == DROPPED, self.values
        super().update(genes, fitness.masked_fill(pruning[:, None], -torch.inf))
        self.parent = self.parent.masked_fill(dropped, DROPPED)  # which a restart may have filled

        losses = (before[:, None] - fitness).nan_to_num(0, 1e6, 0)
        values = values.scatter_reduce(1, self.slots, losses, "amax", include_self=False)
        needed = self.needed.scatter(1, self.slots, True)
        best_fitness, best = fitness.max(1)
        works = best_fitness > 0
        forced = ~works & (needed | dropped).all(1)
        weakest = values.masked_fill(dropped, torch.inf).argmin(1, keepdim=True)
        pruned = parent.scatter(1, weakest, DROPPED).where(forced[:, None], parent)
        pruned = pick(genes, best).where(works[:, None], pruned)
        after = (before - values.gather(1, weakest)[:, 0]).clamp(max=0).where(forced, before)

        self.parent = pruned.where(pruning[:, None], self.parent)
        self.fitness = best_fitness.where(works, after).where(pruning, self.fitness)
        self.values = values.where(pruning[:, None], self.values)
        self.needed = needed & (pruning & ~works & ~forced)[:, None]
        self.stalled = self.stalled.masked_fill(pruning, 0)
        self.milestone = self.milestone.masked_fill(pruning, -torch.inf)
