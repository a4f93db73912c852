"""What counts as fooling a model, and how near an answer comes to it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from evo_attack.oracle.answers import ABSENT, Answers

USUAL_SPREAD = 10.0
"""From a trained network's top logit to its middle one, with ten classes or a thousand."""


class Criterion(ABC):
    """Each measure gives one value per row of the outputs, and is higher when nearer."""

    @abstractmethod
    def margin(self, outputs: Tensor, goal: "Goal") -> Tensor:
        """Positive exactly where the model is fooled. A tie is no success."""

    def fitness(self, outputs: Tensor, goal: "Goal") -> Tensor:
        return self.margin(outputs, goal)

    def loss(self, outputs: Tensor, goal: "Goal") -> Tensor:
        return self.fitness(outputs, goal)


class TopClass(Criterion):
    """A criterion about the top class alone, which can go on to a `confidence`."""

    @abstractmethod
    def odds(self, scores: Tensor, goal: "Goal") -> Tensor:
        """Ranks as the probability of being fooled does, without saturating."""

    def loss(self, outputs: Tensor, goal: "Goal") -> Tensor:
        """Its gradient has the direction of the cross-entropy's."""
        if goal.confidence is None:
            return self.odds(goal.sharpened(outputs), goal)
        return self.fitness(outputs, goal)


@dataclass(frozen=True)
class WrongClass(TopClass):
    """Any class but the true one is on top."""

    def margin(self, outputs: Tensor, goal: "Goal") -> Tensor:
        own, others = _split(outputs, goal.labels)
        return others.amax(1) - own

    def odds(self, scores: Tensor, goal: "Goal") -> Tensor:
        return -log_odds(scores, goal.labels)

    def fitness(self, outputs: Tensor, goal: "Goal") -> Tensor:
        if goal.confidence is None:
            return self.margin(outputs, goal)
        return log_odds(outputs, _split(outputs, goal.labels)[1].argmax(1))


@dataclass(frozen=True)
class TargetClass(TopClass):
    """A chosen class is on top."""

    def margin(self, outputs: Tensor, goal: "Goal") -> Tensor:
        own, others = _split(outputs, goal.targets)
        return own - others.amax(1)

    def odds(self, scores: Tensor, goal: "Goal") -> Tensor:
        return log_odds(scores, goal.targets)

    def fitness(self, outputs: Tensor, goal: "Goal") -> Tensor:
        return self.odds(goal.sharpened(outputs) if goal.confidence is None else outputs, goal)


class Goal:
    """A criterion, with what it needs to know about each search. Index it as a tensor's rows.

    Attributes:
        labels: (N,) each original's true class.
        targets: (N,) the classes to reach, if it is `targeted`.
        sharpness: (N,) what brings each search's logits to the usual spread, whatever their scale.
        confidence: The probability of the wrong class at which a search may stop.
    """

    labels: Tensor
    targets: Tensor
    sharpness: Tensor

    def __init__(
        self, criterion: Criterion, confidence: float | None = None, **columns: Any
    ) -> None:
        self.criterion, self.confidence = criterion, confidence
        self.targeted = isinstance(criterion, TargetClass)
        vars(self).update(columns)

    @classmethod
    def of(
        cls, criterion: Criterion, clean: Answers, confidence: float | None = None, **columns: Any
    ) -> "Goal":
        top = clean.scores.where(clean.shown, clean.scores.amax(1, keepdim=True))
        classes = top.shape[1]
        top = top.gather(1, clean.scores.topk(max(min(5, classes), classes // 2)).indices)
        spread = top.amax(1) - top.amin(1)
        sharpness = (USUAL_SPREAD / spread).where(spread > 1e-20, 1)
        return cls(criterion, confidence, sharpness=sharpness, **columns)

    def __getitem__(self, rows: Tensor | slice) -> "Goal":
        return Goal(self.criterion, self.confidence, _part_of=(self, rows))

    def __getattr__(self, column: str) -> Tensor:
        """A part takes its rows of a column only when they are needed."""
        if "_part_of" not in vars(self):
            raise AttributeError(f"This goal has no {column}.")
        whole, rows = vars(self)["_part_of"]
        return vars(self).setdefault(column, getattr(whole, column)[rows])

    @property
    def focus(self) -> Tensor:
        """The one class that matters beside the top ones."""
        return self.targets if self.targeted else self.labels

    def margin(self, scores: Tensor) -> Tensor:
        return self.criterion.margin(scores, self)

    def fitness(self, scores: Tensor) -> Tensor:
        return self.criterion.fitness(scores, self)

    def loss(self, scores: Tensor) -> Tensor:
        return self.criterion.loss(scores, self)

    def odds(self, scores: Tensor) -> Tensor:
        criterion = self.criterion
        return (
            criterion.odds(scores, self)
            if isinstance(criterion, TopClass)
            else self.fitness(scores)
        )

    def sharpened(self, scores: Tensor) -> Tensor:
        """Narrow logits would spread a softmax over classes that are out of the race."""
        return scores * self.sharpness[:, None]

    def signal(self, answers: Answers, margin: Tensor) -> Tensor:
        """The margin, but constant while a target is hidden: then no answer leads to it."""
        if not (self.targeted and answers.normalised):
            return margin
        return margin.where(answers.shown.gather(1, self.targets[:, None])[:, 0], 2 * ABSENT)


def log_odds(scores: Tensor, classes: Tensor) -> Tensor:
    own, others = _split(scores, classes)
    return own - others.logsumexp(1)


def _split(scores: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    column = classes[:, None]
    return scores.gather(1, column)[:, 0], scores.scatter(1, column, -torch.inf)
