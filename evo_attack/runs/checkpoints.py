"""A run's state on disk: tensors and JSON in one safetensors file, replaced atomically."""

import json
import os
import time
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from evo_attack.errors import InputError
from evo_attack.runs.folder import RunFolder

FILE = "checkpoint.safetensors"
INTERVAL = 25.0
"""Seconds."""


class Checkpoint:
    def __init__(self, folder: RunFolder | None) -> None:
        self._path = folder.file(FILE) if folder else None
        self._saved_at = time.monotonic()

    @property
    def due(self) -> bool:
        return self._path is not None and time.monotonic() - self._saved_at >= INTERVAL

    def save(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        if self._path is None:
            return
        copies = {
            name: tensor.detach().to("cpu", copy=True).contiguous()
            for name, tensor in tensors.items()
        }
        draft = self._path.with_suffix(".partial")
        try:
            with draft.open("wb") as file:
                file.write(save(copies, {"values": json.dumps(values)}))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)
        self._saved_at = time.monotonic()

    def load(self) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        if self._path is None or not self._path.exists():
            return None
        try:
            with safe_open(self._path, "pt") as file:
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
                return tensors, json.loads(file.metadata()["values"])
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"The checkpoint {self._path} is damaged: {error}") from error


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix/`, without it."""
    start = f"{prefix}/"
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}


def prefixed(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}
