"""A server's address, and the secrets that go with it and nowhere else."""

import base64
import os
import re
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from evo_attack.errors import InputError
from evo_attack.redaction import Secrets
from evo_attack.settings import ServerSettings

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
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        # An unescaped / or ? in a password would put the rest of it in what is shown.
        if (
            not usable
            or "@" in parts.path + parts.fragment
            or ("@" in parts.query and not parts.path)
        ):
            raise InputError(
                "A model's URL is http(s)://HOST[:PORT]/PATH, with any special characters in a "
                "password percent-encoded."
            )
        self.origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        self.path, self.query = parts.path.rstrip("/"), parts.query
        self.headers: dict[str, str] = {}
        secrets = [value or name for name, value in parse_qsl(parts.query, keep_blank_values=True)]
        if parts.username:
            secrets += [unquote(parts.username), unquote(parts.password or "")]
            encoded = base64.b64encode(":".join(secrets[-2:]).encode()).decode()
            self.headers["authorization"] = f"Basic {encoded}"
        if token := _token(settings):
            self._add(f"Authorization: Bearer {token}", "The token")
        if settings.headers_file:
            for number, line in enumerate(_read(settings.headers_file).splitlines(), 1):
                if line.strip() and not line.lstrip().startswith("#"):
                    self._add(line, f"Line {number} of {settings.headers_file}")
        secrets += [_SCHEME.sub("", value) for value in self.headers.values()]
        self._secrets = Secrets(secrets)

    def scrubbed(self, text: str) -> str:
        """Servers echo requests in their messages."""
        return self._secrets.masked(text)

    def _add(self, line: str, origin: str) -> None:
        if not (header := _HEADER.fullmatch(line.strip())):
            raise InputError(f"{origin} cannot be sent as a header: `Name: value`, in plain ASCII.")
        self.headers[header[1].lower()] = header[2]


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
