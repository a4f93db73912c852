"""What a comparison found: each trial, and each threat's worst case."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from evo_attack.methods.line_up import Entry
from evo_attack.results import Result, Status, wilson_interval
from evo_attack.showing import Showable

CUT_OFF = "max_queries ran out before its turn."
_FROM_SUMMARY = (
    "attacked",
    "fooled",
    "success_rate",
    "success_interval",
    "errors",
    "queries",
    "median_queries_to_fool",
)


@dataclass(frozen=True, eq=False)
class Trial:
    """One method on one model: it has a `result`, or else the reason why it was `skipped`."""

    model: str
    entry: Entry
    result: Result | None = None
    skipped: str | None = None

    def summary(self) -> dict[str, Any]:
        figures = self.result.summary() if self.result else {}
        folder = self.result.folder if self.result else None
        return {
            "model": self.model,
            "family": self.entry.family,
            "threat": self.entry.method.threat,
            "method": self.entry.title,
            "sees": self.entry.sees,
            **{name: figures.get(name) for name in _FROM_SUMMARY},
            "skipped": self.skipped,
            "run": folder.name if folder else None,
        }


@dataclass(frozen=True, eq=False)
class WorstCase:
    """The trials that ran for one model and threat. An image is fooled if any of them fooled it."""

    trials: list[Trial]

    @property
    def first(self) -> Trial:
        return self.trials[0]

    @property
    def results(self) -> list[Result]:
        return [trial.result for trial in self.trials if trial.result]

    def fooled(self, *sees: str) -> Tensor | None:
        """Per image, by the methods that see these things (or by any); None if there are none."""
        chosen = [
            t.result.success for t in self.trials if t.result and (not sees or t.entry.sees in sees)
        ]
        return torch.stack(chosen).any(0) if chosen else None

    def summary(self) -> dict[str, Any]:
        results, method = self.results, self.first.entry.method
        success = torch.stack([result.success for result in results]).any(0)
        errors = torch.stack([result.has_status(Status.ERROR) for result in results]).any(0)
        correct = torch.stack([result.correct for result in results]).all(0) | success
        attacked, fooled = int((results[0].attacked | success).sum()), int(success.sum())
        robust = int((correct & ~success & ~errors).sum())
        groups = {"gradients": ["gradients"], "queries": ["scores", "labels"], "labels": ["labels"]}
        by_group = {name: self.fooled(*sees) for name, sees in groups.items()}
        return {
            "model": self.first.model,
            "family": self.first.entry.family,
            "threat": method.threat,
            "bound": min(method.bound, 1e9),
            "images": len(success),
            "correct": int(correct.sum()),
            "attacked": attacked,
            **{
                f"fooled_with_{name}": None if s is None else int(s.sum())
                for name, s in by_group.items()
            },
            "fooled": fooled,
            "success_interval": wilson_interval(fooled, attacked),
            "robust": robust,
            "robust_accuracy": robust / len(success),
            "errors": int(errors.sum()),
        }


def worst_cases(trials: list[Trial]) -> list[WorstCase]:
    groups: dict[tuple[str, str], list[Trial]] = {}
    for trial in trials:
        if trial.result:
            groups.setdefault((trial.model, trial.entry.method.threat), []).append(trial)
    return [WorstCase(group) for group in groups.values()]


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Showable):
    """`findings` are the checks that failed: read them before the figures."""

    trials: list[Trial]
    findings: list[str]
    budget: int
    seconds: float
    folder: Path | None

    def summary(self) -> dict[str, Any]:
        return {
            "budget": self.budget,
            "errors": sum(
                t.result.status.count(Status.ERROR) if t.result else t.skipped == CUT_OFF
                for t in self.trials
            ),
            "findings": list(self.findings),
            "worst_case": [case.summary() for case in worst_cases(self.trials)],
            "trials": [trial.summary() for trial in self.trials],
            "seconds": round(self.seconds, 3),
        }

    def __repr__(self) -> str:
        return f"<Comparison: {len(self.trials)} trials, {len(self.findings)} findings>"
