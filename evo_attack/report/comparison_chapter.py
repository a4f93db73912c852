"""The report of a comparison."""

from collections.abc import Iterator
from typing import Any

from evo_attack.report.attack_chapter import (
    Row,
    attack_command,
    curve,
    is_attacked,
    on_clean_images,
    per_class,
)
from evo_attack.report.changes import before_and_after_sections
from evo_attack.report.examples import example, examples_that_fit
from evo_attack.report.parts import Card, Chapter, Picture, Section
from evo_attack.results import plots
from evo_attack.results.before_after import changes_in_words, first_to_others
from evo_attack.results.commands import command
from evo_attack.results.formatting import (
    conditions,
    fooled_by_each,
    interval_text,
    query_rows,
    share,
    within,
)
from evo_attack.storage.folder import RunFolder
from evo_attack.storage.loading import read_result

MOST_PLOTS = 24
_WORST_COLUMNS = ("Threat", "Robust", "Inconclusive", "Fooled", "95% interval")
_TRIAL_COLUMNS = (
    "Threat", "Method", "Sees", "Fooled", "95% interval", "Median queries", "Inconclusive",
    "Errors",
)  # fmt: skip
Line = dict[str, Any]


def comparison_chapter(folder: RunFolder) -> Chapter:
    record = folder.record()
    summary = record["summary"]
    cases, budget = summary["worst_case"], within(summary)
    models = list(dict.fromkeys(case["model"] for case in cases))
    sections: list[Section] = []
    for model in models:
        suffix = f": {model}" if len(models) > 1 else ""
        own = [case for case in cases if case["model"] == model]
        trials = [trial for trial in summary["trials"] if trial["model"] == model]
        sections += _tables(own, trials, budget, suffix)
        sections += _details(folder, own, [t for t in trials if t["run"]], suffix, len(models))
    if summary["total_queries"] is not None:  # which format 1 did not save
        sections.append(Section("Cost", columns=("Measure", "Value"), rows=query_rows(summary)))
    verdict = list(_verdict(summary, models, budget))
    if len(models) > 1 and (changes := first_to_others(read_result(folder).trials)):
        verdict = [*changes_in_words(changes.rows), *verdict]
        sections = [*before_and_after_sections(changes.rows, changes.curves), *sections]
    findings = summary["findings"] + summary["notes"]
    return Chapter("Black-box against white-box", verdict, findings, sections, _repeat(folder))


def _repeat(folder: RunFolder) -> list[str]:
    """One command takes only the usual methods, and the same options for every model."""
    record = folder.record()
    models = record["models"]
    if "threats" in record["settings"] and all(
        m["options"] == models[0]["options"] for m in models
    ):
        return [command("compare", models, record["images"], record["settings"])]
    runs = (RunFolder(folder.file(t["run"])) for t in record["summary"]["trials"] if t["run"])
    return [attack_command(run.record()) for run in runs]


def _tables(cases: list[Line], trials: list[Line], budget: str, suffix: str) -> list[Section]:
    meaning = (
        "An image counts as fooled if any method fooled it. That includes the smaller bounds, "
        "and the last search, which attacks only the survivors of the others. "
        f"Robust means right, and neither fooled nor in error {budget} per method, with at least "
        "one search that had something to steer by. Without one it is inconclusive."
    )
    bounds = Picture.of_plot(plots.success_against_bound(cases), "Success against the bound")
    skipped = dict.fromkeys(f"Skipped: {trial['skipped']}" for trial in trials if trial["skipped"])
    with_surrogate = any(trial["sees"] == "surrogate" for trial in trials)
    counts = [fooled_by_each(case, with_surrogate) for case in cases]
    worst_rows = [_worst_row(case, fooled) for case, fooled in zip(cases, counts, strict=True)]
    columns, trial_rows = [*_WORST_COLUMNS, *counts[0]], list(map(_trial_row, trials))
    return [
        Section(f"Worst case{suffix}", meaning, columns, worst_rows, [bounds]),
        Section(f"Each method{suffix}", " ".join(skipped), _TRIAL_COLUMNS, trial_rows),
    ]


def _details(
    folder: RunFolder, cases: list[Line], trials: list[Line], suffix: str, models: int
) -> list[Section]:
    """One model's curves, classes and gallery. The models share the page's room for pictures."""
    charts: list[Picture] = []
    cards: list[Card] = []
    classes: list[Section] = []
    room = max(examples_that_fit(folder.record()["images"]["shape"]) // models, 1)
    for case in cases[: max(1, MOST_PLOTS // models)]:
        threat = case["threat"]
        ran = [trial for trial in trials if trial["threat"] == threat]
        runs = [RunFolder(folder.file(trial["run"])) for trial in ran]
        tables = [run.rows() for run in runs]
        curves = {
            f"{t['method']}, {t['sees']}": curve(rows, t)
            for t, rows in zip(ran, tables, strict=True)
            if not t["last_search"]
        }
        charts.append(Picture.of_plot(plots.success_against_queries(curves, threat), threat))
        classes = classes or [
            per_class(list(_outcomes(tables)), f"Per class, under {threat}{suffix}")
        ]
        for trial, run, rows in zip(ran, runs, tables, strict=True):
            fooled = [row for row in rows if row["adversarial"]]
            if fooled and trial["sees"] != "gradients" and len(cards) < room:
                cards.append(
                    example(run, fooled[len(cards) % len(fooled)], f"{threat}, {trial['method']}")
                )
                break
    curves_section = Section(f"Success against queries{suffix}", plots=charts)
    return [curves_section, *classes, Section(f"Gallery{suffix}", cards=cards)]


def _verdict(summary: Line, models: list[str], budget: str) -> Iterator[str]:
    cases = summary["worst_case"]
    if under := conditions(summary):
        yield f"Every attack ran{under.removeprefix(',')}."
    for model in models:
        own = [case for case in cases if case["model"] == model]
        yield on_clean_images(model, own[0], own[0]["images"], summary)
        if len(models) == 1:  # or else the table of before and after says it better
            yield from map(_in_words, own)
    yield f"Each method had to succeed {budget} per image." + (
        f" The survivors of all methods got a last search of {last:,} queries each."
        if (last := summary["last_budget"])
        else ""
    )


def _in_words(case: Line) -> str:
    counts = [
        f"{count:,} {way}"
        for view, way in plots.ATTACKERS.items()
        if (count := case[f"fooled_with_{view}"]) is not None
    ]
    counts += [f"{case['fooled_last']:,} only in the last search"] if case["fooled_last"] else []
    text = f"Under {case['threat']}, {case['fooled']:,} of {case['attacked']:,} images were fooled"
    text += f" ({', '.join(counts)})." if case["fooled"] else "."
    return text + f" Another {case['inconclusive']:,} cannot be judged." * bool(
        case["inconclusive"]
    )


def _worst_row(case: Line, fooled: dict[str, str]) -> list[str]:
    return [
        case["threat"],
        share(case["robust"], case["judged"]),
        f"{case['inconclusive']:,}",
        share(case["fooled"], case["attacked"]),
        interval_text(case["success_interval"]),
        *fooled.values(),
    ]


def _trial_row(trial: Line) -> list[str]:
    names = [trial["threat"], trial["method"], trial["sees"]]
    if trial["skipped"]:
        return [*names, "skipped", "", "", "", ""]
    median = trial["median_queries_to_fool"]
    return [
        *names,
        share(trial["fooled"], trial["attacked"]),
        interval_text(trial["success_interval"]),
        "" if median is None else f"{median:,.0f}",
        f"{trial['inconclusive']:,}",
        f"{trial['errors']:,}",
    ]


def _outcomes(runs: list[list[Row]]) -> Iterator[tuple[str, bool]]:
    fooled = {row["index"] for rows in runs for row in rows if row["adversarial"]}
    return ((row["label_name"], row["index"] in fooled) for row in runs[0] if is_attacked(row))
