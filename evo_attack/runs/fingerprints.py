"""What tells whether a run to be resumed still has the same model and images."""

import zlib
from typing import Any

import torch
from torch import Tensor, nn

from evo_attack.data.source import ImageSource
from evo_attack.models.backend import Backend
from evo_attack.models.model import Model
from evo_attack.randomness import private_global_generators


def checksum(tensor: Tensor | None, start: int = 0) -> int:
    if tensor is None or tensor.numel() == 0:
        return start
    return zlib.crc32(
        tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data, start
    )


def images_identity(source: ImageSource) -> dict[str, Any]:
    with private_global_generators(seed=0):
        return {
            "count": len(source),
            "shape": source.shape,
            "names checksum": zlib.crc32(ascii(list(source.names)).encode()),
            "labels checksum": checksum(source.labels),
            "pixels checksum": source.checksum(),
        }


def model_identity(model: Model) -> dict[str, Any]:
    """For a function or a server this is little more than a name; see `witness`."""
    identity = {key: value for key, value in model.describe().items() if key != "options"}
    key = "checksum" if isinstance(model.network, Backend) else "weights checksum"
    return identity | {key: network_checksum(model)}


def network_checksum(model: Model) -> int | str:
    if isinstance(model.network, Backend):
        return model.network.fingerprint()
    state = model.network.state_dict() if isinstance(model.network, nn.Module) else {}
    total = 0
    for value in state.values():
        dense = isinstance(value, Tensor) and value.layout == torch.strided
        if dense and not nn.parameter.is_lazy(value):
            total = checksum(value.dequantize() if value.is_quantized else value, total)
    return total


def name_of(function: object) -> str | None:
    return None if function is None else getattr(function, "__name__", type(function).__name__)
