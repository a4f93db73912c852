"""The Open Inference Protocol (KServe v2): Triton, KServe, MLServer and OpenVINO."""

import struct
from typing import Any

import numpy as np

from evo_attack.errors import ModelError
from evo_attack.models.backend import declared_sizes
from evo_attack.models.layouts import as_declared
from evo_attack.models.remote.connection import Connection, Message, Refusal
from evo_attack.models.remote.protocols import DATATYPES, Protocol, Reply, image_input, json_message

_HEADER_LENGTH = "inference-header-content-length"
_LENGTH = struct.Struct("<I")
"""It comes before each element of BYTES."""


class OpenInference(Protocol):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        settings = connection.settings
        self.input, self.binary = settings.input_name or "input", settings.protocol != "v2-json"
        model, config = self._model_and_config()
        optional = {own["name"] for own in config.get("input", ()) if own.get("optional")}
        inputs = {own["name"]: own for own in model.get("inputs") or ()}
        self.most_per_call = config.get("max_batch_size") or None
        if inputs:
            could_be = {
                name: name not in optional and (bool(optional) or len(own["shape"]) > 2)
                for name, own in inputs.items()
            }
            declared = inputs[image_input(could_be, settings.input_name)]
            self.input = settings.input_name or declared["name"]
            self.datatype = settings.datatype or declared["datatype"]
            self.sizes = declared_sizes(declared["shape"])
        if self.sends_files and (self.datatype != "BYTES" or self.sizes != [None, 1]):
            self.most_per_call = 1

    def _model_and_config(self) -> tuple[Any, Any]:
        """The model's metadata, and Triton's configuration of it."""
        model_path = self.path.removesuffix("/infer")
        self.path, model = f"{model_path}/infer", self._metadata(model_path)
        server = self._metadata(model_path.rpartition("/models/")[0] or "/v2")
        # KServe takes binary tensors without saying so; the first request finds out.
        self.binary &= server.get("name") != "mlserver"
        has_config = "model_configuration" in (server.get("extensions") or ())
        return model, self._metadata(f"{model_path}/config") if has_config else {}

    @property
    def sends_files(self) -> bool:
        """A row of bytes of any length is a file, as DALI takes one."""
        is_bytes = self.datatype == "UINT8" and self.sizes in ([None], [None, None], [1, None])
        return super().sends_files or (is_bytes and self.connection.settings.send != "array")

    def tensor(self, batch: np.ndarray) -> tuple[dict[str, Any], np.ndarray]:
        """The input's description, and its values. Those of BYTES are the images still."""
        rank = len(self.sizes or [None])
        if self.sends_files and self.datatype != "UINT8":
            shape = [len(batch), *[1] * (rank - 1)]
            return {"name": self.input, "shape": shape, "datatype": "BYTES"}, batch
        if self.sends_files:
            values = np.frombuffer(self.file(batch[0]), np.uint8).reshape(*[1] * (rank - 1), -1)
        else:
            values = as_declared(batch, self.sizes)
        return {"name": self.input, "shape": values.shape, "datatype": self.datatype}, values

    def raw(self, tensor: dict[str, Any], values: np.ndarray) -> bytes:
        if tensor["datatype"] != "BYTES":
            return values.tobytes()
        return b"".join(_LENGTH.pack(len(file)) + file for file in map(self.file, values))

    def encode(self, batch: np.ndarray) -> Message:
        tensor, values = self.tensor(batch)
        if not self.binary:
            is_text = tensor["datatype"] == "BYTES"
            data = list(map(self.file_as_text, values)) if is_text else values.ravel().tolist()
            return json_message({"inputs": [tensor | {"data": data}]})
        raw = self.raw(tensor, values)
        tensor["parameters"] = {"binary_data_size": len(raw)}
        head = json_message({"inputs": [tensor], "parameters": {"binary_data_output": True}}).body
        headers = {"content-type": "application/octet-stream", _HEADER_LENGTH: str(len(head))}
        return Message(head + raw, headers)

    def decode(self, reply: Message) -> Reply:
        offset = int(reply.headers.get(_HEADER_LENGTH, len(reply.body)))
        record, outputs = reply.json(offset), {}
        for output in record["outputs"]:
            size = (output.get("parameters") or {}).get("binary_data_size") or 0
            data, offset = reply.body[offset : offset + size], offset + size
            values = values_of(data if size else output["data"], output["datatype"])
            outputs[output["name"]] = values.reshape(output["shape"])
        return Reply(outputs, record.get("model_version"))

    def answer_within(self, outputs: Any) -> Any:
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    def try_another_form(self, refusal: Refusal) -> str | None:
        was_binary, self.binary = self.binary, False
        return "binary refused" if was_binary else None


def values_of(data: bytes | list[Any], datatype: str) -> np.ndarray:
    """From a tensor's raw bytes, or from its listed values."""
    if datatype == "BYTES":
        return np.array(_elements(data) if isinstance(data, bytes) else data, object)
    if isinstance(data, bytes):
        return np.frombuffer(data, DATATYPES[datatype])
    if (values := np.array(data)).dtype.kind not in "biuf":
        raise ModelError("The server's scores hold null, which is how it sends NaN.")
    return values.astype(DATATYPES[datatype])


def _elements(data: bytes) -> list[bytes]:
    elements, start = [], 0
    while start < len(data):
        (length,) = _LENGTH.unpack_from(data, start)
        start += _LENGTH.size + length
        elements.append(data[start - length : start])
    return elements
