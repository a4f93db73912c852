"""What an audit found: the least changes that fool a model, and the verdict that follows."""

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from evo_attack.results.attack import Result, Status, surrogate_figures
from evo_attack.results.audit_wording import KINDS, headline
from evo_attack.results.base import BaseResult, Note, Table, summarised
from evo_attack.results.comparison import Trial
from evo_attack.results.fooling import Fooled
from evo_attack.results.formatting import wilson_interval
from evo_attack.results.least_changes import LeastChanges
from evo_attack.threats import Threat

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CHECKING = "checking the set-up"
_ABOUT_IMAGES = ("images", "correct", "classes", "classes_covered", "labelled")


@dataclass(frozen=True, eq=False, repr=False)
class Audit(BaseResult):
    """What `audit` found.

    Attributes:
        changes: The searches' `trials`, and what they have shown about each image.
        threats: The usual bounds, at which the model was judged.
        fooled: The fooling images, unless no queries were left for them.
        check: The summary of the check that came first.
        findings: Read them before the figures.
        allowance: The most queries that it could send.
    """

    model: str
    changes: LeastChanges
    threats: list[Threat]
    fooled: Fooled | None
    check: dict[str, Any]
    findings: list[Note]
    allowance: int
    seconds: float
    folder: Path | None
    notes: list[Note]

    @property
    def trials(self) -> list[Trial]:
        return self.changes.trials

    @property
    def index(self) -> Tensor:
        """(N,) each image's place among those given."""
        return self.changes.first.index

    @property
    def least(self) -> dict[str, Tensor]:
        """By kind of threat, the (N,) least distances that fooled; infinite where none did."""
        searched = self.changes.ceilings
        return {name: self.changes.distance[name] for name in KINDS if name in searched}

    @property
    def verdict(self) -> Note:
        """One sentence, whose `code` is easily_fooled, sometimes_fooled, held or inconclusive."""
        summary = self.summary()
        return Note(headline(summary), summary["verdict"])

    def statuses(self, threat: Threat) -> list[Status]:
        """Per image, under one of its `threats`."""
        return self.changes.statuses(threat, self.threats)

    def summary(self) -> dict[str, Any]:
        results = [trial.result for trial in self.trials if trial.result]
        figures, cases = self.changes.first.summary(), list(map(self._case, self.threats))
        fault = next((result.fault for result in results if result.fault), None)
        overhead = sum((Counter(trial.overhead) for trial in self.trials), Counter[str]())
        overhead += Counter({CHECKING: self.check["queries"]})
        total = sum(trial.sent for trial in self.trials) + self.check["queries"]
        if self.fooled:
            overhead += Counter(self.fooled.overhead)
            total += self.fooled.summary()["total_queries"]
        return {
            "model": self.model,
            "verdict": _verdict(cases, fault),
            **{key: figures[key] for key in _ABOUT_IMAGES},
            "attacked": int(self.changes.attacked.sum()),
            "least_changes": [self._least_change(family) for family in self.least],
            "attackers": self._attackers(),
            "worst_case": cases,
            "fooling": self.fooled and self.fooled.summary(),
            "errors": sum(case["errors"] for case in cases),
            "fault": fault and str(fault),
            **summarised(self.findings, "finding"),
            **summarised(self.notes),
            "check": self.check,
            "trials": [trial.summary() for trial in self.trials],
            "allowance": self.allowance,
            "queries": total - overhead.total(),
            "overhead": dict(overhead),
            "total_queries": total,
            **surrogate_figures(results),
            "seconds": round(self.seconds, 3),
        }

    def table(self) -> Table:
        """One row per image, with its least change under each kind of threat."""
        columns = self.changes.first.table()
        table = {name: columns[name] for name in ("index", "name", "label", "label_name")}
        table["correct"] = self.changes.attacked.tolist()
        for family, least in self.least.items():
            table[f"least_{family}"] = list(map(_finite, least.tolist()))
        return table

    def plot(self) -> Figure:
        from evo_attack.results import plots

        return plots.robust_against_threats([self._case(threat) for threat in self.threats])

    def _case(self, threat: Threat) -> dict[str, Any]:
        counts, images = Counter(self.statuses(threat)), len(self.index)
        robust, searches = counts[Status.BUDGET_SPENT], self.changes.by_queries(threat)
        return {
            "model": self.model,
            "family": threat.name,
            "threat": str(threat),
            "bound": threat.bound,
            "attacked": images - counts[Status.ALREADY_WRONG],
            "fooled": counts[Status.FOOLED],
            "judged": images,
            "robust": robust,
            "robust_accuracy": robust / images,
            "robust_interval": wilson_interval(robust, images),
            "inconclusive": counts[Status.INCONCLUSIVE],
            "errors": counts[Status.ERROR],
            "budget": searches[0].settings["budget"] if searches else None,
        }

    def _least_change(self, family: str) -> dict[str, Any]:
        """The median is an image's own distance, and that image is the `example`."""
        attacked = self.changes.attacked.nonzero()[:, 0]
        distances, order = self.least[family][attacked].sort(stable=True)
        count, fooled = len(distances), int(distances.isfinite().sum())
        ranked, middle = [*distances.tolist(), math.inf], max(count - 1, 0) // 2
        low, example = _rank_of_lower_limit(count), None
        if fooled:
            place = attacked[order[min(middle, fooled - 1)]]
            found_by = self.trials[int(self.changes.found_by[family][place])]
            example = {"index": int(self.index[place]), "run": found_by.summary()["run"]}
            example["distance"] = float(self.least[family][place])
        return {
            "family": family,
            "ceiling": self.changes.ceilings[family].bound,
            "fooled": fooled,
            "least": _finite(ranked[0]),
            "median": _finite(ranked[middle]),
            "median_interval": None
            if low < 0
            else [_finite(ranked[rank]) for rank in (low, count - 1 - low)],
            "example": example,
        }

    def _attackers(self) -> list[dict[str, Any]]:
        """For each thing that an attacker may have: the median least noise, and what that took."""
        return [
            {"has": trial.sees, **_median_and_cost(trial.result)}
            for trial in self.trials
            if trial.result and not trial.entry.last and trial.threat.name == "linf"
        ]

    def __repr__(self) -> str:
        return f"<Audit: {self.verdict}>"


def _finite(distance: float) -> float | None:
    return distance if distance < math.inf else None


def _median_and_cost(result: Result) -> dict[str, Any]:
    def median(queries: int) -> float:
        distances = result.distance_within(queries)[result.attacked]
        return float(distances.median()) if len(distances) else math.inf

    budget = result.settings["budget"]
    least = median(budget)
    cost = bisect_left(range(budget), True, key=lambda queries: median(queries) <= least)
    return {
        "median": _finite(least),
        "queries": cost if least < math.inf else None,
        "budget": budget,
    }


def _rank_of_lower_limit(count: int) -> int:
    """Of a median's 95% interval, among so many values in order. -1 if they are too few."""
    ways = accumulate(math.comb(count, below) for below in range(count // 2))
    return sum(40 * own <= 2**count for own in ways) - 1


def _verdict(cases: list[dict[str, Any]], fault: Note | None) -> str:
    def half_at_some_bound(*keys: str) -> bool:
        return any(2 * sum(case[key] for key in keys) >= case["attacked"] for case in cases)

    if fault or not cases or not cases[0]["attacked"]:
        return "inconclusive"
    if half_at_some_bound("fooled"):
        return "easily_fooled"
    if any(case["fooled"] for case in cases):
        unclear = half_at_some_bound("fooled", "inconclusive", "errors")
        return "inconclusive" if unclear else "sometimes_fooled"
    return "held" if all(case["robust"] == case["attacked"] for case in cases) else "inconclusive"
