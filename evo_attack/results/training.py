"""What training gives back."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deap.tools import Logbook

from evo_attack.models.model import Model
from evo_attack.results.base import BaseResult, Note, Table, as_table, summarised
from evo_attack.whitebox.training_settings import Training

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ACCURACIES = ("clean_accuracy", "fgsm_accuracy", "pgd_accuracy")
EPOCH_COLUMNS = ("Epoch", "Loss", "Clean", "FGSM", "PGD")
Line = Mapping[str, Any]


def with_start(history: Iterable[Line], before: Line | None) -> list[Line]:
    start = [{"epoch": 0, "loss": None} | {k: before[k] for k in ACCURACIES}] if before else []
    return [*start, *history]


def epoch_rows(history: Iterable[Line], summary: Line) -> list[list[str]]:
    titles = {0: "before", summary["best_epoch"]: f"{summary['best_epoch']} (kept)"}
    return [
        [
            titles.get(int(line["epoch"]), str(line["epoch"])),
            "" if line["loss"] is None else f"{float(line['loss']):.3f}",
            *(f"{float(line[name]):.1%}" for name in ACCURACIES),
        ]
        for line in with_start(history, summary["before"])
    ]


def final_verdict(summary: Line) -> list[str]:
    if not (final := summary["final"]):
        return []
    low, high = final["robust_interval"]
    return [
        f"Robust accuracy went from {summary['before']['robust_accuracy']:.1%} to "
        f"{final['robust_accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}), on "
        f"{final['judged']:,} held-out images under APGD and then {final['last_budget']:,} queries."
    ]


@dataclass(frozen=True, eq=False)
class Trained(BaseResult):
    """A trained model, and how it did on the held-out images.

    Attributes:
        model: A copy of the given model with the best epoch's weights, on the CPU.
        history: Per epoch, the training loss and the accuracies.
        best_epoch: Counted from 1: the best under PGD, for `plain` the most accurate, and for
            `fooling` the last.
        before: The accuracies of the model that was given, and the figures of `final` for it.
        final: The `robust_accuracy` under APGD and a last search by queries, with its
            `robust_interval` and its counts. None if that was left out.
        rounds: For the mode `fooling`, a line per round and encoding: of so many `searches` for a
            class, how many `fooled`, their `median_confidence` and a run's `queries`. Round 0 is
            the model that was given.
    """

    model: Model
    method: Training
    history: Logbook
    best_epoch: int
    held_out: int
    before: dict[str, Any] | None
    final: dict[str, Any] | None
    notes: list[Note]
    seconds: float
    folder: Path | None
    rounds: list[dict[str, Any]] = field(default_factory=list)

    def table(self) -> Table:
        """One row per epoch, after one for the model before training, as epoch 0."""
        return as_table(with_start(self.history, self.before))

    def plot(self) -> Figure:
        from evo_attack.results import plots

        if self.rounds:
            return plots.fooled_against_rounds(self.rounds)
        return plots.accuracy_against_epochs(with_start(self.history, self.before), self.best_epoch)

    def summary(self) -> dict[str, Any]:
        best = self.history[self.best_epoch - 1]
        return {
            "mode": self.method.mode,
            "eps": self.method.eps,
            "epochs": len(self.history),
            "best_epoch": self.best_epoch,
            "held_out": self.held_out,
            **{name: value for name, value in best.items() if name.endswith("accuracy")},
            "robust_accuracy": self.final and self.final["robust_accuracy"],
            "before": self.before,
            "final": self.final,
            "rounds": self.rounds,
            "seconds": round(self.seconds, 3),
            **summarised(self.notes),
        }
