"""Where a model runs, and how much of a run fits there at once."""

from collections import Counter

import torch
from torch import nn

from evo_attack.data.image_format import Shape
from evo_attack.errors import InputError
from evo_attack.models.description import Description
from evo_attack.settings import EngineSettings

REPEATS_TO_REPAY = 8


def choose_device(name: str | None, network: object) -> torch.device:
    if name is None:
        weights = network.parameters() if isinstance(network, nn.Module) else ()
        on_gpu = next((weight.device for weight in weights if weight.is_cuda), None)
        return on_gpu or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:200]
        raise InputError(f"The device {name!r} cannot be used here: {reason}") from error


def default_batch_size(shape: Shape, device: torch.device) -> int:
    """A power of two with which a usual network fits a CPU's cache, or fills a GPU."""
    pixels, fewest, most = (2**16, 4, 1024) if device.type == "cpu" else (2**24, 8, 16384)
    return min(max(_power_of_two_within(pixels // (shape[1] * shape[2])), fewest), most)


def batch_size_by_activations(activations: list[int], images: int) -> int:
    """For a CPU, from the values that each of a network's operations gave for so many images.

    Larger batches share out the fixed cost of an operation, until the usual activation leaves the
    cache, the widest needs fresh pages each time, or a gradient must keep too many.
    """
    total = sum(activations)
    room = min(2**20 * len(activations) / total, 2**23 / max(activations), 2**27 / total)
    return min(_power_of_two_within(int(room * images)), 1024)


def _power_of_two_within(count: int) -> int:
    return 1 << (max(count, 1).bit_length() - 1)


def batch_size_for(
    model: Description, shape: Shape, device: torch.device, engine: EngineSettings
) -> int:
    fewest, most = model.batch_limits
    if model.remote:  # about a megabyte as binary
        usual = min(max(2**16 // (shape[1] * shape[2]), 1), 32)
    else:
        usual = default_batch_size(shape, device if model.differentiable else torch.device("cpu"))
    batch_size = engine.batch_size or max(usual, fewest)
    if batch_size < fewest:
        raise InputError(f"batch_size is {batch_size}; the model needs {fewest} a call.")
    return min(batch_size, most or batch_size)


class BatchSizes:
    """cuDNN plans every convolution afresh for each new batch size, which outlasts many calls.

    So an odd batch is cut into a multiple of 256, one of 16 and the rest, unless it keeps coming
    back. Padding it would send images that nobody asked about.
    """

    def __init__(self) -> None:
        self._wanted = Counter[int]()

    def pieces(self, count: int) -> list[int]:
        self._wanted[count] += 1
        if self._wanted[count] > REPEATS_TO_REPAY:
            return [count]
        return [size for size in (count // 256 * 256, count % 256 // 16 * 16, count % 16) if size]
