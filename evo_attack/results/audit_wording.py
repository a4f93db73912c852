"""An audit's summary in plain words, for the terminal and for the report's first screen."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from evo_attack.results.formatting import classes_covered, interval_text, share

Summary = Mapping[str, Any]
BRIEF_SEARCH = 40
KINDS = {
    "linf": "Even noise",
    "l2": "Uneven noise",
    "pixel": "Single pixels",
    "patch": "A square patch",
}
ATTACKERS = {
    "gradients": "The weights",
    "surrogate": "A similar model",
    "scores": "The scores",
    "labels": "Only the labels",
}
CHANGE_COLUMNS = ("Kind of change", "Fools half of the images")
ATTACKER_COLUMNS = ("The attacker has", "Noise that fools half", "Cost per image")
BOUND_COLUMNS = ("Threat", "Robust", "95% interval", "Fooled", "Inconclusive", "Queries each")
TERMS = {
    "Fooled": "The model is right on an image, and wrong on a slightly changed copy. Each such "
    "copy is saved as an ordinary picture, and was confirmed by asking again.",
    "Level": "One step of a pixel's colour, which runs from 0 to 255. Up to 8 are hard to see.",
    "Even noise (L-infinity)": "Every pixel may change, but each by no more than so many levels.",
    "Uneven noise (L2)": "Pixels may change by different amounts, within a total length. Turning "
    "one pixel of a grey image from black to white has length 1.",
    "Query": "One image sent to the model. With the weights it is a pass, which also shows the "
    "attacker which way to change the image.",
    "Scores and labels": "The model's confidence in each class, or only the name of its top class.",
    "Robust": "Right on the image, and not fooled within the bound by a sound search. That is no "
    "proof: a longer search may fool more.",
    "Inconclusive": "Not fooled, but the search showed too little, or a longer one may well "
    "succeed. Such an image never counts as robust.",
    "95% interval": "Where the figure would probably lie on all images of this kind.",
}


def amount(family: str, distance: float) -> str:
    if family == "l2":
        return f"length {distance:.3g}"
    if family == "patch":
        return f"{distance:g} by {distance:g} pixels"
    if family not in KINDS:
        return f"{distance:.3g}"
    return f"{distance:g} {'level' if family == 'linf' else 'pixel'}{'s' * (distance != 1)}"


def headline(summary: Summary) -> str:
    return {
        "easily_fooled": "{} is easy to fool.",
        "sometimes_fooled": "{} can be fooled on some images by a small change.",
        "held": "{} held against the small changes that were tried.",
        "inconclusive": "This audit cannot tell how robust {} is.",
    }[summary["verdict"]].format(summary["model"])


def explanation(summary: Summary) -> str:
    if not summary["attacked"]:
        return f"It is right on none of the {summary['images']:,} images, so none was attacked."
    # Of the threats that fool nearly as many as any, the first has the smallest bound.
    most = max((case["fooled"] for case in summary["worst_case"]), default=0)
    worst = next((case for case in summary["worst_case"] if case["fooled"] >= 0.8 * most), None)
    images = f"the {summary['attacked']:,} image{'s' * (summary['attacked'] != 1)}"
    images += " that it gets right" if summary["labelled"] else " taken"
    if not worst or not worst["fooled"]:
        return f"No change within the usual small bounds fooled it on any of {images}."
    size = amount(worst["family"], worst["bound"])
    change = {"linf": "Noise of at most {} in 255", "l2": "Noise of {}", "pixel": "Changing {}"}
    count = "all" if worst["fooled"] == summary["attacked"] else f"{worst['fooled']:,}"
    return f"{change[worst['family']].format(size)} fools it on {count} of {images}."


def _median(family: str, median: float | None) -> str:
    return "none was found" if median is None else amount(family, median)


def change_rows(summary: Summary) -> list[tuple[str, str]]:
    return [
        (KINDS[line["family"]], _median(line["family"], line["median"]))
        for line in summary["least_changes"]
    ]


def attacker_rows(summary: Summary) -> list[tuple[str, str, str]]:
    lines, rows = {line["has"]: line for line in summary["attackers"]}, []
    for has, name in ATTACKERS.items():
        if line := lines.get(has):
            unit = "passes" if has == "gradients" else "queries"
            cost = f"{line['queries']:,}" if line["queries"] else f"over {line['budget']:,}"
            rows.append((name, _median("linf", line["median"]), f"{cost} {unit}"))
        elif has != "surrogate":
            rows.append((name, "not measured", ""))
    least = next((own["median"] for own in summary["least_changes"] if own["family"] == "linf"), 0)
    if least and all(least < (line["median"] or math.inf) for line in lines.values()):
        spent = sum(own["queries"] for own in summary["trials"] if own["family"] == "linf")
        cost = f"{spent // summary['attacked']:,} queries"
        rows.append(("All of these, for longer", amount("linf", least), cost))
    return rows


def bound_rows(summary: Summary) -> list[tuple[str, ...]]:
    return [
        (
            case["threat"],
            share(case["robust"], case["judged"]),
            interval_text(case["robust_interval"]),
            f"{case['fooled']:,}",
            f"{case['inconclusive'] + case['errors']:,}",
            f"{case['budget']:,}" if case["budget"] else "",
        )
        for case in summary["worst_case"]
    ]


def _most_inconclusive(summary: Summary) -> int:
    return max((case["inconclusive"] for case in summary["worst_case"]), default=0)


def certainty(summary: Summary) -> Iterator[str]:
    images = f"{summary['attacked']:,} image{'s' * (summary['attacked'] != 1)}"
    yield (
        f"Every success was confirmed. The audit rests on {images} from "
        f"{classes_covered(summary, names=False)}, and on {summary['total_queries']:,} queries."
    )
    noise = next((own for own in summary["least_changes"] if own["family"] == "linf"), None)
    if noise and (interval := noise["median_interval"]) and interval[0]:
        low, high = interval
        size = amount("linf", high or low)
        size = size if low == high else f"{low:.0f} to {size}" if high else f"{size} or more"
        yield f"On more such images, the even noise that fools half would probably be {size}."
    if doubts := _most_inconclusive(summary):
        yield f"Inconclusive images, at most {doubts:,} at any bound, do not count as robust."
    briefly = min(own["budget"] or math.inf for own in summary["trials"]) < BRIEF_SEARCH
    yield "A longer search may find smaller changes, so the model is at most this robust." + (
        " Some searches were brief: far fewer pixels, and smaller patches, may well do." * briefly
    )


def next_steps(summary: Summary) -> list[str]:
    steps, verdict = [], summary["verdict"]
    medians = {line["has"]: line["median"] for line in summary["attackers"]}
    if summary["fault"] or summary["errors"] or set(summary["finding_codes"]) & _SET_UP_FAULTS:
        steps.append("Put the model's set-up right first: `evo-attack check` helps with that.")
    elif verdict != "easily_fooled" or 10 * _most_inconclusive(summary) > summary["attacked"]:
        steps.append(
            f"To be surer, run it again with `--max-queries {4 * summary['allowance']}` and the "
            "same `--out`. It goes on from here."
        )
    if verdict in ("easily_fooled", "sometimes_fooled"):
        steps.append(
            "If anybody gains by fooling it, train it against attacks (`evo-attack train`). Then "
            "audit the new model with this run as its `--baseline`."
        )
    if "gradients" not in medians:
        steps.append("Audit the torch model itself if you have it: its weights show more.")
    elif (by_labels := medians.get("labels")) and by_labels <= 8:
        steps.append("Do not rely on hiding the scores: the labels alone are enough to fool it.")
    return steps


_SET_UP_FAULTS = {"low_accuracy", "flat", "invalid", "untrained", "one_class"}
