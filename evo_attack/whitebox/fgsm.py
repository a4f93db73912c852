"""The fast gradient sign method (Goodfellow, Shlens and Szegedy, 2015)."""

import torch.nn.functional as F
from torch import Generator, Tensor

from evo_attack.evolve.referee import Referee
from evo_attack.goals import USUAL_SPREAD, Goal
from evo_attack.methods import FGSM
from evo_attack.whitebox.gradients import GradientSearch
from evo_attack.whitebox.steps import sign_step

SATURATED = 40.0
NARROW = 3.0
"""A spread of the logits below which the published step would aim at no class in particular."""


class FastGradientSign(GradientSearch):
    per_search = ("originals", "images")

    def __init__(self, method: FGSM, referee: Referee, generator: Generator) -> None:
        super().__init__(method, referee, generator)
        self.images, self.stepped = self.originals, False

    @staticmethod
    def objective(goal: Goal, scores: Tensor) -> Tensor:
        """The published cross-entropy, until single precision has nothing left of it."""
        assert goal.sharpness is not None
        scores = goal.sharpened(scores).where(
            goal.sharpness[:, None] > USUAL_SPREAD / NARROW, scores
        )
        loss = F.cross_entropy(scores, goal.classes, reduction="none")
        if goal.targeted:
            return -loss
        odds = goal.odds(scores)
        return loss.where(odds > -SATURATED, odds)

    def generate(self) -> Tensor:
        return self.images[:, None]

    def evaluate(self, genes: Tensor) -> Tensor:
        if self.stepped:
            return self.referee.evaluate(genes, self.toolbox.render)
        return super().evaluate(genes)

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        if self.stepped:
            self.referee.end_searches()
            return
        eps = self.method.bound / 255
        self.images = sign_step(self.images, self.gradient, eps, self.originals, eps)
        self.stepped = True
