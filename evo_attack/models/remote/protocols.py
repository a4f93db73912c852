"""What every kind of server has in common, and those that take rows of JSON."""

import base64
import io
import json
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from evo_attack.data.jpeg import Jpeg
from evo_attack.errors import InputError, listed
from evo_attack.models.backend import declared_sizes
from evo_attack.models.layouts import as_declared
from evo_attack.models.remote.connection import Connection, Message, NotJson, Refusal

DATATYPES = {
    "BOOL": "?", "UINT8": "u1", "UINT16": "<u2", "UINT32": "<u4", "UINT64": "<u8", "INT8": "i1",
    "INT16": "<i2", "INT32": "<i4", "INT64": "<i8", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8",
}  # fmt: skip
_TENSORFLOW_TYPES = {"FLOAT": "FP32", "DOUBLE": "FP64", "HALF": "FP32", "STRING": "BYTES"}


@dataclass(frozen=True)
class Reply:
    outputs: Any
    version: str | None = None


class Protocol(ABC):
    """`path` takes the requests. The other attributes describe the input, as in a `Backend`.

    Attributes:
        sends_files: Whether each image goes as a PNG or JPEG file. Batches are then uint8 NHWC.
    """

    most_per_call: int | None = None
    advice = "shape, layout, datatype and input_name"
    """The options to look at when the first request is refused."""

    def __init__(self, connection: Connection) -> None:
        self.connection, settings = connection, connection.settings
        self.path = connection.credentials.path.rstrip("/")
        self.sizes: list[int | None] | None = None
        self.datatype = settings.datatype or "FP32"
        self.jpeg = Jpeg(settings.jpeg_quality or 100) if settings.send == "jpeg" else None

    @property
    def sends_files(self) -> bool:
        return self.datatype == "BYTES" or self.connection.settings.send in ("png", "jpeg")

    @property
    def dtype(self) -> np.dtype:
        if self.sends_files:
            return np.dtype(np.uint8)
        if self.datatype not in DATATYPES:
            shown = self.connection.credentials.scrubbed(f"{self.datatype!r:.30}")
            raise InputError(f"The model takes {shown}, not one of BYTES, {', '.join(DATATYPES)}.")
        return np.dtype(DATATYPES[self.datatype])

    @abstractmethod
    def encode(self, batch: np.ndarray) -> Message: ...

    def decode(self, reply: Message) -> Reply:
        return Reply(reply.json())

    def answer_within(self, outputs: Any) -> Any:
        """The part of a reply that is about the images, if the protocol says which."""
        return outputs

    def try_another_form(self, refusal: Refusal) -> str | None:
        """Change the form of request, if another is left, and name the cause of the overhead."""
        return None

    def describe(self, message: Message) -> str:
        """A request, as far as it is text."""
        text = message.body[:400].decode(errors="replace").partition("\ufffd")[0]
        start = " ".join(text.partition("\0")[0].split())[:240]
        kind = message.headers.get("content-type", "").partition(";")[0]
        return f"POST {self.path}, {len(message.body):,} bytes of {kind}" + f": {start}..." * bool(
            start
        )

    def file(self, image: np.ndarray) -> bytes:
        picture = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
        if self.jpeg:
            return self.jpeg.file(picture)
        file = io.BytesIO()
        picture.save(file, "PNG", compress_level=1)
        return file.getvalue()

    def file_as_text(self, image: np.ndarray) -> str:
        return base64.b64encode(self.file(image)).decode()

    def _metadata(self, path: str) -> Any:
        """Empty where the server offers none."""
        try:
            return self.connection.request(path).json()
        except Refusal as refusal:
            if refusal.passing or refusal.status in (None, 401):
                raise
        except NotJson:
            pass
        return {}


def json_message(record: Any) -> Message:
    return Message(
        json.dumps(record, separators=(",", ":")).encode(), {"content-type": "application/json"}
    )


def image_input(inputs: dict[str, bool], given: str | None) -> str:
    """Among a model's inputs, each with whether it could be an image. The others are not sent."""
    likely = [name for name in inputs if inputs[name]] if len(inputs) > 1 else list(inputs)
    if given in inputs or (given and len(inputs) == 1):
        return given if given in inputs else likely[0]
    if given or len(likely) != 1:
        raise InputError(
            f"The model's inputs are {listed(list(inputs))}. Say which takes the image "
            "(input_name= or --input-name). The others must be optional."
        )
    return likely[0]


class Predictions(Protocol):
    """Rows under a key go in, and `predictions` come out: MLflow, SageMaker and their like."""

    def encode(self, batch: np.ndarray) -> Message:
        rows = list(map(self.file_as_text, batch)) if self.sends_files else batch.tolist()
        return json_message({self.connection.settings.input_name or "inputs": rows})

    def answer_within(self, outputs: Any) -> Any:
        return outputs.get("predictions", outputs) if isinstance(outputs, dict) else outputs


class TensorFlowServing(Predictions):
    """Also KServe v1 and Vertex AI, which have no metadata."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        settings, model_path = connection.settings, self.path.removesuffix(":predict")
        self.path, self._input, signatures = f"{model_path}:predict", None, {}
        with suppress(KeyError, TypeError):
            metadata = self._metadata(f"{model_path}/metadata")["metadata"]
            signatures = metadata["signature_def"]["signature_def"]
        signatures.pop("__saved_model_init_op", None)
        if not signatures:
            return
        if (signature := settings.signature_name or "serving_default") not in signatures:
            raise InputError(
                f"The model's signatures are {listed(list(signatures))}. Name one "
                "(signature_name= or --signature-name)."
            )
        inputs = signatures[signature]["inputs"]
        axes = {name: own["tensor_shape"].get("dim", []) for name, own in inputs.items()}
        name = image_input({name: len(axes[name]) > 2 for name in inputs}, settings.input_name)
        kind = inputs[name]["dtype"].removeprefix("DT_")
        self.datatype = settings.datatype or _TENSORFLOW_TYPES.get(kind, kind)
        self.sizes = declared_sizes([axis["size"] for axis in axes[name]])
        self._input = name if len(inputs) > 1 else None

    def encode(self, batch: np.ndarray) -> Message:
        rows: list[Any]
        if self.sends_files:
            rows = [{"b64": self.file_as_text(image)} for image in batch]
            rows = [[row] for row in rows] if len(self.sizes or ()) == 2 else rows
        else:
            rows = as_declared(batch, self.sizes).tolist()
        request = {"instances": [{self._input: row} for row in rows] if self._input else rows}
        signature = self.connection.settings.signature_name
        return json_message(({"signature_name": signature} if signature else {}) | request)
