"""What all results share: a summary, a plot, a table, notes with codes, and a notebook display."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from html import escape
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor

from evo_attack.data.classes import NONE

if TYPE_CHECKING:
    from matplotlib.figure import Figure


Table = dict[str, list[Any]]


class Note(str):
    """A sentence about a run. Its wording may change between releases, and its `code` will not."""

    code: str

    def __new__(cls, text: str, code: str = "") -> Self:
        note = super().__new__(cls, text)
        note.code = code
        return note


def summarised(notes: Sequence[Note], key: str = "note") -> dict[str, list[str]]:
    return {f"{key}s": list(map(str, notes)), f"{key}_codes": [note.code for note in notes]}


def notes_of(summary: Mapping[str, Any], key: str = "note") -> list[Note]:
    """The reverse of `summarised`. Older folders have no codes."""
    codes = summary.get(f"{key}_codes", [])
    return [Note(*pair) for pair in zip_longest(summary[f"{key}s"], codes, fillvalue="")]


def as_table(rows: Sequence[Mapping[str, Any]]) -> Table:
    return {name: [row[name] for row in rows] for name in rows[0]}


def rows_of(table: Table) -> list[dict[str, Any]]:
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]


def known(values: Tensor) -> list[Any]:
    """A column with None for NaN, or for the -1 that stands for no class or count."""
    missing = values.isnan() if values.is_floating_point() else values == NONE
    return [
        None if gap else value for value, gap in zip(values.tolist(), missing.tolist(), strict=True)
    ]


class BaseResult(ABC):
    """What every result offers. A notebook shows its summary."""

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""

    @abstractmethod
    def plot(self) -> Figure:
        """The result's main figure."""

    @abstractmethod
    def table(self) -> Table:
        """A list of plain values for each column, which pandas and polars take as it is."""

    def _repr_html_(self) -> str:
        return _html(self.summary())


def _html(value: Any) -> str:
    if isinstance(value, dict):
        rows = (
            f"<tr><th>{_heading(key)}</th><td>{_html(part)}</td></tr>"
            for key, part in value.items()
        )
        return f"<table>{''.join(rows)}</table>"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        head = "".join(f"<th>{_heading(key)}</th>" for key in value[0])
        cells = ("".join(f"<td>{_html(part)}</td>" for part in row.values()) for row in value)
        return f"<table><tr>{head}</tr><tr>{'</tr><tr>'.join(cells)}</tr></table>"
    if isinstance(value, list):
        return ", ".join(map(_html, value))
    return (
        f"{value:.6g}" if isinstance(value, float) else escape("" if value is None else str(value))
    )


def _heading(key: str) -> str:
    return escape(key.replace("_", " "))
