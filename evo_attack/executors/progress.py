"""What a run tells its `progress` callback."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from evo_attack.models.model import Model


@dataclass(frozen=True)
class Progress:
    """`fraction` is the share of the worst-case work that is done or no longer needed."""

    fraction: float
    status: str

    @classmethod
    def of_search(cls, fraction: float, queries: int, fooled: int) -> Progress:
        return cls(fraction, f"{fooled:,} fooled, {queries:,} queries")


OnProgress = Callable[[Progress], None]


def announce(model: Model, max_queries: int | None, worst: int, per_class: bool = False) -> None:
    """Log the worst case of a remote run. `per_class`: times a number of classes not yet known."""
    if max_queries is not None and (per_class or max_queries < worst):
        amount = f"{max_queries:,} queries"
    else:
        amount = f"{worst:,} queries{' per target class' * per_class}, plus any retries"
    logging.getLogger("evo_attack").info("Sending %s at most %s.", model.name, amount)
