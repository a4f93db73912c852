"""Settings as the command line takes them."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any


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
    return shlex.join([*words, *option_words(options)])


def option_words(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        option = f"--{name.replace('_', '-')}"
        if value is True:
            yield option
        elif name == "surrogate":
            yield from (f"{option}={spec}" for spec in value)
        elif value is not None and value is not False and name != "name":
            text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
            yield f"{option}={text}"
