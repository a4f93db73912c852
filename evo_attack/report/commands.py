"""The command that repeats a run, from its record."""

import shlex
from collections.abc import Mapping, Sequence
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
    for name, value in options.items():
        option = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(option)
        elif value is not None and value is not False and name != "name":
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            words.append(f"{option}={text}")
    return shlex.join(words)
