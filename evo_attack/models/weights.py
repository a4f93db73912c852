"""Saved weights, put into a network. No code in their file is run, and nothing is left out."""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from evo_attack.data.class_files import in_order
from evo_attack.data.classes import Classes
from evo_attack.errors import InputError, described, listed
from evo_attack.models.model import Model

ANY_CLASS_COUNT = 3
"""To build a network with, before its weights give the true count."""
State = dict[str, Tensor]
_FOR_TRAINING = re.compile(r"loss|criterion|metric|acc|n_averaged|num_batches_tracked|total_ops")
_NAMES_KEYS = ("class_names", "classes", "class_to_idx", "idx_to_class", "id2label")


class _Inert:
    """Stands in for any class or function that a checkpoint names, and keeps only its state."""

    def __init__(self, *_: Any) -> None:
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertMapping:
    """The safe loader fills only the built-in mappings."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def read_checkpoint(path: Path) -> Any:
    """Its tensors and plain values. Objects, such as a run's arguments, become inert."""
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist.")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        if is_torchscript(path):
            raise InputError(f"{path} is a TorchScript model, so name it as the model itself.")
        if not members(path):
            raise InputError(
                f"{path} is damaged, or in the format of torch before 1.6, which cannot be read "
                "without running code in it. If you trust it, save it again: "
                "torch.save(torch.load(FILE, weights_only=False), 'weights.pth')."
            )
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins = [
            (type("Inert", (_InertMapping if name.lower().endswith("dict") else _Inert,), {}), name)
            for name in named
        ]
        with torch.serialization.safe_globals(stand_ins):  # type: ignore[arg-type]
            content = torch.load(path, map_location="cpu", weights_only=True)
    except InputError:
        raise
    except pickle.UnpicklingError:
        raise _pickled(path) from None
    except (OSError, RuntimeError, ValueError, EOFError, LookupError, SafetensorError) as error:
        raise InputError(
            f"Cannot read the weights in {path} ({described(error)[:200]})."
        ) from error
    parts = content.values() if isinstance(content, Mapping) else [content]
    if any(map(_is_module, parts)) and not any(_states(content)):
        raise _pickled(path)
    return content


def is_torchscript(path: Path) -> bool:
    return any(name.partition("/")[2] == "constants.pkl" for name in members(path))


def members(path: Path) -> list[str]:
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()


def _is_module(part: Any) -> bool:
    state = getattr(part, "state", None)
    return isinstance(state, dict) and "_modules" in state


def _pickled(path: Path) -> InputError:
    return InputError(
        f"{path} holds a pickled module or other code, which is never run. If you trust it, save "
        "its weights where its class can be imported: torch.save(torch.load(FILE, "
        "weights_only=False).state_dict(), 'weights.pth'). Then name the class as the model, with "
        "--weights weights.pth."
    )


def with_weights(model: Model, spec: str | Path) -> Model:
    """The model's own network is changed. `spec` is FILE, or FILE:KEY for one of several sets."""
    network = model.network
    assert isinstance(network, nn.Module)
    path, key = _file_and_key(spec)
    content = read_checkpoint(path)
    owner, state = _matching(network, dict(_states(content)), key, path)
    classes = _resize_last_layers(owner, state, path)
    owner.load_state_dict(state, strict=False)
    names = _names_in(content)
    if names and len(names) in (classes, *(len(value) for value in state.values() if value.ndim)):
        model = replace(model, classes=Classes(names))
    elif classes:
        model = replace(model, classes=Classes())
    return replace(model, untrained=False)


def names_of_weights(spec: str | Path) -> list[str]:
    return [name for _, state in _states(read_checkpoint(_file_and_key(spec)[0])) for name in state]


def _file_and_key(spec: str | Path) -> tuple[Path, str]:
    path = Path(spec).expanduser()
    name, _, key = path.name.rpartition(":")
    return (path.with_name(name), key) if name and not path.exists() else (path, "")


def _states(content: Any, place: str = "") -> Iterator[tuple[str, State]]:
    """Each mapping of names to tensors, with the keys that lead to it."""
    if not isinstance(content, Mapping) or place.count(".") > 3:
        return
    # torch.compile puts its wrapper's name into the keys, at any depth.
    state = {
        key.replace("_orig_mod.", ""): value
        for key, value in content.items()
        if isinstance(key, str) and isinstance(value, Tensor)
    }
    if state:
        yield place, state
    for key, value in content.items():
        if isinstance(key, str):
            yield from _states(value, f"{place}{key}.")


def _matching(
    network: nn.Module, states: dict[str, State], key: str, path: Path
) -> tuple[nn.Module, State]:
    """The one set of weights that fits, and the network or the part of it that they are for."""
    count = len(list(network.parameters()))
    for owner in (part for part in network.modules() if len(list(part.parameters())) == count):
        needed = [name for name in owner.state_dict() if not name.endswith("num_batches_tracked")]
        # safetensors keeps a shared tensor once.
        distinct = dict(owner.named_parameters()) | dict(owner.named_buffers())
        needed = [name for name in needed if name in distinct]
        fitting = {
            (place, prefix): state
            for place, state in states.items()
            for prefix in {name.removesuffix(needed[0]) for name in state if needed}
            if all(prefix + name in state for name in needed)
        }
        names = {found: "".join(found).rstrip(".") for found in fitting}
        chosen = [found for found in fitting if not key or f".{key}." in f".{names[found]}."]
        if len(chosen) == 1:
            return owner, _all_of(fitting, chosen[0], set(owner.state_dict()), path, bool(key))
        if fitting:
            raise InputError(
                f"{path} has these sets of weights: {listed(sorted(names.values()))}. "
                f"Name one, as {path.name}:{max(names.values())}."
            )
    if not states:
        raise InputError(f"{path} holds no weights.")
    own, saved = list(network.state_dict()), max(map(list, states.values()), key=len)
    missing = [name for name in own if not any(other.endswith(name) for other in saved)]
    extra = [name for name in saved if not any(name.endswith(other) for other in own)]
    raise InputError(
        f"The weights in {path} are for another network. It lacks {listed(missing or own)}, and "
        f"has {listed(extra) or 'nothing'} instead. Name a class or function that builds the "
        "network as it was trained."
    )


def _all_of(
    fitting: dict[tuple[str, str], State],
    chosen: tuple[str, str],
    own: set[str],
    path: Path,
    was_named: bool,
) -> State:
    """A weight with no place belongs to a layer that this network lacks, such as another head."""
    prefix, saved = chosen[1], fitting[chosen]
    state = {name.removeprefix(prefix): saved[name] for name in saved if name.startswith(prefix)}
    outside = [] if was_named else [name for name in saved if not name.startswith(prefix)]
    extra = [prefix + name for name in state if name not in own]
    if unused := [name for name in extra + outside if not _FOR_TRAINING.search(name)]:
        raise InputError(
            f"The network has no place for some weights in {path}: {listed(unused)}. Name a class "
            "or function that builds it as it was trained"
            + (
                f", or leave them out with {path.name}:{prefix[:-1]}."
                if prefix and not extra
                else "."
            )
        )
    return state


def _resize_last_layers(network: nn.Module, state: State, path: Path) -> int | None:
    """The new number of classes, if the weights have another than the network was built with."""
    own = network.state_dict(keep_vars=True)
    changed = {
        name: (value.shape, state[name].shape)
        for name, value in own.items()
        if name in state and not nn.parameter.is_lazy(value) and value.shape != state[name].shape
    }
    counts = {(built[:1], saved[:1]) for built, saved in changed.values()}
    for name, (built, saved) in changed.items():
        if len(counts) > 1 or built[1:] != saved[1:] or not isinstance(own[name], nn.Parameter):
            raise InputError(
                f"The weights in {path} do not fit the network: {name} is {tuple(saved)} there, "
                f"and {tuple(built)} here."
            )
    for name, (built, saved) in changed.items():
        layer, _, attribute = name.rpartition(".")
        setattr(network.get_submodule(layer), attribute, nn.Parameter(own[name].new_empty(saved)))
        for part in (network, network.get_submodule(layer)):
            for size in vars(part).keys() & {"out_features", "out_channels", "num_classes"}:
                if getattr(part, size) == built[0]:
                    setattr(part, size, saved[0])
    return next((saved[0] for _, saved in changed.values()), None)


def _names_in(content: Any) -> list[str]:
    for key in _NAMES_KEYS if isinstance(content, Mapping) else ():
        names = (
            in_order(content[key]) if isinstance(content.get(key), Mapping) else content.get(key)
        )
        if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
            return list(names)
    return []
