"""What a run has sent to its model, and what the answers have shown about it."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

LOST = "repeats after an interruption"


@dataclass(frozen=True)
class Tally:
    """`outputs` and `columns` are the kind and the number of the scores; None before any answer."""

    sent: int = 0
    overhead: dict[str, int] = field(default_factory=dict)
    outputs: str | None = None
    columns: int | None = None
    varies: bool = False
    graded: bool = False

    @property
    def answered(self) -> int:
        return self.sent - sum(self.overhead.values())

    def without_counts(self) -> "Tally":
        return replace(self, sent=0, overhead={})

    def then(self, later: "Tally") -> "Tally":
        return Tally(
            self.sent + later.sent,
            dict(Counter(self.overhead) + Counter(later.overhead)),
            later.outputs or self.outputs,
            later.columns or self.columns,
            self.varies or later.varies,
            self.graded or later.graded,
        )

    def about_model(self) -> dict[str, Any]:
        return {"outputs": self.outputs, "classes": max(self.columns, 2)} if self.columns else {}
