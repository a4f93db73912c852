"""Beliefs that change slowly, and so are consulted and taught once in several generations."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from evo_attack.evolve.search import PerSearch

LONGEST_ROUND = 8
LESSONS_PER_LAG = 16
"""A round lasts one generation for so many that went before, so early answers act at once.

At 4, the least distances within 200 queries were 1 to 3% larger.
"""


class InRounds(PerSearch, ABC):
    """It draws a whole round's moves ahead, and learns from their answers together.

    On few images an operation costs the same whatever its size, so this saves most of their time.
    """

    def __init__(self, longest: int = LONGEST_ROUND) -> None:
        self._longest, self._taught = longest, 0
        self._lessons: list[tuple[Tensor, ...]] = []
        self._ahead: Tensor | None = None

    @abstractmethod
    def _learn_round(self, generations: int, /, *lessons: Tensor) -> None:
        """Those of so many generations, joined along their second axis."""

    @property
    def _length(self) -> int:
        return min(max(self._taught // LESSONS_PER_LAG, 1), self._longest)

    def _next(self, count: int, draw: Callable[[int], Tensor]) -> Tensor:
        """The next (searches, count, ...) of what `draw` gives."""
        if self._ahead is None or self._ahead.shape[1] < count:
            self._catch_up()
            self._ahead = draw(count * self._length)
        taken, self._ahead = self._ahead[:, :count], self._ahead[:, count:]
        return taken

    def _note(self, *lesson: Tensor) -> None:
        """(searches, offspring, ...) tensors, which the caller must not change afterwards."""
        self._lessons.append(lesson)
        self._taught += 1
        if len(self._lessons) >= self._length:
            self._catch_up()

    def _catch_up(self) -> None:
        lessons, self._lessons = self._lessons, []
        if len(lessons) > 1:
            joined = (torch.cat(parts, 1) for parts in zip(*lessons, strict=True))
            self._learn_round(len(lessons), *joined)
        elif lessons:
            self._learn_round(1, *lessons[0])

    def retire(self, staying: Tensor) -> None:
        self._catch_up()  # the others learn most from the moves that won
        super().retire(staying)
        self._ahead = self._ahead if self._ahead is None else self._ahead[staying]
