"""A table that gives each image file its label, as people and spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from evo_attack.data.classes import Classes
from evo_attack.errors import InputError, listed

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
MAX_BYTES = 2**28
# In order of preference.
_FILE_HEADINGS = (
    "filename", "file", "filepath", "path", "imagepath", "imagefile", "imagename", "image", "img",
    "imageid", "name", "id",
)  # fmt: skip
# The first group that a table has counts. A `target` beside a label is usually an attack's.
_LABEL_HEADINGS = (
    {
        "label", "labels", "truelabel", "labelid", "groundtruth", "gt", "truth", "actual",
        "trueclass", "ytrue",
    },
    {"classid", "classindex", "class", "classname", "labelname", "category", "species"},
    {"target", "y"},
)  # fmt: skip

Row = tuple[int, list[str]]
"""A line number, and its cells."""


class NoLabelColumn(InputError):
    """A table that may be about something other than labels."""


class _Table(NamedTuple):
    rows: list[Row]
    file_column: int
    label_columns: list[int]
    headings: list[str]

    def cells(self, column: int) -> list[str]:
        return [cells[column] if column < len(cells) else "" for _, cells in self.rows]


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


def read_labels_file(
    path: Path, names: Sequence[str], classes: Classes, meant: bool = True
) -> dict[str, int]:
    """The class of each of `names` that the file mentions, in the file's order.

    A file that was merely found, and not named or `meant` for this, must say that it has labels.
    """
    finder = _FileFinder(names)
    table = _find_table(path, finder)
    written = table.cells(_label_column(path, table, classes, meant))
    files, missing = [], []
    for (line, _), file, label in zip(
        table.rows, table.cells(table.file_column), written, strict=True
    ):
        matches = finder.matches(file)
        if len(matches) > 1:
            raise InputError(f"{path}, line {line}: {file!r} could be {listed(matches)}.")
        if not matches:
            missing.append(f"{file!r} (line {line})")
        elif not label:
            raise InputError(f"{path}, line {line}: {file!r} has no label.")
        files += matches
    if missing or not files:
        raise InputError(f"{path} names images that are not there: {listed(missing) or 'no rows'}.")
    labels: dict[str, int] = {}
    for file, index in zip(files, classes.indices(written, str(path)), strict=True):
        if labels.setdefault(file, index) != index:
            raise InputError(f"{path} gives {file!r} two labels: {labels[file]} and {index}.")
    return labels


def _label_column(path: Path, table: _Table, classes: Classes, meant: bool) -> int:
    """The one column that can hold the labels, or any of several that agree."""
    filled = [column for column, heading in enumerate(table.headings) if heading]
    others = [column for column in filled if column != table.file_column]
    named = [column for column in others if all(map(classes.has_word, table.cells(column)))]
    columns = table.label_columns
    if not columns or _heading(table.headings[columns[0]]) not in _LABEL_HEADINGS[0]:
        columns = columns + named
    if not columns and len(others) == 1 and meant:
        return others[0]
    if not columns:
        raise NoLabelColumn(
            f"{path} needs the columns `filename` and `label`. Its others are "
            f"{listed([table.headings[column] for column in others])}: if one of them holds the "
            "labels, rename it to `label`."
        )
    if len(set(columns)) == 1:
        return columns[0]
    readings = {
        column: tuple(classes.indices(table.cells(column), str(path)))
        for column in columns
        if any(map(classes.knows, table.cells(column)))  # a category may be no class of this model
    }
    if len(set(readings.values())) > 1:
        raise InputError(
            f"{path} has columns that give different labels: "
            f"{listed([table.headings[column] for column in readings])}. Call the right one, and "
            "no other, `label`."
        )
    return next(iter(readings), columns[0])


def _heading(cell: str) -> str:
    return re.sub("[^a-z]", "", cell.casefold())


def _label_columns(headings: list[str]) -> list[int]:
    coordinates = {"y"} if "x" in headings else set()
    groups = (
        [column for column, heading in enumerate(headings) if heading in known - coordinates]
        for known in _LABEL_HEADINGS
    )
    return next((group for group in groups if group), [])


def _find_table(path: Path, finder: _FileFinder) -> _Table:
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
            headings = list(map(_heading, cells))
            file_column = next((headings.index(h) for h in _FILE_HEADINGS if h in headings), None)
            label_columns = _label_columns(headings)
            below = rows[start + 1][1] if start + 1 < len(rows) else []
            # A title such as "Image labels" looks like headings if it is split at its space.
            if file_column is not None and len(below) > max(file_column, 1):
                table = _Table(
                    [row for row in rows[start + 1 :] if row[1] != cells],
                    file_column, label_columns, cells,
                )  # fmt: skip
                if label_columns or finder.matches(below[file_column]):
                    return table
            filled = [column for column, cell in enumerate(cells) if cell]
            files = [
                column
                for column in filled
                if "." in cells[column] and finder.matches(cells[column])
            ]
            if len(filled) == 2 and len(files) == 1:
                _refuse_skipped_files(path, rows[:start], files[0], cells[files[0]])
                return _Table(rows[start:], files[0], [sum(filled) - files[0]], [""] * len(cells))
    raise NoLabelColumn(f"{path} needs the columns `filename` and `label`, with a row per image.")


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
