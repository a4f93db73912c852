"""One more class for a classifier, in place."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from evo_attack.errors import InputError, ModelError


@torch.no_grad()
def add_class(network: nn.Module, outputs: Callable[[], Tensor]) -> None:
    """Its score starts as the mean of the others, so that no prediction changes.

    `outputs` runs the network on some images. That shows which layer gives the scores, which need
    not be the last one defined.
    """
    before = outputs()
    if before.shape[1] == 1:
        raise InputError("A class for fooling images needs a model with a score per class.")
    for layer in reversed(list(network.modules())):
        own = dict(layer.named_parameters(recurse=False))
        rows = {name: own[name] for name in ("weight", "bias") if name in own}
        if not rows or any(value.shape[:1] != before.shape[1:] for value in rows.values()):
            continue
        for name, value in rows.items():
            setattr(layer, name, nn.Parameter(torch.cat([value, value.mean(0, keepdim=True)])))
        if _has_grown(before, outputs):
            for size in vars(layer).keys() & {"out_features", "out_channels"}:
                setattr(layer, size, before.shape[1] + 1)
            return
        for name, value in rows.items():
            setattr(layer, name, value)
    raise InputError(
        "A class for fooling images cannot be added, since no one layer of this network gives a "
        "score per class. Give it one more output yourself, and name that class 'fooling image'."
    )


def _has_grown(before: Tensor, outputs: Callable[[], Tensor]) -> bool:
    try:
        return outputs().shape[1] == before.shape[1] + 1
    except ModelError:
        return False
