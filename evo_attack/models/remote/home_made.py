"""Servers that follow no standard: a file as the body, as an upload, or within JSON."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import httpx2
import numpy as np

from evo_attack.errors import InputError
from evo_attack.models.remote.connection import Connection, Message, NotJson, Refusal
from evo_attack.models.remote.openapi import declared_request, missing_field
from evo_attack.models.remote.protocols import Protocol, json_message

IMAGE, IMAGES, DATA_URL = PLACES = "$image", "$images", "$data_url"
_USUAL_FIELDS = {"upload": ("file", "image"), "image": ("",), "json": ("image",)}


class Form(NamedTuple):
    """`kind` is a protocol's name, and `place` is what the `field` of a JSON request holds."""

    kind: str
    field: str
    place: str = IMAGE


class HomeMade(Protocol):
    """It takes the form that the options or the server's OpenAPI page give.

    Whatever they leave open is found by trying the usual forms, until the server accepts one.
    """

    advice = "protocol, input_name, send and body"

    def __init__(self, connection: Connection, kind: str | None) -> None:
        super().__init__(connection)
        settings = connection.settings
        self.path, self._body = connection.credentials.path or "/", _template(settings.body)
        self._sends_arrays, field = settings.send == "array", settings.input_name
        kind = kind or ("json" if self._sends_arrays or _places_in(self._body) else None)
        if self._sends_arrays and kind != "json":
            raise InputError(f"send='array' goes with the protocol json, not {kind}.")
        if kind == "json" and self._body is not None:
            if len(places := _places_in(self._body)) != 1:
                raise InputError(f"body needs exactly one of {', '.join(PLACES)} as a value.")
            self._forms = [Form(kind, "", places[0])]
        else:
            if kind != "image" and (found := declared_request(connection, self.path, kind, field)):
                self.path, kind, field = found.path, found.kind, found.field
                self._sends_arrays |= found.is_array and settings.send is None
            self._forms = [
                Form(own, name, place)
                for own in ([kind] if kind else _USUAL_FIELDS)
                for name in (_USUAL_FIELDS[own] if field is None or own == "image" else [field])
                for place in self._places(own)
            ]
        self._tried = {self._forms[0]}

    def _places(self, kind: str) -> tuple[str, ...]:
        if kind != "json":
            return (IMAGE,)
        return (IMAGES, IMAGE) if self._sends_arrays else (IMAGE, DATA_URL, IMAGES)

    @property
    def sends_files(self) -> bool:
        return not self._sends_arrays

    @property
    def most_per_call(self) -> int | None:  # type: ignore[override]
        return None if self._forms[0].place == IMAGES else 1

    def encode(self, batch: np.ndarray) -> Message:
        form, suffix = self._forms[0], "jpeg" if self.jpeg else "png"
        media_type = f"image/{suffix}"
        if form.kind == "image":
            return Message(self.file(batch[0]), {"content-type": media_type})
        if form.kind == "upload":
            file = (f"image.{suffix.replace('jpeg', 'jpg')}", self.file(batch[0]), media_type)
            request = httpx2.Request("POST", "/", data=self._body, files={form.field: file})
            return Message(request.read(), {"content-type": request.headers["content-type"]})
        images = batch.tolist() if self._sends_arrays else list(map(self.file_as_text, batch))
        value: Any = images if form.place == IMAGES else images[0]
        if form.place == DATA_URL:
            value = f"data:{media_type};base64,{value}"
        if _places_in(self._body):
            return json_message(_mapped(self._body, lambda own: value if own in PLACES else own))
        return json_message({form.field: value} | (self._body or {}) if form.field else value)

    def decode(self, reply: Message) -> Any:
        try:
            return super().decode(reply)
        except NotJson:
            name = reply.body.decode(errors="replace").strip()
            # Flask calls any text HTML, so the reply's type says nothing.
            if not (name.isprintable() and 0 < len(name) < 200 and name[0] not in "<{["):
                raise
            return super().decode(json_message(name))

    def try_another_form(self, refusal: Refusal) -> str | None:
        form, later = self._forms[0], self._forms[1:]
        if not self.connection.settings.input_name and form.field:
            with suppress(NotJson):
                if refusal.reply and (wanted := missing_field(refusal.reply.json())):
                    later = [Form(form.kind, wanted, p) for p in self._places(form.kind)] + later
        if len(self._tried) > 12 or not (later := [own for own in later if own not in self._tried]):
            return None
        self._forms = later
        self._tried.add(later[0])
        return "form of request refused"


def _template(body: Any) -> Any:
    try:
        template = None if body is None else json.loads(body)
    except ValueError, TypeError, RecursionError:
        template = 0
    if not (template is None or isinstance(template, dict) or _places_in(template)):
        raise InputError(f'body must be JSON, such as {{"image": "{IMAGE}"}}.')
    return template


def _mapped(node: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(node, dict):
        return {key: _mapped(value, function) for key, value in node.items()}
    return [_mapped(item, function) for item in node] if isinstance(node, list) else function(node)


def _places_in(template: Any) -> list[str]:
    values: list[Any] = []
    _mapped(template, values.append)
    return [value for value in values if value in PLACES]
