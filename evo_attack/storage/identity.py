"""What tells whether a run to be resumed still has the same model and images."""

import dis
import sys
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from numbers import Real
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from evo_attack.data.source import ImageSource
from evo_attack.models.backend import Backend
from evo_attack.models.model import Model
from evo_attack.randomness import private_global_generators
from evo_attack.settings import Described

_CODE = "code checksum under Python {}.{}".format(*sys.version_info)
"""Another Python compiles the same code otherwise, and so compares nothing."""


def checksum(tensor: Tensor | None, start: int = 0) -> int:
    if tensor is None or tensor.numel() == 0:
        return start
    # Of one value, even a contiguous tensor may have any stride.
    values = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return zlib.crc32(values.view(torch.uint8).numpy().data, start)


def images_identity(source: ImageSource) -> dict[str, Any]:
    with private_global_generators(seed=0):
        return {
            "count": len(source),
            "shape": source.shape,
            "names checksum": zlib.crc32(ascii(list(source.names)).encode()),
            "labels checksum": checksum(source.labels),
            **source.checksums(),
        }


def model_identity(model: Model) -> dict[str, Any]:
    """For a function or a server this is little more than a name; see `probes`."""
    identity = {key: value for key, value in model.describe().items() if key != "options"}
    key = "checksum" if isinstance(model.network, Backend) else "weights checksum"
    return identity | {key: network_checksum(model)}


def surrogate_identity(model: Model) -> str:
    """One line, since a refusal quotes it. Its class names decide how it is steered."""
    described = repr([*model_identity(model).values(), model.class_names])
    return f"{model.name}, checksum {zlib.crc32(described.encode(errors='replace'))}"


def twins_among(surrogates: Sequence[Model], model: Model) -> list[str]:
    """The names of those that have the model's own weights."""
    weights = bool(surrogates) and has_known_weights(model) and network_checksum(model)
    return [own.name for own in surrogates if weights and network_checksum(own) == weights]


def network_checksum(model: Model) -> int | str:
    if isinstance(model.network, Backend):
        return model.network.fingerprint()
    state = model.network.state_dict() if isinstance(model.network, nn.Module) else {}
    total = 0
    # A quantised layer keeps its weight and bias as a pair.
    for value in chain(*(part if isinstance(part, tuple) else [part] for part in state.values())):
        dense = isinstance(value, Tensor) and value.layout == torch.strided
        if dense and not nn.parameter.is_lazy(value):
            total = checksum(value.dequantize() if value.is_quantized else value, total)
    return total


def has_known_weights(model: Model) -> bool:
    """Whether `network_checksum` covers what the model has learned."""
    return not model.remote and bool(network_checksum(model))


def code_identity(model: Model) -> dict[str, int]:
    """Of the user's function or `forward`. Probes miss an edit that leaves their answers alone."""
    return {_CODE: _code_checksum(getattr(model.network, "forward", model.network), set(), False)}


def customise_identity(function: object) -> dict[str, Any]:
    name = None if function is None else getattr(function, "__name__", type(function).__name__)
    return {"customise": name, f"customise {_CODE}": _code_checksum(function, set(), True)}


def own_code_identity(*settings: Described) -> dict[str, int]:
    """Of a user's own method, threat, criterion or encoding, and of the classes that they name."""
    own = [type(part) for part in settings if not part.built_in]
    seen = set[Any]()
    return {f"own {_CODE}": sum(_class_checksum(kind, seen) for kind in own)}


def _class_checksum(kind: type, seen: set[Any]) -> int:
    total = 0
    for base in kind.__mro__:
        if base in seen or base.__module__.partition(".")[0] in (
            "evo_attack",
            *sys.stdlib_module_names,
        ):
            continue
        seen.add(base)
        for name, member in vars(base).items():
            function = getattr(member, "fget", getattr(member, "__func__", member))
            if isinstance(function, Real) and not name.startswith("_"):
                total += zlib.crc32(repr((name, function)).encode())
            elif isinstance(function, FunctionType) and (
                own := _code_checksum(function, seen, True)
            ):
                steps = dis.get_instructions(function)
                named = [
                    function.__globals__.get(s.argval) for s in steps if s.opname == "LOAD_GLOBAL"
                ]
                total += zlib.crc32(repr([n for n in named if isinstance(n, Real)]).encode())
                classes = [
                    k for k in named if isinstance(k, type) and k.__module__ == base.__module__
                ]
                total += own + sum(_class_checksum(other, seen) for other in classes)
    return total


def _code_checksum(function: object, seen: set[Any], with_values: bool) -> int:
    """Of a function and of the user's others that it names. Layout and comments do not count."""
    parts: list[object] = []
    if isinstance(function, partial):
        parts, function = [*function.args, *function.keywords.values()], function.func
    function = getattr(function, "__func__", function)
    if not isinstance(function, FunctionType) or function.__code__ in seen:
        return 0
    # A library's code changes with its upgrades, which are no reason to refuse a folder.
    if "-packages" in function.__code__.co_filename:
        return 0
    seen.add(function.__code__)
    codes, text = [function.__code__], []
    for code in codes:
        codes += [value for value in code.co_consts if isinstance(value, CodeType)]
        constants = [
            value for value in code.co_consts if not isinstance(value, CodeType | frozenset)
        ]
        text.append(repr((code.co_code, code.co_names, constants)))
        named = (function.__globals__.get(name) for name in code.co_names)
        parts += [value for value in named if callable(value)]
    parts += function.__defaults__ or ()
    # What the function assigns to, such as a counter, is its state and no setting.
    steps = (step for code in codes for step in dis.get_instructions(code))
    assigned = {step.argval for step in steps if step.opname == "STORE_DEREF"}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that has no value yet
            parts += [] if name in assigned else [cell.cell_contents]
    text += [repr(part) for part in parts if with_values and isinstance(part, Real | str)]
    own = (part for part in parts if getattr(part, "__module__", None) == function.__module__)
    text += [str(_code_checksum(part, seen, with_values)) for part in own]
    return zlib.crc32("".join(text).encode(errors="replace"))
