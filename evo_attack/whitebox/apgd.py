"""Auto-PGD (Croce and Hein, 2020): gradient steps with momentum, whose size each image adapts."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vector_norm

from evo_attack.criteria import Goal
from evo_attack.evolve.attack_evaluator import AttackEvaluator, Measure
from evo_attack.evolve.operators import normal
from evo_attack.proposals.grid import onto_sphere
from evo_attack.threats import L2Threat
from evo_attack.whitebox.gradients import GradientSearch
from evo_attack.whitebox.sign_steps import project, random_start

CHECKS = (0.22, 0.41, 0.57, 0.70, 0.80, 0.87, 0.93, 0.99)
"""The shares of a run after which the step may be halved."""
MOMENTUM, LEAST_RISING = 0.25, 0.75
MOST_RIVALS = 9
STEPS_PER_RUN = 40
"""With fewer the step has no time to adapt, so a small budget goes to fewer runs."""
FEWEST_STEPS = 5


def rival_lead(rank: int, goal: Goal, scores: Tensor) -> Tensor:
    """How far the original's `rank`-th rival is ahead of the true class, at any scale of logits."""
    own = goal.labels[:, None]
    rival = goal.clean.scatter(1, own, -torch.inf).topk(rank).indices[:, -1:]
    return _unscaled((scores.gather(1, rival) - scores.gather(1, own))[:, 0], scores)


def scaled_margin(goal: Goal, scores: Tensor) -> Tensor:
    return _unscaled(goal.margin(scores), scores)


def _unscaled(lead: Tensor, scores: Tensor) -> Tensor:
    if scores.shape[1] < 4:
        return lead
    top = scores.topk(4).values
    return lead / (top[:, 0] - top[:, 2:].mean(1)).clamp(min=1e-12)


class AutoProjectedGradient(GradientSearch):
    """One run on the criterion's loss, and then one towards each of the nearest classes.

    Attributes:
        eps: (searches, 1, 1, 1) the bound, on the [0, 1] scale.
        size: The length of a step, as a multiple of that.
        rises: The steps since the last check that raised the loss.
        best: The highest loss of this run, reached at `best_images` with `best_gradient`.
        stalls_at: The best loss at the last check, unless the step was halved there.
    """

    per_search: tuple[str, ...] = (
        *("originals", "eps", "images", "previous", "size", "rises", "last"),
        *("best", "best_images", "best_gradient", "stalls_at"),
    )

    def __init__(self, evaluator: AttackEvaluator, steps: int | None, runs: int | None) -> None:
        super().__init__(evaluator)
        self.is_l2 = isinstance(evaluator.threat, L2Threat)
        self.unit = 1 if self.is_l2 else 255
        self.eps = (evaluator.bound / self.unit).float().view(-1, 1, 1, 1)
        # One query more is kept back, for the check that the model's answers repeat.
        room = int(evaluator.oracle.remaining(evaluator.active).min()) - evaluator.reserve - 1
        fitting = room // ((steps or STEPS_PER_RUN) + 1)
        runs = runs or max(1, min(fitting, 1 + MOST_RIVALS))
        self.steps = steps or max(room // runs - 1, FEWEST_STEPS)
        self.checks = sorted({math.ceil(share * self.steps) for share in CHECKS})
        self.losses = self._losses(runs)
        self._start()

    def _losses(self, runs: int) -> list[Measure]:
        goal = self.evaluator.goals
        losses: list[Measure] = [Goal.loss]
        if goal.by_top_class and goal.confidence is None:
            ranks = range(1, min(MOST_RIVALS + 1, self.evaluator.oracle.classes))
            losses += [scaled_margin] if goal.targeted else [partial(rival_lead, r) for r in ranks]
        return [losses[run % len(losses)] for run in range(runs)]

    def _start(self) -> None:
        self.objective = self.evaluator.measure = self.losses.pop(0)
        if self.is_l2:
            noise = normal(self.generator, *self.originals.shape)
            self.images = self._projected(self.originals + self.eps * self._direction(noise))
        else:
            self.images = random_start(self.originals, self.eps, self.generator)
        self.previous = self.best_images = self.best_gradient = self.images
        self.size = torch.full_like(self.eps, 2)
        self.best = self.last = self.stalls_at = torch.full_like(self.size, -torch.inf)
        self.rises, self.taken, self.checked_at = torch.zeros_like(self.size), 0, 0

    def generate(self) -> Tensor:
        return self.images[:, None]

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        if self.is_l2:
            eps = self.eps[self.evaluator.rendering_places, 0, 0]
            return onto_sphere(images, genes - images / 255, eps)
        return super().render(images, genes)

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        if self.taken == self.steps:
            return self._start() if self.losses else self.evaluator.end_searches()
        loss, images, gradient = fitness[:, :, None, None], self.images, self.gradient
        better = loss > self.best
        self.best, self.best_images = (
            loss.where(better, self.best),
            images.where(better, self.best_images),
        )
        self.best_gradient = gradient.where(better, self.best_gradient)
        self.rises, self.last = self.rises + (loss > self.last) * (self.taken > 0), loss
        if self.taken in self.checks:
            halved = self.rises < LEAST_RISING * (self.taken - self.checked_at)
            halved |= self.best <= self.stalls_at
            self.size = (self.size / 2).where(halved, self.size)
            images, gradient = (
                self.best_images.where(halved, images),
                self.best_gradient.where(halved, gradient),
            )
            self.stalls_at = self.best.masked_fill(halved, -torch.inf)
            self.rises, self.checked_at = torch.zeros_like(self.rises), self.taken
        stepped = self._projected(images.addcmul(self.size * self.eps, self._direction(gradient)))
        if self.taken:
            stepped = self._projected(stepped.lerp_(2 * images - self.previous, MOMENTUM))
        self.previous, self.images, self.taken = images, stepped, self.taken + 1

    def _direction(self, gradient: Tensor) -> Tensor:
        if not self.is_l2:
            return gradient.sign()
        if (mask := self.evaluator.mask) is not None:
            gradient = gradient * mask
        # A tiny gradient's square would round to zero.
        scaled = F.normalize(gradient.flatten(1), torch.inf, eps=1e-38)
        return F.normalize(scaled).view_as(gradient)

    def _projected(self, images: Tensor) -> Tensor:
        if not self.is_l2:
            return project(images, self.originals, self.eps)
        # Clipped first, so that none of the length goes to values that cannot move.
        change = images.clamp(0, 1).sub_(self.originals)
        length = vector_norm(change, dim=(1, 2, 3), keepdim=True)
        return self.originals.addcmul(change, (self.eps / length).clamp_(max=1))
