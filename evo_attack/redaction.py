"""Keeping credentials out of messages, however they are spelt when they come back."""

import base64
import html
import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

MASK = "***"
LONGEST_TEXT = 4000
_PIECE, _END = 6, 4
"""The shortest run of a secret that is masked: from its middle, and from either end."""
_SCHEME = r"(?:\b[a-z][a-z0-9+]+://|\bhttps?:[/\\])"
_HOST = r"(?:\b(?:localhost|[\w-]+(?:\.[\w-]+)+)/|[\w\]]:\d+/)"
_WORD = r"""(?<![^\s'"=(/\\])[^\s'"=:/\\@]+"""
# A path such as icon@2x.png is left alone. Each keeps its first group, and masks the rest.
_USERS = (
    rf"({_SCHEME})\S*(?=@)",
    rf"(){_WORD}:(?![/\\])\S*(?=@)",
    rf"(){_WORD}(?=@[\w.\[\]:-]*?{_HOST})",
)
_QUERIES = (rf"""((?:{_SCHEME}|{_HOST})[^\s?]*\?)[^\s'"]+""", r"""(\?)[^\s'"]*=[^\s'"]*""")
_JSON_VALUE = re.compile(r'"((?:[^"\\]|\\.)*)"(\s*:)?')
_BACKSLASHED = re.compile(r"\\+(?:u([0-9a-f]{4})|x([0-9a-f]{2})|(?=[/'\"]))", re.IGNORECASE)


def looks_like_url(text: str) -> bool:
    """Also one that has lost its scheme. Ask only about text that names no file."""
    has_port = re.match(r"[\w.\[\]:-]+:\d+/", text)
    return bool(has_port or re.search(_SCHEME, text)) or without_url_credentials(text) != text


def without_url_credentials(text: str) -> str:
    """The text, less the user, password and query of anything in it that may be a URL."""
    for form in _USERS * ("@" in text) + _QUERIES * ("?" in text):
        text = re.sub(form, rf"\1{MASK}", text, flags=re.IGNORECASE)
    return text


def without_secret_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """A model's options as a run may save them. A request's body may hold a key."""
    shown = dict(options)
    if "proxy" in shown:
        shown["proxy"] = without_url_credentials(shown["proxy"])
    if not isinstance(shown.get("auth", ""), str):
        shown["auth"] = type(shown["auth"]).__name__
    if "body" in shown:
        shown["body"] = _JSON_VALUE.sub(
            lambda text: text[0] if text[2] or text[1].startswith("$") else f'"{MASK}"',
            shown["body"],
        )
    return shown


def texts_in_body(body: str) -> list[str]:
    """Its values, other than the image's place."""
    return [text for text, colon in _JSON_VALUE.findall(body) if not (colon or text[:1] == "$")]


class Secrets:
    """Finds known secrets in a server's text: escaped, in another case, in base 64, or in part."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._pieces: set[str] = set()
        for secret in (secret for secret in secrets if len(secret) > 2):
            for spelling in (_unescaped(secret), *_in_base64(secret)):
                plain = _folded(spelling)
                self._pieces |= {plain[:_END], plain[-_END:]} if len(plain) > 2 * _END else {plain}
                self._pieces |= {plain[at : at + _PIECE] for at in range(len(plain) - _PIECE + 1)}

    def masked(self, text: str) -> str:
        text = _unescaped(text[:LONGEST_TEXT])
        plain, hidden = _folded(text), set[int]()
        for length in set(map(len, self._pieces)):
            for at in range(len(plain)):
                if plain[at : at + length] in self._pieces:
                    hidden.update(range(at, at + length))
        return "".join(
            letter if at not in hidden else "" if at - 1 in hidden else MASK
            for at, letter in enumerate(text)
        )


def _unescaped(text: str) -> str:
    """Without JSON's, HTML's and URLs' escapes, which proxies nest within each other."""

    def letter(escape: re.Match[str]) -> str:
        code = escape[1] or escape[2]
        return chr(int(code, 16)) if code else ""

    for _ in range(4):
        text = unquote(html.unescape(_BACKSLASHED.sub(letter, text)))
    return text.replace("\0", "")


def _folded(text: str) -> str:
    """Of the same length. Forms decode + as a space."""
    return "".join(letter.lower()[0] for letter in text).replace("+", " ")


def _in_base64(secret: str) -> list[str]:
    """Within a longer encoded text a secret starts at one of three offsets."""
    data = secret.encode()
    parts = (data[skip:][: (len(data) - skip) // 3 * 3] for skip in range(3))
    return [base64.b64encode(part).decode() for part in parts if len(part) >= _PIECE]
