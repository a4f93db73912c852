"""What a run has sent to its model, and what of that outlives an interruption."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

LOST = "repeats after an interruption"
UNUSED = "earlier answers that a top-up could not use"
LEARNING = "learning class names"


@dataclass(frozen=True)
class QueryStats:
    """`outputs`, `columns` and `shape` describe the model's answers; None before the first."""

    sent: int = 0
    overhead: dict[str, int] = field(default_factory=dict)
    outputs: str | None = None
    columns: int | None = None
    varies: bool = False
    graded: bool = False
    shape: Sequence[int] | None = None
    surrogate_passes: int = 0
    surrogate_seconds: float = 0
    batch_size: int | None = None

    @classmethod
    def of_overhead(cls, cause: str, sent: int) -> QueryStats:
        return cls(sent, {cause: sent} if sent else {})

    @property
    def answered(self) -> int:
        return self.sent - sum(self.overhead.values())

    def without_counts(self) -> QueryStats:
        return replace(self, sent=0, overhead={}, surrogate_passes=0, surrogate_seconds=0)

    def then(self, later: QueryStats) -> QueryStats:
        return QueryStats(
            self.sent + later.sent,
            dict(Counter(self.overhead) + Counter(later.overhead)),
            later.outputs or self.outputs,
            later.columns or self.columns,
            self.varies or later.varies,
            self.graded or later.graded,
            self.shape if later.shape is None else later.shape,
            self.surrogate_passes + later.surrogate_passes,
            self.surrogate_seconds + later.surrogate_seconds,
            later.batch_size or self.batch_size,
        )

    def about_model(self) -> dict[str, Any]:
        return {"outputs": self.outputs, "classes": max(self.columns, 2)} if self.columns else {}


class Recorder:
    """Keeps what must outlive an interrupted oracle. This one keeps only the count, in memory.

    Attributes:
        sent: The images sent so far, by this oracle and by those that it succeeds.
    """

    sent = 0

    @property
    def pending(self) -> int:
        """How many of their answers `replay` is yet expected to give."""
        return 0

    def count(self, sent: int) -> None:
        """Called before the images go out."""
        self.sent = sent

    def replay(self, images: Tensor, focus: Tensor | None) -> list[tuple[Tensor, Tensor]]:
        """In parts on the CPU: the places of images that were paid for, and their outputs."""
        return []

    def record(
        self, images: Tensor, focus: Tensor | None, outputs: Tensor, kept: Tensor | None
    ) -> None:
        """Told of every fresh answer, and of the form in which `replay` is to give it back."""

    def flush(self) -> None:
        """The work is about to stop, and may go on later."""

    def close(self, keep_answers: bool = False) -> None:
        """The work's result has been saved."""
