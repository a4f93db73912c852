"""What an attack found: one row per search, and the rates that follow from them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from deap.tools import Logbook
from torch import Tensor

from evo_attack.methods import Method
from evo_attack.showing import Showable

NONE = -1
"""In a column of classes: untargeted, or no valid answer."""


class Status(StrEnum):
    FOOLED = "fooled"
    BUDGET_SPENT = "budget spent"
    ALREADY_WRONG = "already wrong"
    ERROR = "error"


@dataclass(frozen=True, eq=False, repr=False)
class Rows:
    """Parallel (N,) columns on the CPU. N counts images, or pairs for `target="all"`.

    Attributes:
        index: The image's place among those given.
        labels: The true class, or the model's own prediction where no labels were given.
        correct: Whether the model got the original right.
        detail: Why the search ended as it did, where the status does not say it all.
        queries: The answers that the search used, the clean and the confirming one included.
        predicted: With `confidence`, the model's answer to the adversarial image.
        distance: The size of the change, in the threat's measure.
        distortion: The root mean square of the change, on the [0, 1] scale.
    """

    index: Tensor
    labels: Tensor
    targets: Tensor
    correct: Tensor
    status: list[Status]
    detail: list[str]
    queries: Tensor
    clean_predicted: Tensor
    clean_confidence: Tensor
    predicted: Tensor
    confidence: Tensor
    distance: Tensor
    distortion: Tensor

    def __len__(self) -> int:
        return len(self.status)

    def has_status(self, status: Status) -> Tensor:
        return torch.tensor([own == status for own in self.status], dtype=torch.bool, device="cpu")

    @property
    def success(self) -> Tensor:
        """False for an image that the model got wrong to begin with."""
        return self.has_status(Status.FOOLED)

    @property
    def attacked(self) -> Tensor:
        """The success rate's denominator: correct, and not in the target class already."""
        return self.correct & (self.targets != self.labels)

    @classmethod
    def joined(cls, parts: Sequence["Rows"], **others: Any) -> Self:
        columns: dict[str, Any] = {}
        for column in fields(Rows):
            values = [getattr(part, column.name) for part in parts]
            is_tensor = isinstance(values[0], Tensor)
            columns[column.name] = (
                torch.cat(values) if is_tensor else [v for p in values for v in p]
            )
        return cls(**columns, **others)


@dataclass(frozen=True, eq=False)
class TrainedPatch:
    """A universal patch.

    Attributes:
        image: uint8 (C + 1, side, side); the last channel is its opacity.
        curve: For several areas, how many unseen images it fooled, and of how many.
    """

    image: Tensor
    curve: list[tuple[float, int, int]]

    def summary(self) -> dict[str, Any]:
        keys = ("area", "fooled", "attacked")
        return {"success_by_area": [dict(zip(keys, point, strict=True)) for point in self.curve]}


@dataclass(frozen=True, eq=False, repr=False)
class Result(Rows, Showable):
    """The rows of a whole run, with its images.

    Attributes:
        overhead: Images sent that gave no search an answer, by cause.
        notes: What a reader must know before trusting the figures.
        history: One line per generation of each work unit.
        settings: All that is needed to repeat the run, with the defaults filled in.
        folder: The run folder, if one was written.
    """

    method: Method
    settings: dict[str, Any]
    overhead: dict[str, int]
    notes: list[str]
    history: Logbook
    seconds: float
    folder: Path | None
    patch: TrainedPatch | None
    read_adversarial: Callable[[], Tensor] = field(repr=False)

    @cached_property
    def adversarial(self) -> Tensor:
        """uint8 (N, C, H, W); the original where the attack failed."""
        return self.read_adversarial()

    def success_within(self, queries: int) -> float:
        """The share of the attacked images that were fooled with at most so many queries."""
        return float((self.success & (self.queries <= queries)).sum() / self.attacked.sum())

    def summary(self) -> dict[str, Any]:
        """Plain numbers, each rate beside its counts. A rate of nothing is None."""
        success, errors = self.success, self.has_status(Status.ERROR)
        images = len(self.index.unique())
        answered = len(self.index[self.clean_predicted != NONE].unique())
        correct = len(self.index[self.correct].unique())
        unsafe = len(self.index[self.correct & (success | errors)].unique())
        fooled, attacked = int(success.sum()), int(self.attacked.sum())
        cost = self.queries[success].double()
        return {
            "threat": self.method.threat,
            "budget": self.settings["budget"],
            "images": images,
            "correct": correct,
            "clean_accuracy": correct / answered if answered else None,
            "answered": answered,
            "attacked": attacked,
            "fooled": fooled,
            "success_rate": fooled / attacked if attacked else None,
            "success_interval": wilson_interval(fooled, attacked),
            "images_fooled": len(self.index[success].unique()),
            "robust": correct - unsafe,
            "robust_accuracy": (correct - unsafe) / images,
            "errors": int(errors.sum()),
            "queries": int(self.queries.sum()),
            "median_queries_to_fool": float(cost.quantile(0.5)) if fooled else None,
            "mean_queries_to_fool": float(cost.mean()) if fooled else None,
            "mean_confidence": float(self.confidence[success].mean()) if fooled else None,
            "mean_distance": float(self.distance[success].mean()) if fooled else None,
            "mean_distortion": float(self.distortion[success].mean()) if fooled else None,
            "overhead": dict(self.overhead),
            "seconds": round(self.seconds, 3),
            "notes": list(self.notes),
        } | (self.patch.summary() if self.patch else {})

    def __repr__(self) -> str:
        return (
            f"<Result: {int(self.success.sum())} of {int(self.attacked.sum())} fooled by "
            f"{self.method.threat} within {self.settings['budget']:,} queries>"
        )


def wilson_interval(successes: int, trials: int) -> list[float] | None:
    """The 95% interval of a rate."""
    if trials == 0:
        return None
    z = 1.959964
    centre = successes + z * z / 2
    spread = z * math.sqrt(successes * (trials - successes) / trials + z * z / 4)
    return [min(max((centre + sign * spread) / (trials + z * z), 0.0), 1.0) for sign in (-1, 1)]
