"""The Open Inference Protocol by gRPC, at grpc://HOST:PORT/MODEL or grpcs://."""

import re
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from evo_attack.errors import InputError, import_extra
from evo_attack.models.remote.connection import (
    MOST_REPLY_BYTES,
    PASSING,
    Connection,
    Message,
    Refusal,
)
from evo_attack.models.remote.credentials import Credentials
from evo_attack.models.remote.open_inference import OpenInference, values_of
from evo_attack.models.remote.protocols import Reply
from evo_attack.settings import ServerSettings

_SERVICE = "/inference.GRPCInferenceService/"
_AS_HTTP = {
    "INVALID_ARGUMENT": 400, "UNAUTHENTICATED": 401, "PERMISSION_DENIED": 403, "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429, "UNIMPLEMENTED": 501, "DEADLINE_EXCEEDED": 504,
}  # fmt: skip
_MODEL = re.compile(r"(?:/v2/models)?/([^/]+)(?:/versions/([^/]+))?")


def _library(module: str) -> Any:
    return import_extra(module, "grpc", package="'tritonclient[grpc]'")


class GrpcConnection(Connection):
    def __init__(self, credentials: Credentials, settings: ServerSettings) -> None:
        super().__init__(credentials, settings)
        if settings.auth or credentials.query:
            raise InputError("gRPC takes neither auth nor a query. Use a token or headers_file.")
        self._grpc = grpc = _library("grpc")
        scheme, _, address = credentials.origin.partition("://")
        options = [
            ("grpc.max_receive_message_length", MOST_REPLY_BYTES),
            ("grpc.enable_retries", 0),  # which would not be counted
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.http_proxy", settings.proxy)
            if settings.proxy
            else ("grpc.enable_http_proxy", 0),
        ]
        if scheme == "grpcs":
            trusted = Path(settings.ca_file).read_bytes() if settings.ca_file else None
            self._channel = grpc.secure_channel(
                address, grpc.ssl_channel_credentials(trusted), options
            )
        else:
            self._channel = grpc.insecure_channel(address, options)
        weakref.finalize(self, self._channel.close)

    def send(self, path: str, message: Message | None) -> Message:
        assert message is not None
        call, headers = self._channel.unary_unary(_SERVICE + path), self.credentials.headers
        try:
            return Message(call(message.body, self.settings.timeout, tuple(headers.items())))
        except self._grpc.RpcError as error:
            code, detail = error.code().name, self.credentials.shortened(error.details() or "")
        if code == "UNAVAILABLE":
            text = f"No answer from {self.credentials.origin} ({detail})."
            raise Refusal(
                text, None, passing=not re.search("(?i)certificate|unknown model", detail)
            )
        status = 413 if "larger than" in detail else _AS_HTTP.get(code, 500)
        raise Refusal(f"The server answered {code}: {detail}", status, status in PASSING)


class GrpcInference(OpenInference):
    def _model_and_config(self) -> tuple[Any, Any]:
        if not (named := _MODEL.fullmatch(self.path)):
            raise InputError("A gRPC model's URL is grpc://HOST:PORT/MODEL[/versions/VERSION].")
        self._messages = _library("tritonclient.grpc.service_pb2")
        self._name, self._version, self.path = named[1], named[2] or "", "ModelInfer"
        return self._about("ModelMetadata"), self._about("ModelConfig").get("config", {})

    def _about(self, method: str) -> Any:
        """Empty where the server does not offer it."""
        request = getattr(self._messages, f"{method}Request")(
            name=self._name, version=self._version
        )
        try:
            body = self.connection.request(method, Message(request.SerializeToString())).body
        except Refusal as refusal:
            if refusal.status not in (500, 501):
                raise
            return {}
        reply = getattr(self._messages, f"{method}Response").FromString(body)
        as_dict = _library("google.protobuf.json_format").MessageToDict
        return as_dict(reply, True, preserving_proto_field_name=True)

    def encode(self, batch: np.ndarray) -> Message:
        tensor, values = self.tensor(batch)
        request = self._messages.ModelInferRequest(
            model_name=self._name,
            model_version=self._version,
            inputs=[tensor],
            raw_input_contents=[self.raw(tensor, values)],
        )
        return Message(request.SerializeToString())

    def decode(self, reply: Message) -> Reply:
        record, outputs = self._messages.ModelInferResponse.FromString(reply.body), {}
        for place, output in enumerate(record.outputs):
            listed = [value for _, values in output.contents.ListFields() for value in values]
            data = listed or record.raw_output_contents[place]
            outputs[output.name] = values_of(data, output.datatype).reshape(output.shape)
        return Reply(outputs, record.model_version)

    def try_another_form(self, refusal: Refusal) -> None:
        return None

    def describe(self, message: Message) -> str:
        (sent,) = self._messages.ModelInferRequest.FromString(message.body).inputs
        return f"ModelInfer on {self._name}, with {sent.name} as {sent.datatype} {list(sent.shape)}"
