"""How the noise searches by labels begin: with any change that fools, however large."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.search import PerSearch
from evo_attack.proposals.strokes import Strokes

QUERIES, QUERIES_TO_A_TARGET = 44, 8
GROWTH, RETREAT, CHALLENGE = 1.4, 0.65, 0.8
"""The radius of the next try: while nothing fools; at most, on closing in; for a rival wave."""
BRACKET, FINE_BRACKET, FIRST_LEVELS = 2, 1.1, 6
RIVALS_TO_A_TRANSFER = 5
Norm = Callable[[Tensor], Tensor]
"""Maps (..., values) changes to their (..., 1) sizes."""


class Opening(PerSearch):
    """It closes in along the best direction so far, and then tries large waves just inside that.

    Its tensors are (searches, 1, values) or (searches, 1, 1), and in levels.

    Attributes:
        direction: Of size 1. At first it leads to the search's start, if it has one.
        radius: At which that direction fools; infinite until one does.
        failing: The largest radius at which it did not.
        untried: The start's distance, until that has been tried.
        closing: Where the latest child kept that direction.
        steadfast: Where waves are no rival, since a start shows the way to a target.
        transferring: Where the latest child had the direction that surrogates gave.
        unbeaten: If that is the best direction, how many waves have failed to beat it; else -1.
    """

    per_search: tuple[str, ...] = (
        *("direction", "radius", "failing", "untried"),
        *("steadfast", "closing", "transferring", "unbeaten"),
    )
    transfer: Tensor | None = None

    def __init__(
        self, evaluator: AttackEvaluator, starts: Tensor, norm: Norm, first: float | None = None
    ) -> None:
        """The waves begin at the radius `first`, or by default at a few levels per value."""
        change, mask = starts.float() - evaluator.originals, evaluator.mask
        change = (change if mask is None else change * mask).flatten(1)[:, None]
        self.norm, self.untried = norm, norm(change)
        self.direction = change.div_(self.untried).nan_to_num_(0)
        self.failing, self.closing = torch.zeros_like(self.untried), self.untried > 0
        self.radius = self.failing + torch.inf
        self.steadfast = (self.untried > 0) & evaluator.goals.targeted
        self.transferring = torch.zeros_like(self.steadfast)
        self.unbeaten = self.transferring.long() - 1
        level = float(norm(torch.ones_like(change[:1])))
        self.largest = 255 * level
        self.first, self.queries = min(first or FIRST_LEVELS * level, self.largest), 0

    @property
    def lost(self) -> Tensor:
        return self.radius == torch.inf

    @property
    def goes_on(self) -> Tensor:
        hurried = self.steadfast & (self.queries >= QUERIES_TO_A_TARGET)
        hurried |= self.unbeaten >= RIVALS_TO_A_TRANSFER
        return self.lost | (~hurried & (self.queries < QUERIES))

    def take_transfer(self, direction: Tensor) -> None:
        """From surrogates. It is tried first, and then in turn with waves until one fools."""
        self.transfer = direction
        self.per_search += ("transfer",)

    def propose(self, waves: Tensor) -> tuple[Tensor, Tensor]:
        """A direction and a radius for each of the (searches, offspring, values) waves."""
        lost, transferred = self.lost, self.unbeaten >= 0
        turn = self.transfer is not None and self.queries % 2 == 0
        self.transferring = lost & turn & ((self.untried == 0) | (self.queries == 0))
        starting = (self.untried > 0) & ~self.transferring
        bracket = torch.where(transferred, FINE_BRACKET, BRACKET)
        self.closing = starting | (
            ~lost & (self.steadfast | (self.radius > bracket * self.failing))
        )
        midway = (self.radius + self.failing) / 2
        nearer = midway.where(self.steadfast, midway.maximum(RETREAT * self.radius))
        rival = (CHALLENGE * self.radius).masked_fill_(lost, self._radius_while_lost())
        # A start may only just fool, so rounding must not shorten it.
        radius = (self.untried * (1 + 1e-5)).where(starting, nearer).where(self.closing, rival)
        waves = waves.div(self.norm(waves)).nan_to_num_(0)
        if self.transfer is not None:
            waves = self.transfer.where(self.transferring, waves)
        return self.direction.where(self.closing, waves), radius.expand(-1, waves.shape[1], -1)

    def _radius_while_lost(self) -> float:
        """It grows to the largest, and begins again."""
        steps = max(1, math.ceil(math.log(self.largest / self.first, GROWTH)) + 1)
        return min(self.first * GROWTH ** (self.queries % steps), self.largest)

    def take(self, direction: Tensor, radius: Tensor, fooled: Tensor) -> None:
        """The outcome of each search's one child, or of its best."""
        missed = self.closing & ~fooled & ~self.lost
        self.failing = radius.where(missed, self.failing).masked_fill_(fooled & ~self.closing, 0)
        self.direction = direction.where(fooled, self.direction)
        self.radius = radius.where(fooled, self.radius)
        self.untried = self.untried * (self.transferring & ~fooled)
        self.steadfast = self.steadfast & (~self.lost | (self.untried > 0))
        unbeaten = (self.unbeaten + (~self.closing & (self.unbeaten >= 0))).where(
            self.closing | ~fooled, self.transferring.long() - 1
        )
        self.unbeaten = self.unbeaten.where(self.unbeaten >= RIVALS_TO_A_TRANSFER, unbeaten)
        self.queries += 1


def waves_of(strokes: Strokes, genes: Tensor) -> Tensor:
    """(searches, offspring, values) from as many strokes."""
    flat = genes.flatten(0, 1)
    waves = strokes.waves(flat, strokes.windows(flat)) * strokes.colours(flat)
    return waves.view(*genes.shape[:2], -1)


def euclidean(changes: Tensor) -> Tensor:
    return torch.linalg.vector_norm(changes, dim=-1, keepdim=True)


def largest(changes: Tensor) -> Tensor:
    return changes.abs().amax(-1, keepdim=True)
