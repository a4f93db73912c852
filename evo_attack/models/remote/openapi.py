"""What a server's OpenAPI page and validation errors say about its requests."""

from contextlib import suppress
from typing import Any, NamedTuple

from evo_attack.errors import ModelError
from evo_attack.models.remote.connection import Connection, NotJson

PAGES = ("/openapi.json", "/docs.json")
"""Where FastAPI and BentoML put it."""


class Declared(NamedTuple):
    """`kind` is a protocol's name. An empty `field` is the whole body."""

    path: str
    kind: str
    field: str
    is_array: bool = False


def declared_request(
    connection: Connection, path: str, kind: str | None, field: str | None
) -> Declared | None:
    """None if there is no such page, or it leaves the image's place open."""
    for page in PAGES:
        with suppress(ModelError, NotJson, LookupError, TypeError, AttributeError, RecursionError):
            return _read(connection.send(page, None).json(), path, kind, field)
    return None


def _read(page: dict[str, Any], path: str, kind: str | None, field: str | None) -> Declared | None:
    def resolved(schema: dict[str, Any]) -> dict[str, Any]:
        if "$ref" in schema:
            return resolved(page["components"]["schemas"][schema["$ref"].rpartition("/")[2]])
        choices = schema.get("anyOf") or schema.get("allOf")
        return resolved(choices[0]) if choices else schema

    def is_file(schema: dict[str, Any]) -> bool:
        own = resolved(schema.get("items", schema))
        return own.get("format") in ("binary", "image") or "contentMediaType" in own

    # A slash too many or too few would be answered with a redirect.
    path = min(
        {path, f"{path}/", path.rstrip("/")} & page["paths"].keys() or {path}, key=path.__ne__
    )
    for media_type, content in page["paths"][path]["post"]["requestBody"]["content"].items():
        schema = resolved(content.get("schema", {}))
        fields = {name: resolved(own) for name, own in schema.get("properties", {}).items()}
        if media_type == "multipart/form-data" and kind in (None, "upload"):
            names = [name for name, own in fields.items() if is_file(own)]
            if field or len(names) == 1:
                return Declared(path, "upload", field or names[0])
        elif media_type == "application/json" and kind in (None, "json"):
            names = [field] if field else schema.get("required") or list(fields)
            own = fields.get(names[0], {}) if len(names) == 1 else schema
            if own.get("type") in ("string", "array"):
                items = resolved(own.get("items", {}))
                is_array = own["type"] == "array" and items.get("type") != "string"
                return Declared(path, "json", names[0] if names else "", is_array)
        elif media_type.startswith(("image/", "application/octet-stream")) and kind is None:
            return Declared(path, "image", "")
    return None


def missing_field(reply: Any) -> str | None:
    """The one field that a FastAPI error says is missing from the body."""
    with suppress(LookupError, TypeError, ValueError):
        (fault,) = (own for own in reply["detail"] if "missing" in own["type"])
        where, name = fault["loc"]
        return name if where == "body" and isinstance(name, str) else None
    return None
