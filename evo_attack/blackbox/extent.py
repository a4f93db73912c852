"""What the pixel and patch searches by labels share: a change that fools, of a falling extent.

The last pixel, or the square's outer edge, is only partly painted. So the extent is a real
number, and a move that gains less than a whole pixel still shows.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from evo_attack.criteria import Goal
from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.operators import answered
from evo_attack.evolve.search import AttackSearch
from evo_attack.proposals.choices import Choices
from evo_attack.proposals.gradient_prior import GradientPrior

CYCLE = 32
"""While nothing fools, the extent grows to the largest and begins again after so many queries."""
SUCCESS_RATE, ADAPTATION = 0.25, 0.15
FRESH_GAIN = 0.2
"""What a fresh child that fools is taken to gain, in the logarithm of the extent."""


class ShrinkingExtent(AttackSearch):
    """One child a generation, which is tried at a smaller extent than its parent's.

    A genome is (1 + C, positions): each pixel's opacity, and its colour.

    Attributes:
        colours: (searches, C, positions) the parent's. At first they are those of its start.
        extent: (searches, 1) the parent's; infinite until something fools.
        starting: The start's extent until that has been tried, or 0.
        stride: It adapts so that a quarter of the children fool.
        pressing: After a success, how much smaller the next child is with no other change; or 0.
        fresh: Where the latest child owed nothing to its parent.
        prior: From surrogates, if there are any. It reads the parent's `image`.
    """

    per_search: tuple[str, ...] = ("choices", "colours", "extent", "starting", "stride", "pressing")
    learns_from_labels = True
    settings: ClassVar[Sequence[Sequence[float]]]
    strides: ClassVar[tuple[float, float, float]]
    """The least, the first and the most."""
    guesses: ClassVar[int]
    """So many first children have the allowed extent, since many images fall to a good guess."""
    growth: ClassVar[float]
    opening: ClassVar[int]
    challenge: ClassVar[float]
    """For the first so many queries, fresh children are tried at this share of the parent's."""

    def __init__(
        self, evaluator: AttackEvaluator, largest: int, prior: GradientPrior | None
    ) -> None:
        super().__init__(evaluator)
        evaluator.measure, evaluator.projects = Goal.margin, False
        self.largest, self.bound = largest, int(evaluator.threat.bound)
        self.least = 1 if evaluator.shrink else self.bound
        self.choices = Choices(self.searches, self.settings, self.generator)
        starts = evaluator.starts()
        self.colours = starts.flatten(2).float()
        has_start = (starts != evaluator.originals).flatten(1).any(1, keepdim=True)
        self.starting, self.pressing = has_start * float(largest), has_start * 0.0
        self.extent, self.stride = self.pressing + torch.inf, self.pressing + self.strides[1]
        self.queries = 0
        self.prior, self.image = prior, evaluator.originals
        self.per_search += ("prior", "image") if prior else ()

    @abstractmethod
    def varied(self, settings: Tensor, moving: Tensor, extent: Tensor) -> tuple[Tensor, Tensor]:
        """The children's opacities and colours. Only those that are `moving` or `fresh` change."""

    @abstractmethod
    def step_for(self, settings: Tensor) -> Tensor:
        """(searches, 1) how much smaller a child is to be, in strides."""

    @abstractmethod
    def keep(self, fooled: Tensor, moved: Tensor) -> None:
        """Take over what else the latest children had, where they `fooled`."""

    def generate(self) -> Tensor:
        settings = self.choices.draw(1)[:, 0]
        step = (self.stride * self.step_for(settings)).where(self.pressing == 0, self.pressing)
        self.step = step.minimum(self.extent / 2)
        extent, lost, starting = self.extent - self.step, self.extent.isinf(), self.starting > 0
        rival = self.queries < self.opening and not self.evaluator.goals.targeted
        self.fresh = ~starting & (lost | ((self.pressing == 0) & rival))
        fresh_extent = (self.challenge * self.extent).masked_fill_(lost, self._extent_while_lost())
        extent = self.starting.where(starting, fresh_extent.where(self.fresh, extent))
        self.tried = extent.clamp_(self.least, self.largest)
        self.moving = ~(self.fresh | lost) & (self.pressing == 0)
        if self.prior:
            self.prior.draw(self.image, wanted=self.moving | self.fresh)
        opacity, colours = self.varied(settings, self.moving, self.tried)
        return torch.cat([opacity.clamp_(0, 1)[:, None], colours], 1)[:, None]

    def _extent_while_lost(self) -> float:
        if self.evaluator.shrink:
            return min(self.bound, self.largest**0.4) * self.growth ** (self.queries % CYCLE)
        extent = self.bound * self.growth ** (max(self.queries - self.guesses, 0) % CYCLE)
        return self.bound if extent > self.growth * self.largest else extent

    def render(self, images: Tensor, genes: Tensor) -> Tensor:
        painted = images.flatten(2).float().lerp_(genes[:, 1:], genes[:, :1])
        return painted.round_().byte().view_as(images)

    def update(self, genes: Tensor, fitness: Tensor) -> None:
        fooled, moved, extent = fitness > 0, answered(fitness) & self.moving, self.tried
        self.keep(fooled, moved)
        gains = (self.extent / extent).log_().nan_to_num_(0, 0).mul_(fooled & moved)
        self.choices.learn(gains, moved)
        if self.prior:
            self.prior.learn(gains.where(moved, FRESH_GAIN * fooled), moved | self.fresh)
            child = self.render(self.prior.originals, genes[:, 0])
            self.image = child.where(fooled[:, :, None, None], self.image)
        surplus = (fooled.float() - SUCCESS_RATE).mul_(ADAPTATION * moved)
        self.stride = (self.stride * surplus.exp_()).clamp_(self.strides[0], self.strides[2])
        further = (2 * self.step).where(moved | (self.pressing > 0), extent / 4)
        self.pressing = further.where(fooled & (extent > self.least), 0)
        self.extent = extent.where(fooled, self.extent)
        self.colours = genes[:, 0, 1:].where(fooled[:, None], self.colours)
        self.starting, self.queries = torch.zeros_like(self.starting), self.queries + 1
        opening = self.extent[:, 0].isinf() | (self.queries <= self.opening)
        self.evaluator.note_excess(self.extent[:, 0] / self.bound, opening)
