"""The patch search by labels alone. It holds a larger square that fools, and makes it smaller."""

import torch
from torch import Tensor

from evo_attack.blackbox.extent import ShrinkingExtent
from evo_attack.blackbox.patch import CENTRE_WEIGHT, StrokesAndMoves
from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.operators import normal, uniform
from evo_attack.proposals.gradient_prior import TRANSFERS, patch_prior
from evo_attack.proposals.places import Places, patch_weights
from evo_attack.proposals.strokes import CENTRE, FLIPS, SIZE, Strokes

FLIP_SHARE = 0.2
NUDGE = 0.25
PAINT, SLIDE, CARRY, JUMP = range(4)
"""A child gets a stroke; or its square slides over the paint; or takes it along, near or far."""


class PatchBoundary(StrokesAndMoves, ShrinkingExtent):
    """The paint covers the whole image, and the square is a window on it.

    Attributes:
        anchor: (searches, 2) the row and column of one corner of the square, which is whole.
        way: (searches, 2) 1 or -1: where the square lies from there.
    """

    per_search = (*ShrinkingExtent.per_search, "strokes", "places", "anchor", "way")
    settings = (
        (PAINT, PAINT, PAINT, SLIDE, CARRY, JUMP),
        (0.15, 0.25, 0.35, 0.5, 0.7, 1),  # the stroke's side, as a share of the square's
        (0.3, 0.5, 0.7, 1, 1.5, 2),  # how much smaller the child is, in strides
    )
    strides, guesses, growth, opening, challenge = (0.03, 0.1, 0.3), 16, 1.3, 48, 0.95

    def __init__(self, evaluator: AttackEvaluator) -> None:
        sides, device = evaluator.oracle.shape[1:], evaluator.generator.device
        super().__init__(evaluator, max(sides), patch_prior(evaluator))
        self.strokes = Strokes(self.searches, self.shape, self.generator)
        weights = None if (mask := evaluator.mask) is None else patch_weights(mask, self.bound)
        self.places = Places(self.searches, sides, self.generator, CENTRE_WEIGHT, weights)
        self.sides = torch.tensor(sides, device=device).float()
        self.steps = torch.arange(self.largest, device=device)
        self.anchor = self.extent.new_zeros(self.searches, 2)
        self.way = self.anchor + 1

    def move(self, places: Tensor, brood: int) -> Tensor:
        return self.places.draw(brood)

    def step_for(self, settings: Tensor) -> Tensor:
        return settings[:, 2:] * self.extent

    def varied(self, settings: Tensor, moving: Tensor, extent: Tensor) -> tuple[Tensor, Tensor]:
        kind, whole = settings[:, :1].where(moving, -1), extent.ceil()
        self.jumped, before = self.fresh | (kind == JUMP), self._first(self.anchor, self.way, whole)
        room = (self.sides - whole).clamp_(min=0)
        nudge = normal(self.generator, *before.shape).mul_((NUDGE * whole).clamp_(min=0.8)).round_()
        self.place = self.toolbox.move(before / room.clamp(min=1), 1)[:, 0]
        first = before.addcmul(nudge, (kind == SLIDE) | (kind == CARRY))
        first = (self.place * (room + 1)).floor_().where(self.jumped, first)
        if self.prior and self.queries < TRANSFERS:
            first = self.prior.best_square(self.bound).float().where(self.fresh, first)
        first = first.clamp_(min=0).minimum(room)
        turned = (uniform(self.generator, *first.shape) < 0.5) & (
            (kind == SLIDE) | (whole > 2 * self.bound)
        )
        way = self.way.where(~turned, -self.way)
        self.child = first.addcmul(whole - 1, way < 0), way
        carried = (first - before).mul_((kind >= CARRY) & (kind <= JUMP)).long()
        colours = self._painted(
            self._rolled(carried), settings[:, 1:2], kind == PAINT, first, whole
        )
        depth = (self.steps - self.child[0][:, :, None]).mul_(way[:, :, None])
        lines = (extent[:, :, None] - depth).clamp_(0, 1).mul_(depth >= 0)
        opacity = lines[:, 0, : self.height, None].minimum(lines[:, 1, None, : self.width])
        return opacity.flatten(1), colours

    @staticmethod
    def _first(anchor: Tensor, way: Tensor, side: Tensor) -> Tensor:
        """The top row and the left column."""
        return anchor.addcmul(1 - side, way < 0)

    def _rolled(self, shifts: Tensor) -> Tensor:
        rows, columns = (
            (self.steps[:side] - shifts[:, axis, None]) % side
            for axis, side in enumerate((self.height, self.width))
        )
        sources = (rows[:, :, None] * self.width + columns[:, None]).view(len(shifts), 1, -1)
        return self.colours.gather(2, sources.expand_as(self.colours))

    def _painted(
        self, colours: Tensor, share: Tensor, painting: Tensor, first: Tensor, side: Tensor
    ) -> Tensor:
        """With a stroke within the square where it is `painting`, and all over if it is fresh."""
        self.drawn, self.painting = self.toolbox.mutate(1, area=1, flips=FLIP_SHARE), painting
        stroke = self.drawn[:, 0].clone()
        stroke[:, CENTRE] = first.addcmul(uniform(self.generator, *first.shape), side) / self.sides
        stroke[:, SIZE] = (stroke[:, SIZE] * share * side / self.sides).round_().clamp_(min=1)
        stroke[:, SIZE].mul_(painting).masked_fill_(self.fresh, torch.inf)
        stroke[:, FLIPS, None].masked_fill_(self.fresh, 0)
        signs = (colours > 127).view(torch.int8).mul_(2).sub_(1).view(-1, *self.shape)
        signs = self.strokes.painted(signs, stroke)
        if self.prior:
            signs = self.prior.mean.where(self.prior.guided[:, :, None, None], signs)
        corners = 255.0 * (signs > 0).flatten(2)
        return corners.where(self.strokes.windows(stroke).flatten(2) > 0, colours)

    def keep(self, fooled: Tensor, moved: Tensor) -> None:
        self.anchor, self.way = (
            new.where(fooled, old)
            for new, old in zip(self.child, (self.anchor, self.way), strict=True)
        )
        painted = (self.painting & moved) | self.fresh
        blind = painted & ~self.prior.guided if self.prior else painted
        self.strokes.learn(self.drawn, fooled.float(), blind)
