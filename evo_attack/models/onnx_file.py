"""An .onnx file on ONNX Runtime."""

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from evo_attack.errors import InputError, import_extra, listed
from evo_attack.models.backend import Backend, Dispatch, declared_sizes
from evo_attack.models.layouts import as_declared

_DTYPES = {"float": "float32", "double": "float64"}


class OnnxFile(Backend):
    def __init__(self, path: Path) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        runtime = import_extra("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        # Its idle threads would otherwise spin while the search needs the cores.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.log_severity_level = 4  # errors arrive as exceptions
        # By default CUDA would time all of cuDNN's algorithms for each new batch size.
        local = {
            "CUDAExecutionProvider": {"cudnn_conv_algo_search": "HEURISTIC"},
            "CPUExecutionProvider": {},
        }
        providers = [own for own in local.items() if own[0] in runtime.get_available_providers()]
        self._path, self._session = path, runtime.InferenceSession(str(path), options, providers)
        inputs = self._session.get_inputs()
        if len(inputs) != 1:
            raise InputError(f"{path} must have one input, not {listed([i.name for i in inputs])}.")
        self._input, self.sizes = inputs[0].name, declared_sizes(inputs[0].shape)
        kind = inputs[0].type.removeprefix("tensor(").removesuffix(")")
        self.dtype = np.dtype(_DTYPES.get(kind, kind))
        self._outputs = [output.name for output in self._session.get_outputs()]
        if any(output.type.startswith("seq(map") for output in self._session.get_outputs()):
            self.class_names = self._keys_of_its_map()

    def answer(self, batches: list[np.ndarray], dispatch: Dispatch) -> list[tuple[int, Any]]:
        return [(len(batch), self._run(batch, dispatch)) for batch in batches]

    def fingerprint(self) -> str:
        with self._path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]

    def _keys_of_its_map(self) -> list[str]:
        """scikit-learn's exports keep their classes there, and only an answer shows them."""
        blank = np.zeros([size or 1 for size in self.sizes or ()], self.dtype)
        outputs = self._session.run(None, {self._input: blank})
        keys = next(list(output[0]) for output in outputs if isinstance(output, list))
        are_numbers = all(isinstance(key, int) and 0 <= key < 2**16 for key in keys)
        return list(map(str, range(max(keys) + 1) if are_numbers else keys))

    def _run(self, batch: np.ndarray, dispatch: Dispatch) -> Any:
        dispatch.send(len(batch))
        outputs = self._session.run(None, {self._input: as_declared(batch, self.sizes)})
        return outputs[0] if len(outputs) == 1 else dict(zip(self._outputs, outputs, strict=True))
