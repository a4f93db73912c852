"""The report of a fooling run or of several, and the pictures in its folder."""

from collections.abc import Sequence
from statistics import median
from typing import Any

from PIL import Image

import cppn
from evo_attack.data.pictures import open_picture, to_picture
from evo_attack.report.parts import Card, Chapter, Picture, Section
from evo_attack.report.sheets import enlarged, save_sheet
from evo_attack.results import plots
from evo_attack.results.commands import command
from evo_attack.results.fooling import spread_verdict
from evo_attack.results.formatting import confidence_goal, percent, share
from evo_attack.storage.folder import RunFolder

MOST_IMAGES = 60
DISPLAY_SIDE = 192
Record = dict[str, Any]
Row = dict[str, str]
_KINDS = {
    "shapes": "evolved paintings",
    "direct": "evolved noise",
    "cppn": "CPPN patterns",
    "gradient": "images from gradient ascent",
}


def fooling_chapter(folder: RunFolder) -> Chapter:
    record = folder.record()
    summary = record["summary"]
    verdict = [
        f"For {share(summary['fooled'], summary['classes'])} classes, {_claim(record)}.",
        f"The median confidence is {percent(summary['median_confidence'])}, after "
        f"{summary['total_queries']:,} queries.",
    ]
    rows = folder.rows()
    if (on_top := sum(row["predicted"] == row["class"] for row in rows)) > summary["fooled"]:
        verdict.append(
            f"At any confidence, it gives {share(on_top, len(rows))} images their class."
        )
    sections = [_gallery(folder, record, [(folder, row) for row in rows])]
    if summary["median_confidence"] is not None:
        plot = plots.confidence_against_generations(folder.rows("history.csv"))
        plot.savefig(folder.file("confidence.png"), dpi=120)
        picture = Picture.of_plot(plot, "Confidence against generations")
        sections.append(Section("Confidence over the generations", plots=[picture]))
    title = f"Fooling images: {_kind(record)}"
    return Chapter(title, verdict, summary["notes"], sections, [_command(record)])


def seeds_chapter(folder: RunFolder, runs: Sequence[RunFolder]) -> Chapter:
    """One chapter for runs that differ only in their seed."""
    records = [run.finished_record() for run in runs]
    first, summaries = records[0], [record["summary"] for record in records]
    seeds = [record["settings"]["seed"] for record in records]
    by_class: dict[str, list[tuple[RunFolder, Row]]] = {}
    for run in runs:
        for row in run.rows():
            by_class.setdefault(row["class"], []).append((run, row))
    best = [max(found, key=lambda own: _merit(own[1])) for found in by_class.values()]
    spread = []
    if all(summary["median_confidence"] is not None for summary in summaries):
        plot = plots.confidence_across_runs([run.rows("history.csv") for run in runs])
        spread = [Picture.of_plot(plot, "Confidence against queries, across the runs")]
    run_rows = [
        (seed, own["fooled"], percent(own["median_confidence"]), f"{own['total_queries']:,}")
        for seed, own in zip(seeds, summaries, strict=True)
    ]
    sections = [
        Section("The runs", "", ("Seed", "Fooled", "Median", "Queries"), run_rows, spread),
        _gallery(folder, first, best, "Each is its class's best of all the runs."),
        _class_table([[row for _, row in found] for found in by_class.values()]),
    ]
    commands = [_command(record) for record in records]
    if seeds == list(range(seeds[0], seeds[0] + len(seeds))):
        most = first["settings"]["max_queries"]  # which is one run's share
        commands = [_command(first, runs=len(runs), max_queries=most and most * len(runs))]
    return Chapter(
        f"Fooling images: {_kind(first)}, in {len(runs)} runs",
        [*spread_verdict(summaries), f"A class counts as fooled if {_claim(first)}."],
        list(dict.fromkeys(note for summary in summaries for note in summary["notes"])),
        sections,
        () if first.get("needs_python") else commands,
    )


def _class_table(classes: list[list[Row]]) -> Section:
    hardest = sorted(classes, key=lambda rows: median(map(_merit, rows)))[:MOST_IMAGES]
    lines = []
    for rows in hardest:
        known = [float(row["confidence"]) for row in rows if row["confidence"]]
        fooled = sum(row["fooled"] == "1" for row in rows)
        spread = [percent(pick(known)) if known else "" for pick in (min, median, max)]
        lines.append((rows[0]["class_name"], f"{fooled} of {len(rows)}", *spread))
    heading = "The classes" if len(hardest) == len(classes) else f"{len(hardest)} of the classes"
    columns = ("Class", "Fooled in", "Least", "Median", "Most")
    return Section(heading, "Confidence across the runs, the hardest class first.", columns, lines)


def _gallery(
    folder: RunFolder, record: Record, found: list[tuple[RunFolder, Row]], text: str = ""
) -> Section:
    heading = "The images"
    if len(found) > MOST_IMAGES:
        heading = f"The best {MOST_IMAGES} images"
        found = sorted(found, key=lambda own: -_merit(own[1]))[:MOST_IMAGES]
    if found[0][1]["genome"]:
        text += " They are drawn afresh at this size. The model saw them at its own."
    tiles = [(_displayed(run, row), (row["class_name"], _caption(row))) for run, row in found]
    title = f"{record['model']['name']} on {_kind(record)}"
    save_sheet(folder.file("gallery.png"), title, tiles, 5 if len(tiles) <= 30 else 10)
    cards = [Card(name, [Picture.of(tile, sure)]) for tile, (name, sure) in tiles]
    return Section(heading, text.strip(), cards=cards)


def _displayed(run: RunFolder, row: Row) -> Image.Image:
    picture = open_picture(run.file(row["image"]))
    if not row["genome"]:
        return enlarged(picture, DISPLAY_SIDE)
    width, height = (max(1, side * DISPLAY_SIDE // max(picture.size)) for side in picture.size)
    return to_picture(cppn.render(cppn.load(run.file(row["genome"])), height, width)[0])


def _kind(record: Record) -> str:
    return _KINDS.get(record["encoding"]["name"], f"{record['encoding']['name']} images")


def _claim(record: Record) -> str:
    goal = confidence_goal(record["summary"])
    claim = f"{record['model']['name']} labels {_kind(record)} as that class"
    return f"{claim} with {goal} confidence" if goal else claim


def _command(record: Record, **more: Any) -> str:
    renamed = {"name": "encoding", "rate": "mutation_rate"}
    options = {renamed.get(key, key): value for key, value in record["encoding"].items()}
    return command("fool", [record["model"]], None, options, record["settings"], more)


def _merit(row: Row) -> float:
    return float(row["confidence"] or row["fooled"])


def _caption(row: Row) -> str:
    if row["confidence"]:
        return percent(float(row["confidence"]))
    return "reached" if row["fooled"] == "1" else "not reached"
