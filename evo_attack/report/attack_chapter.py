"""The report of an attack."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Any

from evo_attack.methods.stored import restored
from evo_attack.report.examples import example, examples_that_fit
from evo_attack.report.parts import Chapter, Picture, Section
from evo_attack.results import plots
from evo_attack.results.attack import Status
from evo_attack.results.audit_wording import amount
from evo_attack.results.before_after import steps_down
from evo_attack.results.commands import command
from evo_attack.results.formatting import (
    classes_covered,
    conditions,
    interval_text,
    is_universal_patch,
    query_rows,
    share,
    target_matrix,
    wilson_interval,
    within,
)
from evo_attack.results.seeds import SPREAD_COLUMNS, across_seeds, spread_rows, worst_case_in_words
from evo_attack.storage.folder import RunFolder
from evo_attack.storage.loading import read_result

MOST_CLASSES, MOST_IN_A_MATRIX, MOST_CURVES = 30, 20, 8
Row = dict[str, str]


def attack_chapter(folder: RunFolder) -> Chapter:
    record, rows = folder.record(), folder.rows()
    summary, name = record["summary"], record["model"]["name"]
    reached = within(summary)
    aim = "" if record["settings"]["target"] is None else " towards a chosen class"
    aim += conditions(summary)
    searches = "pairs of image and target" if len(rows) > summary["images"] else "images"
    is_patch = is_universal_patch(summary)
    stronger = "A better placement" if is_patch else "A larger budget"
    verdict = [
        on_clean_images(name, summary, summary["answered"], summary),
        f"Under {summary['threat']}{aim}, {share(summary['fooled'], summary['attacked'])} attacked "
        f"{searches} were fooled {reached}.",
        f"{share(summary['robust'], summary['judged'])} images are robust {reached}: right, and "
        f"not fooled by a sound search. {stronger} or another method may fool more.",
    ]
    if summary["fooled"] and not is_patch:
        verdict[1] += f" The median success took {summary['median_queries_to_fool']:,.0f} queries."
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
    if summary.get("success_by_area"):
        plot = plots.success_against_area(summary["success_by_area"])
        plot.savefig(folder.file("success-by-area.png"), dpi=120)
        charts = [Picture.of_plot(plot, "Success against the patch's area")]
    else:
        plot = plots.success_against_queries({summary["threat"]: curve(rows, summary)})
        charts = [Picture.of_plot(plot, "Success against queries")]
    attacked = [row for row in rows if is_attacked(row)]
    fooled = [row for row in rows if row["adversarial"]]
    sections = [
        Section("Success", columns=("Measure", "Value"), rows=figures, plots=charts),
        per_class(
            [(row["label_name"], bool(row["adversarial"])) for row in attacked], "Results per class"
        ),
        *([by_target(attacked)] if record["settings"]["target"] == "all" else []),
        gallery(folder, rows, record["images"]["shape"]),
    ]
    if record["method"].get("shrink") and summary["fooled"]:
        family, median = restored(record["method"]).threat.name, summary["median_distance"]
        verdict.insert(
            2,
            "No change within the bound was found to fool half of them."
            if median is None
            else f"A change of {amount(family, median)} fools half of them.",
        )
        sections.insert(0, least_distances(fooled, summary, family))
    title = f"Attack: {summary['threat']}"
    return Chapter(title, verdict, summary["notes"], sections, [attack_command(record)])


def least_distances(fooled: list[Row], summary: dict[str, Any], family: str) -> Section:
    """With several targets, an image's distance is that to the nearest."""
    least: dict[str, float] = {}
    for row in fooled:
        least[row["index"]] = min(float(row["distance"]), least.get(row["index"], math.inf))
    falls = [*least.values(), *[math.inf] * summary["robust"]]
    lines = {"robust accuracy, at most": steps_down(falls + [0] * (summary["judged"] - len(falls)))}
    plot = plots.overlaid({"axis": family, "threat": "", "lines": lines})
    charts = [Picture.of_plot(plot, "Robust accuracy against the bound")]
    text = "Each search went on after its first success, towards the smallest change that fools."
    if summary["median_distance"] is not None:
        measure = plots.MEASURES.get(family, family)
        plot = plots.distance_against_queries(summary["distance_by_queries"], measure)
        charts.append(Picture.of_plot(plot, "Distance against queries"))
    return Section("The least change", text, plots=charts)


def attack_command(record: dict[str, Any], runs: int = 1) -> str:
    """One of several runs has the first one's images, so only they all repeat it."""
    method, images, settings = record["method"], record["images"], record["settings"]
    seed = images.get("seed", settings["seed"]) if images["limit"] else settings["seed"]
    if (runs := max(runs, settings["seed"] - seed + 1)) > 1:
        most = settings["max_queries"]
        settings = settings | {"seed": seed, "runs": runs, "max_queries": most and most * runs}
    options = {"restarts" if key == "runs" else key: value for key, value in method.items()}
    return command(method["name"], [record["model"]], images, options, settings)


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


def gallery(folder: RunFolder, rows: list[Row], shape: list[int]) -> Section:
    cards = [
        example(folder, row, f"Image {row['name']}, after {int(row['queries']):,} queries")
        for row in [row for row in rows if row["adversarial"]][: examples_that_fit(shape)]
    ]
    return Section("Gallery", cards=cards)


def by_target(attacked: list[Row]) -> Section:
    columns, *lines = target_matrix(attacked, MOST_IN_A_MATRIX)
    text = "The share (%) of each true class's images that were sent to each target."
    if len({row["target"] for row in attacked}) > MOST_IN_A_MATRIX:
        text += f" Only the {MOST_IN_A_MATRIX} of each with the most successes are shown."
    return Section("From class to class", text, columns, lines, is_matrix=True)


def attack_seeds_chapter(runs: Sequence[RunFolder]) -> Chapter:
    """One chapter for runs that differ only in their seed."""
    record, tables = runs[0].record(), [run.rows() for run in runs]
    summary = across_seeds([read_result(run) for run in runs])
    first, seeds = summary["runs"][0], summary["seeds"]
    verdict = [on_clean_images(record["model"]["name"], first, first["answered"], first)]
    if rate := summary["spread"].get("success_rate"):
        interval = f", with a 95% interval of {interval_text(rate['interval'])}"
        interval *= rate["least"] < rate["most"]
        verdict.append(
            f"Under {first['threat']}{conditions(first)}, a run's success rate is "
            f"{rate['mean']:.1%} on average{interval}."
        )
    curves = {
        f"seed {seed}": curve(rows, own)
        for seed, rows, own in islice(zip(seeds, tables, summary["runs"], strict=True), MOST_CURVES)
    }
    charts = []
    if not is_universal_patch(first):
        charts = [Picture.of_plot(plots.success_against_queries(curves), "Success against queries")]
    meaning = "The intervals show what the seed alone changes, since all runs had the same images."
    each = [
        (seed, share(own["fooled"], own["attacked"]), f"{own['total_queries']:,}")
        for seed, own in zip(seeds, summary["runs"], strict=True)
    ]
    attacked = [row for rows in tables for row in rows if is_attacked(row)]
    sections = [
        Section("Across the seeds", meaning, SPREAD_COLUMNS, spread_rows(summary)),
        Section("The runs", "", ("Seed", "Fooled", "Queries"), each, charts),
        *([by_target(attacked)] if record["settings"]["target"] == "all" else []),
        gallery(runs[0], tables[0], record["images"]["shape"]),
    ]
    counted_up = seeds == list(range(seeds[0], seeds[0] + len(seeds)))
    commands = [attack_command(record, len(runs))] * (counted_up and not record["needs_python"])
    title = f"Attack: {first['threat']}, in {len(runs)} runs"
    return Chapter(
        title, [*verdict, worst_case_in_words(summary)], summary["notes"], sections, commands
    )
