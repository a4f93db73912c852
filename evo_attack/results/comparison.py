"""What a comparison found: each trial, and each threat's worst case."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from evo_attack.methods.suites import Entry
from evo_attack.results.attack import Detail, Result, Status, surrogate_figures
from evo_attack.results.base import BaseResult, Note, Table, as_table, summarised
from evo_attack.results.formatting import wilson_interval
from evo_attack.results.verdicts import first_that_holds
from evo_attack.threats import Threat

if TYPE_CHECKING:
    from matplotlib.figure import Figure


CUT_OFF = Note("max_queries ran out before its turn.", "cut_off")
_FROM_SUMMARY = (
    "attacked",
    "fooled",
    "success_rate",
    "success_interval",
    "inconclusive",
    "errors",
    "budget",
    "least_budget",
    "median_queries_to_fool",
)


@dataclass(frozen=True, eq=False)
class Trial:
    """One method on one model: it has a `result`, or else the reason why it was `skipped`.

    Attributes:
        title: Tells it from the threat's other trials.
        sent: The images that the model received for it, also if it was skipped.
    """

    model: str
    entry: Entry
    title: str = ""
    result: Result | None = None
    skipped: Note | None = None
    sent: int = 0

    @property
    def sees(self) -> str:
        """What its search saw, which is less than the entry's if the model tells less."""
        result = self.result
        hidden = result and (
            result.settings["access"] == "label"
            or (result.reads_classes and result.confidence.isnan().all())
        )
        return "labels" if hidden and self.entry.sees == "scores" else self.entry.sees

    @property
    def was_cut_off(self) -> bool:
        return self.skipped is not None and self.skipped.code == CUT_OFF.code

    @property
    def threat(self) -> Threat:
        return self.entry.method.threat

    @property
    def overhead(self) -> dict[str, int]:
        return self.result.overhead if self.result else {}

    def summary(self) -> dict[str, Any]:
        figures = self.result.summary() if self.result else {}
        folder = self.result.folder if self.result else None
        return {
            "model": self.model,
            "family": self.threat.name,
            "threat": str(self.threat),
            "method": self.title,
            "sees": self.sees,
            "last_search": self.entry.last,
            **{name: figures.get(name) for name in _FROM_SUMMARY},
            "queries": self.sent - sum(self.overhead.values()),
            "skipped": self.skipped and str(self.skipped),
            "skipped_code": self.skipped and self.skipped.code,
            "run": folder.name if folder else None,
        }


def ended_so(index: Tensor, trials: list[Trial], outcome: Status | Detail) -> Tensor:
    """For each image of `index`, whether any of these trials had that outcome."""
    found = [
        result.index[
            result.has_status(outcome)
            if isinstance(outcome, Status)
            else result.has_detail(outcome)
        ]
        for trial in trials
        if (result := trial.result)
    ]
    return torch.isin(index, torch.cat([index[:0], *found]))


@dataclass(frozen=True, eq=False)
class WorstCase:
    """The trials that ran for one model and threat. An image is fooled if any of them fooled it.

    Attributes:
        last: The last search, if there was one. Its rows are the survivors of the other `trials`.
        tighter: The trials of the same kind of threat at smaller bounds, whose successes count too.
        cut_off: Whether `max_queries` kept a trial from running.
    """

    trials: list[Trial]
    last: list[Trial]
    tighter: list[Trial]
    cut_off: bool

    @property
    def first(self) -> Trial:
        return self.trials[0]

    @property
    def results(self) -> list[Result]:
        return [trial.result for trial in self.trials if trial.result]

    def fooled(self, *sees: str) -> Tensor | None:
        """Per image, by this bound's methods that see these things; None if there are none."""
        chosen = [trial for trial in self.trials if trial.sees in sees]
        return self.where(chosen, Status.FOOLED) if chosen else None

    def where(self, trials: list[Trial], outcome: Status | Detail) -> Tensor:
        return ended_so(self.results[0].index, trials, outcome)

    def survivors(self) -> Tensor:
        beaten = (Status.FOOLED, Status.ALREADY_WRONG)
        left = torch.tensor([status not in beaten for status in self.statuses()], device="cpu")
        return left & self.results[0].attacked

    def statuses(self) -> list[Status]:
        """Per image. It is robust if some search had evidence of that, and none had any against."""
        own = self.trials + self.last
        doubted = self.where(own, Detail.UNCONFIRMED) | self.cut_off
        holding = {
            Status.FOOLED: self.where(own + self.tighter, Status.FOOLED),
            Status.ERROR: self.where(own, Status.ERROR),
            Status.ALREADY_WRONG: ~torch.stack([r.attacked for r in self.results]).all(0),
            Status.BUDGET_SPENT: self.where(own, Status.BUDGET_SPENT) & ~doubted,
            Status.INCONCLUSIVE: torch.ones_like(doubted),
        }
        statuses = list(holding)
        return [statuses[at] for at in first_that_holds(list(holding.values()))]

    def summary(self) -> dict[str, Any]:
        results, threat, statuses = self.results, self.first.threat, self.statuses()
        counts, figures = Counter(statuses), results[0].summary()
        success = torch.tensor([status == Status.FOOLED for status in statuses], device="cpu")
        correct = torch.stack([result.correct for result in results]).all(0) | success
        attacked, fooled = int((results[0].attacked | success).sum()), counts[Status.FOOLED]
        robust, judged = counts[Status.BUDGET_SPENT], figures["judged"]
        groups = {name: [name] for name in ("gradients", "surrogate", "queries", "labels")}
        groups["queries"] = ["scores", "labels"]
        only_last = self.where(self.last, Status.FOOLED) & ~self.where(self.trials, Status.FOOLED)
        by_group = {name: self.fooled(*sees) for name, sees in groups.items()}
        return {
            "model": self.first.model,
            "family": threat.name,
            "threat": str(threat),
            "bound": min(threat.bound, 1e9),
            **{key: figures[key] for key in ("images", "classes", "classes_covered", "labelled")},
            "correct": int(correct.sum()),
            "attacked": attacked,
            **{
                f"fooled_with_{name}": None if s is None else int(s.sum())
                for name, s in by_group.items()
            },
            "fooled_last": int(only_last.sum()) if self.last else None,
            "fooled": fooled,
            "success_interval": wilson_interval(fooled, attacked),
            "judged": judged,
            "robust": robust,
            "robust_accuracy": robust / judged if judged else None,
            "inconclusive": counts[Status.INCONCLUSIVE],
            "errors": counts[Status.ERROR],
        }

    def by_image(self) -> Iterator[dict[str, object]]:
        def title(trial: Trial) -> str:
            bound = f" under {trial.threat}" if trial in self.tighter else ""
            return f"{trial.title} with {'a ' * trial.entry.with_surrogate}{trial.sees}{bound}"

        first, trials = self.results[0], self.trials + self.last + self.tighter
        wins = [self.where([trial], Status.FOOLED).tolist() for trial in trials]
        for place, status in enumerate(self.statuses()):
            winners = [trial for trial, won in zip(trials, wins, strict=True) if won[place]]
            own = [trial for trial in winners if trial not in self.tighter]
            yield {
                "model": self.first.model,
                "threat": str(self.first.threat),
                "index": int(first.index[place]),
                "correct": int(first.correct[place]),
                "fooled_by": "; ".join(map(title, own or winners)),
                "status": status.value,
            }


def worst_cases(trials: list[Trial]) -> list[WorstCase]:
    groups: dict[tuple[str, str], list[Trial]] = {}
    for trial in trials:
        groups.setdefault((trial.model, str(trial.threat)), []).append(trial)
    return [
        WorstCase(
            ran,
            [trial for trial in group if trial.result and trial.entry.last],
            [trial for trial in trials if trial.result and _is_tighter(trial, ran[0])],
            any(trial.was_cut_off for trial in group),
        )
        for group in groups.values()
        if (ran := [trial for trial in group if trial.result and not trial.entry.last])
    ]


def _is_tighter(trial: Trial, other: Trial) -> bool:
    same_kind = (trial.model, trial.threat.name) == (other.model, other.threat.name)
    return same_kind and trial.threat.bound < other.threat.bound


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(BaseResult):
    """What `compare` found.

    Attributes:
        trials: One per model and method, each with its `result` or the reason why it was `skipped`.
        findings: The checks that failed. Read them before the figures.
    """

    trials: list[Trial]
    findings: list[Note]
    budget: int
    seconds: float
    folder: Path | None
    notes: list[Note] = field(default_factory=list)

    def summary(self) -> dict[str, Any]:
        results = [trial.result for trial in self.trials if trial.result]
        usual, last = (
            [t.result.budgets_reached for t in self.trials if t.result and t.entry.last == wanted]
            for wanted in (False, True)
        )
        least, most = zip(*usual, strict=True)
        overhead = sum((Counter(trial.overhead) for trial in self.trials), Counter[str]())
        total = sum(trial.sent for trial in self.trials)
        return {
            "budget": max(most),
            "least_budget": min(least),
            "last_budget": max(most for _, most in last) if last else None,
            "errors": sum(
                t.result.status.count(Status.ERROR) if t.result else t.was_cut_off
                for t in self.trials
            ),
            "fault": next((result.fault for result in results if result.fault), None),
            **summarised(self.findings, "finding"),
            **summarised(self.notes),
            **results[0].conditions(),
            "worst_case": [case.summary() for case in worst_cases(self.trials)],
            "trials": [trial.summary() for trial in self.trials],
            "queries": total - overhead.total(),
            "overhead": dict(overhead),
            "total_queries": total,
            **surrogate_figures(results),
            "seconds": round(self.seconds, 3),
        }

    def table(self) -> Table:
        """One row per trial."""
        table = as_table([trial.summary() for trial in self.trials])
        del table["success_interval"], table["skipped_code"]
        return table

    def plot(self) -> Figure:
        from evo_attack.results import plots

        return plots.success_against_bound([case.summary() for case in worst_cases(self.trials)])

    def __repr__(self) -> str:
        return f"<Comparison: {len(self.trials)} trials, {len(self.findings)} findings>"
