"""APGD that goes on after a success, towards the least distance."""

import torch
from torch import Tensor

from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.whitebox.apgd import AutoProjectedGradient

LEVEL = 1 / 255
LEAST_GAIN = 0.003
"""The share of an L2 distance that is worth going on for."""
MOST_SHRINKING = 0.5
RECOVERY = 0.15
"""After a failure, the share of the way back to the ceiling."""


class ShrinkingBall(AutoProjectedGradient):
    """Each image's bound falls after a success, and creeps back after a failure.

    Until its first success an image is attacked exactly as without shrinking.

    Attributes:
        ceiling: The bound just under the least distance that has fooled.
    """

    per_search = (*AutoProjectedGradient.per_search, "ceiling")

    def __init__(self, evaluator: AttackEvaluator, steps: int | None, runs: int | None) -> None:
        super().__init__(evaluator, steps, runs)
        evaluator.projects, self.ceiling = False, self.eps

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        evaluator = self.evaluator
        margin, clean = (m[evaluator.active].view_as(self.eps) for m in evaluator.margins)
        fooled = margin > 0
        least = (evaluator.least_found / self.unit).float().view_as(self.eps)
        under = least * (1 - LEAST_GAIN) if self.is_l2 else least - LEVEL
        self.ceiling = self.ceiling.minimum(under.clamp_(min=LEVEL))
        # Where the margin would be zero, if it grew in proportion to the change.
        boundary = self.eps * (clean / (clean - margin)).float().clamp_(MOST_SHRINKING, 1)
        eps = boundary.where(fooled, self.eps.lerp(self.ceiling, RECOVERY))
        self.eps = eps.minimum(self.ceiling).clamp_(min=LEVEL)
        # Losses that were reached within a larger bound are no measure of progress.
        self.best = self.best.masked_fill(fooled, -torch.inf)
        self.stalls_at = self.stalls_at.masked_fill(fooled, -torch.inf)
        super().update(genes, fitness.masked_fill(fooled[:, :, 0, 0], -1e38))
