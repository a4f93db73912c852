"""A run's state on disk: tensors and JSON in safetensors files, each replaced atomically."""

import json
import time
import zlib
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from evo_attack.errors import InputError
from evo_attack.storage.folder import CHECKPOINTS, RunFolder, replace_file
from evo_attack.storage.identity import checksum

INTERVAL = 25.0
"""Seconds."""

State = tuple[dict[str, Tensor], dict[str, Any]]


class Damaged(InputError):
    """A checkpoint that is not as it was written."""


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
        text = json.dumps(values)
        replace_file(self.path, save(copies, {"checked": f"{_checksum(copies, text)} {text}"}))
        self._saved_at = time.monotonic()

    def load(self) -> State | None:
        if self.path is None or not self.path.exists():
            return None
        try:
            with safe_open(self.path, "pt") as file:
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
                metadata = file.metadata()
            if "values" in metadata:  # format 1, which had no checksum
                return tensors, json.loads(metadata["values"])
            saved_checksum, _, text = metadata["checked"].partition(" ")
            if saved_checksum != _checksum(tensors, text):
                raise ValueError("its checksum does not match")
            return tensors, json.loads(text)
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise Damaged(f"The checkpoint {self.path} is damaged: {error}") from error


def _checksum(tensors: dict[str, Tensor], values: str) -> str:
    total = zlib.crc32(values.encode())
    for name, tensor in sorted(tensors.items()):
        layout = f"{name} {tensor.dtype} {tuple(tensor.shape)}"
        total = checksum(tensor, zlib.crc32(layout.encode(), total))
    return str(total)


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix/`, without it."""
    start = f"{prefix}/"
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}


def prefixed(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}
