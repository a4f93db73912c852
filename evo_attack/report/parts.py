"""What a report is made of. All text is plain; the template escapes it."""

import base64
import io
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from evo_attack.results.plots import Plot


@dataclass(frozen=True)
class Picture:
    source: str
    caption: str

    @classmethod
    def of(cls, picture: Image.Image, caption: str, longest: int = 224) -> "Picture":
        """Embedded, and small enough that a page of them stays within a few megabytes."""
        picture, file = picture.copy(), io.BytesIO()
        picture.thumbnail((longest, longest), Image.Resampling.BOX)
        picture.save(file, "PNG")
        return cls(_data_uri("png", file.getvalue()), caption)

    @classmethod
    def of_plot(cls, plot: Plot, caption: str) -> "Picture":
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


def command(
    verb: str,
    models: Sequence[Mapping[str, Any]],
    images: Mapping[str, Any] | None,
    *settings: Mapping[str, Any],
) -> str:
    """MODEL and IMAGES stand for objects that were passed in Python."""
    words = [
        "evo-attack",
        verb,
        *(model["name"] if model["from_spec"] else "MODEL" for model in models),
    ]
    options: dict[str, Any] = {}
    if images:
        words.append(images["source"] or "IMAGES")
        options |= {"labels": images["labels_source"]} | {k: images[k] for k in ("limit", "first")}
    for part in (*settings, models[0]["options"]):
        options |= part
    for name, value in options.items():
        option = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(option)
        elif name == "surrogate":
            words += [f"{option}={spec}" for spec in value]
        elif value is not None and value is not False and name != "name":
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            words.append(f"{option}={text}")
    return shlex.join(words)
