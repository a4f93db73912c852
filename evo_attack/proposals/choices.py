"""Learning from the answers which kind of move pays."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from evo_attack.evolve.operators import uniform, weighted_draw

PSEUDO_COUNT = 3
MEMORY = 2000
"""About how many answers a choice remembers."""


class Choices:
    """Values drawn by the square of their mean reward, which all of a unit's searches share."""

    def __init__(self, values: Sequence[float], generator: Generator) -> None:
        self.generator = generator
        self._values = torch.tensor(values, dtype=torch.float32, device=generator.device)
        self._one_hot = torch.eye(len(values), device=generator.device)
        self._tallies = torch.full((2, len(values)), float(PSEUDO_COUNT), device=generator.device)

    def draw(self, *shape: int) -> Tensor:
        odds = torch.div(*self._tallies).square_().add_(0.02)
        self._drawn = weighted_draw(odds, uniform(self.generator, *shape))
        return self._values[self._drawn]

    def learn(self, rewards: Tensor, known: Tensor) -> None:
        """For the latest draw. Rewards are 1 on average, and 0 where they are not known."""
        lessons = torch.stack([rewards, known]).flatten(1)
        fade = max(0.97, 1 - rewards.numel() / MEMORY)
        self._tallies.addmm_(lessons, self._one_hot[self._drawn.flatten()], beta=fade)


class Turns:
    """Shares generations between a usual and another kind of move, by their recent gain per query.

    Each has one turn first. The better then takes nearly all, and the other keeps a few.
    """

    FADE, EXPONENT, HEAD_START = 0.6, 6, 1.1
    LEAST_SHARE, MOST_SHARE = 0.04, 0.96

    def __init__(self) -> None:
        self._gains, self._queries, self._owed = [0.0, 0.0], [0.0, 0.0], 0.0

    def take(self, queries: Sequence[int]) -> bool:
        """Whether it is the other kind's turn. `queries` are what a turn of each would cost."""
        if all(self._queries):
            usual, other = (
                max(g / q, 1e-9) for g, q in zip(self._gains, self._queries, strict=True)
            )
            share = 1 / (1 + (self.HEAD_START * usual / other) ** self.EXPONENT)
            self._owed += min(max(share, self.LEAST_SHARE), self.MOST_SHARE)
        elif self._queries[0]:
            self._owed = 1
        kind = self._owed >= 1
        self._owed -= kind
        self._gains[kind] *= self.FADE
        self._queries[kind] = self.FADE * self._queries[kind] + queries[kind]
        return kind

    def add(self, gains: Sequence[float]) -> None:
        self._gains = [old + new for old, new in zip(self._gains, gains, strict=True)]
