"""The experiments of Nguyen, Yosinski and Clune (2015), and our defaults beside them.

MNIST:     python scripts/reproduce_fooling.py MODEL --shape 1x28x28
ImageNet:  python scripts/reproduce_fooling.py timm:resnet18.a1_in1k --encodings cppn \\
               --children 400 --generations 5000 --seeds 1
"""

import math
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarking import print_table
from cyclopts import run

import evo_attack as ea
from evo_attack.cli.fool import EncodingName
from evo_attack.fooling.encodings import ENCODINGS

GOAL = 0.9999


def first_at_goal(fooled: ea.Fooled, statistic: str, measure: str) -> float:
    reached = (line for line in fooled.history if line[statistic] >= GOAL)
    return next((line[measure] + (measure == "generation") for line in reached), math.inf)


def main(
    model: str,
    /,
    *,
    shape: str | None = None,
    encodings: tuple[EncodingName, ...] = tuple(ENCODINGS),
    children: int = 200,
    generations: int = 200,
    seeds: int = 5,
    out: Path | None = None,
) -> None:
    """Each figure is the median over the seeds; inf means that 99.99% was not reached.

    Args:
        out: Keep every run's folder under this one.
    """
    loaded, rows = ea.load_model(model, shape=shape), []
    for name in encodings:
        kind = ENCODINGS[name]
        settings = [("default", kind(), {"budget": children * generations, "confidence": GOAL})]
        if hasattr(kind, "paper"):
            paper = replace(kind.paper(), children=children)
            settings.append(("paper", paper, {"generations": generations}))
        for label, encoding, limits in settings:
            figures = []
            for seed in range(seeds):
                folder = out and out / f"{name}-{label}-{seed}"
                fooled = ea.fool(loaded, None, encoding, seed=seed, out=folder, **limits)
                figures.append([
                    100 * fooled.summary()["median_confidence"],
                    first_at_goal(fooled, "median", "generation"),
                    first_at_goal(fooled, "least", "generation"),
                    first_at_goal(fooled, "least", "queries"),
                    round(fooled.seconds, 1),
                ])  # fmt: skip
            rows.append([name, label, *(f"{median(c):.7g}" for c in zip(*figures, strict=True))])
    headings = ["Encoding", "Settings", "Final median (%)", "Generation: median at 99.99%"]
    print_table([*headings, "Generation: all", "Queries: all", "Seconds"], rows)


if __name__ == "__main__":
    run(main)
