"""What another model made of a run's images."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from evo_attack.results.attack import mean_or_none
from evo_attack.results.base import BaseResult, Table, known
from evo_attack.results.formatting import wilson_interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Replayed(BaseResult):
    """Parallel (N,) columns, one row per saved image that fooled the first model.

    Attributes:
        eligible: False where this model is wrong on an attack's original to begin with.
        success: Whether the image still meets its goal.
        predicted: With `confidence`, this model's answer to the image.
    """

    files: list[str]
    eligible: Tensor
    success: Tensor
    predicted: Tensor
    confidence: Tensor
    model: str
    jpeg: int | None
    queries: int

    def summary(self) -> dict[str, Any]:
        fooled, eligible = int(self.success.sum()), int(self.eligible.sum())
        return {
            "model": self.model,
            "jpeg": self.jpeg,
            "images": len(self.files),
            "eligible": eligible,
            "fooled": fooled,
            "success_rate": fooled / eligible if eligible else None,
            "success_interval": wilson_interval(fooled, eligible),
            "mean_confidence": mean_or_none(self.confidence[self.success]),
            "errors": int((self.predicted < 0).sum()),
            "queries": self.queries,
        }

    def table(self) -> Table:
        """One row per saved image."""
        flags = {
            "file": list(self.files),
            "eligible": self.eligible.tolist(),
            "fooled": self.success.tolist(),
        }
        return flags | {"predicted": known(self.predicted), "confidence": known(self.confidence)}

    def plot(self) -> Figure:
        from evo_attack.results import plots

        groups = {"still fools": self.success, "no longer fools": self.eligible & ~self.success}
        return plots.confidences(
            {name: self.confidence[rows].tolist() for name, rows in groups.items()}
        )
