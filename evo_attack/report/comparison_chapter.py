"""The report of a comparison."""

from collections.abc import Iterator
from typing import Any

from evo_attack.report import plots
from evo_attack.report.attack_chapter import (
    MOST_EXAMPLES,
    Row,
    curve,
    example,
    is_attacked,
    per_class,
)
from evo_attack.report.commands import command
from evo_attack.report.parts import Card, Chapter, Picture, Section, interval_text
from evo_attack.runs.folder import RunFolder
from evo_attack.wording import share

MOST_PLOTS = 24
_WORST_COLUMNS = (
    "Threat", "With gradients", "By queries", "By labels alone", "Worst case", "95% interval",
    "Robust",
)  # fmt: skip
_TRIAL_COLUMNS = ("Threat", "Method", "Sees", "Fooled", "95% interval", "Median queries", "Errors")
Line = dict[str, Any]


def comparison_chapter(folder: RunFolder) -> Chapter:
    record = folder.record()
    summary = record["summary"]
    cases, budget = summary["worst_case"], summary["budget"]
    models = list(dict.fromkeys(case["model"] for case in cases))
    sections: list[Section] = []
    for model in models:
        suffix = f": {model}" if len(models) > 1 else ""
        own = [case for case in cases if case["model"] == model]
        trials = [trial for trial in summary["trials"] if trial["model"] == model]
        sections += _tables(own, trials, budget, suffix)
        sections += _details(
            folder, own, [t for t in trials if t["run"]], budget, suffix, len(models)
        )
    repeat = command("compare", record["models"], record["images"], record["settings"])
    verdict = list(_verdict(cases, models, budget))
    return Chapter("Black-box against white-box", verdict, summary["findings"], sections, repeat)


def _tables(cases: list[Line], trials: list[Line], budget: int, suffix: str) -> list[Section]:
    meaning = (
        "An image counts as fooled if any method fooled it. Robust means right, and neither "
        f"fooled nor in error, within {budget:,} queries per method."
    )
    bounds = Picture.of_plot(plots.success_against_bound(cases), "Success against the bound")
    skipped = dict.fromkeys(f"Skipped: {trial['skipped']}" for trial in trials if trial["skipped"])
    worst_rows, trial_rows = list(map(_worst_row, cases)), list(map(_trial_row, trials))
    return [
        Section(f"Worst case{suffix}", meaning, _WORST_COLUMNS, worst_rows, [bounds]),
        Section(f"Each method{suffix}", " ".join(skipped), _TRIAL_COLUMNS, trial_rows),
    ]


def _details(
    folder: RunFolder, cases: list[Line], trials: list[Line], budget: int, suffix: str, models: int
) -> list[Section]:
    """One model's curves, classes and gallery. The models share the page's room for pictures."""
    charts: list[Picture] = []
    cards: list[Card] = []
    classes: list[Section] = []
    for case in cases[: max(1, MOST_PLOTS // models)]:
        threat = case["threat"]
        ran = [trial for trial in trials if trial["threat"] == threat]
        runs = [RunFolder(folder.file(trial["run"])) for trial in ran]
        tables = [run.rows() for run in runs]
        curves = {
            f"{t['method']}, {t['sees']}": curve(rows) for t, rows in zip(ran, tables, strict=True)
        }
        charts.append(
            Picture.of_plot(plots.success_against_queries(curves, budget, threat), threat)
        )
        classes = classes or [
            per_class(list(_outcomes(tables)), f"Per class, under {threat}{suffix}")
        ]
        for trial, run, rows in zip(ran, runs, tables, strict=True):
            fooled = [row for row in rows if row["adversarial"]]
            if fooled and trial["sees"] != "gradients" and len(cards) < MOST_EXAMPLES // models:
                cards.append(
                    example(run, fooled[len(cards) % len(fooled)], f"{threat}, {trial['method']}")
                )
                break
    curves_section = Section(f"Success against queries{suffix}", plots=charts)
    return [curves_section, *classes, Section(f"Gallery{suffix}", cards=cards)]


def _verdict(cases: list[Line], models: list[str], budget: int) -> Iterator[str]:
    for model in models:
        own = [case for case in cases if case["model"] == model]
        yield f"{model} is right on {share(own[0]['correct'], own[0]['images'])} clean images."
        for case in own:
            ways = (
                ("with gradients", "gradients"),
                (f"by {budget:,} queries", "queries"),
                ("by labels alone", "labels"),
            )
            counts = [
                f"{count:,} {way}"
                for way, view in ways
                if (count := case[f"fooled_with_{view}"]) is not None
            ]
            yield (
                f"Under {case['threat']}, of {case['attacked']:,} images an attacker fools "
                f"{', '.join(counts)}."
            )
    baseline = {case["threat"]: case for case in cases if case["model"] == models[0]}
    for model in models[1:]:
        changes = [
            f"{baseline[case['threat']]['robust_accuracy']:.0%} to "
            f"{case['robust_accuracy']:.0%} under {case['threat']}"
            for case in cases
            if case["model"] == model and case["threat"] in baseline
        ]
        yield (
            f"From {models[0]} to {model}, robust accuracy at this budget goes from "
            f"{', '.join(changes)}."
        )


def _worst_row(case: Line) -> list[str]:
    counts = [case[f"fooled_with_{view}"] for view in ("gradients", "queries", "labels")]
    return [
        case["threat"],
        *("not run" if count is None else f"{count:,}" for count in counts),
        share(case["fooled"], case["attacked"]),
        interval_text(case["success_interval"]),
        share(case["robust"], case["images"]),
    ]


def _trial_row(trial: Line) -> list[str]:
    names = [trial["threat"], trial["method"], trial["sees"]]
    if trial["skipped"]:
        return [*names, "skipped", "", "", ""]
    median = trial["median_queries_to_fool"]
    return [
        *names,
        share(trial["fooled"], trial["attacked"]),
        interval_text(trial["success_interval"]),
        "" if median is None else f"{median:,.0f}",
        f"{trial['errors']:,}",
    ]


def _outcomes(runs: list[list[Row]]) -> Iterator[tuple[str, bool]]:
    for rows in zip(*runs, strict=True):
        if is_attacked(rows[0]):
            yield rows[0]["label_name"], any(row["adversarial"] for row in rows)
