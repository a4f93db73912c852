"""What a run tells its `progress` callback."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """`fraction` is the share of the worst-case work that is done or no longer needed."""

    fraction: float
    queries: int
    fooled: int

    def __str__(self) -> str:
        return f"{self.fooled:,} fooled, {self.queries:,} queries"


OnProgress = Callable[[Progress], None]
