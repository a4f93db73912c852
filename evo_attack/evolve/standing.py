"""What the host knows about an attack's searches without waiting for the device."""

from functools import lru_cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from evo_attack.oracle.counting import Oracle


class Standing(NamedTuple):
    """Counts over all the searches, at the end of a generation.

    Attributes:
        ahead: The queries that their budgets still allow those that are not over.
        due: How many have a success to confirm now, of the `unconfirmed`.
        opening: How many searches by labels have yet to begin shrinking their change.
    """

    staying: int
    most_spent: int
    queries: int
    fooled: int
    ahead: int
    due: int = 0
    unconfirmed: int = 0
    opening: int = 0

    @classmethod
    def fetched(cls, counts: dict[str, Tensor]) -> Self:
        """In one wait."""
        return cls(**dict(zip(counts, torch.stack(list(counts.values())).tolist(), strict=True)))


class Spending:
    """A bound on what any search has spent, which far from the limits is all that is needed.

    Each search keeps `reserve` queries for confirming a success.
    """

    def __init__(self, oracle: Oracle, reserve: int) -> None:
        self._oracle, self._reserve = oracle, reserve
        self.reset(oracle.budget)

    def reset(self, most_spent: int) -> None:
        self._most, self._answered = most_spent, self._oracle.answered

    def fits(self, searches: int, queries: int) -> bool:
        """True only if each of so many searches can surely afford so many more."""
        needed, oracle = queries + self._reserve, self._oracle
        return self._at_most + needed <= oracle.budget and needed * searches <= oracle.left_in_run

    def grant(self, rows: Tensor, offspring: int, wanted: Tensor | None) -> Tensor:
        """(children, 2) the search and the place of each wanted child that fits the limits."""
        oracle, searches = self._oracle, len(rows)
        if wanted is None:
            if self.fits(searches, offspring):
                self._most = self._at_most + offspring
                self._answered = oracle.answered + searches * offspring
                return _every_child(searches, offspring, oracle.device)
            wanted = torch.ones(searches, offspring, dtype=torch.bool, device=oracle.device)
        return oracle.grant(rows, wanted, self._reserve).nonzero()

    @property
    def _at_most(self) -> int:
        """Any answer that was not granted here may have gone to the same search."""
        return self._most + max(self._oracle.answered - self._answered, 0)


@lru_cache(4)
def _every_child(searches: int, offspring: int, device: torch.device) -> Tensor:
    places = torch.arange(searches * offspring, device=device)
    return torch.stack([places // offspring, places % offspring], 1)
