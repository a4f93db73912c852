"""What a fooling run found: one image per class."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from deap.tools import Logbook
from torch import Tensor

from cppn import Population
from evo_attack.data.classes import Classes
from evo_attack.fooling.encodings import Encoding
from evo_attack.results.base import BaseResult, Note, Table, known, summarised
from evo_attack.results.formatting import confidence_goal, percent

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Fooled(BaseResult):
    """Parallel (classes,) columns on the CPU.

    Attributes:
        images: uint8 (classes, C, H, W).
        confidence: The probability of each image's own class, from a confirming query. NaN if
            the model gives only labels.
        predicted: The model's top class for each image.
        queries: The answers that the whole run used, the confirming ones included.
        history: Per generation, the queries so far and the median, least and most confidence.
        genomes: For the CPPN encoding, the networks that draw the images at any size. For a
            user's encoding, its tensor.
        names: Of the model's classes.
    """

    classes: Tensor
    images: Tensor
    confidence: Tensor
    predicted: Tensor
    queries: int
    overhead: dict[str, int]
    history: Logbook
    genomes: Population | Tensor | None
    encoding: Encoding
    settings: dict[str, Any]
    notes: list[Note]
    seconds: float
    folder: Path | None
    names: Classes = field(default_factory=Classes)

    @property
    def success(self) -> Tensor:
        """Whether the image's class is the model's top class, with the confidence asked for."""
        least = self.settings["confidence"] or 0
        return (self.predicted == self.classes) & ~(self.confidence < least)

    def summary(self) -> dict[str, Any]:
        return {
            "encoding": self.encoding.name,
            "classes": len(self.classes),
            "fooled": int(self.success.sum()),
            "confidence_goal": self.settings["confidence"],
            "median_confidence": _known(self.confidence.quantile(0.5)),
            "least_confidence": _known(self.confidence.min()),
            "generations": len(self.history),
            "queries": self.queries,
            "overhead": dict(self.overhead),
            "total_queries": self.queries + sum(self.overhead.values()),
            "seconds": round(self.seconds, 3),
            **summarised(self.notes),
        }

    def table(self) -> Table:
        """One row per class."""
        predicted = known(self.predicted)
        return {
            "class": self.classes.tolist(),
            "class_name": list(map(self.names.name, self.classes.tolist())),
            "fooled": self.success.tolist(),
            "confidence": known(self.confidence),
            "predicted": predicted,
            "predicted_name": [n if n is None else self.names.name(n) for n in predicted],
        }

    def plot(self) -> Figure:
        from evo_attack.results import plots

        return plots.confidence_against_generations(self.history)

    def __repr__(self) -> str:
        summary = self.summary()
        return (
            f"<Fooled: {summary['fooled']} of {len(self.classes)} classes after {self.queries:,} "
            f"queries, median confidence {percent(summary['median_confidence'])}>"
        )


def spread_verdict(summaries: Sequence[Mapping[str, Any]]) -> list[str]:
    """Across the summaries of runs that differ in their seed."""

    def spread(key: str, written: Callable[[float], str]) -> str:
        values = sorted(summary[key] for summary in summaries)
        least, middle, most = map(written, (values[0], median(values), values[-1]))
        return middle if least == most else f"{middle} (from {least} to {most})"

    whole, classes = "{:,.0f}".format, summaries[0]["classes"]
    goal = confidence_goal(summaries[0])
    reached = f"reached {goal}" if goal else "were fooled"
    sentences = [
        f"In the median of {len(summaries)} runs, {spread('fooled', '{:g}'.format)} of "
        f"{classes:,} classes {reached}, after {spread('queries', whole)} queries."
    ]
    if all(summary["median_confidence"] is not None for summary in summaries):
        sentences.insert(0, f"A run's median confidence is {spread('median_confidence', percent)}.")
    return sentences


def _known(confidence: Tensor) -> float | None:
    return None if confidence.isnan() else float(confidence)
