"""What an attack found: one row per search, and the rates that follow from them."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

import torch
from deap.tools import Logbook
from torch import Tensor

from evo_attack.data.classes import NONE, Classes
from evo_attack.methods.base import Method
from evo_attack.results.base import BaseResult, Note, Table, known, summarised
from evo_attack.results.formatting import wilson_interval, within

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MARKS = 40


class Status(StrEnum):
    """How a search ended. Only `BUDGET_SPENT` counts as robust."""

    FOOLED = "fooled"
    BUDGET_SPENT = "budget spent"
    ALREADY_WRONG = "already wrong"
    INCONCLUSIVE = "inconclusive"
    ERROR = "error"


class Detail(StrEnum):
    """Why a search ended as it did, where its status does not say it all."""

    NOTHING = ""
    EXHAUSTED = "every candidate was tried"
    FINISHED = "the method took all its steps"

    IS_TARGET = "its label is the target"
    UNSTEADY = "wrong in most repeats"

    NOT_BEGUN = "the budget ended before the search began"
    CUT_SHORT = "the search was cut short"
    RANDOM = "the search was random"
    FLAT = "the scores never moved"
    BLIND = "the scores seldom moved"
    NO_HEADWAY = "no candidate came nearer than the original"
    UNCONFIRMED = "a success did not hold"
    BEYOND_BOUND = "no candidate lay within the bound"
    NO_START = "no image that fools was found to start from"
    CLOSING_IN = "the search was still closing in"
    TIED = "tied scores hid whether it was fooled"
    COMPRESSED = "JPEG left too little of the bound"
    LEFT_TO_OTHERS = "another search had settled the image"
    ONE_CLASS = "the model gives every image one class"

    CUT_OFF = "max_queries ran out"
    FAILED = "the model failed"
    INVALID = "the model gave NaN or infinite scores"
    OUT_OF_BOUND = "the search left the threat's bound"
    NO_GRADIENT = "the gradients were zero"


@dataclass(frozen=True, eq=False, repr=False)
class Rows:
    """Parallel (N,) columns on the CPU. N counts images, or pairs for `target="all"`.

    Attributes:
        index: The image's place among those given.
        labels: The true class, or the model's own prediction where no labels were given.
        correct: Whether the model got the original right.
        detail: Why the search ended as it did, where the status does not say it all.
        queries: The answers that the search used, the clean and the confirming one included.
        first_success: Those of them up to the first success, after which the search may go on.
        predicted: With `confidence`, the model's answer to the adversarial image. A model that
            gives only labels has NaN for a confidence.
        distance: The size of the change, in the threat's measure.
        distortion: The root mean square of the change, on the [0, 1] scale.
        trail: With `shrink`, (improvements, 2) for each row: the queries, and the least distance.
    """

    index: Tensor
    labels: Tensor
    targets: Tensor
    correct: Tensor
    status: list[Status]
    detail: list[str]
    queries: Tensor
    first_success: Tensor
    clean_predicted: Tensor
    clean_confidence: Tensor
    predicted: Tensor
    confidence: Tensor
    distance: Tensor
    distortion: Tensor
    trail: list[Tensor]

    def __len__(self) -> int:
        return len(self.status)

    def has_status(self, status: Status) -> Tensor:
        return torch.tensor([own == status for own in self.status], dtype=torch.bool, device="cpu")

    def has_detail(self, detail: Detail) -> Tensor:
        return torch.tensor([own == detail for own in self.detail], dtype=torch.bool, device="cpu")

    @property
    def success(self) -> Tensor:
        """False for an image that the model got wrong to begin with."""
        return self.has_status(Status.FOOLED)

    @property
    def judged(self) -> Tensor:
        """Robust accuracy's denominator: all but those whose label is the target."""
        return (self.targets == NONE) | (self.targets != self.labels)

    @property
    def attacked(self) -> Tensor:
        """The success rate's denominator: correct, and not in the target class already."""
        return self.correct & self.judged

    def columns(self, names: list[str], classes: Classes) -> Table:
        def named(column: str, indices: Tensor) -> Table:
            numbers = known(indices)
            return {
                column: numbers,
                f"{column}_name": [n if n is None else classes.name(n) for n in numbers],
            }

        return {
            "index": self.index.tolist(),
            "name": names,
            "status": [status.value for status in self.status],
            "detail": list(self.detail),
            "queries": self.queries.tolist(),
            **named("label", self.labels),
            **named("target", self.targets),
            "correct": self.correct.tolist(),
            **named("clean_predicted", self.clean_predicted),
            "clean_confidence": known(self.clean_confidence),
            **named("predicted", self.predicted),
            **{
                name: known(getattr(self, name))
                for name in ("confidence", "distance", "distortion", "first_success")
            },
        }

    def taken(self, places: Tensor) -> Rows:
        chosen, columns = places.tolist(), dict[str, Any]()
        for column in fields(Rows):
            values = getattr(self, column.name)
            is_tensor = isinstance(values, Tensor)
            columns[column.name] = values[places] if is_tensor else [values[at] for at in chosen]
        return Rows(**columns)

    @classmethod
    def joined(cls, parts: Sequence[Rows], **others: Any) -> Self:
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
class Result(Rows, BaseResult):
    """The rows of a whole run, with its images.

    Attributes:
        names: Per row, the image's file, or else its index.
        criterion: In words, unless it is about the top class. `mask` is in words too.
        reads_classes: False if the criterion took the model's outputs as they are. Then
            `predicted` is -1, and `confidence` NaN.
        overhead: Images sent that gave no search an answer, by cause.
        surrogate_passes: Images passed through surrogates, which are no queries. They took
            `surrogate_seconds` of the run's `seconds`, summed over any workers.
        labelled: False where the model's own predictions stood in for labels.
        classes: The model's.
        fault: What is wrong with the model as a whole, if anything. No verdict on it stands.
        notes: What a reader must know before trusting the figures.
        history: One line per generation of each work unit.
        settings: All that is needed to repeat the run, with the defaults filled in.
        folder: The run folder, if one was written.
    """

    names: list[str]
    method: Method
    criterion: str | None
    reads_classes: bool
    mask: str | None
    settings: dict[str, Any]
    overhead: dict[str, int]
    surrogate_passes: int
    surrogate_seconds: float
    labelled: bool
    classes: Classes
    fault: Note | None
    notes: list[Note]
    history: Logbook
    seconds: float
    folder: Path | None
    patch: TrainedPatch | None
    read_adversarial: Callable[[], Tensor] = field(repr=False)

    @cached_property
    def adversarial(self) -> Tensor:
        """uint8 (N, C, H, W); the original where the attack failed."""
        return self.read_adversarial()

    @property
    def budgets_reached(self) -> tuple[int, int]:
        """The least and the most that a search could spend: the budget, unless it was cut off."""
        budget, cut = self.settings["budget"], self.has_detail(Detail.CUT_OFF)
        if not cut.any():
            return budget, budget
        begun = cut & self.attacked
        most = int(self.queries.max())
        return int(self.queries[begun].min()) if begun.any() else most, most

    @overload
    def success_within(self, queries: int) -> float: ...
    @overload
    def success_within(self, queries: Iterable[int]) -> list[float]: ...
    def success_within(self, queries: Any) -> float | list[float]:
        """The share of the attacked images that were first fooled with at most so many queries.

        Args:
            queries: One budget, or several.

        Returns:
            One share, or a list of them. NaN if no image was attacked.
        """
        budgets = torch.as_tensor(
            list(queries) if isinstance(queries, Iterator) else queries, device="cpu"
        )
        reached = self.success & (self.first_success <= budgets[..., None])
        return (reached.sum(-1) / self.attacked.sum()).tolist()

    def distance_within(self, queries: int) -> Tensor:
        """The least distance at which each row was fooled with at most so many queries.

        Args:
            queries: Counted as for `first_success`.

        Returns:
            float (N,), in the threat's measure; infinite where there was no success by then.
        """
        owners, points = self._improvements
        reached = points[:, 0] <= queries
        least = torch.full_like(self.distance, torch.inf)
        return least.scatter_reduce_(0, owners[reached], points[reached, 1], "amin")

    @cached_property
    def _improvements(self) -> tuple[Tensor, Tensor]:
        """Each one's row, and its queries and distance. None is less than what was confirmed."""
        lengths = torch.tensor([len(points) for points in self.trail], device="cpu")
        rows = torch.arange(len(self), device="cpu")
        owners = torch.cat([rows.repeat_interleave(lengths), rows])
        ending = self.queries if getattr(self.method, "shrink", False) else self.first_success
        points = torch.cat([*self.trail, torch.stack([ending, self.distance], 1)])
        kept = self.success[owners] & (points[:, 1] >= self.distance[owners])
        return owners[kept], points[kept]

    def _median_distance(self, queries: int) -> float | None:
        """Of the attacked rows. None unless more than half were fooled."""
        distances = self.distance_within(queries)[self.attacked].tolist()
        median = statistics.median(distances or [math.inf])
        return median if median < math.inf else None

    def _distance_by_queries(self, budget: int) -> list[list[Any]] | None:
        if not getattr(self.method, "shrink", False):
            return None
        marks = sorted({round(budget ** (step / _MARKS)) for step in range(1, _MARKS + 1)})
        return [[mark, self._median_distance(mark)] for mark in marks]

    def success_by_target(self) -> Tensor:
        """The share of the attacked rows that were fooled, from each true class to each target.

        Returns:
            float (classes, classes), with NaN for a pair that no search had.
        """
        aimed, count = self.attacked & (self.targets != NONE), len(self.classes.names)
        pairs = self.labels[aimed] * count + self.targets[aimed]
        fooled, attacked = (
            own.bincount(minlength=count**2) for own in (pairs[self.success[aimed]], pairs)
        )
        return (fooled / attacked).view(count, count)

    def conditions(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("criterion", "reads_classes", "mask")}

    def table(self) -> Table:
        """One row per search, with the columns of results.csv. None stands for an empty cell."""
        return self.columns(self.names, self.classes)

    def summary(self) -> dict[str, Any]:
        """Plain numbers, each rate beside its counts. A rate of nothing is None."""
        success, errors = self.success, self.has_status(Status.ERROR)
        doubtful = self.has_status(Status.INCONCLUSIVE)
        least_budget, budget = self.budgets_reached

        def images(rows: Tensor) -> int:
            return len(self.index[rows].unique())

        answered = images(
            (self.clean_predicted != NONE) | self.correct | self.has_status(Status.ALREADY_WRONG)
        )
        correct = images(self.correct)
        # With all targets an image has many rows, and is robust only if each of them is.
        judged = images(self.judged)
        robust = images(self.attacked) - images(self.attacked & (success | errors | doubtful))
        inconclusive = images(success | errors | doubtful) - images(success | errors)
        fooled, attacked = int(success.sum()), int(self.attacked.sum())
        cost, queries = self.first_success[success].double(), int(self.queries.sum())
        covered = self.labels[self.attacked].unique().tolist()
        return {
            "threat": str(self.method.threat),
            **self.conditions(),
            "budget": budget,
            "least_budget": least_budget,
            "images": len(self.index.unique()),
            "classes": self.classes.count,
            "classes_covered": list(map(self.classes.name, covered))
            if self.reads_classes
            else None,
            "labelled": self.labelled,
            "correct": correct,
            "clean_accuracy": correct / answered if answered else None,
            "answered": answered,
            "attacked": attacked,
            "fooled": fooled,
            "success_rate": fooled / attacked if attacked else None,
            "success_interval": wilson_interval(fooled, attacked),
            "images_fooled": images(success),
            "judged": judged,
            "robust": robust,
            "robust_accuracy": robust / judged if judged else None,
            "inconclusive": inconclusive,
            "errors": int(errors.sum()),
            "fault": self.fault and str(self.fault),
            "queries": queries,
            "overhead": dict(self.overhead),
            "total_queries": queries + sum(self.overhead.values()),
            **surrogate_figures([self]),
            "median_queries_to_fool": float(cost.quantile(0.5)) if fooled else None,
            "mean_queries_to_fool": mean_or_none(cost),
            "mean_confidence": mean_or_none(self.confidence[success]),
            "mean_distance": mean_or_none(self.distance[success]),
            "median_distance": self._median_distance(budget),
            "distance_by_queries": self._distance_by_queries(budget),
            "mean_distortion": mean_or_none(self.distortion[success]),
            "seconds": round(self.seconds, 3),
            **summarised(self.notes),
        } | (self.patch.summary() if self.patch else {})

    def plot(self) -> Figure:
        from evo_attack.results import plots

        if self.patch and self.patch.curve:
            return plots.success_against_area(self.patch.summary()["success_by_area"])
        costs = self.first_success[self.success].tolist()
        curve = plots.Curve(costs, int(self.attacked.sum()), *self.budgets_reached)
        return plots.success_against_queries({str(self.method.threat): curve})

    def __repr__(self) -> str:
        summary = self.summary()
        doubts = f", {summary['inconclusive']} inconclusive" if summary["inconclusive"] else ""
        return (
            f"<Result: {summary['fooled']} of {summary['attacked']} fooled by "
            f"{self.method.threat} {within(summary)}{doubts}>"
        )


def surrogate_figures(results: Sequence[Result]) -> dict[str, Any]:
    names = (name for result in results for name in result.settings.get("surrogate", ()))
    return {
        "surrogates": list(dict.fromkeys(names)),
        "surrogate_passes": sum(result.surrogate_passes for result in results),
        "surrogate_seconds": round(sum(result.surrogate_seconds for result in results), 3),
    }


def mean_or_none(values: Tensor) -> float | None:
    """Of the values that are known."""
    mean = float(values.nanmean())
    return None if math.isnan(mean) else mean
