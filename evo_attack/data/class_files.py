"""Class names from a file, as training scripts, model hubs and spreadsheets save them."""

import csv
import io
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evo_attack.errors import InputError

MAX_BYTES = 2**26
_HEADING = re.compile(r"((class|label|category)(es|s)?)?[ _]?(names?)?|index|id", re.IGNORECASE)
_NUMBER = re.compile(r"[0-9]{1,9}(\.0*)?")
_AFTER_A_NUMBER = re.compile(r"(?<=[0-9])(?:\s*[:,;]\s*|\s+)")


def read_class_names(path: Path) -> list[str]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MB")
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise ValueError("it is in another encoding")
        is_json = path.suffix.lower() == ".json"
        names = _from_json(json.loads(text)) if is_json else _from_lines(text, path)
    except InputError:
        raise
    except (OSError, ValueError, csv.Error, RecursionError) as error:
        raise InputError(f"Cannot read class names from {path} as UTF-8: {error}") from error
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{path} must hold a list of class names, or their numbers from 0 up.")
    names = [name.strip() for name in names]
    if "" in names or len(names) < 2:
        raise InputError(f"{path} must hold one name per class, with no empty line between them.")
    if not is_json and any(map(_HEADING.fullmatch, names[0].split(", "))):
        raise InputError(
            f"{path} begins with {names[0]!r}, which may be a heading or a class. Remove a "
            "heading, or else save the names as a JSON list."
        )
    return names


def in_order(table: Mapping[Any, Any]) -> list[Any]:
    """The names of a mapping from numbers to names, or from names to numbers. None in any gap."""
    if all(type(value) is int for value in table.values()):
        table = {number: name for name, number in table.items()}
    by_text = {str(number): name for number, name in table.items()}
    return [by_text.get(str(number)) for number in range(len(by_text))]


def _from_json(content: Any) -> Any:
    """A list, Hugging Face's config.json, TorchServe's index_to_name.json, or a class_to_idx."""
    if not isinstance(content, dict):
        return content
    table = content.get("id2label", content.get("label_names", content))
    names = in_order(table) if isinstance(table, dict) else table
    if not isinstance(names, list):
        return None
    return [name[-1] if isinstance(name, list) and name else name for name in names]


def _from_lines(text: str, path: Path) -> list[Any]:
    lines = [line.strip() for line in text.strip().split("\n")]
    if path.suffix.lower() in (".csv", ".tsv"):
        tables = [list(csv.reader(io.StringIO(text.strip()), delimiter=own)) for own in ",;\t|"]
        lines = [", ".join(filter(None, row)) for row in tables[0]]
    else:
        tables = [[_AFTER_A_NUMBER.split(line, maxsplit=1) for line in lines]]
    for table in tables:
        rows = [[cell.strip() for cell in row] for row in table if "".join(row).strip()]
        if names := _numbered(rows, path):
            return names
    return lines


def _numbered(rows: list[list[str]], path: Path) -> list[str] | None:
    """From rows with a column that counts from 0. Other names may begin with a number too."""
    for column in range(max(map(len, rows), default=0)):
        counted = [row for row in rows if _NUMBER.fullmatch("".join(row[column : column + 1]))]
        body = {int(float(row[column])): row for row in counted}
        if len(counted) < 2 or sorted(body) != list(range(len(counted))):
            continue
        titles = rows[: rows.index(counted[0])]
        headings = dict(enumerate(titles[-1] if titles else ()))
        filled = {at for row in counted for at, cell in enumerate(row) if cell} - {column}
        if not filled:  # the classes are called by their numbers
            return None
        if len(filled) > 1:
            filled = {at for at in filled if _HEADING.fullmatch(headings.get(at) or "?")}
        if len(filled) != 1 or len(titles) + len(counted) < len(rows):
            raise InputError(
                f"{path} numbers its classes, so each row needs a number and a name. Among several "
                "columns, call that of the names `name`."
            )
        at = filled.pop()
        return ["".join(body[number][at : at + 1]) for number in range(len(body))]
    return None
