"""Settings that users keep in TOML."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evo_attack.errors import InputError


def read_toml(path: Path, known: Sequence[str]) -> dict[str, Any]:
    """Keys may be spelt as options are, with hyphens. An unknown one is an error."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 TOML: {error}") from None
    settings = {key.replace("-", "_").lower(): value for key, value in table.items()}
    for key in settings.keys() - set(known):
        raise InputError(f"{path} has the unknown key {key!r}. Known: {', '.join(known)}.")
    return settings
