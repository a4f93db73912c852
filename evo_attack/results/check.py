"""What a few queries showed about a model's set-up."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor

from evo_attack.data.classes import NONE
from evo_attack.data.image_format import Shape
from evo_attack.results.base import BaseResult, Note, Table, known, summarised

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Checked(BaseResult):
    """What `check` found.

    Attributes:
        correct: How many of the `images` the model got right; None without labels.
        findings: Empty if all is well.
        labels: With `predicted` and `confidence`, (images,). -1 where there is none.
        notes: What is worth knowing, and no fault.
        tried: How many of the images each setting got right, if the accuracy left room.
        better: The options for `load_model` that did clearly better, if any.
        command: An attack with those options.
        request: With `reply`, one exchange with a server, shortened.
    """

    model: str
    shape: Shape
    layout: str
    outputs: str
    classes: int
    images: int
    correct: int | None
    repeats: bool
    queries_per_second: float
    queries: int
    findings: list[Note]
    labels: Tensor = field(repr=False)
    predicted: Tensor = field(repr=False)
    confidence: Tensor = field(repr=False)
    notes: list[Note]
    tried: dict[str, int]
    better: dict[str, Any]
    command: str
    request: str | None
    reply: str | None

    def summary(self) -> dict[str, Any]:
        plain = {name: value for name, value in vars(self).items() if not isinstance(value, Tensor)}
        return plain | summarised(self.findings, "finding") | summarised(self.notes)

    def table(self) -> Table:
        """One row per image."""
        return {
            "label": known(self.labels),
            "predicted": known(self.predicted),
            "confidence": known(self.confidence),
        }

    def plot(self) -> Figure:
        from evo_attack.results import plots

        right = self.predicted == self.labels
        groups = (
            {"no label": self.labels == NONE}
            if self.correct is None
            else {"right": right, "wrong": ~right}
        )
        return plots.confidences(
            {name: self.confidence[rows].tolist() for name, rows in groups.items()}
        )
