"""Finding the table of scores in whatever a model returns. It is read one way, or refused."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evo_attack.data.classes import AnyClasses
from evo_attack.errors import InputError, ModelError, UnlistedClasses
from evo_attack.models import batches
from evo_attack.models.description import Description
from evo_attack.models.records import (
    LABEL_ROLES,
    SCORE_ROLES,
    Entry,
    Reading,
    Unclear,
    place_of,
    read_record,
    role_of,
)

HIDDEN_LOGIT = 30.0
"""How far below the lowest logit shown a hidden class is put."""
_LEAST_SHOWN = 1e-30
"""A class that is named leads the hidden ones, even if its score was rounded to zero."""


class BadOutput(InputError, ModelError):
    """The wrong model if it comes first, and a failing one if it comes later."""


class OutputReader:
    """The first answer settles whatever could be read two ways, and the later ones follow it.

    Attributes:
        by_name: Whether the model has named a class without giving its number.
    """

    def __init__(self, model: Description) -> None:
        self._model, self._splitter = model, batches.Splitter()
        self._form: tuple[str, bool] | None = None
        self._heard: list[Reading] | None = None
        self._settled = self.by_name = False
        self._in_percent = model.outputs == "percentages"
        self._are_logits = model.outputs in ("logits", "multi-label")

    @contextmanager
    def listening(self) -> Iterator[list[Reading]]:
        """Gathers the answers that were more than a table of numbers."""
        self._heard = []
        try:
            yield self._heard
        finally:
            self._heard = None

    def table(self, returned: Any, count: int) -> Tensor:
        """(count, columns) scores in the model's own dtype. Bare labels become one-hot rows."""
        model = self._model
        returned = batches.part_named(returned, model.output_key)
        scores = _lone_table(returned, count)
        if scores is None or (model.outputs == "labels" and not scores.is_floating_point()):
            return self._of_records(returned if scores is None else scores, count)
        shape = tuple(scores.shape)
        if count == 1 and shape[:1] != (1,):  # squeezed by the model
            scores = scores[None]
        if not batches.is_table(scores, count):
            raise BadOutput(
                f"The model returned shape {shape} for {count} image(s); a classifier returns one "
                "row of scores per image. Other outputs need a criterion of your own (criterion=)."
            )
        scores = scores.reshape(count, -1)
        if scores.shape[1] == 1 and not scores.is_floating_point() and not self._are_logits:
            return _one_hot(
                scores[:, 0], 2 if scores.dtype == torch.bool else len(model.class_names)
            )
        return self._whole(scores, None)

    def any_tensor(self, returned: Any, count: int) -> Tensor:
        """(count, ...) outputs, for a criterion that reads them itself."""
        chosen = batches.part_named(returned, self._model.output_key)
        parts = batches.parts_of(chosen)
        key = parts and batches.only_part(parts, count, batches.has_a_row_each)
        if parts and key:
            chosen = parts[key]
        if (parts and not key) or (outputs := batches.as_tensor(chosen)) is None:
            return self.table(returned, count)
        if count == 1 and outputs.shape[:1] != (1,):
            outputs = outputs[None]
        if not batches.has_a_row_each(outputs, count):
            raise BadOutput(
                f"The model returned shape {tuple(outputs.shape)} for {count} image(s), not a "
                "tensor for each."
            )
        is_json = self._model.remote and isinstance(chosen, list)
        return self._scaled(outputs.float() if is_json and outputs.is_floating_point() else outputs)

    def _of_records(self, returned: Any, count: int) -> Tensor:
        model, parts = self._model, batches.parts_of(returned)
        answer = batches.plain(_labels_with_scores(returned, parts) or returned)
        records = self._splitter.records(answer, count)
        try:
            if parts and isinstance(answer, list) and len(_tables(parts, count)) > 1:
                raise Unclear("its parts have no names")
            if records is None:
                raise Unclear(f"it is not one row of scores per image, for {count} images")
            readings = list(map(self._reading, records))
        except Unclear as unclear:
            raise self._refusal(unclear, returned, _tables(parts, count)) from None
        if self._heard is not None:
            self._heard += readings
        if isinstance(model.classes, AnyClasses):
            return torch.zeros(count, 2)
        if len({(reading.vector is None, len(reading.vector or ())) for reading in readings}) > 1:
            raise ModelError("The model's replies differ in their number of scores.")
        if readings[0].vector is None:
            return self._of_entries(readings)
        scores = torch.from_numpy(np.array([reading.vector for reading in readings]))
        if not self._settled:
            self._refuse_class_numbers(scores, readings[0].role)
        # JSON does not tell 1.0 from 1, nor single precision from double.
        return self._whole(scores.float() if model.remote else scores.double(), readings[0].role)

    def _reading(self, record: Any) -> Reading:
        if type(record) is int and self._are_logits:
            record = float(record)
        reading = read_record(record, self._model.classes, self._form)
        if not isinstance(self._model.classes, AnyClasses):  # which needs every answer's label
            self._form = self._form or reading.form
        if self._model.outputs == "labels" and reading.vector:
            if type(best := reading.vector[0]) is not int:
                raise Unclear("outputs is labels, and these are not whole numbers")
            return Reading(reading.path, "label", None, (Entry(None, best),))
        return reading

    def _whole(self, scores: Tensor, role: str | None) -> Tensor:
        """A score for every class."""
        named = len(self._model.class_names)
        if not self._settled:
            self._refuse_class_numbers(scores, role)
            self._settle(scores, role, hides_classes=False)
        if named and max(scores.shape[1], 2) != named:
            raise BadOutput(f"The model has {scores.shape[1]} outputs, but {named} class names.")
        return self._scaled(scores)

    def _of_entries(self, readings: list[Reading]) -> Tensor:
        classes = self._model.classes
        if not classes.names:
            raise UnlistedClasses(
                f"The model answers with classes such as {_shown(readings[0].entries[0])}. List "
                "them all, in their order (class_names= or --class-names)."
            )
        table = np.full((len(readings), len(classes.names)), -np.inf, np.float32)
        for row, reading in zip(table, readings, strict=True):
            for entry in reading.entries:
                place = self._place(entry)
                row[place] = np.maximum(row[place], 1.0 if entry.score is None else entry.score)
        scores = torch.from_numpy(table)
        shown = scores != -torch.inf
        if not any(reading.size for reading in readings):
            return scores.where(shown, 0) - HIDDEN_LOGIT * self._are_logits * ~shown
        if not self._settled:
            self._settle(scores.where(shown, 0), readings[0].role, not shown.all())
        if self._are_logits:
            lowest = scores.where(shown, torch.inf).amin(1, keepdim=True)
            return scores.where(shown, lowest - HIDDEN_LOGIT)
        scores = self._scaled(scores.where(shown, 0))
        if ((scores < 0) | (scores > 1.001)).any():
            raise BadOutput(
                "The model's scores were taken for probabilities, and then left [0, 1]. Set "
                "outputs (--outputs) to logits or percentages."
            )
        if all(reading.size == 1 for reading in readings):
            # Of two classes, the one named is the likelier. Some servers give the other's score.
            is_binary = len(classes.names) == 2 and classes.other is None
            scores = scores.maximum((1 - scores) * is_binary).clamp(min=_LEAST_SHOWN) * shown
        return scores

    def _place(self, entry: Entry) -> int:
        classes = self._model.classes
        self.by_name |= entry.number is None
        place = place_of(entry, classes)
        if place is None and classes.other is None:
            raise BadOutput(
                f"The model named the class {_shown(entry)}, which is not in class_names."
            )
        return (classes.other or 0) if place is None else place

    def _settle(self, scores: Tensor, role: str | None, hides_classes: bool) -> None:
        """Whether the scores are percentages, and whether those of a few classes are logits."""
        self._settled, scores = True, scores.detach().cpu().double()
        scores = scores[scores.isfinite().all(1)]
        if self._model.outputs != "auto" or ((scores >= 0) & (scores <= 1.001)).all():
            self._are_logits |= role == "logit" and hides_classes
            return
        totals = scores.sum(1)
        may_be_percent = role != "logit" and bool((scores >= 0).all() and totals.max() <= 101.5)
        add_up = totals >= 98.5
        sure = role == "share" or (
            scores.shape[1] > 1 and bool(add_up.any() if hides_classes else add_up.all())
        )
        if may_be_percent and hides_classes and not sure:
            raise BadOutput(
                f"The model shows a few classes, with scores up to {float(scores.max()):g}. Set "
                "outputs (--outputs) to percentages or to logits, whichever they are."
            )
        self._in_percent = may_be_percent and sure
        self._are_logits = not self._in_percent

    def _scaled(self, scores: Tensor) -> Tensor:
        if not self._in_percent:
            return scores
        if ((scores < 0) | (scores > 100.1)).any():
            raise BadOutput(
                "The model's scores were taken for percentages, and then left 0 to 100. Set "
                "outputs (--outputs) to logits."
            )
        return scores / 100

    def _refuse_class_numbers(self, scores: Tensor, role: str | None) -> None:
        """A top k's class numbers would pass for the scores of k classes."""
        columns, named = scores.shape[1], len(self._model.class_names)
        if (
            scores.dtype in (torch.int32, torch.int64)
            and self._model.outputs == "auto"
            and role not in SCORE_ROLES
            and scores.min() >= 0
            and scores.max() > 1
            and (scores.sort(1).values.diff(dim=1) > 0).all()
            and (columns != named or scores.max() < named)
        ):
            raise BadOutput(
                f"The model returns whole numbers, such as {scores[0, :8].tolist()}. Set outputs "
                "(--outputs) to labels if they are classes, best first, or else to logits."
            )

    def _refusal(self, unclear: Unclear, returned: Any, tables: dict[str, Tensor]) -> BadOutput:
        if len(tables) > 1:
            choices = ", ".join(f"{name} {tuple(table.shape)}" for name, table in tables.items())
            return BadOutput(
                "The model returns several things. Say which holds the class scores with "
                f"output_key= or --output-key. Choices: {choices}."
            )
        advice = (
            "Say where the reply keeps its labels and scores (--reply-labels, --reply-scores)."
            if self._model.remote
            else "Return a table of scores, or say which part is one (output_key= or --output-key)."
        )
        return BadOutput(
            f"The model returned {batches.abridged(returned)}, which is not a table of scores: "
            f"{unclear}. {advice}"
        )


def _lone_table(returned: Any, count: int) -> Tensor | None:
    """The numbers, where there is nothing else to weigh. They keep their device and gradient."""
    if isinstance(returned, Tensor):
        return returned
    if (parts := batches.parts_of(returned)) is None:
        return batches.as_tensor(returned) if hasattr(returned, "__array__") else None
    has_arrays = any(isinstance(part, Tensor | np.ndarray) for part in parts.values())
    if not has_arrays or (key := batches.only_part(parts, count, batches.is_table)) is None:
        return None
    scores, others = parts[key], {name: part for name, part in parts.items() if name != key}
    if not isinstance(scores, Tensor | np.ndarray) or (hasattr(returned, "columns") and others):
        return None
    for name, part in others.items():
        if isinstance(part, list | dict) and not isinstance(scores, Tensor):
            return None  # it may hold the scores, as the ZipMap of an ONNX file does
        numbers = batches.as_tensor(part)
        is_whole = (
            numbers is not None
            and not numbers.is_floating_point()
            and numbers.numel() == math.prod(scores.shape)
        )
        is_label = role_of(name) in LABEL_ROLES or is_whole or _is_text(part)
        # A torch label beside a wider table only repeats it.
        repeats = isinstance(part, Tensor) and part.numel() < math.prod(scores.shape)
        if is_label and not repeats:
            return None
    return batches.as_tensor(scores)


def _is_text(part: Any) -> bool:
    while isinstance(part, list | tuple) and part:
        part = part[0]
    if isinstance(part, np.ndarray):
        part = next(part.flat, None)
    return isinstance(part, str | bytes)


def _labels_with_scores(returned: Any, parts: dict[str, Any] | None) -> Any:
    """From a tuple of the labels and their scores, in either order; otherwise None."""
    if not (isinstance(returned, tuple) and parts and list(parts) == ["0", "1"]):
        return None
    for labels, scores in (returned, returned[::-1]):
        numbers, table = batches.as_tensor(labels), batches.as_tensor(scores)
        are_labels = _is_text(labels) or (numbers is not None and not numbers.is_floating_point())
        if are_labels and table is not None and table.is_floating_point():
            return {"labels": labels, "scores": scores}
    return None


def _tables(parts: dict[str, Any] | None, count: int) -> dict[str, Tensor]:
    return batches.fitting_parts(parts or {}, count, batches.is_table)


def _shown(entry: Entry) -> str:
    return repr(entry.name[:80]) if entry.name else str(entry.number)


def _one_hot(labels: Tensor, classes: int) -> Tensor:
    if not classes:
        raise InputError(
            "The model returns one whole number per image. If that is a label, give the number "
            "of classes or their names (class_names= or --class-names). If it is a score, set "
            "outputs to logits."
        )
    if labels.min() < 0 or labels.max() >= classes:
        raise InputError(f"The model returned a label outside 0 to {classes - 1}.")
    return torch.nn.functional.one_hot(labels.long(), classes).float()
