"""Figures from plain numbers. They never touch pyplot, whose state is the user's.

Matplotlib is slow to import, so results import this module only when they are asked to plot.
"""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from evo_attack.results.formatting import wilson_interval

Lines = Sequence[Mapping[str, Any]]


class Plot(Figure):
    def _repr_png_(self) -> bytes:
        return self.encoded("png")

    def encoded(self, kind: str) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format=kind, dpi=120)
        return file.getvalue()


def _start(across: str, up: str, title: str = "") -> tuple[Plot, Axes]:
    plot = Plot(figsize=(5.4, 3.7))
    plot.set_layout_engine("none")  # margins are fixed, since fitting them draws everything twice
    axes = plot.subplots()
    axes.set(xlabel=across, ylabel=up)
    axes.set_title(_literal(title), loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return plot, axes


def _finish(plot: Plot, axes: Axes, left: float = 0.13) -> Plot:
    # Labels are passed on by hand, since a legend drops those that start with an underscore.
    shown = [artist for artist in (*axes.lines, *axes.collections) if artist.get_gid()]
    labels = [_literal(artist.get_gid() or "") for artist in shown]
    columns = 2 if max(map(len, labels)) <= 30 else 1
    plot.legend(shown, labels, frameon=False, fontsize=9, loc="lower center", ncols=columns)
    plot.subplots_adjust(left, 0.2 + 0.052 * math.ceil(len(labels) / columns), 0.96, 0.92)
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
    budget = max(curve.budget for curve in curves.values())
    axes.set(xscale="log", ylim=(-2, 102))
    if budget < 10:  # too few for a second power of ten
        axes.set_xticks(range(1, budget + 2))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    return _finish(plot, axes)


def distance_against_queries(points: Sequence[Sequence[Any]], measure: str) -> Plot:
    """The curve begins once more than half of the images have been fooled."""
    plot, axes = _start("Queries per image", measure)
    queries, medians = np.array(points, dtype=float).T
    axes.step(queries, medians, where="post", gid="median of the least distances")
    axes.set(xscale="log", ylim=(0, None))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    return _finish(plot, axes)


def accuracy_against_bound(
    distances: Sequence[float], held: int, judged: int, measure: str
) -> Plot:
    """`distances` are those of the images that were fooled, and `held` more were robust."""
    plot, axes = _start(measure, "Right, and not fooled (%)")
    bounds = np.concatenate([[0], np.sort(distances)])
    rates = 100 * (held + len(distances) - np.arange(len(bounds))) / judged
    axes.step(bounds, rates, where="post", gid="robust accuracy, at most")
    axes.set(xlim=(0, None), ylim=(-2, 102))
    return _finish(plot, axes)


def success_against_bound(cases: Lines) -> Plot:
    """From a comparison's worst cases. A line joins the bounds of one model and kind of threat."""
    plot, axes = _start("", "Fooled (%)")
    groups = [(case["model"], case["family"]) for case in cases]
    breaks = [place for place in range(1, len(cases)) if groups[place] != groups[place - 1]]
    places = np.insert(np.arange(len(cases), dtype=float), breaks, np.nan)
    # Markers of several sizes, so that equal rates all show.
    views = [("gradients", "with gradients", 11), ("queries", "by queries", 7.5)]
    views.append(("labels", "by labels alone", 4))
    if any(case["fooled_with_surrogate"] is not None for case in cases):
        views.insert(1, ("surrogate", "with a surrogate", 9.3))
    for view, name, size in views:
        fooled = np.array([case[f"fooled_with_{view}"] for case in cases], dtype=float)
        rates = 100 * fooled / [max(case["attacked"], 1) for case in cases]
        axes.plot(places, np.insert(rates, breaks, np.nan), marker="o", markersize=size, gid=name)
    ticks = [case["threat"].replace(" ", "\n", 1) for case in cases]
    if len({case["model"] for case in cases}) > 1:
        ticks = [
            f"{tick}\n{_literal(case['model'][-10:])}"
            for tick, case in zip(ticks, cases, strict=True)
        ]
    axes.set_xticks(range(len(cases)), ticks, fontsize=9)
    axes.set(ylim=(-4, 104), xlim=(-0.5, len(cases) - 0.5))
    return _finish(plot, axes)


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
