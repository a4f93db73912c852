"""The report of a fooling run, and the pictures in its folder."""

from evo_attack.data.pictures import open_picture
from evo_attack.report.parts import Card, Chapter, Picture, Section, command
from evo_attack.report.sheets import enlarged, save_sheet
from evo_attack.results import plots
from evo_attack.results.formatting import percent, share
from evo_attack.storage.folder import RunFolder

MOST_IMAGES = 60


def fooling_chapter(folder: RunFolder) -> Chapter:
    record, rows = folder.record(), folder.rows()
    summary, name, encoding = record["summary"], record["model"]["name"], record["encoding"]
    kinds = {"direct": "evolved noise", "cppn": "CPPN patterns"}
    kind = kinds.get(encoding["name"], f"{encoding['name']} images")
    graded = summary["median_confidence"] is not None
    goal = (
        f" with {100 * summary['confidence_goal']:g}% confidence"
        if graded and summary["confidence_goal"]
        else ""
    )
    verdict = [
        f"For {share(summary['fooled'], summary['classes'])} classes, {name} labels {kind} as "
        f"that class{goal}.",
        f"The median confidence is {percent(summary['median_confidence'])}, after "
        f"{summary['total_queries']:,} queries.",
    ]
    heading = f"The best {MOST_IMAGES} images" if len(rows) > MOST_IMAGES else "The images"
    if len(rows) > MOST_IMAGES:
        rows = sorted(rows, key=lambda row: -float(row["confidence"] or row["fooled"]))[
            :MOST_IMAGES
        ]
    shown = [(open_picture(folder.file(r["image"])), r["class_name"], _caption(r)) for r in rows]
    tiles = [(enlarged(picture, 160), caption) for picture, *caption in shown]
    save_sheet(
        folder.file("gallery.png"), f"{name} on {kind}", tiles, 5 if len(tiles) <= 30 else 10
    )
    cards = [Card(label, [Picture.of(picture, sure, 160)]) for picture, label, sure in shown]
    sections = [Section(heading, cards=cards)]
    if graded:
        plot = plots.confidence_against_generations(folder.rows("history.csv"))
        plot.savefig(folder.file("confidence.png"), dpi=120)
        picture = Picture.of_plot(plot, "Confidence against generations")
        sections.append(Section("Confidence over the generations", plots=[picture]))
    renamed = {"name": "encoding", "rate": "mutation_rate"}
    options = {renamed.get(key, key): value for key, value in encoding.items()}
    repeat = command("fool", [record["model"]], None, options, record["settings"])
    return Chapter(f"Fooling images: {kind}", verdict, summary["notes"], sections, [repeat])


def _caption(row: dict[str, str]) -> str:
    if row["confidence"]:
        return percent(float(row["confidence"]))
    return "reached" if row["fooled"] == "1" else "not reached"
