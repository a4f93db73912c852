"""How many images go to a model at once. It follows from a rule, never from timings."""

import torch

from evo_attack.errors import InputError
from evo_attack.image_format import Shape
from evo_attack.models.model import Model
from evo_attack.settings import EngineSettings


def default_batch_size(shape: Shape, device: torch.device) -> int:
    """A power of two whose activations fit a CPU's cache, or fill a GPU."""
    pixels, fewest, most = (2**16, 4, 1024) if device.type == "cpu" else (2**24, 8, 16384)
    fitting = max(1, pixels // (shape[1] * shape[2]))
    return min(max(1 << (fitting.bit_length() - 1), fewest), most)


def batch_size_for(model: Model, shape: Shape, device: torch.device, engine: EngineSettings) -> int:
    fewest, most = model.batch_limits
    if model.remote:  # about a megabyte as binary
        usual = min(max(2**16 // (shape[1] * shape[2]), 1), 32)
    else:
        usual = default_batch_size(shape, device if model.differentiable else torch.device("cpu"))
    batch_size = engine.batch_size or max(usual, fewest)
    if batch_size < fewest:
        raise InputError(f"batch_size is {batch_size}; the model needs {fewest} a call.")
    return min(batch_size, most or batch_size)
