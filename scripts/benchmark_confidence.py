"""The confidence that each encoding reaches on a large network, as the queries are spent.

python scripts/benchmark_confidence.py timm:mobilenetv3_small_050.lamb_in1k
"""

from pathlib import Path
from statistics import median

from benchmarking import print_table
from cyclopts import run

import evo_attack as ea
from evo_attack.cli.fool import EncodingName
from evo_attack.fooling.encodings import ENCODINGS
from evo_attack.results.formatting import percent

CLASSES = "9,105,281,404,555,620,779,859,917,954"
"""Nothing was tuned on these."""


def median_within(fooled: ea.Fooled, queries: int) -> float:
    return [line["median"] for line in fooled.history if line["queries"] <= queries][-1]


def main(
    model: str,
    /,
    *,
    encodings: tuple[EncodingName, ...] = tuple(ENCODINGS),
    classes: str = CLASSES,
    budget: int = 40_000,
    access: str = "scores",
    seeds: int = 3,
    out: Path | None = None,
) -> None:
    """A row for each run: the median class's confidence, and how many classes end above 90%.

    Args:
        out: Keep every run's folder under this one.
    """
    loaded, rows, marks = ea.load_model(model), [], [budget // 4, budget // 2, budget]
    for name in encodings:
        runs = ea.fool_many(
            loaded, None, ENCODINGS[name](), seeds=range(seeds), classes=classes.split(","),
            budget=budget, confidence=0.9999, access=access, out=out and out / name,
        )  # fmt: skip
        figures = [
            [*(median_within(own, mark) for mark in marks), (own.confidence > 0.9).sum().item(),
             own.queries, own.seconds]
            for own in runs
        ]  # fmt: skip
        medians = [median(column) for column in zip(*figures, strict=True)]
        for seed, (*sure, above, queries, seconds) in [*enumerate(figures), ("median", medians)]:
            rows.append([name, seed, *map(percent, sure), above, f"{queries:,}", f"{seconds:.0f}"])
    within = [f"Within {mark:,}" for mark in marks]
    print_table(["Encoding", "Seed", *within, "Above 90%", "Queries", "Seconds"], rows)


if __name__ == "__main__":
    run(main)
