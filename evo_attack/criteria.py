"""What counts as fooling a model, and how near an answer comes to it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from evo_attack.data.classes import Classes
from evo_attack.data.labels import to_indices
from evo_attack.errors import InputError, Unsupported, parse_amount, require_integer
from evo_attack.oracle.answers import ABSENT, Answers
from evo_attack.oracle.condensing import TOP
from evo_attack.settings import Access, Described, classes_shown

USUAL_SPREAD = 10.0
"""From a trained network's top logit to its middle one, with ten classes or a thousand."""


class Criterion(Described, ABC):
    """What counts as fooled. A subclass gives `margin`, and `str()` of it names it in reports.

    Each method takes the outputs for N candidates, and a `Goal` with a row for each. It returns
    (N,) real numbers that are higher when nearer. Gradient methods differentiate them.

    Attributes:
        reads_classes: If false, the outputs are the model's own, of any shape. If true, they are
            (N, classes) logits or log-probabilities, and results name the classes.
        classes_needed: If it looks only at the true class and so many top ones, wide answers are
            condensed to those.

    Example:
        >>> class FirstOutputDoubles(ea.Criterion):
        ...     def margin(self, outputs, goal):
        ...         return outputs[:, 0] - 2 * goal.clean[:, 0]
    """

    reads_classes: ClassVar[bool] = False

    @property
    def classes_needed(self) -> int | None:
        return None

    @property
    def reads_kind(self) -> bool:
        """Whether it matters to it if the outputs are logits or probabilities."""
        return self.reads_classes

    @property
    def option(self) -> str | None:
        """How `--criterion` names it, if it can."""
        return None

    def __str__(self) -> str:
        settings = [f"{key}={value}" for key, value in self.describe().items() if key != "name"]
        return f"{self.name}({', '.join(settings)})" if settings else self.name

    @abstractmethod
    def margin(self, outputs: Tensor, goal: Goal) -> Tensor:
        """Positive exactly where the model is fooled. A tie is no success."""

    def fitness(self, outputs: Tensor, goal: Goal) -> Tensor:
        """What query-only searches climb: the margin, unless something leads there better."""
        return self.margin(outputs, goal)

    def loss(self, outputs: Tensor, goal: Goal) -> Tensor:
        """What gradient methods climb: the fitness, unless something is smoother."""
        return self.fitness(outputs, goal)

    def is_right(self, outputs: Tensor, goal: Goal) -> Tensor:
        """Bool, for the originals' outputs. Only the images that it is right on are attacked."""
        return goal.margin(outputs) <= 0

    def for_run(self, classes: Classes, access: Access) -> Criterion:
        """The criterion with class names resolved. It raises if `access` hides what it needs."""
        if access != "scores" and not self.reads_classes:
            raise Unsupported(f"The criterion ({self}) needs whole outputs, not access={access!r}.")
        return self

    def check_answers(self, clean: Answers) -> None:
        """Raise an `InputError` if the answers to the originals cannot serve."""


class TopClass(Criterion):
    """A criterion about the top class alone, which can go on to a `confidence`."""

    reads_classes = True

    @property
    def classes_needed(self) -> int:
        return TOP

    def is_right(self, outputs: Tensor, goal: Goal) -> Tensor:
        return outputs.argmax(1) == goal.labels

    @abstractmethod
    def odds(self, scores: Tensor, goal: Goal) -> Tensor:
        """Ranks as the probability of being fooled does, without saturating."""

    def loss(self, outputs: Tensor, goal: Goal) -> Tensor:
        """Its gradient has the direction of the cross-entropy's."""
        if goal.confidence is None:
            return self.odds(goal.sharpened(outputs), goal)
        return self.fitness(outputs, goal)


@dataclass(frozen=True)
class WrongClass(TopClass):
    """Any class but the true one is on top. This is the default."""

    def margin(self, outputs: Tensor, goal: Goal) -> Tensor:
        own, others = _split(outputs, goal.labels)
        return others.amax(1) - own

    def odds(self, scores: Tensor, goal: Goal) -> Tensor:
        return -log_odds(scores, goal.labels)

    def fitness(self, outputs: Tensor, goal: Goal) -> Tensor:
        if goal.confidence is None:
            return self.margin(outputs, goal)
        return log_odds(outputs, _split(outputs, goal.labels)[1].argmax(1))


@dataclass(frozen=True)
class TargetClass(TopClass):
    """A chosen class is on top.

    Attributes:
        target: What `attack` takes as `target=`, which is short for this criterion.
    """

    target: Any

    def margin(self, outputs: Tensor, goal: Goal) -> Tensor:
        own, others = _split(outputs, goal.targets)
        return own - others.amax(1)

    def odds(self, scores: Tensor, goal: Goal) -> Tensor:
        return log_odds(scores, goal.targets)

    def fitness(self, outputs: Tensor, goal: Goal) -> Tensor:
        return self.odds(goal.sharpened(outputs) if goal.confidence is None else outputs, goal)


@dataclass(frozen=True)
class OutOfTopK(Criterion):
    """The true class is not among the top k. An original counts as correct if it is among them.

    Attributes:
        k: Less than the number of classes.

    Example:
        >>> print(ea.OutOfTopK(5))
        the true class out of the top 5
    """

    reads_classes = True
    k: int = 5

    def __post_init__(self) -> None:
        require_integer("k", self.k)

    def __str__(self) -> str:
        return f"the true class out of the top {self.k}"

    @property
    def classes_needed(self) -> int:
        return max(TOP, self.k + 1)

    @property
    def option(self) -> str:
        return f"top{self.k}"

    def margin(self, outputs: Tensor, goal: Goal) -> Tensor:
        return self._leads(outputs, goal)[:, -1]

    def fitness(self, outputs: Tensor, goal: Goal) -> Tensor:
        """Each of the k rivals must overtake the true class, so each counts until it has."""
        return F.logsigmoid(goal.sharpened(self._leads(outputs, goal))).sum(1)

    def is_right(self, outputs: Tensor, goal: Goal) -> Tensor:
        return self.margin(outputs, goal) < 0

    def for_run(self, classes: Classes, access: Access) -> Criterion:
        if (classes_shown(access) or self.k) < self.k:
            raise Unsupported(
                f"access={access!r} does not show whether a class is in the top {self.k}."
            )
        return self

    def check_answers(self, clean: Answers) -> None:
        if self.k >= (classes := clean.scores.shape[1]):
            raise InputError(
                f"The model has {classes} classes, so none can leave the top {self.k}."
            )
        if clean.valid.any() and (most := int(clean.shown[clean.valid].sum(1).max())) < self.k:
            raise Unsupported(
                f"The model shows at most {most} classes, which does not tell whether one is in "
                f"the top {self.k}."
            )

    def _leads(self, outputs: Tensor, goal: Goal) -> Tensor:
        own, others = _split(outputs, goal.labels)
        return others.topk(self.k).values - own[:, None]


@dataclass(frozen=True, eq=False)
class LabelCrosses(Criterion):
    """A label of a multi-label model crosses its threshold, upwards or downwards.

    The model gives a logit or a probability for each label.

    Attributes:
        label: Its number or name. None is any label.
        threshold: The probability above which a label is on: one for all, or one per label.
        truth: (images, labels), true where an image has the label; `attack` takes it as `labels`.
            Without it the model's answers to the originals count as right.
        names: Of the labels. A run fills in the model's.

    Example:
        >>> print(ea.LabelCrosses(2, threshold=0.3))
        label 2 crossing 0.3
    """

    label: int | str | None = None
    threshold: float | Sequence[float] = 0.5
    truth: Any = field(default=None, repr=False)
    names: tuple[str, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.label, str | None):
            require_integer("label", self.label, least=0)
        try:
            limits = torch.as_tensor(self.threshold, dtype=torch.float64, device="cpu")
            truth = None if self.truth is None else torch.as_tensor(self.truth, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"The threshold must be numbers, and labels an array of 0s and 1s ({error})."
            ) from error
        if limits.ndim > 1 or not ((limits > 0) & (limits < 1)).all():
            raise InputError(f"threshold is a probability between 0 and 1, not {self.threshold}.")
        if truth is not None and (truth.ndim != 2 or not ((truth == 0) | (truth == 1)).all()):
            raise InputError("Labels for a multi-label model are a row of 0s and 1s per image.")
        object.__setattr__(self, "threshold", limits.tolist())
        object.__setattr__(self, "truth", None if truth is None else truth.bool())

    def __str__(self) -> str:
        label = Classes(self.names).name(self.label) if isinstance(self.label, int) else self.label
        limit = f"{self.threshold:g}" if isinstance(self.threshold, float) else "its threshold"
        return f"{'any label' if label is None else f'label {label}'} crossing {limit}"

    @property
    def reads_kind(self) -> bool:
        return True

    @property
    def option(self) -> str | None:
        plain = isinstance(self.threshold, float) and self.truth is None
        return (
            f"label:{'' if self.label is None else self.label}:{self.threshold}" if plain else None
        )

    def margin(self, outputs: Tensor, goal: Goal) -> Tensor:
        leads = self._leads(outputs, goal)
        if self.truth is None:
            was_on = self._leads(goal.clean, goal) > 0
        else:
            was_on = self.truth[goal.index.cpu()].to(leads.device)
        crossed = leads.where(~was_on, -leads)
        return crossed.amax(1) if self.label is None else crossed[:, int(self.label)]

    def for_run(self, classes: Classes, access: Access) -> Criterion:
        super().for_run(classes, access)
        label = None if self.label is None else int(to_indices(self.label, classes, "label"))
        return replace(self, label=label, names=classes.names)

    def check_answers(self, clean: Answers) -> None:
        labels = clean.scores.shape[1]
        counts = {
            "class names": len(self.names) * (labels > 1),
            "thresholds": 0 if isinstance(self.threshold, float) else len(self.threshold),
            "labels per image": 0 if self.truth is None else self.truth.shape[1],
        }
        for what, given in counts.items():
            if given not in (0, labels):
                raise InputError(f"The model has {labels} outputs, but there are {given} {what}.")
        if int(self.label or 0) >= labels:
            raise InputError(f"label is {self.label}, but the model's are 0 to {labels - 1}.")

    def _leads(self, outputs: Tensor, goal: Goal) -> Tensor:
        """In logits, which do not flatten out near 0 and 1."""
        outputs = outputs.reshape(len(outputs), -1)
        if goal.output_kind == "probabilities":
            outputs = outputs.clamp(1e-37, 1 - 1e-7).logit()
        return (
            outputs
            - torch.tensor(self.threshold, dtype=outputs.dtype, device=outputs.device).logit()
        )


def chosen_criterion(criterion: Criterion | str | None, target: Any) -> Criterion:
    """From what `attack` was given, or the text of `--criterion`."""
    if criterion is None:
        return WrongClass() if target is None else TargetClass(target)
    if target is not None:
        raise InputError("Give target or criterion, not both.")
    if isinstance(criterion, Criterion):
        return criterion
    text = criterion if isinstance(criterion, str) else ""
    if top := re.fullmatch("top([0-9]{1,9})", text):
        return OutOfTopK(int(top[1]))
    if label := re.fullmatch(r"label(?::(.*?))?(?::([0-9.]*[0-9](?:e-[0-9]+)?))?", text):
        return LabelCrosses(label[1] or None, parse_amount("threshold", label[2] or 0.5))
    raise InputError(
        "criterion must be a Criterion such as OutOfTopK(5), or text such as top5, label:dog or "
        f"label:dog:0.3; not {criterion!r}."
    )


class Goal:
    """A criterion, with what it may know about each search. Index it as a tensor's rows.

    Attributes:
        clean: (N, ...) the outputs for each original, in the form that the criterion gets.
        labels: (N,) each original's true class; -1 if there is none.
        index: (N,) each original's place among the images that were given.
        targets: (N,) the classes to reach, if it is `targeted`.
        sharpness: (N,) what brings each search's logits to the usual spread, whatever their scale.
        confidence: The probability of the wrong class at which a search may stop.
        is_plain: Whether any wrong class will do, so that the fitness is the margin.
        output_kind: What the model's own numbers have looked like, such as "probabilities".
        shape: Of one image's outputs, for a criterion that takes the model's own.
    """

    clean: Tensor
    labels: Tensor
    index: Tensor
    targets: Tensor
    sharpness: Tensor

    def __init__(
        self,
        criterion: Criterion,
        confidence: float | None = None,
        output_kind: str = "logits",
        shape: Sequence[int] | None = None,
        **columns: Any,
    ) -> None:
        self.criterion, self.confidence = criterion, confidence
        self.output_kind, self.shape = output_kind, shape
        self.targeted = isinstance(criterion, TargetClass)
        self.by_top_class = isinstance(criterion, TopClass)
        self.is_plain = type(criterion) is WrongClass and confidence is None
        vars(self).update(columns)

    @classmethod
    def of(cls, criterion: Criterion, clean: Answers, **known: Any) -> Goal:
        goal = cls(criterion, **known)
        goal.clean = goal.shaped(clean.scores)
        if criterion.reads_classes:
            top = clean.scores.where(clean.shown, clean.scores.amax(1, keepdim=True))
            classes = top.shape[1]
            top = top.gather(1, clean.scores.topk(max(min(5, classes), classes // 2)).indices)
            spread = top.amax(1) - top.amin(1)
            goal.sharpness = (USUAL_SPREAD / spread).where(spread > 1e-20, 1)
        return goal

    def __getitem__(self, rows: Tensor | slice) -> Goal:
        return Goal(
            self.criterion, self.confidence, self.output_kind, self.shape, _part_of=(self, rows)
        )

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
        return self._measured(self.criterion.margin, scores)

    def fitness(self, scores: Tensor) -> Tensor:
        return self._measured(self.criterion.fitness, scores)

    def loss(self, scores: Tensor) -> Tensor:
        return self._measured(self.criterion.loss, scores)

    def odds(self, scores: Tensor) -> Tensor:
        criterion = self.criterion
        return (
            criterion.odds(scores, self)
            if isinstance(criterion, TopClass)
            else self.fitness(scores)
        )

    def is_right(self, clean: Answers) -> Tensor:
        return clean.valid & self.criterion.is_right(self.shaped(clean.scores), self)

    def shaped(self, scores: Tensor) -> Tensor:
        return scores if self.shape is None else scores.reshape(len(scores), *self.shape)

    def sharpened(self, scores: Tensor) -> Tensor:
        """Narrow logits would spread a softmax over classes that are out of the race."""
        return scores * self.sharpness[:, None]

    def signal(self, answers: Answers, margin: Tensor) -> Tensor:
        """The margin, but constant while a target is hidden: then no answer leads to it."""
        if not (self.targeted and answers.normalised):
            return margin
        return margin.where(answers.shown.gather(1, self.targets[:, None])[:, 0], 2 * ABSENT)

    def _measured(self, measure: Callable[[Tensor, Goal], Tensor], scores: Tensor) -> Tensor:
        if self.by_top_class:
            return measure(scores, self)
        values = measure(self.shaped(scores), self)
        if not (
            isinstance(values, Tensor)
            and values.is_floating_point()
            and values.shape == scores.shape[:1]
        ):
            found = (
                f"{values.dtype} {tuple(values.shape)}"
                if isinstance(values, Tensor)
                else type(values).__name__
            )
            raise InputError(
                f"{self.criterion.name} must return a tensor with one real number for each of the "
                f"{len(scores)} images, not {found}."
            )
        # NaN says nothing, which a search knows as minus infinity.
        return values.to(scores.dtype).nan_to_num(-torch.inf, neginf=-torch.inf)


def log_odds(scores: Tensor, classes: Tensor) -> Tensor:
    own, others = _split(scores, classes)
    return own - others.logsumexp(1)


def _split(scores: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    column = classes[:, None]
    return scores.gather(1, column)[:, 0], scores.scatter(1, column, -torch.inf)
