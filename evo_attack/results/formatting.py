"""Numbers as the terminal, the pictures and the reports write them."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

NOT_AVAILABLE = "not available"
MOST_CLASSES_NAMED = 12


def percent(probability: float | None) -> str:
    """Rounded down, so that a confidence is never overstated."""
    if probability is None:
        return NOT_AVAILABLE
    return f"{math.floor(probability * 10_000 + 1e-3) / 100:.2f}%"


def share(count: int, total: int) -> str:
    """A rate that names its denominator."""
    return f"{count:,} of {total:,}" + (f" ({count / total:.1%})" if total else "")


def is_universal_patch(summary: Mapping[str, Any]) -> bool:
    return "success_by_area" in summary


def within(figures: Mapping[str, Any]) -> str:
    """The budget that the searches reached. Under `max_queries` some may have had less."""
    if is_universal_patch(figures):  # which has one try, whatever the budget
        return "at one random placement"
    least, most = figures["least_budget"], figures["budget"]
    return f"within {f'{least:,} to ' if least < most else ''}{most:,} queries"


def fooled_by_each(case: Mapping[str, Any], with_surrogate: bool) -> dict[str, str]:
    """A worst case's counts, by what the attacker has, under their headings."""
    views = ("gradients", *["surrogate"] * with_surrogate, "queries", "labels")
    counts = {view.title(): case[f"fooled_with_{view}"] for view in views}
    counts["Last"] = case["fooled_last"]
    return {name: "not run" if count is None else f"{count:,}" for name, count in counts.items()}


def median_distance(summary: Mapping[str, Any]) -> str:
    if (median := summary["median_distance"]) is None:
        return "the median is beyond the bound"
    return f"median {median:.3g}"


def conditions(figures: Mapping[str, Any]) -> str:
    """What follows a threat's name where the run had a mask or a criterion."""
    mask = f", on {figures['mask']}" if figures["mask"] else ""
    return mask + (f", aiming at {figures['criterion']}" if figures["criterion"] else "")


def classes_covered(figures: Mapping[str, Any], names: bool = True) -> str:
    """The true classes of the attacked images."""
    covered, total = figures["classes_covered"], figures["classes"]
    if len(covered) == total:
        return f"all {total:,} classes"
    named = f" ({', '.join(covered)})" if names and 0 < len(covered) <= MOST_CLASSES_NAMED else ""
    return f"{len(covered):,} of {total:,} classes{named}"


def clean_accuracy(figures: Mapping[str, Any], total: int) -> str:
    return share(figures["correct"], total) if figures["labelled"] else "not known: no labels"


def class_title(name: str) -> str:
    return f"class {name}" if name.isdigit() else name


def labelled_with(name: str, confidence: str) -> str:
    """A class, with the confidence from a table's cell if that has one."""
    return class_title(name) + (f" ({float(confidence):.0%})" if confidence else "")


def query_rows(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    total = f"{summary['total_queries']:,} in {summary['seconds']:,.1f} s"
    overhead = summary["overhead"].items()
    rows = [("Queries in all", total), *((f"Of those, {cause}", f"{n:,}") for cause, n in overhead)]
    if surrogates := summary.get("surrogates"):
        passes = f"{summary['surrogate_passes']:,} in {summary['surrogate_seconds']:,.1f} s"
        rows += [("Surrogate", ", ".join(surrogates)), ("Surrogate passes, not queries", passes)]
    return rows


def target_matrix(rows: Iterable[Mapping[str, Any]], most: int) -> list[list[str]]:
    """From the attacked rows of a table: the headings, and for each true class the percentages.

    It keeps the `most` true classes and targets that were fooled most often.
    """
    attacked, fooled = Counter[tuple[int, int]](), Counter[tuple[int, int]]()
    names, totals = dict[int, str](), (Counter[int](), Counter[int]())
    for row in rows:
        pair, success = (int(row["label"]), int(row["target"])), row["status"] == "fooled"
        names.update(zip(pair, (row["label_name"], row["target_name"]), strict=True))
        attacked[pair], fooled[pair] = attacked[pair] + 1, fooled[pair] + success
        for total, number in zip(totals, pair, strict=True):
            total[number] += success
    labels, targets = (sorted(number for number, _ in total.most_common(most)) for total in totals)

    def rate(pair: tuple[int, int]) -> str:
        return f"{100 * fooled[pair] / attacked[pair]:.0f}" if pair in attacked else ""

    lines = [[names[label], *(rate((label, target)) for target in targets)] for label in labels]
    return [["From", *(names[target] for target in targets)], *lines]


def also_fool(replay: Mapping[str, Any]) -> str:
    after = f" after JPEG at quality {replay['jpeg']}" if replay["jpeg"] else ""
    return f"also fool {replay['model']}{after}"


def wilson_interval(successes: int, trials: int) -> list[float] | None:
    """The 95% interval of a rate."""
    if trials == 0:
        return None
    z = 1.959964
    centre = successes + z * z / 2
    spread = z * math.sqrt(successes * (trials - successes) / trials + z * z / 4)
    return [min(max((centre + sign * spread) / (trials + z * z), 0.0), 1.0) for sign in (-1, 1)]


def interval_text(interval: Sequence[float] | None) -> str:
    return f"{interval[0]:.1%} to {interval[1]:.1%}" if interval else ""


def captions(row: Mapping[str, str]) -> tuple[str, str]:
    """For the original and the adversarial image of a row of results.csv."""
    if not row["predicted_name"]:
        return "original", "fooled"
    truly = f", truly {row['label_name']}" if row["label"] != row["clean_predicted"] else ""
    return (
        labelled_with(row["clean_predicted_name"], row["clean_confidence"]) + truly,
        labelled_with(row["predicted_name"], row["confidence"]),
    )


def confidence_goal(summary: Mapping[str, Any]) -> str:
    """A fooling run's, such as 99.99%. Empty if it had none, or its model gives only labels."""
    goal = summary["median_confidence"] is not None and summary["confidence_goal"]
    return f"{100 * goal:g}%" if goal else ""
