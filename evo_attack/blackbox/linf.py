"""The L-infinity search with scores: every value sits at ±eps, and strokes redraw their signs."""

import math

import torch
from torch import Tensor

from evo_attack.blackbox.guided_noise import GuidedNoise
from evo_attack.evolve.toolbox import Operators
from evo_attack.proposals.grid import blocked, saturated, shifted, unit
from evo_attack.proposals.strokes import FLIPS, OWNER, SIZE

WHOLE_STROKES = 3
FIRST_AREA, AREA_HALF_LIFE, AREA_EXPONENT = 0.3, 100, 0.7
GAIN_HALF_LIFE = 30
FLIP_SHARE = 0.1
TYPICAL = 16
"""The confidence that stands for the slopes' root mean square, in a scale that fits int8."""
CERTAIN = 100
"""A child that asks for this much ignores the slopes: coherent textures fool some models best."""


class SignedNoise(GuidedNoise):
    """A sign changes unless the slopes speak for it too strongly, or if they speak against it.

    Attributes:
        signs: int8, the parent's.
        confidence: int8, each slope times its sign.
        sizes: With surrogates, in levels. They leave values in doubt short of the bound.
    """

    settings = (
        (0.3, 0.55, 1, 1.7),  # the stroke's side, as a multiple of the schedule's
        (0.5 * TYPICAL, TYPICAL, CERTAIN, CERTAIN),  # the confidence that resists a stroke
    )

    def operators(self) -> Operators:
        return {"mutate": self.strokes.draw}

    def adapters(self) -> Operators:
        return {"mutate": self.strokes.draw_by_deap}

    def genes(self, settings: Tensor) -> Tensor:
        rising = (self.parent > self.originals).logical_or_(self.parent == 255)
        self.signs = rising.view(torch.int8).mul_(2).sub_(1)
        slopes = unit(self.slopes.mean).mul_(TYPICAL * math.sqrt(math.prod(self.shape)))
        self.confidence = slopes.clamp_(1 - CERTAIN, CERTAIN - 1).to(torch.int8).mul_(self.signs)
        if self.steps:
            sizes = (self.parent.float() - self.originals).abs_()
            shares = sizes.div(sizes.amax((1, 2, 3), keepdim=True)).nan_to_num_(1)
            shares.masked_fill_(blocked(self.parent) != 0, 1)
            self.sizes = shares.mul_(self.bound.view(-1, 1, 1, 1)).round_().short()
        strokes = self.toolbox.mutate(settings.shape[1], area=FIRST_AREA, flips=FLIP_SHARE)
        age = self.age.view(-1, 1, 1)
        sides = settings[:, :, :1] * (1 + age / AREA_HALF_LIFE).pow_(-AREA_EXPONENT / 2)
        strokes[:, :, SIZE].mul_(sides).round_().clamp_(min=1)
        if self.least_age < WHOLE_STROKES:
            starting = age < WHOLE_STROKES
            strokes[:, :, SIZE].masked_fill_(starting, math.inf)
            strokes[:, :, FLIPS, None].masked_fill_(starting, 0)
            settings[:, :, 1:2].masked_fill_(starting, CERTAIN)
        return torch.cat([strokes, settings], 2)

    def rewards(self, changes: Tensor, surprises: Tensor) -> Tensor:
        """Gains dwindle as the strokes shrink; scaled, late ones teach as much as early ones."""
        return changes.clamp(min=0).mul_(1 + self.queries / GAIN_HALF_LIFE)

    @staticmethod
    def followed(images: Tensor, directions: Tensor, bounds: Tensor) -> Tensor:
        change = saturated(directions).mul_(bounds.view(-1, 1, 1, 1))
        return shifted(images, change.round_().short())

    def direction_after(self, direction: Tensor, before: Tensor) -> Tensor:
        typical = direction.abs().mean((1, 2, 3), keepdim=True).clamp_(min=1e-9)
        return (typical * (self.parent.float() - before).sign_()).where(
            self.parent != before, direction
        )

    def render_blind(self, images: Tensor, genes: Tensor) -> Tensor:
        owners = genes[:, OWNER].long()
        signs, confidence = (part.index_select(0, owners) for part in (self.signs, self.confidence))
        resisting = genes[:, -1, None, None, None].to(torch.int8)
        least = (resisting == CERTAIN).view(torch.int8) * -CERTAIN
        painted = self.strokes.painted(signs, genes).ne_(signs)
        changing = confidence.lt_(resisting.where(painted.bool(), least))
        # A child like its parent would waste a query, so there the whole stroke is kept.
        changing |= painted.mul_(1 - changing.amax((1, 2, 3), keepdim=True))
        signs = signs.addcmul_(signs, changing, value=-2).short()
        levels = self.bound[owners].short().view(-1, 1, 1, 1)
        if self.steps:
            kept = self.sizes.index_select(0, owners)
            levels = levels.where((self.strokes.windows(genes) | changing) > 0, kept)
        return shifted(images, signs.mul_(levels))
