"""FGSM and PGD, and the L-infinity step that they share with training, on [0, 1] floats."""

import torch.nn.functional as F
from torch import Generator, Tensor

from evo_attack.criteria import USUAL_SPREAD, Goal
from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.operators import uniform
from evo_attack.threats import Amount
from evo_attack.whitebox.gradients import GradientSearch


def project(images: Tensor, originals: Tensor, eps: Tensor | float) -> Tensor:
    return images.clamp(originals - eps, originals + eps).clamp_(0, 1)


def random_start(originals: Tensor, eps: Tensor | float, generator: Generator) -> Tensor:
    return (originals + eps * (2 * uniform(generator, *originals.shape) - 1)).clamp_(0, 1)


def sign_step(
    images: Tensor, gradient: Tensor, size: float, originals: Tensor, eps: float
) -> Tensor:
    return project(images.add(gradient.sign(), alpha=size), originals, eps)


SATURATED = 40.0
NARROW = 3.0
"""A spread of the logits below which the published step would aim at no class in particular."""


class FastGradientSign(GradientSearch):
    """Goodfellow, Shlens and Szegedy, 2015."""

    per_search = ("originals", "images")

    def __init__(self, evaluator: AttackEvaluator) -> None:
        super().__init__(evaluator)
        self.images, self.stepped, self.objective = self.originals, False, self.cross_entropy

    @staticmethod
    def cross_entropy(goal: Goal, scores: Tensor) -> Tensor:
        """The published cross-entropy, until single precision has nothing left of it."""
        if not goal.by_top_class:
            return goal.loss(scores)
        scores = goal.sharpened(scores).where(
            goal.sharpness[:, None] > USUAL_SPREAD / NARROW, scores
        )
        loss = F.cross_entropy(scores, goal.focus, reduction="none")
        if goal.targeted:
            return -loss
        odds = goal.odds(scores)
        return loss.where(odds > -SATURATED, odds)

    def generate(self) -> Tensor:
        return self.images[:, None]

    def evaluate(self, genes: Tensor) -> Tensor:
        if self.stepped:
            return self.evaluator.evaluate(genes, self.toolbox.render)
        return super().evaluate(genes)

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        if self.stepped:
            self.evaluator.end_searches()
            return
        eps = self.evaluator.threat.bound / 255
        self.images = sign_step(self.images, self.gradient, eps, self.originals, eps)
        self.stepped = True


class ProjectedGradient(GradientSearch):
    """Madry et al., 2018. The iterate stays a float, so that steps of less than a level add up."""

    per_search = ("originals", "images")
    images: Tensor
    taken: int

    def __init__(
        self, evaluator: AttackEvaluator, steps: int, restarts: int, size: Amount | None
    ) -> None:
        super().__init__(evaluator)
        self.eps, self.steps, self.starts_left = evaluator.threat.bound / 255, steps, restarts
        self.size = float(size or 5 * self.eps / steps)
        self._start()

    def generate(self) -> Tensor:
        return self.images[:, None]

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        if self.taken < self.steps:
            self.images = sign_step(self.images, self.gradient, self.size, self.originals, self.eps)
            self.taken += 1
        elif self.starts_left:
            self._start()
        else:
            self.evaluator.end_searches()

    def _start(self) -> None:
        self.images, self.taken = random_start(self.originals, self.eps, self.generator), 0
        self.starts_left -= 1
