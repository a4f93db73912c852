"""What the noise searches with scores share: a (1 + λ) strategy that also estimates slopes."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from evo_attack.blackbox.guided_steps import GuidedSteps
from evo_attack.criteria import Goal
from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.operators import answered, offspring_count, pick_or_keep
from evo_attack.evolve.search import AttackSearch
from evo_attack.oracle.condensing import FEW_CLASSES
from evo_attack.proposals.choices import Choices
from evo_attack.proposals.slopes import Slopes
from evo_attack.proposals.strokes import Strokes

MOST_OFFSPRING = 16
FADE, FADE_HALF_LIFE = 0.005, 200
"""Per query: slopes go stale as the search moves, which it does less and less."""
FIRST_CHECK = 128
MOST_SHRINKING, RECOVERY, FIRST_GROWTH = 0.25, 0.1, 0.3
FIRST_LEVELS = 8
"""Where shrinking begins, however large the bound: it is quicker to grow than to come down."""
LEAST_PROGRESS = 0.015
"""Of all that a search has gained, the share that the latter half of its queries must add."""


class GuidedNoise(AttackSearch):
    """A child is the parent, moved along the estimated slopes and by one stroke.

    Attributes:
        choices: Draws each child's settings from `settings`: how large a stroke, how far, and such.
        parent: The best image since the last restart, of this `fitness`.
        to_beat: That fitness, or minus infinity where any child is to replace the parent.
        bound: (searches,) in the threat's units. It is at most the `ceiling`, the evaluator's.
        age: The queries since the last restart. The host knows it to be `least_age` or more.
        next_check: The age at which a search must have gained on its `milestone`.
    """

    per_search: tuple[str, ...] = (
        *("originals", "strokes", "choices", "slopes", "parent", "bound", "ceiling"),
        *("clean", "fitness", "to_beat", "age", "next_check", "milestone"),
    )
    falls_back_on_labels = True
    settings: ClassVar[Sequence[Sequence[float]]]

    def __init__(self, evaluator: AttackEvaluator) -> None:
        super().__init__(evaluator)
        evaluator.projects = False
        goals, few = evaluator.goals, evaluator.oracle.classes <= FEW_CLASSES
        if goals.by_top_class and goals.criterion.built_in and few:
            # In it every near rival counts. Among many classes, far ones would drown the nearest.
            evaluator.measure = Goal.loss
        self.originals = self.parent = evaluator.originals
        self.strokes = Strokes(self.searches, self.shape, self.generator, mask=evaluator.mask)
        self.choices = Choices(self.searches, self.settings, self.generator)
        self.slopes, self.bound = Slopes(self.originals), evaluator.bound.float()
        self.ceiling = self.bound
        if evaluator.shrink:
            self.bound = self.bound.clamp(max=FIRST_LEVELS * self.one_level)
        self.clean = self.fitness = self.milestone = evaluator.clean_fitness()
        self.to_beat = torch.full_like(self.clean, -torch.inf)
        self.age, self.least_age, self.queries = torch.zeros_like(self.clean), 0, 0
        self.next_check = self.age + FIRST_CHECK
        self.steps = GuidedSteps(evaluator, type(self).followed) if evaluator.surrogates else None
        self.per_search += ("steps",) if self.steps else ()

    @property
    def one_level(self) -> float:
        """The distance of an image that is one level brighter all over."""
        black = torch.zeros_like(self.originals[:1])
        return float(self.evaluator.threat.distance(black, black + 1))

    @abstractmethod
    def genes(self, settings: Tensor) -> Tensor:
        """A stroke for each of the (searches, offspring, ...) settings, and then those settings."""

    @abstractmethod
    def render_blind(self, images: Tensor, genes: Tensor) -> Tensor:
        """The children that those genes give."""

    @staticmethod
    @abstractmethod
    def followed(images: Tensor, directions: Tensor, bounds: Tensor) -> Tensor:
        """uint8 images, each moved along its direction as far as its bound allows."""

    @abstractmethod
    def direction_after(self, direction: Tensor, before: Tensor) -> Tensor:
        """One that leads to the parent, from one that led to the parent `before` it."""

    def rewards(self, changes: Tensor, surprises: Tensor) -> Tensor:
        """What teaches the choice of places and textures."""
        return surprises

    def generate(self) -> Tensor:
        if self.evaluator.shrink:
            self._follow_bound()
        offspring = offspring_count(16 + self.queries // 4, MOST_OFFSPRING)
        genes = self.genes(self.choices.draw(offspring))
        if self.steps is None:
            return genes
        # After a restart, surrogates would lead straight back to the optimum that it has left.
        wanted = (self.age >= min(self.queries, FIRST_CHECK))[:, None]
        proposed = self.steps.propose(self.parent, self.bound, offspring, wanted)
        return torch.cat([genes, proposed[..., None]], 2)

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        """With surrogates, a last gene names the image that they have proposed; or it is -1."""
        if self.steps is None:
            return self.render_blind(images, genes)
        proposed, blind = genes[:, -1].long(), self.render_blind(images, genes[:, :-1])
        return self.steps.images[proposed].where(proposed.view(-1, 1, 1, 1) >= 0, blind)

    def _follow_bound(self) -> None:
        """A success with much to spare takes the bound well below the evaluator's."""
        evaluator, ceiling = self.evaluator, self.evaluator.bound.float()
        tightened = ceiling < self.ceiling
        share = (self.clean / (self.clean - self.fitness)).nan_to_num_(1).clamp_(MOST_SHRINKING, 1)
        leap = self.bound * share.where(self.clean < 0, 1)
        leap = leap.ceil_() if evaluator.threat.whole else leap
        # After a leap that brought no success, it creeps back.
        rate = torch.where(evaluator.fooled[evaluator.active], RECOVERY, FIRST_GROWTH)
        back = self.bound * (ceiling / self.bound).pow_(rate) + 0.002 * ceiling
        back = back.ceil_() if evaluator.threat.whole else back
        self.bound, self.ceiling = leap.where(tightened, back).minimum(ceiling), ceiling
        self.to_beat = self.to_beat.masked_fill(tightened, -torch.inf)

    def evaluate(self, genes: Tensor) -> Tensor:
        self.children = self.parent[:, None].repeat(1, genes.shape[1], 1, 1, 1)
        return self.evaluator.evaluate(genes, self.toolbox.render, asked=self.children)

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        offspring, known = fitness.shape[1], answered(fitness)
        changes = (fitness - self.fitness[:, None]).nan_to_num_(0, 0, 0)
        steps = self.children.flatten(2).float().sub_(self.parent.flatten(1)[:, None].float())
        fade = 1 - FADE * FADE_HALF_LIFE / (self.age + FADE_HALF_LIFE)
        fade = fade.pow_(offspring) if offspring > 1 else fade
        self.slopes.mean.mul_(fade.view(-1, 1, 1, 1))
        # Steps along a surrogate's gradients would mislead the estimate about frequencies.
        blind = known if self.steps is None else known & ~self.steps.guided
        surprises = self.slopes.learn(steps, changes, blind, self.strokes.likely_slopes())
        comparable = known & (self.to_beat > -torch.inf)[:, None]
        if self.queries:
            self.strokes.learn(genes, self.rewards(changes, surprises), blind)
            blind = blind & comparable
            self.choices.learn(changes.clamp(min=0).mul_(blind), blind)
        # The blind moves keep their own schedule, so that they lose little to a useless surrogate.
        ageing = 0 if self.steps and self.steps.before_any_blind_child else offspring
        best_fitness, best = fitness.max(1)
        # Ties are kept, to drift across scores that are flat or rounded.
        wins = best_fitness >= self.to_beat.clamp(min=-1e38)
        before = self.parent
        self.parent = pick_or_keep(self.children, best, wins, before)
        if self.steps:
            self.steps.learn(changes, comparable, self.fitness - self.clean)
            self.steps.select(best, wins, self.direction_after(self.steps.direction, before))
        self.fitness = best_fitness.where(wins, self.fitness)
        self.to_beat = self.to_beat.maximum(best_fitness)
        self.age += ageing
        self.least_age, self.queries = self.least_age + ageing, self.queries + ageing
        if self.queries % FIRST_CHECK < ageing:
            self._restart_where_stalled()

    def _restart_where_stalled(self) -> None:
        due = self.age >= self.next_check
        progress, gain = self.fitness - self.milestone, self.fitness - self.clean
        stalled = due & (progress < LEAST_PROGRESS * gain) & (not self.evaluator.shrink)
        self.parent = self.originals.where(stalled.view(-1, 1, 1, 1), self.parent)
        self.slopes.mean.masked_fill_(stalled.view(-1, 1, 1, 1), 0)
        if self.steps:
            self.steps.direction.masked_fill_(stalled.view(-1, 1, 1, 1), 0)
        self.fitness = self.clean.where(stalled, self.fitness)
        self.to_beat = self.to_beat.masked_fill(stalled, -torch.inf)
        self.milestone = self.fitness.where(due, self.milestone)
        self.next_check = (self.next_check * (1 + due)).masked_fill_(stalled, FIRST_CHECK)
        self.age, self.least_age = self.age.masked_fill_(stalled, 0), 0
