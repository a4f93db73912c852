"""The report of an attack."""

import math
from collections import Counter
from typing import Any

import numpy as np
from PIL import Image

from evo_attack.data.pictures import open_picture
from evo_attack.methods.stored import restored
from evo_attack.report.parts import Card, Chapter, Picture, Section, interval_text
from evo_attack.results import plots
from evo_attack.results.attack import Status
from evo_attack.results.commands import command
from evo_attack.results.formatting import (
    captions,
    classes_covered,
    conditions,
    median_distance,
    query_rows,
    share,
    wilson_interval,
    within,
)
from evo_attack.storage.folder import RunFolder

MOST_EXAMPLES, MOST_CLASSES = 12, 30
MEASURES = {
    "pixel": "Pixels changed",
    "linf": "Largest change, in 8-bit levels",
    "l2": "Euclidean length of the change",
    "patch": "Side of the patch",
}
Row = dict[str, str]


def attack_chapter(folder: RunFolder) -> Chapter:
    record, rows = folder.record(), folder.rows()
    summary, name = record["summary"], record["model"]["name"]
    reached = within(summary)
    aim = "" if record["settings"]["target"] is None else " towards a chosen class"
    aim += conditions(summary)
    searches = "pairs of image and target" if len(rows) > summary["images"] else "images"
    verdict = [
        on_clean_images(name, summary, summary["answered"], summary),
        f"Under {summary['threat']}{aim}, {share(summary['fooled'], summary['attacked'])} attacked "
        f"{searches} were fooled {reached}.",
        f"{share(summary['robust'], summary['judged'])} images are robust {reached}: right, and "
        "not fooled by a sound search. A larger budget or another method may fool more.",
    ]
    if summary["fooled"]:
        verdict[1] += f" A success took a median of {summary['median_queries_to_fool']:,.0f}."
    if summary["surrogates"]:
        verdict[1] += f" The attacker had {' and '.join(summary['surrogates'])} to practise on."
    if summary["inconclusive"]:
        verdict.append(f"{summary['inconclusive']:,} more are inconclusive, so not robust.")
    statuses = Counter(row["status"] for row in rows)
    figures = [
        ("Fooled", share(summary["fooled"], summary["attacked"])),
        ("95% interval", interval_text(summary["success_interval"])),
        *((f"Status: {status}", f"{statuses[status]:,}") for status in Status),
        *query_rows(summary),
    ]
    curves = {summary["threat"]: curve(rows, summary)}
    charts = [Picture.of_plot(plots.success_against_queries(curves), "Success against queries")]
    if summary.get("success_by_area"):
        plot = plots.success_against_area(summary["success_by_area"])
        plot.savefig(folder.file("success-by-area.png"), dpi=120)
        charts = [Picture.of_plot(plot, "Success against the patch's area")]
    attacked = [row for row in rows if is_attacked(row)]
    fooled = [row for row in rows if row["adversarial"]]
    sections = [
        Section("Success", columns=("Measure", "Value"), rows=figures, plots=charts),
        per_class(
            [(row["label_name"], bool(row["adversarial"])) for row in attacked], "Results per class"
        ),
        Section(
            "Gallery",
            cards=[example(folder, row, f"Image {row['name']}") for row in fooled[:MOST_EXAMPLES]],
        ),
    ]
    if record["method"].get("shrink") and summary["fooled"]:
        measure = MEASURES.get(threat := restored(record["method"]).threat.name, threat)
        verdict.insert(2, f"{measure}, at its least: {median_distance(summary)}.")
        sections.insert(0, least_distances(fooled, summary, measure))
    title = f"Attack: {summary['threat']}"
    return Chapter(title, verdict, summary["notes"], sections, [attack_command(record)])


def least_distances(fooled: list[Row], summary: dict[str, Any], measure: str) -> Section:
    """With several targets, an image's distance is that to the nearest."""
    least: dict[str, float] = {}
    for row in fooled:
        least[row["index"]] = min(float(row["distance"]), least.get(row["index"], math.inf))
    plot = plots.accuracy_against_bound(
        list(least.values()), summary["robust"], summary["judged"], measure
    )
    charts = [Picture.of_plot(plot, "Robust accuracy against the bound")]
    text = "Each search went on after its first success, towards the smallest change that fools."
    if summary["median_distance"] is not None:
        plot = plots.distance_against_queries(summary["distance_by_queries"], measure)
        charts.append(Picture.of_plot(plot, "Distance against queries"))
    return Section("The least change", text, plots=charts)


def attack_command(record: dict[str, Any]) -> str:
    method = record["method"]
    return command(method["name"], [record["model"]], record["images"], method, record["settings"])


def on_clean_images(name: str, figures: dict[str, Any], total: int, run: dict[str, Any]) -> str:
    if run["criterion"] and (figures["labelled"] or not run["reads_classes"]):
        unmet = share(figures["correct"], total)
        text = f"With {name}, {unmet} clean images do not meet the criterion to begin with."
    elif figures["labelled"]:
        text = f"{name} is right on {share(figures['correct'], total)} clean images."
    else:
        text = f"The images have no labels, so {name}'s own predictions count as right."
    if figures["classes_covered"] is None:  # with no classes, or from format 1
        return text
    return f"{text} The verdict covers {classes_covered(figures)}."


def is_attacked(row: Row) -> bool:
    return row["correct"] == "1" and (not row["target"] or row["target"] != row["label"])


def curve(rows: list[Row], figures: dict[str, Any]) -> plots.Curve:
    # Format 1 has no column of first successes.
    costs = [int(row.get("first_success", row["queries"])) for row in rows if row["adversarial"]]
    return plots.Curve(
        costs, sum(map(is_attacked, rows)), figures["least_budget"], figures["budget"]
    )


def per_class(outcomes: list[tuple[str, bool]], heading: str) -> Section:
    """From each attacked image's class name, and whether it was fooled."""
    attacked = Counter(name for name, _ in outcomes if name)
    fooled = Counter(name for name, success in outcomes if success)
    shown = sorted(
        (name for name, _ in attacked.most_common(MOST_CLASSES)),
        key=lambda n: -fooled[n] / attacked[n],
    )
    return Section(
        heading,
        f"The {MOST_CLASSES} commonest of {len(attacked):,} classes."
        if len(attacked) > MOST_CLASSES
        else "",
        ("True class", "Fooled", "95% interval"),
        [
            (
                n,
                share(fooled[n], attacked[n]),
                interval_text(wilson_interval(fooled[n], attacked[n])),
            )
            for n in shown
        ],
    )


def example(folder: RunFolder, row: Row, heading: str) -> Card:
    original, changed = (open_picture(folder.file(row[key])) for key in ("original", "adversarial"))
    difference = np.asarray(changed, float) - np.asarray(original)
    gain = 127 / max(np.abs(difference).max(), 1)
    magnified = Image.fromarray(np.rint(128 + gain * difference).astype(np.uint8))
    before, after = captions(row)
    return Card(
        f"{heading}, {int(row['queries']):,} queries",
        [
            Picture.of(original, before),
            Picture.of(changed, after),
            Picture.of(
                magnified, f"change \N{MULTIPLICATION SIGN}{gain:.0f}" if gain >= 1.5 else "change"
            ),
        ],
    )
