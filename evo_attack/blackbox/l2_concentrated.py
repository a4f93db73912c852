"""The guided L2 search: it follows slopes, or gathers the change in a few places if that pays.

Slopes spread a change thinly. A network trained against small noise ignores that, and gives way
to a few large changes instead.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from evo_attack.blackbox.l2 import FADE, GradientEstimation, onto_sphere
from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.operators import pick
from evo_attack.proposals.choices import Choices, Turns
from evo_attack.proposals.strokes import FLIPS, FREQUENCY, HEIGHT, OWNER, SIZE, Strokes

SIDES = (1 / 28, 1 / 14, 1 / 7, 1 / 4, 0.45, 0.7)
"""Of a bump, as shares of the image's."""
LENGTHS = (0.2, 0.5, 1.5)
"""Of a bump, as multiples of eps."""
MOST_BLOCKED = 0.3
"""The share of a bump that may push against black or white before it is turned over."""
TRAILING_EXPONENT = 10
LENGTH = -1
"""The column that a bump has beyond those of a stroke."""


class SlopesOrBumps(GradientEstimation):
    """A generation of bumps adds each to the best change so far, and scales the sum back to eps.

    Its first child is the `proposal` of the generation before: a step along slopes, or the trend.

    Attributes:
        elite: The best image within the bound, of this `fitness`.
        usual_gain: The running mean of what a bump has gained.
        trend: The sum of recent bumps, each weighted by its slope.
        stride: How far along the trend to step, as a multiple of eps.
    """

    per_search = (
        *GradientEstimation.per_search,
        "elite",
        "fitness",
        "clean",
        "usual_gain",
        "bumps",
        "trend",
        "proposal",
        "slopes_best",
        "stride",
    )
    # Large bumps move even rounded scores, while the slopes that it also needs stay hidden.
    informative_share = 0.9

    def __init__(self, evaluator: AttackEvaluator) -> None:
        super().__init__(evaluator)
        self.elite, self.fitness = self.originals, evaluator.clean_fitness()
        self.clean, self.usual_gain = self.fitness, torch.zeros_like(self.fitness)
        self.proposal, self.slopes_best = self.elite, self.fitness
        self.trend, self.stride = torch.zeros_like(self.direction), torch.ones_like(self.fitness)
        self.bumps = Strokes(self.searches, self.shape, self.generator, mask=evaluator.mask)
        self.sides, self.lengths, self.wavy = (
            Choices(values, self.generator) for values in (SIDES, LENGTHS, (0, 1))
        )
        self.turns, self.bumping, self.after_bumps, self.bumped = Turns(), False, False, 0

    def generate(self) -> Tensor:
        count = 6 + min(self.bumped // 48, 24)
        self.bumping = self.turns.take([self.generation_size, count])
        if not self.bumping:
            return super().generate()
        shape, bumps = (self.searches, count, 1), self.bumps.draw(count, area=1)
        bumps[:, :, SIZE].mul_(self.sides.draw(*shape)).round_().clamp_(min=1)
        wavy = self.wavy.draw(*shape)
        # A flat bump says nothing about textures, as a flip does not.
        bumps[:, :, FREQUENCY] *= wavy
        bumps[:, :, FLIPS], bumps[:, 0, HEIGHT] = 1 - wavy[:, :, 0], 0
        return torch.cat([bumps, 255 * self.eps * self.lengths.draw(*shape)], 2)

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        if not self.bumping:
            return super().render(images, genes)
        owners = genes[:, OWNER].long()
        children = onto_sphere(images, self._bumped(genes).sub_(images), self.eps)
        return children.where(genes[:, HEIGHT, None, None, None] > 0, self.proposal[owners])

    def _bumped(self, genes: Tensor) -> Tensor:
        """(N, C, H, W) levels: each elite with its bump, not yet within the bound."""
        elite, bumps = self.elite.index_select(0, genes[:, OWNER].long()), self.bumps
        bump = _unit(bumps.waves(genes)) * (bumps.colours(genes) / math.sqrt(self.channels))
        pushing = (_blocked(elite) * bump * bump.abs()).sum((1, 2, 3), keepdim=True) > MOST_BLOCKED
        length = genes[:, LENGTH].view(-1, 1, 1, 1)
        return bump.mul_(length.where(~pushing, -length)).add_(elite).clamp_(0, 255)

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        before, reached, child = self.fitness, fitness[:, 0], self.parent
        if self.bumping:
            reached, best = fitness.max(1)
            child = self.render(self.originals, pick(genes, best))
            self._learn(genes, fitness - before[:, None])
        self.elite = child.where((reached >= before).view(-1, 1, 1, 1), self.elite)
        self.fitness = before.maximum(reached)
        on_trend = self.bumping and self.after_bumps
        by_slopes = self.slopes_best if on_trend else self.slopes_best.maximum(fitness[:, 0])
        # Slopes are judged by their own progress, which counts for less the further it trails.
        keeping_up = ((by_slopes - self.clean) / (self.fitness - self.clean)).nan_to_num_(1)
        own = (by_slopes - self.slopes_best) * keeping_up**TRAILING_EXPONENT
        gains = torch.stack([own, self.fitness - before.maximum(by_slopes)])
        self.turns.add(gains.div_(self.clean.abs()).nan_to_num_(0).clamp_(0, 1).mean(1).tolist())
        if on_trend:
            self.stride = (self.stride * torch.where(fitness[:, 0] > before, 1.3, 0.7)).clamp(
                0.05, 3
            )
        if not self.bumping:
            super().update(genes, fitness)
        self.proposal = self._along_trend() if self.bumping else self.parent
        self.slopes_best, self.after_bumps = by_slopes, self.bumping

    def _learn(self, genes: Tensor, change: Tensor) -> None:
        known = change.isfinite() & (genes[:, :, HEIGHT] > 0)
        slopes = change.where(known, 0) / genes[:, :, LENGTH].clamp(max=255 * self.eps)
        self.bumps.learn(genes, slopes.square(), known)
        gains = slopes.clamp(min=0)
        mean = gains.mean(1)
        self.usual_gain = self.usual_gain.lerp(mean, 0.1).where(self.usual_gain > 0, mean)
        rewards = (gains / self.usual_gain[:, None]).nan_to_num_(0).clamp_(max=8)
        for choices in (self.sides, self.lengths, self.wavy):
            choices.learn(rewards, known)
        self.bumped += genes.shape[1]
        self.trend *= FADE ** (genes.shape[1] / (1 + self.bumped / 100))
        for some, weights in zip(
            genes.split(8, 1), change.where(known, 0).split(8, 1), strict=True
        ):
            steps = self._bumped(some.flatten(0, 1)).view(*weights.shape, -1)
            steps -= self.elite.flatten(1)[:, None]
            weights = weights / steps.square().sum(2).clamp_(min=1)
            self.trend.view(len(genes), 1, -1).baddbmm_(weights[:, None], steps)

    def _along_trend(self) -> Tensor:
        free = _unit(self.trend * (self.trend * _blocked(self.elite) <= 0))
        step = free.mul_(255 * self.eps * self.stride.view(-1, 1, 1, 1))
        aim = step.add_(self.elite).clamp_(0, 255).sub_(self.originals)
        return onto_sphere(self.originals, aim, self.eps)


def _blocked(images: Tensor) -> Tensor:
    """1 where a value can rise no further, and -1 where it can fall no further."""
    return (images == 255).view(torch.int8) - (images == 0).view(torch.int8)


def _unit(changes: Tensor) -> Tensor:
    return F.normalize(changes.flatten(1), eps=1e-30).view_as(changes)
