"""How each kind of server describes its input, takes images and gives scores."""

import io
import json
import re
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from evo_attack.data.classes import Classes
from evo_attack.errors import InputError, ModelError
from evo_attack.models.backend import declared_sizes
from evo_attack.models.remote.connection import Connection, Message, Refusal
from evo_attack.settings import ServerSettings

_V2_TYPES = {
    "UINT8": "u1", "INT32": "<i4", "INT64": "<i8", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8",
}  # fmt: skip
_TENSORFLOW_TYPES = {"DT_UINT8": "UINT8", "DT_INT32": "INT32", "DT_DOUBLE": "FP64"}
_HEADER_LENGTH = "inference-header-content-length"


@dataclass(frozen=True)
class Reply:
    outputs: Any
    version: str | None = None


class Protocol(ABC):
    """`path` takes the requests. The other attributes describe the input, as in a `Backend`."""

    most_per_call: int | None = None

    def __init__(self, connection: Connection, classes: Classes) -> None:
        self.connection, self.classes = connection, classes
        self.path = connection.credentials.path
        self.sizes: list[int | None] | None = None
        self.datatype = connection.settings.datatype or "FP32"

    @property
    def dtype(self) -> np.dtype:
        if self.datatype not in _V2_TYPES:
            shown = self.connection.credentials.scrubbed(f"{self.datatype!r:.30}")
            raise InputError(f"The model takes {shown}, not one of {', '.join(_V2_TYPES)}.")
        return np.dtype(_V2_TYPES[self.datatype])

    @abstractmethod
    def encode(self, batch: np.ndarray) -> Message: ...

    @abstractmethod
    def decode(self, reply: Message) -> Reply: ...

    def simplify(self) -> bool:
        """Fall back on a plainer form of request, if there is one."""
        return False

    def _metadata(self, path: str) -> Any:
        """Empty where the server offers none."""
        try:
            return self.connection.request(path).json()
        except Refusal as refusal:
            if refusal.passing or refusal.status in (None, 401):
                raise
        except ModelError:
            pass
        return {}

    def _array(self, values: Any) -> np.ndarray:
        """Numbers, or class names as their numbers."""
        array = np.array(values)
        if array.dtype.kind == "U":
            return np.array([self._class(name) for name in array.ravel().tolist()])
        if array.dtype.kind not in "biuf":
            raise ModelError("The server's scores hold null, which is how it sends NaN.")
        # JSON does not tell 1.0 from 1, nor single precision from double.
        is_label = array.dtype.kind != "f" and (array.ndim < 2 or array.shape[-1] == 1)
        return array if is_label else array.astype(np.float32)

    def _class(self, name: str) -> int:
        if (index := self.classes.find(name)) is None:
            raise ModelError(
                f"The server named the class {name[:80]!r}, which is not in class_names."
            )
        return index


def _json_message(record: Any) -> Message:
    return Message(
        json.dumps(record, separators=(",", ":")).encode(), {"content-type": "application/json"}
    )


class OpenInference(Protocol):
    """KServe v2: Triton, KServe, MLServer and OpenVINO."""

    def __init__(self, connection: Connection, classes: Classes) -> None:
        super().__init__(connection, classes)
        settings, model_path = connection.settings, self.path.removesuffix("/infer")
        self.path, self.input = f"{model_path}/infer", settings.input_name or "input"
        inputs = self._metadata(model_path).get("inputs") or []
        if len(inputs) > 1:
            raise InputError(f"The model has {len(inputs)} inputs, and only an image can be sent.")
        if inputs:
            self.input = settings.input_name or inputs[0]["name"]
            self.datatype = settings.datatype or inputs[0]["datatype"]
            self.sizes = declared_sizes(inputs[0]["shape"])
        server = self._metadata(model_path.rpartition("/models/")[0] or "/v2")
        # KServe takes binary tensors without saying so; the first request finds out.
        self.binary = settings.protocol != "v2-json" and server.get("name") != "mlserver"
        if "model_configuration" in (server.get("extensions") or ()):
            self.most_per_call = (
                self._metadata(f"{model_path}/config").get("max_batch_size") or None
            )

    def encode(self, batch: np.ndarray) -> Message:
        tensor = {"name": self.input, "shape": batch.shape, "datatype": self.datatype}
        if not self.binary:
            return _json_message({"inputs": [tensor | {"data": batch.ravel().tolist()}]})
        tensor["parameters"] = {"binary_data_size": batch.nbytes}  # type: ignore[assignment]
        head = _json_message({"inputs": [tensor], "parameters": {"binary_data_output": True}}).body
        headers = {"content-type": "application/octet-stream", _HEADER_LENGTH: str(len(head))}
        return Message(head + batch.tobytes(), headers)

    def decode(self, reply: Message) -> Reply:
        offset = int(reply.headers.get(_HEADER_LENGTH, len(reply.body)))
        record, outputs = reply.json(offset), {}
        for output in record["outputs"]:
            size = (output.get("parameters") or {}).get("binary_data_size") or 0
            data, offset = reply.body[offset : offset + size], offset + size
            if output["datatype"] in _V2_TYPES:
                dtype = _V2_TYPES[output["datatype"]]
                values = (
                    np.frombuffer(data, dtype)
                    if size
                    else self._array(output["data"]).astype(dtype)
                )
                outputs[output["name"]] = values.reshape(output["shape"])
            elif len(record["outputs"]) == 1:
                outputs[output["name"]] = self._array(output["data"])
        only = next(iter(outputs.values())) if len(outputs) == 1 else outputs
        return Reply(only, record.get("model_version"))

    def simplify(self) -> bool:
        was_binary, self.binary = self.binary, False
        return was_binary


class Predictions(Protocol):
    """Rows under `key` go in, and `predictions` come out."""

    key = "inputs"

    def encode(self, batch: np.ndarray) -> Message:
        return _json_message({self.key: batch.tolist()})

    def decode(self, reply: Message) -> Reply:
        record = reply.json()
        rows = record["predictions"] if isinstance(record, dict) else record
        if isinstance(rows, list) and rows and isinstance(rows[0], dict):
            rows = {name: [row[name] for row in rows] for name in rows[0]}
        if not isinstance(rows, dict):
            return Reply(self._array(rows))
        # Beside the scores, a model may give class names that mean nothing here.
        numeric = {name: v for name, v in rows.items() if np.array(v).dtype.kind != "U"} or rows
        return Reply({name: self._array(values) for name, values in numeric.items()})


class TensorFlowServing(Predictions):
    """Also KServe v1, which has no metadata."""

    key = "instances"

    def __init__(self, connection: Connection, classes: Classes) -> None:
        super().__init__(connection, classes)
        model_path = self.path.removesuffix(":predict")
        self.path = f"{model_path}:predict"
        with suppress(KeyError, ValueError):
            signatures = self._metadata(f"{model_path}/metadata")["metadata"]["signature_def"]
            (declared,) = signatures["signature_def"]["serving_default"]["inputs"].values()
            self.datatype = connection.settings.datatype or _TENSORFLOW_TYPES.get(
                declared["dtype"], "FP32"
            )
            self.sizes = declared_sizes([axis["size"] for axis in declared["tensor_shape"]["dim"]])


class TopClasses(Protocol):
    """One PNG in, and the top classes out: Hugging Face endpoints and TorchServe."""

    def __init__(self, connection: Connection, classes: Classes) -> None:
        super().__init__(connection, classes)
        if not classes.names:
            raise InputError("This server answers with class names: give them all as class_names.")
        self.datatype, self.most_per_call = "UINT8", 1

    def encode(self, batch: np.ndarray) -> Message:
        file = io.BytesIO()
        Image.fromarray(batch[0, :, :, 0] if batch.shape[3] == 1 else batch[0]).save(
            file, "PNG", compress_level=1
        )
        return Message(file.getvalue(), {"content-type": "image/png"})

    def decode(self, reply: Message) -> Reply:
        record = reply.json()
        if isinstance(record, dict) and "label" in record:
            record = [record]
        if isinstance(record, list):
            record = {entry["label"]: _score_of(entry, len(record)) for entry in record}
        scores = np.zeros((1, len(self.classes.names)), np.float32)
        for name, score in zip(record, self._array(list(record.values())), strict=True):
            scores[0, self._class(str(name))] += score
        if not record or scores.min() < 0 or scores.max() > 1.001:
            raise ModelError("The server's reply holds no classes with probabilities.")
        return Reply(scores)


def _score_of(entry: dict[str, Any], entries: int) -> Any:
    """A lone label is the model's whole answer. Beside others, a label needs its number."""
    given = [entry[key] for key in ("score", "confidence", "probability") if key in entry]
    if not given and entries > 1:
        raise ModelError(
            "The server's reply lists labels with no score, confidence or probability."
        )
    return given[0] if given else 1.0


_BY_NAME: dict[str, tuple[type[Protocol], str]] = {
    "v2": (OpenInference, r"/v2/models/"),
    "v2-json": (OpenInference, r"/v2/models/"),
    "v1": (TensorFlowServing, r"/v1/models/"),
    "mlflow": (Predictions, r"/invocations$"),
    "image": (TopClasses, r"/predictions/|\.huggingface\.(co|cloud)(/|$)"),
}


def choose_protocol(address: str, settings: ServerSettings) -> type[Protocol]:
    if settings.protocol:
        return _BY_NAME[settings.protocol][0]
    for protocol, pattern in _BY_NAME.values():
        if re.search(pattern, address):
            return protocol
    raise InputError(f"{address} does not show its protocol. Give one of {', '.join(_BY_NAME)}.")
