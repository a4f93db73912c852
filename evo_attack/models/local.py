"""Models from the user's own code and files. Loading one runs its code."""

import importlib
import importlib.util
import inspect
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from evo_attack.data.image_format import ImageFormat
from evo_attack.errors import InputError, listed
from evo_attack.models.exporting import DETAILS, with_details
from evo_attack.models.model import Model


def wrap(network: Any) -> Model:
    if isinstance(network, Model):
        return network
    if isinstance(network, torch.export.ExportedProgram):
        return _from_program(network)
    if not callable(network) or isinstance(network, type):
        raise InputError(f"A model is a module, a function or a spec, not {network!r:.80}.")
    layers = network.modules() if isinstance(network, nn.Module) else ()
    channels = next((layer.in_channels for layer in layers if isinstance(layer, nn.Conv2d)), None)
    name = getattr(network, "__name__", type(network).__name__)
    return Model(network, name, ImageFormat(likely_channels=channels))


def load_factory(source: str, attribute: str) -> Model:
    """`attribute` of a file or module: a model, or a function of no arguments that makes one."""
    path = Path(source).expanduser()
    is_file = path.suffix == ".py"
    with _importable(path.parent if is_file else Path.cwd()):
        module = _import_file(path) if is_file else importlib.import_module(source)
        try:
            found: Any = reduce(getattr, attribute.split("."), module)
        except AttributeError:
            public = [name for name, value in vars(module).items() if _is_own(value, module)]
            raise InputError(
                f"{source} has no {attribute!r}. It defines: {listed(public, 10) or 'nothing'}."
            ) from None
        return wrap(found() if _is_factory(found) else found)


def load_exported(path: Path) -> Model:
    if not zipfile.is_zipfile(existing(path)):
        raise InputError(f"{path} was not written by torch.export.save, or is cut short.")
    beside = {DETAILS: ""}
    model = _from_program(torch.export.load(path, extra_files=beside))
    return with_details(model, beside[DETAILS]) if beside[DETAILS] else model


def _from_program(program: torch.export.ExportedProgram) -> Model:
    inputs = [
        node.meta["val"]
        for node in program.graph.nodes
        if node.op == "placeholder" and node.name in program.graph_signature.user_inputs
    ]
    if len(inputs) != 1 or inputs[0].ndim != 4:
        raise InputError("An exported model must take one (N, C, H, W) tensor.")
    batch, channels, height, width = inputs[0].shape
    model = wrap(program.module())
    if all(isinstance(size, int) for size in (channels, height, width)):
        model = replace(model, format=ImageFormat((channels, height, width)))
    if isinstance(batch, int):
        return replace(model, batch_limits=(batch, batch))
    allowed = program.range_constraints[batch.node.expr]
    fewest = int(allowed.lower) if allowed.lower > 2 else 1  # export reports 2 and accepts 1
    most = int(allowed.upper) if allowed.upper < sys.maxsize else None
    return replace(model, batch_limits=(fewest, most))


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


def _is_factory(found: Any) -> bool:
    if isinstance(found, nn.Module | Model) or not callable(found):
        return False
    try:
        inspect.signature(found).bind()
    except TypeError:
        return isinstance(found, type)
    return True
