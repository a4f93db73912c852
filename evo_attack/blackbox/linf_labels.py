"""The L-infinity search for a model that gives only its label.

It keeps a pattern of signs and a radius at which that pattern fools the model. A stroke is tried
at a slightly smaller radius, so one query rejects a bad one, and no boundary is ever located
precisely. The search is won when the radius is down to eps.
"""

import math

import torch
from torch import Tensor

from evo_attack.criteria import Goal
from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.operators import offspring_count, uniform
from evo_attack.evolve.search import AttackSearch
from evo_attack.evolve.toolbox import Operators
from evo_attack.proposals.grid import shifted
from evo_attack.proposals.strokes import FLIPS, HEIGHT, OWNER, SIZE, Strokes

WHOLE_STROKES = 16
FIRST_AREA, AREA_HALF_LIFE = 0.25, 30
FLIP_SHARE = 0.3
FIRST_STRIDE, STRIDE_HALF_LIFE = 0.1, 30
"""The share by which a stroke must shrink the radius."""
GROWTH = 2.0
RADIUS = -1
"""The column that genes have beyond those of a stroke."""


class ShrinkingRadius(AttackSearch):
    """After each success the same pattern is tried at ever longer strides, until one fails.

    Attributes:
        radius: In levels; infinite until some pattern has fooled the model.
        run: The successes in a row.
    """

    per_search = ("signs", "strokes", "radius", "run")
    learns_from_labels = True

    def __init__(self, evaluator: AttackEvaluator) -> None:
        super().__init__(evaluator)
        shape, self.levels = self.shape, evaluator.threat.bound
        evaluator.measure, evaluator.projects = Goal.margin, False
        self.least = 1 if evaluator.shrink else self.levels
        self.queries = self.generations = 0
        self.signs = torch.zeros(
            self.searches, *shape, dtype=torch.int8, device=self.generator.device
        )
        self.strokes = Strokes(self.searches, shape, self.generator, mask=evaluator.mask)
        self.run = torch.zeros_like(evaluator.clean_fitness())
        self.radius = self.run + torch.inf
        # Values round up at different fractions of a level, so that any radius can be drawn.
        self.dither = 0.999 * uniform(self.generator, *shape[1:])

    def operators(self) -> Operators:
        return {"mutate": self.strokes.draw}

    def adapters(self) -> Operators:
        return {"mutate": self.strokes.draw_by_deap}

    def generate(self) -> Tensor:
        # Late strokes seldom succeed, so little is lost by trying several at once.
        offspring, lost = offspring_count(self.queries // 8, most=8), self.radius.isinf()[:, None]
        if self.queries < WHOLE_STROKES:
            strokes = self.toolbox.mutate(offspring, area=math.inf)
        else:
            area = FIRST_AREA / (1 + self.queries / AREA_HALF_LIFE)
            strokes = self.toolbox.mutate(offspring, area=area, flips=FLIP_SHARE)
            strokes[:, :, SIZE].masked_fill_(lost[:, :, None], math.inf)
            strokes[:, :, FLIPS].masked_fill_(lost, 0)
        strokes[:, :, HEIGHT].masked_fill_(self.run[:, None] > 0, 0)
        stride = FIRST_STRIDE / (1 + self.queries / STRIDE_HALF_LIFE) * GROWTH ** self.run[:, None]
        radius = (self.radius[:, None] / stride.exp_()).masked_fill_(lost, self._opening_radius())
        return torch.cat(
            [strokes, radius.clamp_(min=self.least)[:, None].expand(-1, offspring, 1)], 2
        )

    def evaluate(self, genes: Tensor) -> Tensor:
        wanted = genes[:, :, HEIGHT] > 0
        wanted[:, 0] = True  # the others would repeat a child that has no stroke
        return self.evaluator.evaluate(genes, self.toolbox.render, wanted)

    def _opening_radius(self) -> float:
        """It grows until something fools. If even the largest fails, half the tries are at eps."""
        if self.queries < 20:
            return min(255, self.levels * 1.5**self.queries)
        return 255 if self.generations % 2 else self.levels

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        signs = self.strokes.painted(self.signs.index_select(0, genes[:, OWNER].long()), genes)
        return shifted(images, signs * (genes[:, RADIUS].view(-1, 1, 1, 1) + self.dither).short())

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        tried = (genes[:, :, HEIGHT] > 0) & (self.radius < torch.inf)[:, None]
        self.strokes.learn(genes, (fitness > 0).float(), tried)
        fooled, best = (fitness > 0).max(1)
        if len(searches := fooled.nonzero()[:, 0]):
            stroke = genes[searches, best[searches]]
            self.signs[searches] = self.strokes.painted(self.signs[searches], stroke)
            self.radius[searches] = stroke[:, RADIUS]
        # At the bound a success has either been confirmed, or was undone and needs a new stroke.
        self.run = (self.run + 1) * (fooled & (self.radius > self.least))
        self.queries += genes.shape[1]
        self.generations += 1
