"""Figures from plain numbers. They never touch pyplot, whose state is the user's.

Matplotlib is slow to import, so results import this module only when they are asked to plot.
"""

import io
import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from evo_attack.results.formatting import wilson_interval

Lines = Sequence[Mapping[str, Any]]
MEASURES = {
    "queries": "Queries per image",
    "pixel": "Pixels changed",
    "linf": "Largest change, in 8-bit levels",
    "l2": "Euclidean length of the change",
    "patch": "Side of the patch",
}
ATTACKERS = {
    "gradients": "with gradients",
    "surrogate": "with a surrogate",
    "queries": "by queries",
    "labels": "by labels alone",
}


class Plot(Figure):
    def _repr_png_(self) -> bytes:
        return self.encoded("png")

    def encoded(self, kind: str) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format=kind, dpi=120)
        return file.getvalue()


def _start(across: str, up: str, title: str = "", height: float = 3.7) -> tuple[Plot, Axes]:
    plot = Plot(figsize=(5.4, height))
    plot.set_layout_engine("none")  # margins are fixed, since fitting them draws everything twice
    axes = plot.subplots()
    axes.set(xlabel=across, ylabel=up)
    axes.set_title(_literal(title), loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return plot, axes


def _finish(plot: Plot, axes: Axes, left: float = 0.13) -> Plot:
    # Labels are passed on by hand, since a legend drops those that start with an underscore.
    shown = [own for own in (*axes.lines, *axes.collections, *axes.patches) if own.get_gid()]
    labels = [_literal(artist.get_gid() or "") for artist in shown]
    columns = 2 if max(map(len, labels)) <= 30 else 1
    plot.legend(shown, labels, frameon=False, fontsize=9, loc="lower center", ncols=columns)
    below, height = 0.74 + 0.19 * math.ceil(len(labels) / columns), plot.get_figheight()
    plot.subplots_adjust(left, below / height, 0.96, 1 - 0.3 / height)
    axes.minorticks_off()
    for artist in shown:
        artist.set_gid("")
    return plot


def _literal(text: str) -> str:
    """Users' text, short and never mathematics."""
    return (text if len(text) <= 50 else f"...{text[-47:]}").replace("$", r"\$")


class Curve(NamedTuple):
    """The queries to each first success, and the least and the most that a search could spend."""

    costs: Sequence[int]
    attacked: int
    least_budget: int
    budget: int


def success_against_queries(curves: Mapping[str, Curve], title: str = "") -> Plot:
    """A curve is dotted where only some of its searches were still allowed to go on."""
    plot, axes = _start("Queries per image", "Fooled (%)", title)
    for name, curve in curves.items():
        marks = np.union1d(
            np.geomspace(1, max(curve.budget, 1), 200).round(), [max(curve.least_budget, 1)]
        )
        rates = 100 * np.searchsorted(np.sort(curve.costs), marks, "right") / max(curve.attacked, 1)
        whole, partial = marks <= max(curve.least_budget, 1), marks >= curve.least_budget
        (line,) = axes.step(marks[whole], rates[whole], where="post", gid=name)
        if curve.least_budget < curve.budget:
            axes.step(marks[partial], rates[partial], ":", where="post", color=line.get_color())
    if any(curve.least_budget < curve.budget for curve in curves.values()):
        axes.plot([], [], ":", color="grey", gid="some searches were cut off")
    _count_queries(axes, max(curve.budget for curve in curves.values()))
    axes.set_ylim(-2, 102)
    return _finish(plot, axes)


def distance_against_queries(points: Sequence[Sequence[Any]], measure: str) -> Plot:
    """The curve begins once more than half of the images have been fooled."""
    plot, axes = _start("Queries per image", measure)
    queries, medians = np.array(points, dtype=float).T
    axes.step(queries, medians, where="post", gid="median of the least distances")
    _count_queries(axes, queries.max())
    axes.set_ylim(0, None)
    return _finish(plot, axes)


def overlaid(curve: Mapping[str, Any]) -> Plot:
    """Robust accuracy against the queries, or against the bound of a kind of threat."""
    axis = curve["axis"]
    plot, axes = _start(MEASURES.get(axis, axis), "Right, and not fooled (%)", curve["threat"])
    end = max(points[-1][0] for points in curve["lines"].values())
    for (name, points), style in zip(curve["lines"].items(), cycle(["-", "--", "-.", ":"])):
        marks, shares = np.array(
            [*points, [points[-1][0] if axis == "queries" else end * 1.05, points[-1][1]]]
        ).T
        marks = marks.clip(min=1) if axis == "queries" else marks
        axes.step(marks, 100 * shares, style, where="post", gid=name)
    if axis == "queries":
        _count_queries(axes, end)
    else:
        axes.set_xlim(0, None)
        axes.locator_params(axis="x", integer=axis in ("pixel", "linf", "patch"))
    axes.set_ylim(-2, 102)
    return _finish(plot, axes)


def _count_queries(axes: Axes, most: float) -> None:
    axes.set_xscale("log")
    if most < 100:  # too few for the powers of ten alone
        axes.set_xticks([mark for mark in (1, 2, 3, 5, 10, 20, 50) if mark <= most + 1])
    axes.xaxis.set_major_formatter("{x:,.0f}")


def success_against_bound(cases: Lines) -> Plot:
    """From a comparison's worst cases: a bar for each kind of attacker that was run."""
    ran = [
        view for view in ATTACKERS if any(case[f"fooled_with_{view}"] is not None for case in cases)
    ]
    plot, axes = _start_bars(cases, "Fooled (%)", 0.1 + 0.13 * len(ran))
    for place, view in enumerate(ran):
        fooled = np.array([case[f"fooled_with_{view}"] for case in cases], dtype=float)
        rates = 100 * fooled / [max(case["attacked"], 1) for case in cases]
        rows = np.arange(len(cases)) + 0.8 * ((place + 0.5) / len(ran) - 0.5)
        colour, known = f"C{list(ATTACKERS).index(view)}", ~np.isnan(rates)
        bars = axes.barh(rows[known], rates[known], 0.75 / len(ran), color=colour)
        axes.bar_label(bars, fmt="{:.0f}", padding=2, fontsize=8)
        bars[0].set_gid(ATTACKERS[view])
    return _finish(plot, axes, left=0.27)


def robust_against_threats(cases: Lines) -> Plot:
    plot, axes = _start_bars(cases, "Images (%)", 0.38)
    parts = {"robust": "#2a7d46", "inconclusive": "#e0a030", "errors": "black", "fooled": "#d6604d"}
    before = np.zeros(len(cases))
    for key, colour in (parts | {"wrong to begin with": "#c9d0d9"}).items():
        counts = [
            case[key] if key in parts else case["judged"] - case["attacked"] for case in cases
        ]
        if any(counts):
            rates = 100 * np.array(counts) / cases[0]["judged"]
            axes.barh(range(len(cases)), rates, 0.7, before, color=colour)[0].set_gid(key)
            before = before + rates
    return _finish(plot, axes, left=0.27)


def _start_bars(cases: Lines, across: str, inches_each: float) -> tuple[Plot, Axes]:
    plot, axes = _start(across, "", height=max(1.5 + inches_each * len(cases), 2.2))
    several = len({case["model"] for case in cases}) > 1
    ticks = [case["threat"][:18] + f"\n{case['model'][-18:]}" * several for case in cases]
    axes.set_yticks(range(len(cases)), list(map(_literal, ticks)), fontsize=9)
    axes.set(xlim=(0, 108), ylim=(len(cases) - 0.5, -0.5), axisbelow=True)
    axes.grid(visible=False, axis="y")
    return plot, axes


def success_against_area(curve: Lines) -> Plot:
    plot, axes = _start("Area of the patch (% of the image)", "Fooled (%)")
    areas = [100 * point["area"] for point in curve]
    intervals = 100 * np.array(
        [wilson_interval(point["fooled"], point["attacked"]) for point in curve]
    )
    rates = [100 * point["fooled"] / point["attacked"] for point in curve]
    axes.plot(areas, rates, marker="o", gid="unseen images")
    axes.fill_between(areas, intervals[:, 0], intervals[:, 1], alpha=0.2, gid="95% interval")
    axes.set(xlim=(0, None), ylim=(-2, 102))
    return _finish(plot, axes)


def confidence_against_generations(history: Lines) -> Plot:
    plot, axes = _start("Generation", "Confidence")
    history = [history[at] for at in np.unique(np.linspace(0, len(history) - 1, 400).astype(int))]
    generations = [int(line["generation"]) + 1 for line in history]
    least, median, most = (_confidences(history, name) for name in ("least", "median", "most"))
    axes.fill_between(generations, least, most, alpha=0.2, gid="worst to best class")
    axes.plot(generations, median, gid="median class", marker="o" if len(history) == 1 else "")
    return _finish_in_log_odds(plot, axes)


def confidence_across_runs(histories: Sequence[Lines]) -> Plot:
    """A run that has stopped keeps its last confidence."""
    plot, axes = _start("Queries", "Confidence of the median class")
    queries = np.linspace(0, max(int(history[-1]["queries"]) for history in histories), 400)
    curves = [
        np.interp(queries, [int(line["queries"]) for line in lines], _confidences(lines, "median"))
        for lines in histories
    ]
    least, median, most = np.quantile(curves, [0, 0.5, 1], axis=0)
    axes.fill_between(queries, least, most, alpha=0.2, gid="worst to best run")
    axes.plot(queries, median, gid="median run")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.locator_params(axis="x", nbins=5)
    return _finish_in_log_odds(plot, axes)


def _confidences(history: Lines, name: str) -> np.ndarray:
    return np.clip([float(line[name]) for line in history], 1e-4, 1 - 1e-6)


def _finish_in_log_odds(plot: Plot, axes: Axes) -> Plot:
    """That scale shows 99% apart from 99.99%, but has no place for 0 or 1."""
    axes.set_yscale("logit")
    ticks = [1e-4, 0.01, 0.5, 0.99, 0.9999, 0.999999]
    axes.set_yticks(ticks, [f"{100 * tick:g}%" for tick in ticks])
    return _finish(plot, axes, left=0.21)


def accuracy_against_epochs(history: Lines, best_epoch: int) -> Plot:
    plot, axes = _start("Epoch", "Held-out accuracy (%)")
    epochs = [int(line["epoch"]) for line in history]
    for name, label in (("clean", "clean"), ("fgsm", "under FGSM"), ("pgd", "under PGD")):
        rates = [100 * float(line[f"{name}_accuracy"]) for line in history]
        axes.plot(epochs, rates, marker="o", markersize=4, gid=label)
    axes.axvline(best_epoch, color="grey", linestyle=":", gid="kept")
    axes.set_ylim(-2, 102)
    axes.locator_params(axis="x", integer=True)
    return _finish(plot, axes)


def fooled_against_rounds(rounds: Lines) -> Plot:
    plot, axes = _start("Round", "Classes fooled (%)")
    # Markers of several sizes, so that equal rates all show.
    for place, name in enumerate(dict.fromkeys(line["encoding"] for line in rounds)):
        rates = [100 * own["fooled"] / own["searches"] for own in rounds if own["encoding"] == name]
        axes.plot(rates, marker="o", markersize=11 - 2.3 * place, gid=name)
    axes.set_ylim(-4, 104)
    axes.locator_params(axis="x", integer=True)
    return _finish(plot, axes)


def confidences(groups: Mapping[str, Sequence[float]]) -> Plot:
    """An answer that is only a label counts as certain."""
    plot, axes = _start("Confidence in the top class (%)", "Images")
    edges, below = np.linspace(0, 100, 21), np.zeros(21)
    for name, values in groups.items():
        counts = np.histogram(100 * np.nan_to_num(values, nan=1).clip(0, 1), edges)[0]
        above = below + np.append(counts, 0)
        axes.fill_between(edges, below, above, step="post", linewidth=0, gid=name)
        below = above
    axes.set(xlim=(0, 100), ylim=(0, None))
    axes.locator_params(axis="y", integer=True)
    return _finish(plot, axes)
