"""Finding the table of scores in whatever a model returns."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evo_attack.errors import InputError, ModelError
from evo_attack.models.description import Description


class BadOutput(InputError, ModelError):
    """The wrong model if it comes first, and a failing one if it comes later."""


_USUAL_KEYS = ("logits", "scores", "probabilities", "probs", "log_probs")


def score_table(returned: Any, count: int, model: Description) -> Tensor:
    """(count, columns) scores in the model's own dtype. Bare labels become one-hot rows."""
    scores = _as_tensor(_chosen(returned, count, model.output_key, _is_table))
    if scores is None:
        raise BadOutput(f"The model returned {type(returned).__name__}, not a table of scores.")
    shape = tuple(scores.shape)
    if count == 1 and shape[:1] != (1,):  # squeezed by the model
        scores = scores[None]
    if not _is_table(scores, count):
        raise BadOutput(
            f"The model returned shape {shape} for {count} image(s); "
            "a classifier returns one row of scores per image. Other outputs need a criterion of "
            "your own (criterion=)."
        )
    scores = scores.reshape(count, -1)
    named = len(model.class_names)
    if scores.shape[1] == 1 and not scores.is_floating_point() and model.outputs != "logits":
        return _one_hot(scores[:, 0], 2 if scores.dtype == torch.bool else named)
    if named and max(scores.shape[1], 2) != named:
        raise BadOutput(f"The model has {scores.shape[1]} outputs, but {named} class names.")
    return scores


def any_tensor(returned: Any, count: int, model: Description) -> Tensor:
    """(count, ...) outputs, for a criterion that reads them itself."""
    outputs = _as_tensor(_chosen(returned, count, model.output_key, _has_a_row_each))
    if outputs is not None and count == 1 and outputs.shape[:1] != (1,):
        outputs = outputs[None]
    if outputs is None or not _has_a_row_each(outputs, count):
        found = type(returned).__name__ if outputs is None else f"shape {tuple(outputs.shape)}"
        raise BadOutput(f"The model returned {found} for {count} image(s), not a tensor for each.")
    return outputs


def _chosen(returned: Any, count: int, key: str | None, fits: Callable[[Tensor, int], bool]) -> Any:
    if isinstance(returned, Tensor):
        return returned
    if hasattr(returned, "_asdict"):
        returned = returned._asdict()
    if isinstance(returned, Mapping):
        parts = {str(name): part for name, part in returned.items()}
    elif isinstance(returned, tuple) or (
        isinstance(returned, list) and any(isinstance(part, Tensor) for part in returned)
    ):
        parts = {str(position): part for position, part in enumerate(returned)}
    else:
        return getattr(returned, key or "logits", returned)

    tables = {
        name: tensor
        for name, part in parts.items()
        if (tensor := _as_tensor(part)) is not None and fits(tensor, count)
    }
    if key is None:
        usual = [name for name in _USUAL_KEYS if name in tables]
        key = usual[0] if usual else next(iter(tables)) if len(tables) == 1 else None
    if key in parts:
        return parts[key]
    choices = ", ".join(f"{name} {tuple(table.shape)}" for name, table in tables.items())
    raise InputError(
        "The model returns several things. Say which holds the class scores with output_key= or "
        f"--output-key. Choices: {choices or 'none has one row per image'}."
    )


def _as_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value
    try:
        return torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError):
        return None


def _is_table(scores: Tensor, count: int) -> bool:
    wide_axes = sum(size > 1 for size in scores.shape[1:])
    return _has_a_row_each(scores, count) and wide_axes <= 1


def _has_a_row_each(outputs: Tensor, count: int) -> bool:
    return outputs.shape[:1] == (count,) and outputs.numel() > 0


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
