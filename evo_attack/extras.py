"""The libraries that only some users install."""

import importlib
from types import ModuleType

from evo_attack.errors import InputError


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {module} (the `{extra}` extra). Install it: pip install {module}"
        ) from error
