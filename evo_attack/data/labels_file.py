"""A table that gives each image file its label, as people and spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from evo_attack.classes import Classes
from evo_attack.errors import InputError, listed

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
MAX_BYTES = 2**28
# Each in order of preference.
_FILE_HEADINGS = (
    "filename", "file", "filepath", "path", "imagepath", "imagefile", "imagename", "image", "img",
    "imageid", "name", "id",
)  # fmt: skip
_LABEL_HEADINGS = (
    "label", "labels", "truelabel", "labelid", "classid", "classindex", "class", "classname",
    "category", "target", "y",
)  # fmt: skip

Row = tuple[int, list[str]]
"""A line number, and its cells."""


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


class _FileFinder:
    """Finds an image by its path, or failing that in any letter case, by name or by stem."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact = {_key(name): name for name in names}
        self._loose: list[dict[str, list[str]]] = [defaultdict(list) for _ in range(3)]
        for key, name in self._exact.items():
            path = PurePosixPath(key.casefold())
            for table, form in zip(self._loose, (str(path), path.name, path.stem), strict=True):
                table[form].append(name)

    def matches(self, written: str) -> list[str]:
        key = _key(written)
        if key in self._exact:
            return [self._exact[key]]
        # A path may start above the folder, or on another machine.
        parts = key.casefold().split("/")
        tails = [(self._loose[0], "/".join(parts[start:])) for start in range(len(parts))]
        bare = [(table, key.casefold()) for table in self._loose[1:]]
        return next((table[form] for table, form in tails + bare if form in table), [])


def read_labels_file(path: Path, names: Sequence[str], classes: Classes) -> dict[str, int]:
    """The class of each of `names` that the file mentions, in the file's order."""
    finder = _FileFinder(names)
    rows, file_column, label_column = _find_table(path, finder)
    files, written, missing = [], [], []
    for line, cells in rows:
        file, label = (cells[i] if i < len(cells) else "" for i in (file_column, label_column))
        matches = finder.matches(file)
        if len(matches) > 1:
            raise InputError(f"{path}, line {line}: {file!r} could be {listed(matches)}.")
        if not matches:
            missing.append(f"{file!r} (line {line})")
        elif not label:
            raise InputError(f"{path}, line {line}: {file!r} has no label.")
        files += matches
        written.append(label)
    if missing or not files:
        raise InputError(f"{path} names images that are not there: {listed(missing) or 'no rows'}.")
    labels: dict[str, int] = {}
    for file, index in zip(files, classes.indices(written, str(path)), strict=True):
        if labels.setdefault(file, index) != index:
            raise InputError(f"{path} gives {file!r} two labels: {labels[file]} and {index}.")
    return labels


def _find_table(path: Path, finder: _FileFinder) -> tuple[list[Row], int, int]:
    """The data rows, the column of files and the column of labels."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"it is larger than {MAX_BYTES >> 20} MB")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8. Save it as 'CSV UTF-8'.") from error
    except (OSError, InputError) as error:
        raise InputError(f"Cannot read the labels file {path}: {error}") from error
    for delimiter in ",;\t| ":
        rows = _rows(text, delimiter)
        for start, (_, cells) in enumerate(rows[:50]):
            headings = [re.sub("[^a-z]", "", cell.casefold()) for cell in cells]
            columns = [
                next((headings.index(heading) for heading in known if heading in headings), None)
                for known in (_FILE_HEADINGS, _LABEL_HEADINGS)
            ]
            below = rows[start + 1][1] if start + 1 < len(rows) else []
            # A title such as "Image labels" looks like headings if it is split at its space.
            if columns[0] is not None and columns[1] is not None and len(below) > 1:
                return [row for row in rows[start + 1 :] if row[1] != cells], columns[0], columns[1]
            filled = [column for column, cell in enumerate(cells) if cell]
            files = [
                column
                for column in filled
                if "." in cells[column] and finder.matches(cells[column])
            ]
            if len(filled) == 2 and len(files) == 1:
                _refuse_skipped_files(path, rows[:start], files[0], cells[files[0]])
                return rows[start:], files[0], sum(filled) - files[0]
    raise InputError(f"{path} needs the columns `filename` and `label`, with a row per image.")


def _refuse_skipped_files(path: Path, titles: list[Row], column: int, example: str) -> None:
    suffix = PurePosixPath(example).suffix.casefold()
    for line, cells in titles:
        if column < len(cells) and cells[column].casefold().endswith(suffix):
            raise InputError(f"{path}, line {line}: the image {cells[column]!r} is not there.")


def _rows(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error:
        return []
    return [row for row in rows if any(row[1])]
