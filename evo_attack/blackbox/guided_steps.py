"""How surrogates vary the parent of a noise search with scores.

Their steps are far finer than one level. So they add up in an unrounded direction, and the parent
is what that direction comes to on the grid.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from evo_attack.evolve.attack_evaluator import AttackEvaluator
from evo_attack.evolve.operators import pick
from evo_attack.evolve.search import PerSearch
from evo_attack.proposals.grid import unit
from evo_attack.proposals.guide import Guide, Transfer

OPENING = (
    Transfer(),
    Transfer(exact=True),
    None,
    *(Transfer(passed_over=rivals, inheriting=0.7) for rivals in (1, 2, 3)),
    Transfer(inheriting=1.5),
)
"""The first children. The blind one among them shows whether the rest are worth their queries."""
BLIND_TRIAL = OPENING.index(None)
TRUSTING_ALL = 0.65
"""If a transfer was ahead in this share of the searches, the others were only unlucky."""
FOLLOWING, MEMORY, RMS_RATE = 0.5, 0.7, 0.15
Follow = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps (N, C, H, W) originals and directions, and (N,) bounds, to uint8 images."""


class GuidedSteps(PerSearch):
    """A child is the parent's direction, plus a step along a fresh gradient, plus `pending`.

    Attributes:
        direction: (searches, C, H, W) the parent's, of length 1.
        pending: What the latest children have shown to pay: mostly the opposite of their steps.
        mean_square: (searches, 1) a running one, of the slopes along those steps.
        trusted: (searches, 1) whether the opening goes on.
        guided: (searches, offspring) which of the latest children are among `images`.
    """

    per_search = ("guide", "direction", "pending", "mean_square", "trusted")

    def __init__(self, evaluator: AttackEvaluator, follow: Follow) -> None:
        self.guide, self._evaluator, self._follow = Guide(evaluator), evaluator, follow
        self.direction = torch.zeros_like(evaluator.originals, dtype=torch.float32)
        self.pending = torch.zeros_like(self.direction)
        self.mean_square = self.direction.new_zeros(len(self.direction), 1)
        self.trusted, self.generation = self.mean_square == 0, 0

    @property
    def before_any_blind_child(self) -> bool:
        return self.generation < BLIND_TRIAL

    def propose(self, parents: Tensor, bounds: Tensor, offspring: int, wanted: Tensor) -> Tensor:
        """(searches, offspring) the place of each child in `images`, or -1 if it is to be blind."""
        originals = self._evaluator.originals
        if self.generation < len(OPENING):
            self.guided = self.trusted.expand(-1, offspring) & (self.generation != BLIND_TRIAL)
            self._aims = self._transferred(bounds)[:, None].expand(-1, offspring, -1, -1, -1)
        else:
            self.guide.draw(offspring)
            self._steps = self.guide.directions(parents, wanted).mul_(_each(self.guide.step))
            self.guided = self.guide.guided
            self._aims = self._steps + (self.direction + self.pending)[:, None]
        search, child = self.guided.nonzero().unbind(1)
        self.images = originals[:1]  # so that -1 is a place too
        if len(search):
            self.images = self._follow(originals[search], self._aims[search, child], bounds[search])
        return self.guided.flatten().cumsum(0).view_as(self.guided) * self.guided - 1

    def _transferred(self, bounds: Tensor) -> Tensor:
        transfer, searches = OPENING[self.generation], self.trusted.nonzero()[:, 0]
        if transfer is None or len(searches) == 0:
            return self.direction
        originals, bounds = self._evaluator.originals[searches], bounds[searches]
        directions = self.guide.transfer(
            lambda total: self._follow(originals, total, bounds),
            transfer,
            searches,
            self.direction[searches],
        )
        return self.direction.index_copy(0, searches, directions)

    def learn(self, changes: Tensor, known: Tensor, gained: Tensor) -> None:
        """From (searches, offspring) `changes` in fitness. The parents had `gained` so much."""
        if self.generation == BLIND_TRIAL:
            # A blind change that loses more than the transfer gained would have won the other way.
            ahead = ((changes <= 0) & (changes >= -2 * gained[:, None])).all(1, True)
            self.trusted = ahead | (ahead.float().mean() > TRUSTING_ALL)
        if self.generation < len(OPENING):
            self._lesson = torch.zeros_like(self.pending)
            return
        self.guide.learn(changes.clamp(min=0), known)
        answered = self.guided & known
        slopes, count = changes * answered / self.guide.step, answered.sum(1, keepdim=True)
        latest = slopes.square().sum(1, keepdim=True) / count.clamp(min=1)
        rate = torch.where(self.mean_square > 0, RMS_RATE * (count > 0), 1)
        self.mean_square = self.mean_square.lerp(latest, rate)
        weights = (FOLLOWING * slopes * self.mean_square.rsqrt()).nan_to_num_(0, 0, 0)
        self._lesson = (weights[:, None] @ self._steps.flatten(2)).view_as(self.pending)

    def select(self, best: Tensor, wins: Tensor, if_blind: Tensor) -> None:
        """Where the `best` child `wins`, its direction becomes the parent's."""
        direction = pick(self._aims, best).where(_each(pick(self.guided, best)), if_blind)
        self.direction = unit(direction.where(_each(wins), self.direction))
        kept = torch.where(self.guided.any(1), MEMORY, 1) * ~wins
        self.pending = self._lesson.addcmul_(self.pending, _each(kept))
        self.generation += 1


def _each(values: Tensor) -> Tensor:
    return values[..., None, None, None]
