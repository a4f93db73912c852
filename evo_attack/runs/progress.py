"""What a run tells its `progress` callback."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """`fraction` is the share of the worst-case work that is done or no longer needed."""

    fraction: float
    status: str

    @classmethod
    def of_search(cls, fraction: float, queries: int, fooled: int) -> "Progress":
        return cls(fraction, f"{fooled:,} fooled, {queries:,} queries")


OnProgress = Callable[[Progress], None]
