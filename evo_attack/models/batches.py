"""From what a model returns for a batch to its one table, or else to an answer per image."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evo_attack.errors import InputError
from evo_attack.models.records import role_of

_USUAL_KEYS = ("logits", "scores", "probabilities", "probs", "log_probs")
Fits = Callable[[Tensor, int], bool]


def parts_of(returned: Any) -> dict[str, Any] | None:
    """By key or position, if the model returned several things."""
    if isinstance(returned, Tensor | np.ndarray):
        return None
    if isinstance(returned, tuple) and hasattr(returned, "indices"):  # from topk, max or sort
        return {"values": returned.values, "indices": returned.indices}  # type: ignore[attr-defined]
    if hasattr(returned, "_asdict"):
        returned = returned._asdict()
    if isinstance(returned, Mapping) or hasattr(returned, "columns"):
        return {str(name): part for name, part in returned.items()}
    if isinstance(returned, tuple) or (
        isinstance(returned, list) and any(isinstance(part, Tensor) for part in returned)
    ):
        return {str(position): part for position, part in enumerate(returned)}
    return None


def part_named(returned: Any, key: str | None) -> Any:
    """What is left to read once the user's `output_key` has been followed."""
    if (parts := parts_of(returned)) is None:
        rows = returned if isinstance(returned, list) else ()
        if key and rows and all(isinstance(row, Mapping) and key in row for row in rows):
            return [row[key] for row in rows]
        return getattr(returned, key or "logits", returned)
    if key is None or key in parts:
        return returned if key is None else parts[key]
    raise InputError(f"output_key is {key!r}, but the model returns {', '.join(parts)}.")


def only_part(parts: dict[str, Any], count: int, fits: Fits) -> str | None:
    """The key of the part that `fits`: the one with a usual name, or the only one."""
    fitting = fitting_parts(parts, count, fits)
    usual = [name for name in _USUAL_KEYS if name in fitting]
    return usual[0] if usual else next(iter(fitting)) if len(fitting) == 1 else None


def fitting_parts(parts: dict[str, Any], count: int, fits: Fits) -> dict[str, Tensor]:
    tensors = {name: as_tensor(part) for name, part in parts.items()}
    return {name: own for name, own in tensors.items() if own is not None and fits(own, count)}


def as_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value
    try:
        return torch.from_numpy(np.array(value))
    except TypeError, ValueError, RuntimeError:
        return None


def is_table(scores: Tensor, count: int) -> bool:
    return has_a_row_each(scores, count) and sum(size > 1 for size in scores.shape[1:]) <= 1


def has_a_row_each(outputs: Tensor, count: int) -> bool:
    return outputs.shape[:1] == (count,) and outputs.numel() > 0


def plain(value: Any) -> Any:
    """As JSON would give it: lists, mappings, numbers and text."""
    if isinstance(value, list) and set(map(type, value)) <= {int, float}:
        return value
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str) and value.startswith(("{", "[")):  # JSON that was encoded twice
        with suppress(ValueError):
            return json.loads(value)
    if isinstance(value, list | tuple) and not hasattr(value, "_asdict"):
        parts = parts_of(value) if hasattr(value, "indices") else None
        return plain(parts) if parts else list(map(plain, value))
    if is_dataclass(value) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if (parts := parts_of(value)) is not None:
        return {name: plain(part) for name, part in parts.items()}
    if hasattr(value, "__array__") and not hasattr(value, "tolist"):
        value = np.asarray(value)
    return plain(value.tolist()) if hasattr(value, "tolist") else value


def abridged(answer: Any) -> str:
    """For a message."""

    def cut(node: Any, depth: int) -> Any:
        if isinstance(node, dict | list) and depth > 6:
            return "..."
        if isinstance(node, dict):
            return {key: cut(node[key], depth + 1) for key in list(node)[:12]}
        if isinstance(node, list):
            return [cut(item, depth + 1) for item in node[:3]] + ["..."] * (len(node) > 3)
        return float(f"{node:.4g}") if isinstance(node, float) else node

    shown = cut(plain(answer), 0)
    return json.dumps(shown, ensure_ascii=False, default=lambda odd: type(odd).__name__)[:500]


class Splitter:
    """Cuts a batch's answer into one for each image.

    It remembers which lists have proved not to be per image, such as that of all the classes. In
    another batch they may have the batch's length by chance.
    """

    def __init__(self) -> None:
        self._not_per_image: set[str] = set()

    def records(self, answer: Any, count: int) -> list[Any] | None:
        """None if nothing in it has an item per image."""
        records = self._split(answer, count, "")
        return [answer] if count == 1 else records

    def _split(self, node: Any, count: int, path: str) -> list[Any] | None:
        if isinstance(node, dict):
            parts = {key: self._split(part, count, f"{path}.{key}") for key, part in node.items()}
            columns = {key: part for key, part in parts.items() if part is not None}
            has_table = any(isinstance(part[0], list) for part in columns.values())
            shared = {
                key: part
                for key, part in node.items()
                if has_table and isinstance(part, list) and role_of(key) == "label"
            }
            rows = zip(*columns.values(), strict=True)
            return [shared | dict(zip(columns, row, strict=True)) for row in rows] or None
        if not isinstance(node, list):
            return None
        is_flat = not any(isinstance(item, list | dict) for item in node)
        if is_flat and len(node) != count:
            self._not_per_image.add(path)
        return (
            node if len(node) == count and not (is_flat and path in self._not_per_image) else None
        )
