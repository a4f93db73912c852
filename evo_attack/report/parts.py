"""What a report is made of. All text is plain; the template escapes it."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field

from PIL import Image

from evo_attack.results.plots import Plot


@dataclass(frozen=True)
class Picture:
    source: str
    caption: str

    @classmethod
    def of(cls, picture: Image.Image, caption: str, longest: int = 224) -> Picture:
        """Embedded, and small enough that a page of them stays within a few megabytes."""
        picture, file = picture.copy(), io.BytesIO()
        picture.thumbnail((longest, longest), Image.Resampling.BOX)
        picture.save(file, "PNG")
        return cls(_data_uri("png", file.getvalue()), caption)

    @classmethod
    def of_plot(cls, plot: Plot, caption: str) -> Picture:
        return cls(_data_uri("svg+xml", plot.encoded("svg")), caption)


@dataclass(frozen=True)
class Card:
    """Pictures that belong together, under one heading."""

    heading: str
    pictures: Sequence[Picture]


@dataclass(frozen=True)
class Section:
    heading: str
    text: str = ""
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()
    plots: Sequence[Picture] = ()
    cards: Sequence[Card] = ()


@dataclass(frozen=True)
class Chapter:
    """The report of one run."""

    title: str
    verdict: list[str]
    findings: list[str] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    commands: Sequence[str] = ()


def interval_text(interval: Sequence[float] | None) -> str:
    return f"{interval[0]:.1%} to {interval[1]:.1%}" if interval else ""


def _data_uri(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
