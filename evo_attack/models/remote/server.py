"""A served model: its batches go out side by side, and their replies are checked."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Event
from typing import Any

import numpy as np

from evo_attack.data.classes import Classes
from evo_attack.data.image_format import Shape
from evo_attack.errors import ModelError, described
from evo_attack.models.backend import Backend, Resend
from evo_attack.models.model import Model
from evo_attack.models.remote.connection import Connection, Refusal
from evo_attack.models.remote.credentials import Credentials
from evo_attack.models.remote.protocols import Protocol, TopClasses, choose_protocol
from evo_attack.settings import Layout, ServerSettings

_NAMES_SIZE = re.compile(r"batch[ _-]?size|too large|too big|exceeds|larger than", re.IGNORECASE)


class _Abandoned(Exception):
    """Another request of the same call has failed for good."""


class Server(Backend):
    remote = True

    def __init__(self, protocol: Protocol) -> None:
        self._protocol, self._connection = protocol, protocol.connection
        self.sizes, self.dtype = protocol.sizes, protocol.dtype
        self.most_per_call = protocol.most_per_call
        self.batches_per_call = 8 * self._connection.settings.in_flight
        self._answered = False
        self._version: str | None = None

    def fingerprint(self) -> str:
        return self._connection.credentials.origin + self._protocol.path

    def scrubbed(self, message: str) -> str:
        return self._connection.credentials.scrubbed(message)

    def answer(self, batches: list[np.ndarray], resend: Resend) -> list[tuple[int, Any]]:
        failed = Event()

        def resend_unless_failed(count: int, cause: str) -> None:
            if failed.is_set():
                raise _Abandoned
            resend(count, cause)

        def ask(batch: np.ndarray) -> list[tuple[int, Any]]:
            try:
                return [] if failed.is_set() else self._ask(batch, resend_unless_failed)
            except _Abandoned:
                return []
            except BaseException:
                failed.set()
                raise

        # The first request goes alone, since it settles which form the server takes.
        alone = int(not self._answered or len(batches) == 1)
        answers = [part for batch in batches[:alone] for part in ask(batch)]
        pool = ThreadPoolExecutor(self._connection.settings.in_flight)
        try:
            return answers + [part for parts in pool.map(ask, batches[alone:]) for part in parts]
        finally:
            failed.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def _ask(self, batch: np.ndarray, resend: Resend) -> list[tuple[int, Any]]:
        protocol, count = self._protocol, len(batch)
        if count > (most := self.most_per_call or count):
            pieces = (batch[start : start + most] for start in range(0, count, most))
            return [part for piece in pieces for part in self._ask(piece, resend)]
        try:
            reply = self._connection.request(
                protocol.path, protocol.encode(batch), lambda: resend(count, "retries")
            )
        except Refusal as refusal:
            too_large = refusal.status in (413, 507) or (
                refusal.status == 400 and _NAMES_SIZE.search(str(refusal))
            )
            if too_large and count > 1:
                self.most_per_call = min(self.most_per_call or count, (count + 1) // 2)
                resend(count, "batch too large")
            elif (
                not self._answered
                and refusal.status in (400, 415, 422, 500)
                and protocol.simplify()
            ):
                resend(count, "binary refused")
            elif self._answered or refusal.status not in (400, 422, 500):
                raise
            else:
                raise ModelError(
                    f"{refusal} It was sent {batch.dtype} of shape {batch.shape}; see the options "
                    "shape, layout, datatype and input_name."
                ) from None
            return self._ask(batch, resend)
        try:
            decoded = protocol.decode(reply)
        except ModelError as error:
            raise ModelError(self.scrubbed(str(error))) from None
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise ModelError(
                self.scrubbed(f"The server's reply is not laid out as scores ({described(error)}).")
            ) from None
        if self._answered and decoded.version != self._version:
            versions = f"{self._version!r:.40} to {decoded.version!r:.40}"
            raise ModelError(
                self.scrubbed(f"The model's version changed from {versions} during the run.")
            )
        self._answered, self._version = True, decoded.version
        return [(count, decoded.outputs)]


def load_served(
    url: str, settings: ServerSettings, classes: Classes, shape: Shape | None, layout: Layout | None
) -> Model:
    credentials = Credentials(url, settings)
    name = credentials.origin + credentials.path
    kind = choose_protocol(name, settings)
    try:
        protocol = kind(Connection(credentials, settings), classes)
    except (KeyError, TypeError, AttributeError, OSError) as error:
        raise ModelError(
            credentials.scrubbed(f"Cannot use the server {name} ({described(error)}).")
        ) from None
    if isinstance(protocol, TopClasses):
        return replace(
            Model.of_backend(Server(protocol), name, shape, "nhwc"), outputs="probabilities"
        )
    return Model.of_backend(Server(protocol), name, shape, layout)
