"""A served model: its batches go out side by side, and their replies are checked."""

import re
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import jmespath
import numpy as np

from evo_attack.data.image_format import Shape
from evo_attack.errors import InputError, ModelError, described
from evo_attack.models.backend import Abandoned, Backend, Dispatch
from evo_attack.models.batches import abridged, plain
from evo_attack.models.model import Model
from evo_attack.models.remote.connection import Message, NotJson, Refusal
from evo_attack.models.remote.credentials import Credentials
from evo_attack.models.remote.grpc import GrpcConnection, GrpcInference
from evo_attack.models.remote.home_made import HomeMade
from evo_attack.models.remote.http import HttpConnection
from evo_attack.models.remote.open_inference import OpenInference
from evo_attack.models.remote.protocols import Predictions, Protocol, Reply, TensorFlowServing
from evo_attack.settings import Layout, ServerSettings

_NAMES_SIZE = re.compile(r"batch[ _-]?size|too large|too big|exceeds|larger than", re.IGNORECASE)
_WRONG_FORM = (400, 415, 422, 500)
_STANDARD: dict[str, type[Protocol]] = {
    "v2": OpenInference,
    "v2-json": OpenInference,
    "v1": TensorFlowServing,
    "mlflow": Predictions,
}
_SHOWN_BY = {
    "v2": r"/v2/models/",
    "v1": r"/v1/models/|:predict$",
    "mlflow": r"/invocations$",
    "image": r"/predictions/|\.huggingface\.(co|cloud)(/|$)",
}


class Server(Backend):
    remote = True

    def __init__(self, protocol: Protocol) -> None:
        self._protocol, self._connection = protocol, protocol.connection
        self.sizes, self.dtype = None if protocol.sends_files else protocol.sizes, protocol.dtype
        self.most_per_call, self.jpeg = protocol.most_per_call, protocol.jpeg
        self.takes_files, settings = protocol.sends_files, self._connection.settings
        self._paths = {
            key: _compiled(f"reply_{key}", path)
            for key, path in (("labels", settings.reply_labels), ("scores", settings.reply_scores))
            if path
        }
        self._refusals: list[str] = []
        self.batches_per_call = 8 * self._connection.settings.in_flight
        is_grpc = isinstance(protocol, GrpcInference)
        self._address = (self._connection.credentials if is_grpc else protocol).path.rstrip("/")
        self._answered = False
        self._version: str | None = None

    def fingerprint(self) -> str:
        return self._connection.credentials.origin + self._address

    def scrubbed(self, message: str) -> str:
        return self._connection.credentials.scrubbed(message)

    def answer(self, batches: list[np.ndarray], dispatch: Dispatch) -> list[tuple[int, Any]]:
        def ask(batch: np.ndarray) -> list[tuple[int, Any]]:
            try:
                return self._ask(batch, dispatch)
            except Abandoned:
                return []
            except BaseException:
                dispatch.close()
                raise

        # The first request goes alone, since it settles which form the server takes.
        alone = int(not self._answered or len(batches) == 1)
        answers = [part for batch in batches[:alone] for part in ask(batch)]
        pool = ThreadPoolExecutor(self._connection.settings.in_flight)
        try:
            return answers + [part for parts in pool.map(ask, batches[alone:]) for part in parts]
        finally:
            dispatch.close()
            pool.shutdown(wait=False, cancel_futures=True)

    def _ask(self, batch: np.ndarray, dispatch: Dispatch) -> list[tuple[int, Any]]:
        protocol, count = self._protocol, len(batch)
        if count > (most := self.most_per_call or count):
            pieces = (batch[start : start + most] for start in range(0, count, most))
            return [part for piece in pieces for part in self._ask(piece, dispatch)]

        def before_retry() -> None:
            dispatch.repeat(count, "retries")
            dispatch.send(count)

        request = protocol.encode(batch)
        dispatch.send(count)
        try:
            decoded = self._decoded(self._connection.request(protocol.path, request, before_retry))
        except Refusal as refusal:
            dispatch.repeat(count, self._remedy(refusal, request, batch))
            return self._ask(batch, dispatch)
        if self._answered and decoded.version != self._version:
            versions = f"{self._version!r:.40} to {decoded.version!r:.40}"
            raise ModelError(
                self.scrubbed(f"The model's version changed from {versions} during the run.")
            )
        if not self._answered:
            texts = protocol.describe(request), abridged(decoded.outputs)
            self.first_exchange = self.scrubbed(texts[0]), self.scrubbed(texts[1])
        self._answered, self._version = True, decoded.version
        return [(count, self._selected(decoded.outputs))]

    def _remedy(self, refusal: Refusal, request: Message, batch: np.ndarray) -> str:
        """Change what is sent and name the cause, or else raise an error."""
        protocol, count = self._protocol, len(batch)
        too_large = refusal.status in (413, 507) or (
            refusal.status == 400 and _NAMES_SIZE.search(str(refusal))
        )
        if too_large and count > 1:
            self.most_per_call = min(self.most_per_call or count, (count + 1) // 2)
            return "batch too large"
        if self._answered or refusal.status not in _WRONG_FORM:
            raise refusal
        self._refusals.append(
            f"{refusal}\n  It was sent {self.scrubbed(protocol.describe(request))}"
        )
        if cause := protocol.try_another_form(refusal):
            self.most_per_call = protocol.most_per_call
            return cause
        if not self.takes_files:
            self._refusals = [f"{refusal}\n  It was sent {batch.dtype} of shape {batch.shape}."]
        refusals, self._refusals = self._refusals, []
        jpeg = " If it takes only JPEG, give --send jpeg." * (self.takes_files and not self.jpeg)
        raise ModelError(
            "\n".join([*refusals, f"See the options {protocol.advice}.{jpeg}"])
        ) from None

    def _decoded(self, reply: Message) -> Reply:
        shortened = self._connection.credentials.shortened
        try:
            decoded = self._protocol.decode(reply)
        except NotJson as start:
            text = (
                f"The server's reply is not JSON: {shortened(str(start))[:200]!r}. Check the URL."
            )
            raise ModelError(text) from None
        except (
            LookupError,
            TypeError,
            ValueError,
            AttributeError,
            OverflowError,
            struct.error,
        ) as error:
            raise ModelError(
                self.scrubbed(f"The server's reply is not laid out as scores ({described(error)}).")
            ) from None
        fault = decoded.outputs.get("error") if isinstance(decoded.outputs, dict) else None
        if isinstance(fault, str | dict) and fault:
            raise Refusal(f"The server answered with an error: {shortened(str(fault))}", 400, False)
        return decoded

    def _selected(self, outputs: Any) -> Any:
        if not self._paths:
            return self._protocol.answer_within(outputs)
        reply, selected = plain(outputs), {}
        for key, path in self._paths.items():
            with suppress(jmespath.exceptions.JMESPathError):
                selected[key] = path.search(reply)
            if selected.get(key) in (None, []):
                text = f"reply_{key} finds nothing in the server's reply, {abridged(reply)}."
                raise ModelError(self.scrubbed(text))
        return selected


def _compiled(name: str, path: str) -> Any:
    try:
        return jmespath.compile(path)
    except jmespath.exceptions.JMESPathError as error:
        raise InputError(f"{name} is not a JMESPath expression. {error}") from None


def load_served(
    url: str, settings: ServerSettings, shape: Shape | None, layout: Layout | None
) -> Model:
    credentials = Credentials(url, settings)
    name = credentials.origin + credentials.path
    try:
        protocol = _protocol(name.rstrip("/"), credentials, settings)
    except (KeyError, TypeError, AttributeError, OSError) as error:
        raise ModelError(
            credentials.scrubbed(f"Cannot use the server {name} ({described(error)}).")
        ) from None
    if not isinstance(protocol, HomeMade):
        name = name.rstrip("/")
    return Model.of_backend(
        Server(protocol), name, shape, "nhwc" if protocol.sends_files else layout
    )


def _protocol(address: str, credentials: Credentials, settings: ServerSettings) -> Protocol:
    if address.startswith("grpc"):
        return GrpcInference(GrpcConnection(credentials, settings))
    connection = HttpConnection(credentials, settings)
    shown = next((kind for kind, form in _SHOWN_BY.items() if re.search(form, address)), None)
    kind = settings.protocol or (None if settings.body else shown)
    if kind in _STANDARD and settings.body:
        raise InputError(f"body goes with the protocols json and upload, not {kind}.")
    return _STANDARD[kind](connection) if kind in _STANDARD else HomeMade(connection, kind)
