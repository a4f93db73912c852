"""Two models, or two versions of one, on the same images."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

from torch import Tensor

from evo_attack.errors import InputError, listed
from evo_attack.results.base import BaseResult, Table, as_table
from evo_attack.results.comparison import Trial
from evo_attack.results.outcomes import CLEAN, Judged, Outcomes, at_median_changes, of_trials

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LIKE_EFFORT = 1.5
"""Runs whose queries per image differ by a larger factor are not comparable."""
MOST_POINTS = 200
CHANGES = ("worse", "unclear", "no clear change", "perhaps better", "better")
COLUMNS = ("Threat", "Before", "After", "Change in points", "Interval", "Reading")


def paired_interval(gains: int, losses: int, pairs: int, confidence: float) -> list[float]:
    """Of the difference between two shares of the same images (Bonett and Price, 2012)."""
    up, down = ((count + 1) / (pairs + 2) for count in (gains, losses))
    spread = math.sqrt((up + down - (up - down) ** 2) / (pairs + 2))
    reach = NormalDist().inv_cdf((1 + confidence) / 2) * spread
    return [max(up - down - reach, -1.0), min(up - down + reach, 1.0)]


@dataclass(frozen=True, eq=False, repr=False)
class BeforeAfter(BaseResult):
    """How robust accuracy changed, image by image.

    Attributes:
        rows: One per later model and threat, and one for no attack. Their `reading` is worse,
            better, perhaps better, no clear change, or unclear with its `doubt`. A model's
            intervals hold all together with 95% confidence.
        curves: For each plot, the points of each model.
        untried: By later model, the threats that only the earlier run has.
    """

    rows: list[dict[str, Any]]
    curves: list[dict[str, Any]]
    untried: dict[str, list[str]]

    @classmethod
    def of(cls, pairs: Sequence[tuple[Judged, Judged]]) -> BeforeAfter:
        rows, curves = list[dict[str, Any]](), dict[tuple[str, str], dict[str, Any]]()
        for before, after in pairs:
            cases = _cases(before, after)
            confidence = 1 - 0.05 / len(cases)
            names = {"before_model": before.model, "model": after.model}
            rows += [names | _row(*case, confidence) for case in cases]
            same = before.model == after.model
            titles = (f"{before.model} (before)", f"{after.model} (after)" if same else after.model)
            for case in cases:
                if (axis := case[0].axis) and axis == case[1].axis:
                    threat = case[0].threat if axis == "queries" else ""
                    plot = {"axis": axis, "threat": threat, "lines": {}}
                    lines = curves.setdefault((axis, threat), plot)["lines"]
                    lines |= {title: _points(own) for title, own in zip(titles, case, strict=True)}
        untried = {
            after.model: threats
            for before, after in pairs
            if (threats := [own for own in before.outcomes if own not in after.outcomes])
        }
        return cls(rows, list(curves.values()), untried)

    @property
    def reading(self) -> str:
        """The least favourable of the rows'."""
        return min((row["reading"] for row in self.rows), key=CHANGES.index)

    def summary(self) -> dict[str, Any]:
        return {"reading": self.reading, "rows": self.rows, "untried": self.untried}

    def table(self) -> Table:
        """Its `rows`."""
        return as_table(self.rows)

    def plot(self) -> Figure:
        from evo_attack.results import plots

        return plots.overlaid(self.curves[0])

    def __repr__(self) -> str:
        return f"<BeforeAfter: {self.reading}>"


def first_to_others(trials: list[Trial]) -> BeforeAfter | None:
    """Of a comparison. None if no other model can be set beside its first."""
    first, *others = of_trials(trials)
    pairs = []
    for other in others:
        with suppress(InputError):
            _cases(first, other)
            pairs.append((first, other))
    return BeforeAfter.of(pairs) if pairs else None


def _cases(before: Judged, after: Judged) -> list[tuple[Outcomes, Outcomes]]:
    first, second = before.run, after.run
    if first.index.unique().tolist() != second.index.unique().tolist() or (
        set(first.names) != set(second.names)
    ):
        raise InputError(
            "The two runs are of different images. Give both the same images, limit and seed."
        )
    targets = [
        (own.index[own.judged].unique().tolist(), own.settings["target"]) for own in (first, second)
    ]
    if first.conditions() != second.conditions() or targets[0] != targets[1]:
        raise InputError("The two runs differ in their target, criterion or mask.")
    shared = [threat for threat in before.outcomes if threat in after.outcomes]
    if shared == [CLEAN]:
        threats = (listed([*own.outcomes][1:]) for own in (before, after))
        raise InputError("The two runs share no threat: one has {}, the other {}.".format(*threats))
    cases = [(before.outcomes[threat], after.outcomes[threat]) for threat in shared]
    if before.audit and after.audit:
        cases += at_median_changes(before.audit, after.audit)
    return cases


def _row(before: Outcomes, after: Outcomes, confidence: float) -> dict[str, Any]:
    def interval(earlier: Tensor, later: Tensor) -> list[float]:
        gains, losses = int((later & ~earlier).sum()), int((earlier & ~later).sum())
        return paired_interval(gains, losses, images, confidence)

    images, (was, now) = len(before.robust), (int(own.robust.sum()) for own in (before, after))
    low, high = interval(before.robust, after.robust)
    harder = after.effort > LIKE_EFFORT * before.effort or after.attackers - before.attackers
    gentler = before.effort > LIKE_EFFORT * after.effort or before.attackers - after.attackers
    reading, doubt = "no clear change", None
    if high < 0 and harder:
        doubt = "the later run attacked harder"
    elif high < 0 and interval(before.robust, after.robust | after.undecided)[1] >= 0:
        doubt = "the images that decide it are inconclusive"
    elif high < 0:
        reading = "worse"
    elif gentler:
        doubt = "the earlier run attacked harder"
    elif low > 0:
        surely = interval(before.robust | before.undecided, after.robust)[0] > 0
        reading = "better" if surely else "perhaps better"
    return {
        "threat": before.threat,
        "images": images,
        "before": was,
        "after": now,
        "change": (now - was) / images if images else 0.0,
        "low": low,
        "high": high,
        "reading": "unclear" if doubt else reading,
        "doubt": doubt,
    }


def _points(outcomes: Outcomes) -> list[list[float]]:
    assert outcomes.falls_at is not None
    ends = [outcomes.effort] if outcomes.axis == "queries" else []
    return steps_down(outcomes.falls_at.tolist(), ends)


def steps_down(falls_at: Sequence[float], ends: Sequence[float] = ()) -> list[list[float]]:
    """The points at which the share of the images that have not yet fallen steps down."""
    falls = sorted(falls_at)
    marks = sorted({mark for mark in falls if mark < math.inf})
    marks = sorted({0, *marks[:: len(marks) // MOST_POINTS + 1], *marks[-1:], *ends})
    return [
        [round(mark, 4), round(1 - bisect_right(falls, mark) / max(len(falls), 1), 4)]
        for mark in marks
    ]


def rows_by_models(rows: Sequence[dict[str, Any]]) -> dict[str, list[tuple[str, ...]]]:
    """Under a title for each pair of models, their rows in words."""
    tables: dict[str, list[tuple[str, ...]]] = {}
    for row in rows:
        shares = (f"{row[key] / max(row['images'], 1):.1%}" for key in ("before", "after"))
        change, low, high = (f"{100 * row[key]:+.1f}" for key in ("change", "low", "high"))
        reading = f"unclear: {row['doubt']}" if row["doubt"] else row["reading"]
        line = (row["threat"], *shares, change, f"{low} to {high}", reading)
        title = f"From {row['before_model']} to {row['model']}, on {row['images']:,} images"
        tables.setdefault(title, []).append(line)
    return tables


def changes_in_words(rows: Sequence[dict[str, Any]]) -> list[str]:
    sentences = []
    for before, after in dict.fromkeys((row["before_model"], row["model"]) for row in rows):
        own = [row for row in rows if (row["before_model"], row["model"]) == (before, after)]
        parts = [
            f"{words} under {listed(threats, 12)}"
            for reading, words in (
                ("better", "clearly more robust"),
                ("worse", "clearly less robust"),
                ("unclear", "not comparable"),
            )
            if (threats := [row["threat"] for row in own if row["reading"] == reading])
        ]
        earlier = "the baseline" if before == after else before
        sentences.append(
            f"Beside {earlier}, {after} is {'; and '.join(parts)}."
            if parts
            else f"On these images, {after} does not clearly differ from {earlier}."
        )
    return sentences
