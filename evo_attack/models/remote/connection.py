"""Requests to one server: paced and retried, whatever carries them."""

import json
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import stamina
from pyrate_limiter import Limiter, Rate

from evo_attack.errors import ModelError
from evo_attack.models.remote.credentials import Credentials
from evo_attack.settings import ServerSettings

MOST_REPLY_BYTES = 2**26
LONGEST_WAIT = 120.0
USUAL_RETRIES = 8
COLD_START = 600.0
"""Seconds. An endpoint that has scaled to zero answers 502 or 503 until it has loaded its model."""
PASSING = (429, 502, 503, 504)

logging.getLogger("stamina").addHandler(logging.NullHandler())  # retries are reported as overhead


@dataclass(frozen=True)
class Message:
    body: bytes = b""
    headers: Mapping[str, str] = field(default_factory=dict)

    def json(self, length: int | None = None) -> Any:
        try:
            return json.loads(self.body[:length])
        except ValueError, RecursionError:
            start = self.body[:1000].decode(errors="replace")
            raise NotJson(start) from None


class NotJson(Exception):
    """The message is how the reply begins, not yet made safe to show."""


class Refusal(ModelError):
    """A request that got no usable reply. `status` is None if it got none at all."""

    def __init__(
        self,
        message: str,
        status: int | None,
        passing: bool,
        wait: float | None = None,
        reply: Message | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.passing, self.wait, self.reply = status, passing, wait, reply

    def __reduce__(self) -> tuple[Any, ...]:
        """It comes back from a worker without the reply, which may echo a secret."""
        return ModelError, self.args


class Connection(ABC):
    def __init__(self, credentials: Credentials, settings: ServerSettings) -> None:
        self.credentials, self.settings = credentials, settings
        # A window of a fifth of a second keeps the requests even.
        per_window = max(1, int(settings.rate / 5))
        self._limiter = Limiter(
            Rate(per_window, round(1000 * per_window / settings.rate)), buffer_ms=1
        )
        self._has_started = False

    @abstractmethod
    def send(self, path: str, message: Message | None) -> Message:
        """One try. It raises a `Refusal` unless the server accepts the request."""

    def request(
        self,
        path: str,
        message: Message | None = None,
        before_retry: Callable[[], None] = lambda: None,
    ) -> Message:
        """POST a message, or GET if there is none."""
        wait = self.settings.first_wait
        attempts = stamina.retry_context(
            self._retry_rule(), attempts=2**20, timeout=None,
            wait_initial=wait, wait_jitter=wait, wait_max=30,
        )  # fmt: skip
        for attempt in attempts:
            with attempt:
                if attempt.num > 1:
                    before_retry()
                reply = self._paced(path, message)
                self._has_started |= message is not None
                return reply
        raise AssertionError("stamina raises the last error")

    def _paced(self, path: str, message: Message | None) -> Message:
        self._limiter.try_acquire()
        used = self.credentials.headers
        try:
            return self.send(path, message)
        except Refusal as refusal:
            if refusal.status == 401 and self.credentials.read_again() != used:
                refusal.passing, refusal.wait = True, 0
            raise

    def _retry_rule(self) -> Callable[[BaseException], bool | float]:
        """For one request: whether to send it again, or after how many seconds."""
        failures, began, given = count(1), time.monotonic(), self.settings.retries

        def rule(error: BaseException) -> bool | float:
            if not (isinstance(error, Refusal) and error.passing):
                return False
            beyond = next(failures) - (USUAL_RETRIES if given is None else given)
            is_starting = given is None and error.status in (502, 503) and not self._has_started
            if beyond > 0 and not (is_starting and time.monotonic() - began < COLD_START):
                return False
            if beyond == 1:
                logging.getLogger("evo_attack").warning(
                    "The server answers %s, as if it were starting. Waiting up to %d minutes.",
                    error.status, COLD_START // 60,
                )  # fmt: skip
            return error.wait is None or (error.wait <= LONGEST_WAIT and max(error.wait, 0.01))

        return rule
