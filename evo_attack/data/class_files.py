"""Class names from a file, as training scripts, model hubs and spreadsheets save them."""

import csv
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evo_attack.errors import InputError

MAX_BYTES = 2**26
_HEADING = re.compile(r"((class|label|category)(es|s)?)?[ _]?(names?)?", re.IGNORECASE)
_NUMBERED = re.compile(r"([0-9]{1,9})(?:\s*[:,;]\s*|\s+)(\S.*)")


def read_class_names(path: Path) -> list[str]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MB")
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise ValueError("it is in another encoding")
        is_json = path.suffix.lower() == ".json"
        names = _from_json(json.loads(text)) if is_json else _from_lines(text, path)
    except (OSError, ValueError, csv.Error, RecursionError) as error:
        raise InputError(f"Cannot read class names from {path} as UTF-8: {error}") from error
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{path} must hold a list of class names, or their numbers from 0 up.")
    names = [name.strip() for name in names]
    if "" in names or len(names) < 2:
        raise InputError(f"{path} must hold one name per class, with no empty line between them.")
    if not is_json and _HEADING.fullmatch(names[0]):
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
        delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
        rows = ([cell for cell in row if cell] for row in csv.reader(lines, delimiter=delimiter))
        lines = [", ".join(row) for row in rows]
    numbered = [found for line in lines if (found := _NUMBERED.fullmatch(line))]
    table = {int(found[1]): found[2] for found in numbered}
    # Names may begin with a number too, as speed limits do, but do not then count from 0.
    if len(table) > 1 and sorted(table) == list(range(len(numbered))):
        headed = len(lines) == len(numbered) + 1 and not _NUMBERED.fullmatch(lines[0])
        return in_order(table) if headed or len(lines) == len(numbered) else [""]
    return lines
