"""What training gives back."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deap.tools import Logbook

from evo_attack.models.model import Model
from evo_attack.results.base import BaseResult, Note, Table, as_table, summarised
from evo_attack.whitebox.training_settings import Training

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Trained(BaseResult):
    """A trained model, and how it did on the held-out images.

    Attributes:
        model: A copy of the given model with the best epoch's weights, on the CPU.
        history: Per epoch, the training loss and the accuracies.
        best_epoch: Counted from 1: the best under PGD, or for plain training the most accurate.
    """

    model: Model
    method: Training
    history: Logbook
    best_epoch: int
    held_out: int
    notes: list[Note]
    seconds: float
    folder: Path | None

    def table(self) -> Table:
        """One row per epoch."""
        return as_table(self.history)

    def plot(self) -> "Figure":
        from evo_attack.results import plots

        return plots.accuracy_against_epochs(self.history, self.best_epoch)

    def summary(self) -> dict[str, Any]:
        best = self.history[self.best_epoch - 1]
        return {
            "mode": self.method.mode,
            "eps": self.method.eps,
            "epochs": len(self.history),
            "best_epoch": self.best_epoch,
            "held_out": self.held_out,
            **{name: value for name, value in best.items() if name.endswith("accuracy")},
            "seconds": round(self.seconds, 3),
            **summarised(self.notes),
        }
