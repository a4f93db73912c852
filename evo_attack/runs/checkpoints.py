"""A run's state on disk: tensors and JSON in safetensors files, each replaced atomically."""

import json
import os
import time
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from evo_attack.errors import InputError
from evo_attack.runs.folder import CHECKPOINTS, RunFolder

INTERVAL = 25.0
"""Seconds."""

State = tuple[dict[str, Tensor], dict[str, Any]]


class Checkpoint:
    """One file. Without a folder it does nothing."""

    def __init__(self, folder: RunFolder | None, name: str = "state") -> None:
        self.path = folder.file(f"{CHECKPOINTS}/{name}.safetensors") if folder else None
        self._saved_at = time.monotonic()

    @property
    def due(self) -> bool:
        return self.path is not None and time.monotonic() - self._saved_at >= INTERVAL

    def save(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        if self.path is None:
            return
        copies = {name: t.detach().to("cpu", copy=True).contiguous() for name, t in tensors.items()}
        replace_file(self.path, save(copies, {"values": json.dumps(values)}))
        self._saved_at = time.monotonic()

    def load(self) -> State | None:
        if self.path is None or not self.path.exists():
            return None
        try:
            with safe_open(self.path, "pt") as file:
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
                return tensors, json.loads(file.metadata()["values"])
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"The checkpoint {self.path} is damaged: {error}") from error


def replace_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    draft = path.with_suffix(".partial")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix/`, without it."""
    start = f"{prefix}/"
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}


def prefixed(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}
