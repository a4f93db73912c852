"""From whatever names a model to a `Model`."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from evo_attack.classes import Classes
from evo_attack.errors import EvoAttackError, InputError, described, require_choice
from evo_attack.image_format import ImageFormat, Shape, check_size
from evo_attack.models import hubs, local
from evo_attack.models.exporting import MODEL_FILE
from evo_attack.models.model import Model
from evo_attack.randomness import private_global_generators
from evo_attack.settings import Outputs

_HUBS = {
    "demo": hubs.load_demo,
    "timm": hubs.load_timm,
    "torchvision": hubs.load_torchvision,
    "hf": hubs.load_hugging_face,
}
_FORMS = (
    "demo:cifar10, demo:mnist, timm:NAME, torchvision:NAME, hf:NAME, file.py:factory, "
    "package.module:factory, model.pt2 or a training run's folder"
)
_WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")

Numbers = float | Sequence[float] | str


def load_model(
    model: Any,
    *,
    shape: Sequence[int] | str | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    class_names: int | str | Path | Sequence[str] | None = None,
    outputs: Outputs | None = None,
    output_key: str | int | None = None,
) -> Model:
    """Load a model from a spec, or wrap a module or callable.

    Each option replaces what the model says about itself.

    Args:
        model: A spec such as "timm:resnet18.a1_in1k", or anything that maps float NCHW images
            in [0, 1] to one row of scores per image.
        shape: The model's (channels, height, width). Other images are brought to it.
        mean: Subtracted from the pixels before the model sees them.
        std: Divides the pixels after that.
        class_names: The class names in the model's order, a file of them, or their number.
        outputs: "logits" or "probabilities", where the numbers alone would mislead.
        output_key: The key or position of the scores, where the model returns several things.
    """
    changes: dict[str, Any] = {}
    if mean is not None:
        changes["mean"] = _per_channel("mean", mean, above=-math.inf)
    if std is not None:
        changes["std"] = _per_channel("std", std, above=0)
    if class_names is not None:
        changes["classes"] = Classes.given(class_names)
    if outputs is not None:
        require_choice("outputs", outputs, get_args(Outputs))
        changes["outputs"] = outputs
    if output_key is not None:
        changes["output_key"] = str(output_key)
    wanted_shape = None if shape is None else parse_shape(shape)
    loaded = _from_spec(str(model)) if isinstance(model, str | Path) else local.wrap(model)
    if wanted_shape not in (None, loaded.shape):
        changes["format"] = ImageFormat(wanted_shape, interpolation=loaded.format.interpolation)
    return replace(loaded, **changes) if changes else loaded


def parse_shape(shape: Sequence[int] | str) -> Shape:
    try:
        channels, height, width = map(
            int, re.split("[xX,]", shape) if isinstance(shape, str) else shape
        )
        if channels in (1, 3) and min(height, width) > 0:
            check_size((channels, height, width))
            return channels, height, width
    except InputError:
        raise
    except (TypeError, ValueError):
        pass
    raise InputError(f"shape is channels (1 or 3), height and width, such as 3x32x32, not {shape}.")


def _per_channel(name: str, given: Numbers, above: float) -> tuple[float, ...]:
    try:
        values = np.asarray(given.split(",") if isinstance(given, str) else given, float).ravel()
    except (TypeError, ValueError):
        values = np.empty(0)
    if len(values) not in (1, 3) or not ((values > above) & np.isfinite(values)).all():
        kind = "positive number" if above == 0 else "number"
        raise InputError(f"{name} is one {kind}, or one per channel, not {given!r}.")
    return tuple(values.tolist())


def _from_spec(spec: str) -> Model:
    try:
        with private_global_generators(seed=0):
            return replace(_load(spec), name=spec)
    except EvoAttackError:
        raise
    except Exception as error:
        raise InputError(f"Cannot load the model {spec} ({described(error)})") from error


def _load(spec: str) -> Model:
    hub, _, name = spec.partition(":")
    if hub in _HUBS and name:
        return _HUBS[hub](name)
    if (folder := Path(spec).expanduser()).is_dir():
        return local.load_exported(folder / MODEL_FILE)
    if spec.lower().endswith(".pt2"):
        return local.load_exported(Path(spec).expanduser())
    if spec.lower().endswith(_WEIGHTS_SUFFIXES):
        raise InputError(
            f"{spec} does not say how to build its network. Write a function that builds it and "
            "loads these weights, and name that as file.py:function."
        )
    source, _, attribute = spec.rpartition(":")
    if source and all(part.isidentifier() for part in attribute.split(".")):
        return local.load_factory(source, attribute)
    raise InputError(f"{spec!r} names no model. Use {_FORMS}.")
