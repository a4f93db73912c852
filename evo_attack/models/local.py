"""Models from the user's own code and files. Loading one runs its code."""

import copy
import inspect
import json
import re
import sys
import zipfile
from annotationlib import Format
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from evo_attack.data.image_format import ImageFormat, Shape
from evo_attack.errors import InputError, listed
from evo_attack.models import hubs
from evo_attack.models.exporting import DETAILS, with_details
from evo_attack.models.importing import existing, imported, is_factory
from evo_attack.models.layouts import read_sizes
from evo_attack.models.model import Model
from evo_attack.models.weights import (
    ANY_CLASS_COUNT,
    is_torchscript,
    members,
    read_checkpoint,
    with_weights,
)
from evo_attack.randomness import private_global_generators
from evo_attack.settings import Layout


def wrap(network: Any, weights: str | Path | None = None) -> Model:
    """`network` may be a class. A module that is given `weights` is copied first."""
    if isinstance(network, type) and issubclass(network, nn.Module):
        return _of_class(network, weights)
    if weights is not None:
        if not isinstance((model := wrap(network)).network, nn.Module):
            raise InputError(f"weights are for a torch module, and {model.name} is none.")
        return with_weights(replace(model, network=copy.deepcopy(model.network)), weights)
    if isinstance(network, Model):
        return network
    if isinstance(network, torch.export.ExportedProgram):
        return _from_program(network)
    library = {kind.__module__.partition(".")[0] for kind in type(network).__mro__}
    if "transformers" in library and getattr(network, "image_processor", None) is not None:
        return hubs.of_transformers(network.model, network.image_processor, "pipeline")
    if not callable(network) or isinstance(network, type):
        raise InputError(f"A model is a module, a function or a spec, not {network!r:.80}.")
    layers = network.modules() if isinstance(network, nn.Module) else ()
    channels = next((layer.in_channels for layer in layers if isinstance(layer, nn.Conv2d)), None)
    name = getattr(network, "__name__", type(network).__name__)
    return Model(
        network,
        name,
        ImageFormat(likely_channels=channels),
        outputs=hubs.outputs_of(network) if "transformers" in library else "auto",
        has_head=not (hasattr(network, "pretrained_cfg") and network.num_classes == 0),
    )


def _of_class(kind: type[nn.Module], weights: str | Path | None) -> Model:
    needed = [
        name
        for name, parameter in inspect.signature(
            kind, annotation_format=Format.STRING
        ).parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    counts = [name for name in needed if weights and re.search("class|label", name)]
    if needed != counts:
        raise InputError(
            f"{kind.__name__} needs the arguments {listed(needed)}. Write a function that builds "
            "it, and name that instead."
        )

    def build(seed: int) -> nn.Module:
        with private_global_generators(seed):
            return kind(**dict.fromkeys(counts, ANY_CLASS_COUNT))

    model = wrap(network := build(0))
    if weights is not None:
        return with_weights(model, weights)
    # A class may load its own weights. If it does not, they depend on the seed.
    pairs = zip(network.parameters(), build(1).parameters(), strict=True)
    untrained = any(not (nn.parameter.is_lazy(a) or torch.equal(a, b)) for a, b in pairs)
    return replace(model, untrained=untrained)


def load_factory(source: str, attribute: str, weights: str | Path | None) -> Model:
    """`attribute` of a file or module: a model, or a class or function that makes one."""
    with imported(source, attribute) as found:
        if isinstance(found, type) and issubclass(found, nn.Module):
            return wrap(found, weights)
        return wrap(found() if is_factory(found) else found, weights)


def load_saved(path: Path, shape: Shape | None, layout: Layout | None) -> Model:
    """A file that holds a whole network. It is known by its content, whatever its suffix."""
    if is_torchscript(existing(path)):
        return wrap(_torchscript_module(path))
    if any(name.endswith("archive_format") for name in members(path)):
        return load_exported(path, shape, layout)
    read_checkpoint(path)  # which refuses a pickled module, and a damaged file
    raise InputError(
        f"{path} holds weights, and does not say how to build its network. Name the network as "
        f"the model (file.py:Class, timm:NAME or torchvision:NAME), and give --weights {path}."
    )


def _torchscript_module(path: Path) -> nn.Module:
    """`torch.jit.load` is gone from torch 2.16, but the reader that it called is not."""
    read: Any  # its type stub lacks an argument
    try:
        read, as_module = torch._C.import_ir_module, torch.jit._recursive.wrap_cpp_module
    except AttributeError:
        raise InputError(
            f"{path} is TorchScript, which torch {torch.__version__} cannot read. Install torch "
            "2.16 or earlier, or save the network with torch.export."
        ) from None
    # The last two: no extra files, and no tracing again with stored inputs.
    return as_module(read(torch._C.CompilationUnit(), str(path), torch.device("cpu"), {}, False))


def load_exported(path: Path, shape: Shape | None = None, layout: Layout | None = None) -> Model:
    if not zipfile.is_zipfile(existing(path)):
        raise InputError(f"{path} was not written by torch.export.save, or is cut short.")
    beside = {DETAILS: ""}
    program = torch.export.load(path, extra_files=beside)
    if not beside[DETAILS]:
        return _from_program(program, shape, layout)
    model = _from_program(program, layout=json.loads(beside[DETAILS]).get("layout"))
    return with_details(model, beside[DETAILS])


def _from_program(
    program: torch.export.ExportedProgram, shape: Shape | None = None, layout: Layout | None = None
) -> Model:
    inputs = [
        node.meta["val"]
        for node in program.graph.nodes
        if node.op == "placeholder" and node.name in program.graph_signature.user_inputs
    ]
    if len(inputs) != 1 or inputs[0].ndim < 2:
        raise InputError(
            "An exported model must take one tensor, with the batch as its first axis."
        )
    batch, *sizes = inputs[0].shape
    sizes, dtype = [size if isinstance(size, int) else None for size in sizes], inputs[0].dtype
    could_be_nchw = len(sizes) == 3 and sizes[0] in (1, 3, None) and sizes[2] not in (1, 3)
    shape, layout, channels = read_sizes(
        sizes, shape, layout or ("nchw" if could_be_nchw else None)
    )
    model = replace(
        wrap(program.module()),
        format=ImageFormat(shape, likely_channels=channels),
        layout=layout,
        input_dtype=dtype,
        input_range=(0.0, 1.0) if dtype.is_floating_point else (0, 255),
    )
    if isinstance(batch, int):
        return replace(model, batch_limits=(batch, batch))
    allowed = program.range_constraints[batch.node.expr]
    fewest = int(allowed.lower) if allowed.lower > 2 else 1  # export reports 2 and accepts 1
    most = int(allowed.upper) if allowed.upper < sys.maxsize else None
    return replace(model, batch_limits=(fewest, most))
