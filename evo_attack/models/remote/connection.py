"""Requests to one server: pooled, paced, retried, and never sent anywhere else."""

import json
import logging
import ssl
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2
import stamina
from pyrate_limiter import Limiter, Rate

from evo_attack.errors import ModelError
from evo_attack.models.remote.credentials import Credentials
from evo_attack.settings import ServerSettings

MOST_REPLY_BYTES = 2**26
LONGEST_WAIT = 120.0
_PASSING = (429, 502, 503, 504)

logging.getLogger("stamina").addHandler(logging.NullHandler())  # retries are reported as overhead


@dataclass(frozen=True)
class Message:
    body: bytes = b""
    headers: Mapping[str, str] = field(default_factory=dict)

    def json(self, length: int | None = None) -> Any:
        try:
            return json.loads(self.body[:length])
        except (ValueError, RecursionError):
            kind = "HTML" if self.body.lstrip()[:1] == b"<" else "something else"
            raise ModelError(f"The server answered with {kind}, not JSON. Check the URL.") from None


class Refusal(ModelError):
    """A request that got no usable reply. `status` is None if it got none at all."""

    def __init__(
        self, message: str, status: int | None, passing: bool, wait: float | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.passing, self.wait = status, passing, wait


class Connection:
    """It uses the bare transport, which knows no redirects, proxies or cookies and logs no URL."""

    def __init__(self, credentials: Credentials, settings: ServerSettings) -> None:
        self.credentials, self.settings = credentials, settings
        verify = ssl.create_default_context(cafile=settings.ca_file) if settings.ca_file else True
        limits = httpx2.Limits(max_connections=settings.in_flight)
        self._transport = httpx2.HTTPTransport(verify=verify, limits=limits)
        weakref.finalize(self, self._transport.close)
        # A window of a fifth of a second keeps the requests even.
        per_window = max(1, int(settings.rate / 5))
        self._limiter = Limiter(
            Rate(per_window, round(1000 * per_window / settings.rate)), buffer_ms=1
        )

    def request(
        self,
        path: str,
        message: Message | None = None,
        before_retry: Callable[[], None] = lambda: None,
    ) -> Message:
        """POST a message, or GET if there is none."""
        wait = self.settings.first_wait
        attempts = stamina.retry_context(
            _retry_after, attempts=self.settings.retries + 1, timeout=None,
            wait_initial=wait, wait_jitter=wait, wait_max=30,
        )  # fmt: skip
        for attempt in attempts:
            with attempt:
                if attempt.num > 1:
                    before_retry()
                return self._send(path, message)
        raise AssertionError("stamina raises the last error")

    def _send(self, path: str, message: Message | None) -> Message:
        credentials, timeout = self.credentials, self.settings.timeout
        self._limiter.try_acquire()
        try:
            request = httpx2.Request(
                "POST" if message else "GET",
                credentials.origin + path + (f"?{credentials.query}" if credentials.query else ""),
                headers={
                    "user-agent": "evo-attack",
                    **credentials.headers,
                    **(message.headers if message else {}),
                },
                content=message.body if message else None,
                extensions={"timeout": httpx2.Timeout(timeout, pool=None).as_dict()},
            )
            deadline, body = time.monotonic() + timeout, bytearray()
            with closing(self._transport.handle_request(request)) as response:
                for part in response.iter_raw():
                    body += part
                    if len(body) > MOST_REPLY_BYTES:
                        raise ModelError(
                            f"The server's reply is larger than {MOST_REPLY_BYTES >> 20} MB."
                        )
                    if time.monotonic() > deadline:
                        raise httpx2.ReadTimeout("the reply is too slow")
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            reason = credentials.scrubbed(f"{type(error).__name__}: {error}")[:300]
            passing = not isinstance(error, httpx2.InvalidURL) and not any(
                word in reason.lower() for word in ("ssl", "certificate")
            )
            raise Refusal(
                f"No answer from {credentials.origin} ({reason}).", None, passing
            ) from None
        reply, status = Message(bytes(body), response.headers), response.status_code
        if status == 200:
            return reply
        detail = (
            "a redirect, which is never followed" if 300 <= status < 400 else self._detail(reply)
        )
        raise Refusal(
            f"The server answered {status}: {detail}", status, status in _PASSING, _wait(reply)
        )

    def _detail(self, reply: Message) -> str:
        text = reply.body.decode(errors="replace")
        with suppress(ModelError, TypeError, StopIteration):
            record = reply.json()
            text = str(next(record[key] for key in ("error", "message", "detail") if key in record))
        return " ".join(self.credentials.scrubbed(text)[:300].split()) or "no message"


def _retry_after(error: BaseException) -> bool | float:
    if not (isinstance(error, Refusal) and error.passing):
        return False
    return error.wait is None or (error.wait <= LONGEST_WAIT and max(error.wait, 0.01))


def _wait(reply: Message) -> float | None:
    asked = reply.headers.get("retry-after", "")
    with suppress(ValueError):
        return float(asked)
    with suppress(ValueError, TypeError):
        return (parsedate_to_datetime(asked) - datetime.now(UTC)).total_seconds()
    return None
