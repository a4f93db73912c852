"""The report of an audit: a first screen for anybody, and then the details."""

from typing import Any

from evo_attack.data.pictures import open_picture
from evo_attack.report.attack_chapter import on_clean_images, per_class
from evo_attack.report.examples import example
from evo_attack.report.parts import Card, Chapter, Picture, Section
from evo_attack.results import audit_wording as wording
from evo_attack.results import plots
from evo_attack.results.before_after import steps_down
from evo_attack.results.commands import command
from evo_attack.results.formatting import class_title, percent, query_rows, share
from evo_attack.storage.folder import RunFolder

Line = dict[str, Any]
_SEARCH_COLUMNS = ("Search", "Up to", "The attacker has", "Fooled", "Queries each", "In all")


def audit_chapter(folder: RunFolder) -> Chapter:
    record, rows = folder.record(), folder.rows()
    summary = record["summary"]
    cards = [_example(folder, line) for line in summary["least_changes"] if line["example"]]
    panels = [
        Section(
            "How small a change fools it", "", wording.CHANGE_COLUMNS, wording.change_rows(summary)
        ),
        Section("What that costs", "", wording.ATTACKER_COLUMNS, wording.attacker_rows(summary)),
        Section("How sure we are", sentences=list(wording.certainty(summary))),
        Section("What to try next", sentences=wording.next_steps(summary)),
    ]
    sections = [
        Section("The terms", terms=wording.TERMS),
        _usual_bounds(summary),
        _least_changes(summary, rows),
        Section(
            "Other kinds of change",
            "Of each kind, the one that is in the middle by its size.",
            cards=cards[1:],
        ),
        _fooling(folder, record),
        _per_class(folder, summary, rows),
        Section("Each search", "", _SEARCH_COLUMNS, list(map(_search_row, summary["trials"]))),
        Section("Cost", columns=("Measure", "Value"), rows=query_rows(summary)),
    ]
    return Chapter(
        wording.headline(summary), [wording.explanation(summary)],
        summary["findings"] + summary["notes"], sections,
        [command("audit", [record["model"]], record["images"], record["settings"])],
        panels, cards[0] if cards else None,
    )  # fmt: skip


def _example(folder: RunFolder, line: Line) -> Card:
    run, family = RunFolder(folder.file(line["example"]["run"])), line["family"]
    row = next(row for row in run.rows() if int(row["index"]) == line["example"]["index"])
    size = wording.amount(family, line["example"]["distance"])
    turn = " into ".join(class_title(row[f"{key}_name"]) for key in ("label", "predicted"))
    return example(run, row, f"{wording.KINDS[family]}, {size}: it turns {turn}")


def _usual_bounds(summary: Line) -> Section:
    cases = summary["worst_case"]
    text = on_clean_images(summary["model"], summary, summary["images"], {"criterion": None})
    text += " The last column is for the images that the earlier searches had left at that bound."
    plot = Picture.of_plot(plots.robust_against_threats(cases), "The images at each bound")
    return Section(
        "At the usual bounds", text, wording.BOUND_COLUMNS, wording.bound_rows(summary), [plot]
    )


def _least_changes(summary: Line, rows: list[Line]) -> Section:
    charts = []
    for family in (line["family"] for line in summary["least_changes"] if line["fooled"]):
        falls = [
            float(row[f"least_{family}"] or "inf") if row["correct"] == "1" else 0 for row in rows
        ]
        lines = {"robust accuracy, at most": steps_down(falls)}
        plot = plots.overlaid({"axis": family, "threat": wording.KINDS[family], "lines": lines})
        charts.append(Picture.of_plot(plot, wording.KINDS[family]))
    return Section("As the change grows", plots=charts)


def _fooling(folder: RunFolder, record: Line) -> Section:
    if not record["fooling"]:
        return Section("")
    run, cards = RunFolder(folder.file(record["fooling"])), []
    for row in run.rows():
        seen = "the top class" if row["predicted"] == row["class"] else "not the top class"
        caption = f"{percent(float(row['confidence']))} sure" if row["confidence"] else seen
        cards.append(
            Card(
                class_title(row["class_name"]),
                [Picture.of(open_picture(run.file(row["image"])), caption)],
            )
        )
    text = (
        "These show nothing, and were made to pass for the classes above them. That took "
        f"{record['summary']['fooling']['queries']:,} queries. `evo-attack fool` goes further."
    )
    return Section("Meaningless images", text, cards=cards)


def _per_class(folder: RunFolder, summary: Line, rows: list[Line]) -> Section:
    """Under the threat that best tells the classes apart: the one that fools nearest to half."""
    case = min(summary["worst_case"], key=lambda case: abs(2 * case["fooled"] - case["attacked"]))
    fooled = {
        line["index"]
        for line in folder.rows("worst-case.csv")
        if (line["threat"], line["status"]) == (case["threat"], "fooled")
    }
    outcomes = [
        (row["label_name"], row["index"] in fooled) for row in rows if row["correct"] == "1"
    ]
    return per_class(outcomes, f"Per class, under {case['threat']}")


def _search_row(trial: Line) -> list[str]:
    name = trial["method"].partition(",")[0]
    name += ", on the survivors" if trial["last_search"] else ", for the least change"
    row = [name, trial["threat"], wording.ATTACKERS[trial["sees"]].lower()]
    if trial["skipped"]:
        return [*row, "skipped", "", ""]
    fooled = share(trial["fooled"], trial["attacked"])
    return [*row, fooled, f"{trial['budget']:,}", f"{trial['queries']:,}"]
