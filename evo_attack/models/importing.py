"""Finding what `file.py:name` or `package.module:name` names. That runs the user's code."""

import importlib
import importlib.util
import inspect
import sys
from annotationlib import Format
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from evo_attack.errors import InputError, listed
from evo_attack.models.model import Model


@contextmanager
def imported(source: str, attribute: str) -> Iterator[Any]:
    """Within the block its neighbours can still be imported, as a factory may do."""
    path = Path(source).expanduser()
    is_file = path.suffix == ".py"
    with _importable(path.parent if is_file else Path.cwd()):
        module = _import_file(path) if is_file else importlib.import_module(source)
        try:
            found = reduce(getattr, attribute.split("."), module)
        except AttributeError:
            public = [name for name, value in vars(module).items() if _is_own(value, module)]
            raise InputError(
                f"{source} has no {attribute!r}. It defines: {listed(public, 10) or 'nothing'}."
            ) from None
        yield found


def existing(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"The model file {path} does not exist.")
    return path


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_evo_attack_{path.stem}", existing(path))
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _importable(folder: Path) -> Iterator[None]:
    """Let the user's code import its neighbours, as it could if it were run directly."""
    entry = str(folder.resolve())
    sys.path.insert(0, entry)
    try:
        yield
    finally:
        sys.path.remove(entry)


def _is_own(value: object, module: ModuleType) -> bool:
    defined_here = getattr(value, "__module__", None) == module.__name__
    public = not getattr(value, "__name__", "").startswith("_")
    return isinstance(value, nn.Module) or (defined_here and public)


def is_factory(found: Any) -> bool:
    if isinstance(found, nn.Module | Model) or not callable(found):
        return False
    try:
        inspect.signature(found, annotation_format=Format.STRING).bind()
    except TypeError:
        return isinstance(found, type)
    return True
