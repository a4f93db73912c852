"""The look that all plots share. They never touch pyplot, whose state is the user's."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def new_axes(across: str, up: str) -> "Axes":
    from matplotlib.figure import Figure

    axes = Figure(figsize=(6.4, 3.8), layout="constrained").subplots()
    axes.set(xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def save_figure(axes: "Axes", path: Path) -> None:
    for text in axes.legend(frameon=False).get_texts():
        text.set_parse_math(False)
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(path, dpi=120)
