"""A connection by HTTP, which goes nowhere but to its own host or the proxy that it is given."""

import ssl
import time
import weakref
from contextlib import closing, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2

from evo_attack.errors import InputError, ModelError, described
from evo_attack.models.importing import imported, is_factory
from evo_attack.models.remote import connection
from evo_attack.models.remote.connection import PASSING, Connection, Message, NotJson, Refusal
from evo_attack.models.remote.credentials import Credentials
from evo_attack.settings import ServerSettings

_DROPPED = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)


class HttpConnection(Connection):
    """It uses the bare transport, which knows no redirects or cookies and logs no URL."""

    def __init__(self, credentials: Credentials, settings: ServerSettings) -> None:
        super().__init__(credentials, settings)
        verify = ssl.create_default_context(cafile=settings.ca_file) if settings.ca_file else True
        limits = httpx2.Limits(max_connections=settings.in_flight)
        try:
            self._transport = httpx2.HTTPTransport(verify, limits=limits, proxy=settings.proxy)
        except ValueError, httpx2.InvalidURL:
            raise InputError("proxy is a URL such as http://proxy.example.com:3128.") from None
        weakref.finalize(self, self._transport.close)
        self._auth = _auth(settings.auth)

    def send(self, path: str, message: Message | None) -> Message:
        credentials = self.credentials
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
            )
            response = self._signed(request) if self._auth else self._response(request)
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            reason = credentials.shortened(f"{type(error).__name__}: {error}")
            raise Refusal(
                f"No answer from {credentials.origin} ({reason}).", None, _may_pass(error)
            ) from None
        reply, status = Message(response.content, response.headers), response.status_code
        if status in (200, 201):
            return reply
        detail = self._detail(reply)
        if 300 <= status < 400:
            place = credentials.shortened(reply.headers.get("location", "").partition("?")[0])
            detail = f"a redirect to {place}, which is never followed"
        raise Refusal(
            f"The server answered {status}: {detail}",
            status,
            status in PASSING,
            _wait(reply),
            reply,
        )

    def _signed(self, request: httpx2.Request) -> httpx2.Response:
        """The hook may send requests of its own, as for a token."""
        assert self._auth is not None
        usual = set(request.headers.values())
        try:
            with closing(self._auth.sync_auth_flow(request)) as flow, suppress(StopIteration):
                request = next(flow)
                while True:
                    self.credentials.keep_secret(set(request.headers.values()) - usual)
                    request = flow.send(response := self._response(request))
        except httpx2.HTTPError, ModelError:
            raise
        except Exception as error:
            reason = self.credentials.shortened(described(error))
            raise ModelError(f"The auth hook failed ({reason}).") from None
        return response

    def _response(self, request: httpx2.Request) -> httpx2.Response:
        """Read and unpacked, within the limits of time and size."""
        timeout, most = self.settings.timeout, connection.MOST_REPLY_BYTES
        request.extensions["timeout"] = httpx2.Timeout(timeout, pool=None).as_dict()
        deadline, body = time.monotonic() + timeout, bytearray()
        with closing(self._transport.handle_request(request)) as response:
            for part in response.iter_bytes():
                body += part
                if len(body) > most:
                    raise ModelError(f"The server's reply is larger than {most >> 20} MB.")
                if time.monotonic() > deadline:
                    raise httpx2.ReadTimeout("the reply is too slow")
        response.headers.pop("content-encoding", None)
        return httpx2.Response(
            response.status_code, headers=response.headers, content=bytes(body), request=request
        )

    def _detail(self, reply: Message) -> str:
        text = reply.body.decode(errors="replace")
        with suppress(NotJson, TypeError, StopIteration):
            record = reply.json()
            text = str(next(record[key] for key in ("error", "message", "detail") if key in record))
        return self.credentials.shortened(text) or "no message"


def _auth(given: Any) -> httpx2.Auth | None:
    if isinstance(given, str) and ":" in given:
        try:
            with imported(*given.rsplit(":", 1)) as found:
                given = found() if is_factory(found) else found
        except Exception:
            # The setting is not repeated: it may be a user and password, given by mistake.
            raise InputError("auth names nothing that can be imported and built.") from None
    if not isinstance(given, httpx2.Auth | None):
        raise InputError("auth must be an httpx2.Auth, or file.py:name for one.")
    return given


def _may_pass(error: BaseException | None) -> bool:
    """A handshake that was cut off may succeed next time. One that was refused will not."""
    if isinstance(error, ssl.SSLError):
        return isinstance(error, _DROPPED)
    if isinstance(error, httpx2.InvalidURL | httpx2.DecodingError | httpx2.ProxyError):
        return False
    return error is None or _may_pass(error.__cause__ or error.__context__)


def _wait(reply: Message) -> float | None:
    asked = reply.headers.get("retry-after", "")
    with suppress(ValueError):
        return float(asked)
    with suppress(ValueError, TypeError):
        date = parsedate_to_datetime(asked)  # which has no zone in the asctime form
        return (date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return None
