"""A server's address, and the secrets that go with it and nowhere else."""

import base64
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from evo_attack.errors import InputError
from evo_attack.redaction import LONGEST_TEXT, Secrets, texts_in_body
from evo_attack.settings import ServerSettings

_SCHEMES = ("http", "https", "grpc", "grpcs")
_LONGEST, _LEAST_KEY = 400, 6
_HEADER = re.compile(r"([\w-]+)\s*:\s*([ -~]+)", re.ASCII)
_SCHEME = re.compile("^(basic|bearer|token) +", re.IGNORECASE)


class Credentials:
    """A URL, split into what may be shown and what may not.

    Attributes:
        origin: With `path`, all of the URL that may be shown.
        query: Sent with every request, and as secret as the headers.
    """

    def __init__(self, url: str, settings: ServerSettings) -> None:
        try:
            parts = urlsplit(url.strip())
            usable = parts.scheme in _SCHEMES and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        # An unescaped / or ? in a password would put the rest of it in what is shown.
        if (
            not usable
            or "@" in parts.path + parts.fragment
            or ("@" in parts.query and not parts.path)
        ):
            raise InputError(
                "A model's URL is http(s)://HOST[:PORT]/PATH or grpc(s)://HOST:PORT/MODEL, with "
                "any special characters in a password percent-encoded."
            )
        self.origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        self.path, self.query, self._settings = parts.path, parts.query, settings
        self._known: list[str] = []
        self._basic: dict[str, str] = {}
        secrets = [value or name for name, value in parse_qsl(parts.query, keep_blank_values=True)]
        if parts.username:
            secrets += [unquote(parts.username), unquote(parts.password or "")]
            encoded = base64.b64encode(":".join(secrets[-2:]).encode()).decode()
            self._basic["authorization"] = f"Basic {encoded}"
        if settings.proxy and (user := re.search("//(.*)@", settings.proxy)):
            secrets += [user[1], *user[1].split(":", 1)]
        secrets += [text for text in texts_in_body(str(settings.body)) if len(text) >= _LEAST_KEY]
        self._own = secrets
        self._read_headers()

    def read_again(self) -> dict[str, str]:
        """The headers, with whatever their files hold now: a token may have been renewed."""
        with suppress(InputError):  # a file that is being written
            self._read_headers()
        return self.headers

    def keep_secret(self, texts: Iterable[str]) -> None:
        """Beside the lasting ones, the latest few: a signature is new for every request."""
        texts = [_SCHEME.sub("", text) for text in texts]
        self._known = [*dict.fromkeys([*texts, *self._known])][:64]

    def scrubbed(self, text: str) -> str:
        """Servers echo requests in their messages."""
        headers = [_SCHEME.sub("", value) for value in self.headers.values()]
        return Secrets([*self._own, *headers, *self._known]).masked(text)

    def shortened(self, text: str) -> str:
        """Scrubbed, and with both its ends kept: some servers give the reason after an echo."""
        start = " ".join(self.scrubbed(text).split())
        if len(start) <= _LONGEST and len(text) <= LONGEST_TEXT:
            return start
        end = " ".join(self.scrubbed(text[-LONGEST_TEXT:]).split())
        return f"{start[: _LONGEST // 2]} ... {end[-_LONGEST // 2 :]}"

    def _read_headers(self) -> None:
        settings, headers = self._settings, dict(self._basic)
        if token := _token(settings):
            headers |= _header(f"Authorization: Bearer {token}", "The token")
        if settings.headers_file:
            for number, line in enumerate(_read(settings.headers_file).splitlines(), 1):
                if line.strip() and not line.lstrip().startswith("#"):
                    headers |= _header(line, f"Line {number} of {settings.headers_file}")
        self.keep_secret(headers.values())
        self.headers = headers


def _header(line: str, origin: str) -> dict[str, str]:
    if not (header := _HEADER.fullmatch(line.strip())):
        raise InputError(f"{origin} cannot be sent as a header: `Name: value`, in plain ASCII.")
    return {header[1].lower(): header[2]}


def _token(settings: ServerSettings) -> str | None:
    if not (settings.token_env or settings.token_file):
        return None
    token = (
        _read(settings.token_file)
        if settings.token_file
        else os.environ.get(str(settings.token_env), "")
    )
    if not token.strip():
        # The setting is not repeated: it may be the token itself, given by mistake.
        raise InputError(
            "There is no token in the variable that token_env names, or in token_file."
        )
    return token.strip().removeprefix("Bearer ")


def _read(path: str | Path) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", "it is not UTF-8")
        raise InputError(f"Cannot read token_file or headers_file: {reason}.") from None
