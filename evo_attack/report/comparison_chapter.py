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
Line = dict[str, Any]


def comparison_chapter(folder: RunFolder) -> Chapter:
    record = folder.record()
    summary = record["summary"]
    cases, budget = summary["worst_case"], summary["budget"]
    models = list(dict.fromkeys(case["model"] for case in cases))
    runs = {t["run"]: RunFolder(folder.file(t["run"])) for t in summary["trials"] if t["run"]}
    rows = {name: run.rows() for name, run in runs.items()}
    sections: list[Section] = []
    cards: list[Card] = []
    charts: list[Picture] = []
    for model in models:
        own = [case for case in cases if case["model"] == model]
        trials = [trial for trial in summary["trials"] if trial["model"] == model]
        suffix = f": {model}" if len(models) > 1 else ""
        bounds = Picture.of_plot(
            plots.success_against_bound(own, model), "Success against the bound"
        )
        sections += [
            Section(
                f"Worst case{suffix}",
                "An image counts as fooled if any method fooled it. Robust means right, and "
                "neither "
                f"fooled nor in error, within {budget:,} queries per method.",
                (
                    "Threat",
                    "With gradients",
                    "By queries",
                    "By labels alone",
                    "Worst case",
                    "95% interval",
                    "Robust",
                ),
                [_worst_row(case) for case in own],
                plots=[bounds],
            ),
            Section(
                f"Each method{suffix}",
                columns=(
                    "Threat",
                    "Method",
                    "Sees",
                    "Fooled",
                    "95% interval",
                    "Median queries",
                    "Errors",
                ),
                rows=[_trial_row(trial) for trial in trials],
                text=" ".join(
                    dict.fromkeys(f"Skipped: {t['skipped']}" for t in trials if t["skipped"])
                ),
            ),
        ]
        for case in own:
            ran = [trial for trial in trials if trial["threat"] == case["threat"] and trial["run"]]
            if len(charts) < MOST_PLOTS:
                curves = {f"{t['method']}, {t['sees']}": curve(rows[t["run"]]) for t in ran}
                title = f"{case['threat']}{suffix}"
                charts.append(
                    Picture.of_plot(plots.success_against_queries(curves, budget, title), title)
                )
            examples = (
                (t, row)
                for t in ran
                if t["sees"] != "gradients"
                for row in rows[t["run"]]
                if row["adversarial"]
            )
            for trial, row in list(examples)[len(cards) % 3 :][: max(1, 6 // len(cases))]:
                if len(cards) < MOST_EXAMPLES:
                    cards.append(
                        example(
                            runs[trial["run"]], row, f"{case['threat']}{suffix}, {trial['method']}"
                        )
                    )
        first = [rows[t["run"]] for t in trials if t["threat"] == own[0]["threat"] and t["run"]]
        sections.append(
            per_class(
                list(_outcomes(first)), f"Per class, worst case under {own[0]['threat']}{suffix}"
            )
        )
    sections += [Section("Success against queries", plots=charts), Section("Gallery", cards=cards)]
    repeat = command("compare", record["models"], record["images"], record["settings"])
    verdict = list(_verdict(cases, models, budget))
    return Chapter("Black-box against white-box", verdict, summary["findings"], sections, repeat)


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
