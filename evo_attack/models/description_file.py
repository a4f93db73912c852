"""A model and its options, kept in a TOML file."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from evo_attack.errors import InputError
from evo_attack.settings import ModelSettings, ServerSettings
from evo_attack.toml_file import read_toml


def read_description(path: Path) -> tuple[str, dict[str, Any]]:
    """The spec and the options. Paths count from the file's own folder."""
    known = [field.name for kind in (ModelSettings, ServerSettings) for field in fields(kind)]
    options = read_toml(path, ["model", *known])
    spec = options.pop("model", None)
    if not isinstance(spec, str) or spec.lower().endswith(".toml"):
        raise InputError(f'{path} needs a line such as model = "model.onnx".')
    for key in ("class_names", "token_file", "headers_file", "ca_file"):
        value = options.get(key)
        if isinstance(value, str) and (key != "class_names" or "," not in value):
            options[key] = value if value.isdecimal() else path.parent / Path(value).expanduser()
    file = spec.rpartition(":")[0] if ".py:" in spec else spec
    if "://" not in spec and (path.parent / file).exists():
        spec = str(path.parent / spec)
    return spec, options
