"""How every kind of result shows itself."""

from abc import ABC, abstractmethod
from html import escape
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class BaseResult(ABC):
    """What every result offers."""

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""

    @abstractmethod
    def plot(self) -> "Figure":
        """The result's main figure."""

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
