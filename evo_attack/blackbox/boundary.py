"""The noise searches by labels alone. They hold a change that fools, and make it smaller.

A child turns the parent by one stroke and is tried a little nearer to the original, so one query
settles it and no boundary is ever located precisely. Every child is an 8-bit image. Each answer,
a failure too, also tells on which side of the boundary it lay, and so teaches its normal.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from evo_attack.blackbox.opening import Norm, Opening, euclidean, largest, waves_of
from evo_attack.criteria import Goal
from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.operators import answered, integers, normal, offspring_count, pick, uniform
from evo_attack.evolve.search import AttackSearch
from evo_attack.evolve.toolbox import Operators
from evo_attack.proposals.choices import Choices
from evo_attack.proposals.grid import blocked, onto_sphere, saturated, shifted, unit
from evo_attack.proposals.guide import Guide
from evo_attack.proposals.slopes import Slopes
from evo_attack.proposals.strokes import DOWN, SIZE, TEXTURE, Strokes

FIRST_TURN, LEAST_TURN, MOST_TURN = 0.3, 0.02, 0.7
SUCCESS_RATE, ADAPTATION = 0.2, 0.1
LEAST_STRIDE = 0.001
FADE, FADE_HALF_LIFE = 0.01, 200
MOST_OFFSPRING = 8
MOST_BLOCKED = 0.3
AREA_HALF_LIFE = 60
INHERITING, OWN_WAVE = 0.8, 0.15
"""The shares of strokes that take a proven wave, if there are many searches, and their own."""
DETUNING = 0.015
GUIDED_BONUS = 0.3
"""A surrogate's child tends to fool with more to spare, which its label does not show."""
WAVE = slice(DOWN, TEXTURE + 1)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return torch.linalg.vecdot(first, second)[..., None]


def _unit(vectors: Tensor) -> Tensor:
    return vectors.div(euclidean(vectors)).nan_to_num_(0)


class BoundarySearch(AttackSearch):
    """Its tensors are (searches, 1, values) or (searches, 1, 1), and in levels.

    Attributes:
        opening: Keeps the parent's direction and radius, also once it is over.
        change: The parent's, on the grid.
        slopes: Of a fitness that is -1 at the original and 0 on the boundary.
        waves: The frequencies and colour of the last stroke that fooled; -1 before there is one.
        turn: How far a child strays, which adapts so that a fifth of them fool.
        stride: The logarithm of what the next child is to shrink by without turning, or 0.
    """

    per_search: tuple[str, ...] = (
        *("originals", "opening", "strokes", "choices", "slopes"),
        *("change", "turn", "stride", "waves"),
    )
    learns_from_labels = True
    opening_side: ClassVar[float]
    """Of the first strokes, as a share of the image's."""
    norm: ClassVar[Norm]
    along: ClassVar[Callable[[Tensor], Tensor]]
    """The directions of size 1 that follow (N, ...) slopes."""
    levels_per_unit: ClassVar[int]
    settings: ClassVar[Sequence[Sequence[float]]]
    """The stroke's side; its weight and the slopes'; and how much nearer the child is tried."""
    presses_on: ClassVar[bool]
    """Whether a success is followed by ever longer strides, until one fails."""

    def __init__(self, evaluator: AttackEvaluator) -> None:
        super().__init__(evaluator)
        evaluator.measure, evaluator.projects = Goal.margin, False
        self.originals, bound = evaluator.originals, self.levels_per_unit * evaluator.threat.bound
        self.bound, self.least = bound, 1 if evaluator.shrink else bound
        starts = evaluator.starts(needed=not (evaluator.oracle.graded or evaluator.surrogates))
        self.opening = Opening(
            evaluator, starts, type(self).norm, None if evaluator.shrink else bound
        )
        self.opening.first = min(self.opening.first, bound)
        self.strokes = Strokes(self.searches, self.shape, self.generator, mask=evaluator.mask)
        self.choices = Choices(self.searches, self.settings, self.generator)
        self.slopes, self.change = Slopes(self.originals), torch.zeros_like(self.opening.direction)
        self.stride = torch.zeros_like(self.opening.radius)
        self.waves = self.stride.new_full((self.searches, 1, 4), -1)
        self.turn, self.queries = self.stride + FIRST_TURN, 0
        self.guide = Guide(evaluator) if evaluator.surrogates else None
        self.per_search += ("guide",) if self.guide else ()

    def operators(self) -> Operators:
        return {"mutate": partial(self.strokes.draw, area=1)}

    def adapters(self) -> Operators:
        return {"mutate": partial(self.strokes.draw_by_deap, area=1)}

    def strokes_for(self, offspring: int) -> Tensor:
        return self.toolbox.mutate(offspring)

    @abstractmethod
    def turned(self, waves: Tensor, weight: Tensor, uphill: Tensor) -> tuple[Tensor, Tensor]:
        """The children's directions, and by what share of the parent each differs from it.

        It may take the negative of a wave, unless that is a surrogate's and goes `forwards`.
        """

    @abstractmethod
    def on_the_grid(self, images: Tensor, directions: Tensor, radii: Tensor) -> Tensor:
        """uint8 images, from (N, C, H, W) directions and (N, 1) radii."""

    def shaped(self, waves: Tensor) -> Tensor:
        """Whole waves as directions of the opening."""
        return waves

    def generate(self) -> Tensor:
        """A genome is a direction, and then its radius."""
        offspring, opening = offspring_count(16 + self.queries // 16, MOST_OFFSPRING), self.opening
        side, weight, uphill, nearer = self.choices.draw(offspring).split(1, 2)
        self.open = opening.goes_on
        self.drawn = strokes = self.strokes_for(offspring)
        self._inherit_waves(strokes)
        side = side.masked_fill(self.open, self.opening_side)
        strokes[:, :, SIZE].mul_(side).round_().clamp_(min=1)
        waves = waves_of(self.strokes, strokes)
        direction, difference = self.turned(self._with_guided(waves), weight * self.turn, uphill)
        self.signal = self.turn * difference
        stride = (nearer * self.signal).clamp_(min=LEAST_STRIDE)
        is_first = torch.arange(offspring, device=side.device)[:, None] == 0
        self.pressing = (self.stride > 0) & is_first
        if self.presses_on:
            direction = opening.direction.where(self.pressing, direction)
            stride = self.stride.where(self.pressing, stride)
        self.strides, radius = stride, opening.radius / stride.exp()
        if self.evaluator.some_opening:
            first_direction, first_radius = opening.propose(self.shaped(waves))
            direction = first_direction.where(self.open, direction)
            radius = first_radius.where(self.open, radius)
        return torch.cat([direction, radius.clamp(min=self.least)], 2)

    def _with_guided(self, waves: Tensor) -> Tensor:
        """Surrogates' gradients take the place of some."""
        self.guided = self.forwards = torch.zeros_like(waves[:, :, :1], dtype=torch.bool)
        if self.guide is None:
            return waves
        if self.queries == 0:
            self.opening.take_transfer(self._transferred(self.guide))
        self.guide.draw(waves.shape[1])
        parents = self.change.view_as(self.originals) + self.originals
        gradients = self.guide.directions(parents, ~self.open[:, 0]).flatten(2)
        self.guided = self.guide.guided[..., None]
        self.forwards = self.guide.towards_goal[..., None]
        return gradients.where(self.guided, waves)

    def _transferred(self, guide: Guide) -> Tensor:
        radii, along = torch.full_like(self.turn[:, 0], self.opening.first), type(self).along
        slopes = guide.transfer(lambda total: self.on_the_grid(self.originals, along(total), radii))
        return along(slopes).view_as(self.change)

    def _inherit_waves(self, strokes: Tensor) -> None:
        """Some take a wave that has lately fooled the model, on any image, and detune it."""
        shape = strokes.shape[:2]
        donors = self.waves[integers(self.generator, len(self.waves), *shape), 0]
        chance = uniform(self.generator, *shape, 1)
        donors = self.waves.where(chance < OWN_WAVE, donors)
        donors[:, :, :2] += normal(self.generator, *shape, 2) * DETUNING
        inherits = (chance < INHERITING * shape[0] / (shape[0] + 2)) & (donors[:, :, -1:] >= 0)
        strokes[:, :, WAVE] = donors.where(inherits, strokes[:, :, WAVE])

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        return self.on_the_grid(images, genes[:, :-1].reshape(images.shape), genes[:, -1:])

    def evaluate(self, genes: Tensor) -> Tensor:
        self.children = self.originals[:, None].repeat(1, genes.shape[1], 1, 1, 1)
        return self.evaluator.evaluate(genes, self.toolbox.render, asked=self.children)

    def sizes(self, genes: Tensor, changes: Tensor) -> Tensor:
        return genes[:, :, -1:]

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        opening, fooled = self.opening, fitness > 0
        changes = self.children.flatten(2).float().sub_(self.originals.flatten(1)[:, None])
        sizes = self.sizes(genes, changes)
        moved = answered(fitness) & ~(self.open | self.pressing)[:, :, 0]
        self._learn_normal(changes - self.change, fooled, moved)
        gains = (opening.radius / sizes).log_()[:, :, 0].nan_to_num_(0, 0).clamp_(min=0)
        self.choices.learn(gains.mul_(fooled & moved), moved)
        surplus = ((fooled.float() - SUCCESS_RATE) * moved).sum(1).view_as(self.turn)
        self.turn = (self.turn * surplus.mul_(ADAPTATION).exp_()).clamp_(LEAST_TURN, MOST_TURN)
        if self.guide:
            credited = gains * (1 + GUIDED_BONUS * self.guide.guided)
            self.guide.learn(credited, moved, favouring_blind=False)
        rivals = (self.open & ~opening.closing & ~opening.lost)[:, :, 0] & answered(fitness)
        moved = moved & ~self.guided[:, :, 0]
        self.strokes.learn(self.drawn, fooled.float(), moved | rivals)
        best = sizes[:, :, 0].where(fooled, torch.inf).argmin(1, keepdim=True)
        won = fooled.any(1).view_as(self.turn)
        opening.take(pick(genes, best)[:, :, :-1], pick(sizes, best), won)
        proved = won & pick(rivals | moved, best)[:, :, None]
        self.waves = pick(self.drawn, best)[:, :, WAVE].where(proved, self.waves)
        self.change = pick(changes, best).where(won, self.change)
        if self.presses_on:
            stride = 2 * pick(self.strides.where(self.pressing, self.signal / 2), best)
            self.stride = stride * (won & ~self.open & (opening.radius > self.least))
        # The original and the boundary fix the scale of the slopes.
        slopes = self.slopes.mean.view_as(self.change)
        missing = (1 - _dot(slopes, self.change)) / _dot(self.change, self.change).clamp_(min=1)
        slopes.mul_(~self.open).addcmul_(self.change, missing.where(~self.open, 0))
        self.queries += genes.shape[1]
        self.evaluator.note_excess(opening.radius.flatten() / self.bound, self.open.flatten())

    def _learn_normal(self, steps: Tensor, fooled: Tensor, known: Tensor) -> None:
        """A child's fitness is taken to be its expected value, given the side it fell on."""
        slopes = self.slopes.mean.view_as(self.change)
        slopes.mul_((1 - FADE / (1 + self.queries / FADE_HALF_LIFE)) ** steps.shape[1])
        expected = _dot(slopes, steps)[:, :, 0]
        spread = (self.turn * euclidean(steps) / euclidean(self.change))[:, :, 0]
        spread = spread.copysign_(fooled.float() - 0.5)
        agreement = (expected / spread).nan_to_num_(0).clamp_(-4, 4)
        density = agreement.square().div_(-2).exp_().div_(math.sqrt(math.tau))
        changes = expected.addcmul_(spread, density.div_(torch.special.ndtr(agreement)))
        self.slopes.learn(steps, changes.nan_to_num_(0, 0, 0), known, self.strokes.likely_slopes())


class L2Boundary(BoundarySearch):
    norm, levels_per_unit, presses_on, opening_side = euclidean, 255, False, 0.7
    along = unit
    settings = ((0.12, 0.25, 0.5, 1), (0.7, 1, 1.5, 2.5), (0, 0.3, 0.6, 1), (0, 0.2, 0.5, 1))

    def turned(self, waves: Tensor, weight: Tensor, uphill: Tensor) -> tuple[Tensor, Tensor]:
        direction, radius = self.opening.direction, self.opening.radius
        pixels = self.originals.flatten(1)[:, None].float()
        walls, slopes = blocked(pixels + self.change).float(), self.slopes.mean.view_as(pixels)
        slopes = (slopes * walls).le_(0).mul_(slopes)
        slopes.addcmul_(direction, _dot(slopes, direction), value=-1).mul_(radius)
        waves = _unit(waves.addcmul(direction, _dot(waves, direction), value=-1))
        # A wave goes the way that the slopes favour, unless that is into black or white.
        pushing = _dot(walls, waves * waves.abs())
        way = (-pushing).where(pushing.abs() > MOST_BLOCKED, _dot(slopes, waves))
        waves.mul_(weight.copysign(way.masked_fill_(self.forwards, 1)))
        aim = waves.addcmul_(slopes, uphill).add_(direction)
        return _unit(aim.mul_(radius).add_(pixels).clamp_(0, 255).sub_(pixels)), weight

    def on_the_grid(self, images: Tensor, directions: Tensor, radii: Tensor) -> Tensor:
        return onto_sphere(images, directions, radii / 255)

    def sizes(self, genes: Tensor, changes: Tensor) -> Tensor:
        return euclidean(changes)


class LinfBoundary(BoundarySearch):
    norm, levels_per_unit, presses_on, opening_side = largest, 1, True, math.inf
    along = saturated
    settings = ((0.2, 0.35, 0.5, 0.8), (2, 4, 8, 16), (0, 0, 0.3, 1), (0.2, 0.5, 1, 2))

    def __init__(self, evaluator: AttackEvaluator) -> None:
        super().__init__(evaluator)
        # Values round up at different fractions of a level, so that any radius can be drawn.
        self.dither = 0.001 + 0.998 * uniform(self.generator, *self.shape[1:])

    def strokes_for(self, offspring: int) -> Tensor:
        return self.toolbox.mutate(offspring, area=1 / (1 + self.queries / AREA_HALF_LIFE))

    def shaped(self, waves: Tensor) -> Tensor:
        return waves.sign()

    def turned(self, waves: Tensor, weight: Tensor, uphill: Tensor) -> tuple[Tensor, Tensor]:
        direction, radius, values = self.opening.direction, self.opening.radius, waves.shape[2]
        # Of a wave and its negative, take the one that changes more.
        way = _dot(waves, direction).neg_().masked_fill_(self.forwards, 1)
        aim = _unit(waves).mul_((weight * math.sqrt(values)).copysign(way))
        slopes = self.slopes.mean.view_as(direction)
        aim.addcmul_(slopes, uphill * radius * values).add_(direction).clamp_(-1, 1)
        pixels = self.originals.flatten(1)[:, None].float()
        before, after = (pixels.addcmul(way, radius).clamp_(0, 255) for way in (direction, aim))
        return aim, euclidean(after.sub_(before)) / euclidean(before.sub_(pixels))

    def on_the_grid(self, images: Tensor, directions: Tensor, radii: Tensor) -> Tensor:
        levels = self.dither.addcmul(directions.abs(), radii[:, :, None, None])
        return shifted(images, levels.copysign_(directions).short())
