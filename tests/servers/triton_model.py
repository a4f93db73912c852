"""An ONNX file as a model of Triton's Python backend. It runs in Triton's own environment.

Its config.pbtxt says whether it takes pixels or files, and which outputs it gives.
"""

import io
import json
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton
from PIL import Image


class TritonPythonModel:
    def initialize(self, arguments):
        self.config = json.loads(arguments["model_config"])
        file = Path(arguments["model_repository"]).parent.parent / "model.onnx"
        self.session = onnxruntime.InferenceSession(str(file))

    def execute(self, requests):
        return [self.answer(triton.get_input_tensor_by_name(r, "x").as_numpy()) for r in requests]

    def answer(self, given):
        if given.dtype != np.float32:
            files = given.ravel() if given.dtype == object else [given.tobytes()]
            given = np.stack([Image.open(io.BytesIO(file)) for file in files]) / 255
            given = given.transpose(0, 3, 1, 2).astype(np.float32)
        images = given.reshape(-1, *given.shape[-3:])
        logits = self.session.run(None, {"x": images})[0]
        shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        best = logits.argmax(1)[:, None]
        outputs = {
            "y": logits if given.ndim == 4 else logits[0],
            "label": np.array([b"ant", b"bee", b"cat", b"dog"], object)[best],
            "class_id": best.astype(np.uint32),
            "prediction": best.astype(np.int8),
            "confidence": shares.max(1, keepdims=True),
        }
        names = [output["name"] for output in self.config["output"]]
        return triton.InferenceResponse([triton.Tensor(name, outputs[name]) for name in names])
