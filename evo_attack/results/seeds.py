"""One attack with several seeds: how much its figures owe to luck."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from evo_attack.results.attack import Result
from evo_attack.results.base import summarised
from evo_attack.results.formatting import share, within
from evo_attack.results.outcomes import of_attacks

MEASURES = {
    "success_rate": ("Fooled", "{:.1%}"),
    "robust_accuracy": ("Robust accuracy", "{:.1%}"),
    "median_queries_to_fool": ("Median queries to the first success", "{:,.0f}"),
    "median_distance": ("Median least distance", "{:.3g}"),
}
SPREAD_COLUMNS = ("Measure", "Mean", "95% interval", "Least to most")


def across_seeds(results: Sequence[Result]) -> dict[str, Any]:
    """`robust` and `inconclusive` are the worst case: an image must hold in every run."""
    runs, outcomes = [result.summary() for result in results], of_attacks("", results).outcomes
    first, case = runs[0], outcomes[runs[0]["threat"]]
    robust, judged = int(case.robust.sum()), len(case.robust)
    shrinks = first["distance_by_queries"] is not None
    return {
        "threat": first["threat"],
        "seeds": [result.settings["seed"] for result in results],
        "spread": {
            key: _spread([run[key] for run in runs], 1 if form == "{:.1%}" else math.inf)
            for key, (_, form) in MEASURES.items()
            if all(run[key] is not None for run in runs) and (shrinks or key != "median_distance")
        },
        "budget": max(run["budget"] for run in runs),
        "least_budget": min(run["least_budget"] for run in runs),
        "judged": judged,
        "robust": robust,
        "robust_accuracy": robust / judged if judged else None,
        "inconclusive": int(case.undecided.sum()),
        "errors": sum(run["errors"] for run in runs),
        "fault": next((run["fault"] for run in runs if run["fault"]), None),
        "overhead": dict(sum((Counter(run["overhead"]) for run in runs), Counter[str]())),
        "total_queries": sum(run["total_queries"] for run in runs),
        "seconds": round(sum(run["seconds"] for run in runs), 3),
        **summarised(list({note.code: note for own in results for note in own.notes}.values())),
        "runs": runs,
    }


def _spread(values: list[float], ceiling: float) -> dict[str, Any]:
    """With Student's interval for the mean."""
    from scipy.special import stdtrit  # which is slow to import

    mean, count, interval = fmean(values), len(values), None
    if count > 1:
        reach = float(stdtrit(count - 1, 0.975)) * stdev(values) / math.sqrt(count)
        interval = [max(mean - reach, 0.0), min(mean + reach, ceiling)]
    return {"mean": mean, "interval": interval, "least": min(values), "most": max(values)}


def spread_rows(summary: Mapping[str, Any]) -> list[tuple[str, ...]]:
    rows = list[tuple[str, ...]]()
    for key, own in summary["spread"].items():
        name, form = MEASURES[key]
        interval, extremes = (
            " to ".join(map(form.format, ends or ()))
            for ends in (own["interval"], (own["least"], own["most"]))
        )
        if interval and own["least"] == own["most"]:  # no width would claim a certainty
            interval = "none: the runs agree"
        rows.append((name, form.format(own["mean"]), interval, extremes))
    return rows


def worst_case_in_words(summary: Mapping[str, Any]) -> str:
    reached = within({**summary["runs"][0], **summary})  # a run's kind, with the budgets of all
    return (
        f"{share(summary['robust'], summary['judged'])} images are robust in all "
        f"{len(summary['seeds'])} runs, {reached} each."
    )
