"""From whatever names a model to a `Model`."""

import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from evo_attack.data.classes import Classes
from evo_attack.data.image_format import ImageFormat, Shape, check_size
from evo_attack.errors import EvoAttackError, InputError, described, listed, require_choice
from evo_attack.models import hubs, local
from evo_attack.models.exporting import MODEL_FILE
from evo_attack.models.importing import existing
from evo_attack.models.model import Model
from evo_attack.models.onnx_file import OnnxFile
from evo_attack.randomness import private_global_generators
from evo_attack.redaction import looks_like_url
from evo_attack.settings import (
    MODEL_FORMS,
    ChannelOrder,
    InputType,
    Layout,
    ModelSettings,
    Outputs,
    ServerSettings,
    read_toml,
)

_HUBS = {
    "demo": hubs.load_demo,
    "timm": hubs.load_timm,
    "torchvision": hubs.load_torchvision,
    "hf": hubs.load_hugging_face,
}
_SAVED_SUFFIXES = (
    ".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar", ".ts", ".torchscript", ".jit", ".ptl",
)  # fmt: skip

Numbers = float | Sequence[float] | str


def load_model(
    model: Any,
    *,
    weights: str | Path | None = None,
    shape: Sequence[int] | str | None = None,
    layout: Layout | None = None,
    channel_order: ChannelOrder | None = None,
    input_type: InputType | None = None,
    input_range: Numbers | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    class_names: int | str | Path | Sequence[str] | None = None,
    outputs: Outputs | None = None,
    output_key: str | int | None = None,
    **server: Any,
) -> Model:
    """Load a model from a spec, or wrap a module or callable.

    Each option replaces what the model says about itself.

    Args:
        model: A spec such as "timm:resnet18.a1_in1k", or anything that maps float NCHW images
            in [0, 1] to one row of scores per image.
        weights: A state dict's file, for the class, factory or hub name that `model` is. No code
            in it is run, and the last layer takes its number of classes.
        shape: The model's (channels, height, width). Other images are brought to it.
        layout: The order of the input's axes, such as "nhwc".
        channel_order: "bgr" for a model that takes blue first. `mean` and `std` follow it.
        input_type: "torch" or "numpy". By default a function that refuses a tensor gets an array.
        input_range: The values for black and white, such as (0, 255).
        mean: Subtracted from those values before the model sees them.
        std: Divides the pixels after that.
        class_names: The class names in the model's order, a file of them, or their number.
        outputs: Such as "logits" or "percentages", where the numbers alone would mislead.
        output_key: The key or position of the scores, where the model returns several things.
        server: For a URL, the fields of `evo_attack.settings.ServerSettings`.

    Returns:
        A `Model`. Calling it on pixels gives scores.

    Raises:
        InputError: If the model cannot be loaded, or an option does not fit it.
        ModelError: If its server cannot be reached.

    Example:
        >>> ea.load_model("demo:cifar10").shape
        (3, 32, 32)
    """
    given = {
        "shape": shape, "layout": layout, "input_range": input_range, "mean": mean, "std": std,
        "class_names": class_names, "outputs": outputs, "output_key": output_key,
        "weights": weights, "channel_order": channel_order, "input_type": input_type, **server,
    }  # fmt: skip
    options = {name: value for name, value in given.items() if value is not None}
    if (
        isinstance(model, str | Path)
        and "://" not in str(model)
        and str(model).lower().endswith(".toml")
    ):
        spec, kept = read_description(Path(model).expanduser())
        return load_model(spec, **kept | options)
    changes = _changes(options)
    wanted = None if shape is None else parse_shape(shape)
    if isinstance(model, str) and "://" in model:
        if weights is not None:
            raise InputError("weights cannot be given to a model behind a URL.")
        from evo_attack.models.remote.server import load_served  # its libraries are slow to import

        if isinstance(options.get("body"), dict | list):
            options["body"] = server["body"] = json.dumps(options["body"], default=str)
        if unknown := sorted(server.keys() - {field.name for field in fields(ServerSettings)}):
            raise InputError(f"There is no option {listed(unknown)}.")
        loaded = load_served(model, ServerSettings(**server), wanted, layout)
    elif server and not (isinstance(model, str) and looks_like_url(model)):
        raise InputError(f"{listed(list(server))}: only for a model behind a URL.")
    elif isinstance(model, str | Path):
        loaded = _from_spec(str(model), wanted, layout, weights)
    else:
        loaded = local.wrap(model, weights)
    if layout is not None and loaded.differentiable:  # the others have weighed it already
        changes["layout"] = layout
    if wanted not in (None, loaded.shape):
        changes["format"] = ImageFormat(wanted, interpolation=loaded.format.interpolation)
    flat_order = {"flat-nchw": "CHW", "flat-nhwc": "HWC"}.get(changes.get("layout", loaded.layout))
    if flat_order != (image_format := changes.get("format", loaded.format)).flat_order:
        changes["format"] = replace(image_format, flat_order=flat_order)
    if input_type == "numpy":
        changes["differentiable"] = False
    if isinstance(model, str | Path):
        changes["spec"] = str(model)
    elif weights is not None:
        changes["spec"] = None
    if options:
        changes["options"] = loaded.options | {
            name: _plain(value) for name, value in options.items()
        }
    return replace(loaded, **changes) if changes else loaded


def _plain(value: Any) -> Any:
    if isinstance(value, Path):
        return str(value)
    return np.asarray(value).tolist() if np.ndim(value) or np.isscalar(value) else value


def _changes(options: dict[str, Any]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for name, counts, above in (
        ("mean", (1, 3), -math.inf),
        ("std", (1, 3), 0),
        ("input_range", (2,), -math.inf),
    ):
        if name in options:
            changes[name] = _numbers(name, options[name], counts, above)
    if "input_range" in changes and len(set(changes["input_range"])) == 1:
        raise InputError("input_range needs different values for black and white.")
    if "class_names" in options:
        changes["classes"] = Classes.given(options["class_names"])
    if "layout" in options:
        require_choice("layout", options["layout"], get_args(Layout))
    for name, kind in (
        ("outputs", Outputs),
        ("channel_order", ChannelOrder),
        ("input_type", InputType),
    ):
        if name in options:
            require_choice(name, options[name], get_args(kind))
            changes[name] = options[name]
    if "output_key" in options:
        changes["output_key"] = str(options["output_key"])
    return changes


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
    except TypeError, ValueError:
        pass
    raise InputError(f"shape is channels (1 or 3), height and width, such as 3x32x32, not {shape}.")


def _numbers(name: str, given: Numbers, counts: tuple[int, ...], above: float) -> tuple[float, ...]:
    try:
        values = np.asarray(given.split(",") if isinstance(given, str) else given, float).ravel()
    except TypeError, ValueError:
        values = np.empty(0)
    if len(values) not in counts or not ((values > above) & np.isfinite(values)).all():
        kind = "positive numbers" if above == 0 else "numbers"
        raise InputError(f"{name} is {' or '.join(map(str, counts))} {kind}, not {given!r}.")
    return tuple(values.tolist())


def _from_spec(
    spec: str, shape: Shape | None, layout: Layout | None, weights: str | Path | None
) -> Model:
    start = spec.partition(":")[0]
    if looks_like_url(spec) and start not in _HUBS and not os.path.exists(start):  # noqa: PTH110
        raise InputError("The model looks like a URL. Begin it with http:// or https://.")
    try:
        with private_global_generators(seed=0):
            if spec.lower().endswith(".onnx"):
                backend = OnnxFile(existing(Path(spec).expanduser()))
                return local.wrap(Model.of_backend(backend, spec, shape, layout), weights)
            return replace(_load(spec, shape, layout, weights), name=spec)
    except EvoAttackError:
        raise
    except Exception as error:
        raise InputError(f"Cannot load the model {spec} ({described(error)})") from error


def _load(
    spec: str, shape: Shape | None, layout: Layout | None, weights: str | Path | None
) -> Model:
    hub, _, name = spec.partition(":")
    if hub in _HUBS and name:
        return _HUBS[hub](name, weights)
    if (folder := Path(spec).expanduser()).is_dir():
        if not (folder / MODEL_FILE).exists():
            raise InputError(
                f"{spec} is a folder with no {MODEL_FILE}, so it is no trained model. The model "
                "comes before the images, and a Hugging Face folder is named as hf:FOLDER."
            )
        return local.wrap(local.load_exported(folder / MODEL_FILE), weights)
    if spec.lower().endswith(".pt2"):
        return local.wrap(local.load_exported(folder, shape, layout), weights)
    if spec.lower().endswith(_SAVED_SUFFIXES):
        return local.wrap(local.load_saved(folder, shape, layout), weights)
    source, _, attribute = spec.rpartition(":")
    if source and all(part.isidentifier() for part in attribute.split(".")):
        return local.load_factory(source, attribute, weights)
    raise InputError(f"{spec!r} names no model. Use {MODEL_FORMS}.")


def read_description(path: Path) -> tuple[str, dict[str, Any]]:
    """The spec and the options. Paths count from the file's own folder."""
    known = [field.name for kind in (ModelSettings, ServerSettings) for field in fields(kind)]
    options = read_toml(path, ["model", *known])
    spec = options.pop("model", None)
    if not isinstance(spec, str) or spec.lower().endswith(".toml"):
        raise InputError(f'{path} needs a line such as model = "model.onnx".')
    if isinstance(options.get("auth"), str):
        options["auth"] = spec_beside(path, options["auth"])
    for key in ("weights", "class_names", "token_file", "headers_file", "ca_file"):
        value = options.get(key)
        if isinstance(value, str) and (key != "class_names" or "," not in value):
            options[key] = value if value.isdecimal() else path.parent / Path(value).expanduser()
    return spec_beside(path, spec), options


def spec_beside(path: Path, spec: str) -> str:
    """A spec that was written in this file, for use from any other folder."""
    file = spec.rpartition(":")[0] if ".py:" in spec else spec
    return str(path.parent / spec) if "://" not in spec and (path.parent / file).exists() else spec
