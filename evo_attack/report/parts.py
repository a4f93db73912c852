"""What a report is made of. All text is plain; the template escapes it."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from evo_attack.results.plots import Plot

LONGEST_SIDE = 512


@dataclass(frozen=True)
class Picture:
    """`name` is on the button that enlarges it."""

    source: str
    caption: str
    name: str = ""

    @classmethod
    def of(cls, picture: Image.Image, caption: str, name: str = "Large") -> Picture:
        """Embedded, and pixel for pixel unless it is very large."""
        picture, file = picture.copy(), io.BytesIO()
        picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE), Image.Resampling.BOX)
        picture.save(file, "PNG")
        return cls(_data_uri("png", file.getvalue()), caption, name)

    @classmethod
    def of_plot(cls, plot: Plot, caption: str) -> Picture:
        return cls(_data_uri("svg+xml", plot.encoded("svg")), caption)


@dataclass(frozen=True)
class Card:
    """Pictures that belong together, under one heading."""

    heading: str
    pictures: Sequence[Picture]
    is_photo: bool = False


@dataclass(frozen=True)
class Section:
    """`is_matrix`: its cells are percentages, to be shaded."""

    heading: str
    text: str = ""
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()
    plots: Sequence[Picture] = ()
    cards: Sequence[Card] = ()
    sentences: Sequence[str] = ()
    terms: Mapping[str, str] = field(default_factory=dict)
    is_matrix: bool = False

    @property
    def is_empty(self) -> bool:
        return not (self.rows or self.plots or self.cards or self.sentences or self.terms)


@dataclass(frozen=True)
class Chapter:
    """The report of one run. Any `panels` share its first screen with one large `example`."""

    title: str
    verdict: list[str]
    findings: list[str] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    commands: Sequence[str] = ()
    panels: Sequence[Section] = ()
    example: Card | None = None
    gate: Mapping[str, Any] | None = None


def _data_uri(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
