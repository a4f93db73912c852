"""Learning from the answers which kind of move pays, on this model and on this image."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from evo_attack.evolve.operators import uniform, weighted_draw
from evo_attack.evolve.search import PerSearch

PSEUDO_COUNT = 3
POOLED_WEIGHT = 30
"""How many of a search's own answers the experience of its whole unit is worth."""
POOLED_MEMORY, OWN_MEMORY = 2000, 300
"""About how many answers each remembers."""
EXPONENT, LEAST_ODDS = 3, 0.03
MOST_REWARD = 8


class Choices(PerSearch):
    """Several settings of a move, each drawn from its few values by what those have gained.

    Attributes:
        own: (searches, 2, settings, values) the sums of rewards, and their number.
        usual_gain: (searches, 1) a running mean, of which the rewards are multiples.
    """

    per_search = ("own", "usual_gain")

    def __init__(
        self,
        searches: int,
        values: Sequence[Sequence[float]],
        generator: Generator,
        memory: int = OWN_MEMORY,
    ) -> None:
        self.generator, self._memory, device = generator, memory, generator.device
        self._values = torch.tensor(values, dtype=torch.float32, device=device)
        self._one_hot = torch.eye(len(values[0]), device=device)
        self._pooled = self._values.new_full((2, *self._values.shape), PSEUDO_COUNT)
        self.own = self._values.new_zeros(searches, *self._pooled.shape)
        self.usual_gain = self._values.new_zeros(searches, 1)

    def draw(self, count: int) -> Tensor:
        """(searches, count, settings)."""
        rewards, answers = self.own.unbind(1)
        prior = _relative(torch.div(*self._pooled))
        means = rewards.add(prior, alpha=POOLED_WEIGHT).div_(answers + POOLED_WEIGHT)
        odds = _relative(means).pow_(EXPONENT).add_(LEAST_ODDS)
        self._drawn = weighted_draw(odds, uniform(self.generator, *odds.shape[:2], count))
        return self._values.expand_as(odds).gather(2, self._drawn).mT

    def learn(self, gains: Tensor, known: Tensor) -> None:
        """For the latest draw: (searches, count) gains of any scale, and 0 where not `known`."""
        count, mean = gains.shape[1], gains.mean(1, keepdim=True)
        rate = min(0.05 * count, 0.2)
        self.usual_gain = self.usual_gain.lerp(mean, rate).where(self.usual_gain > 0, mean)
        rewards = (gains / self.usual_gain).nan_to_num_(0).clamp_(max=MOST_REWARD)
        drawn = self._one_hot[self._drawn.mT].flatten(2)
        lessons = (torch.stack([rewards, known], 1) @ drawn).view_as(self.own)
        self.own = lessons.add(self.own, alpha=(1 - 1 / self._memory) ** count)
        fade = max(0.97, 1 - gains.numel() / POOLED_MEMORY)
        self._pooled = lessons.sum(0).add_(self._pooled, alpha=fade)

    def state(self) -> dict[str, Tensor]:
        return {"own": self.own, "usual_gain": self.usual_gain, "pooled": self._pooled}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.own, self.usual_gain, self._pooled = state["own"], state["usual_gain"], state["pooled"]


def _relative(means: Tensor) -> Tensor:
    return means.div_(means.mean(-1, keepdim=True)).nan_to_num_(1)
