"""Before and after, in a report."""

from collections.abc import Sequence
from typing import Any

from evo_attack.report.parts import Picture, Section
from evo_attack.results import plots
from evo_attack.results.before_after import COLUMNS, rows_by_models

MOST_PLOTS = 8


def before_and_after_sections(
    rows: Sequence[dict[str, Any]], curves: Sequence[dict[str, Any]]
) -> list[Section]:
    meaning = (
        "the share that is right and not fooled. The intervals compare each image with itself, "
        "and hold all together with 95% confidence. A change is clear if its interval leaves out 0."
    )
    tables = [
        Section("Before and after", f"{title}: {meaning}", COLUMNS, lines)
        for title, lines in rows_by_models(rows).items()
    ]
    charts = [
        Picture.of_plot(plots.overlaid(curve), "Before and after") for curve in curves[:MOST_PLOTS]
    ]
    text = "A comparison's curves are of its query-only methods, if it has any."
    text *= any(curve["axis"] == "queries" for curve in curves)
    return [*tables, Section("The curves, before and after", text, plots=charts)]
