"""Watching and adjusting the torch functions that a network calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def _name(function: Callable[..., Any]) -> str:
    """An exported program calls them by such names as `lstm.input`."""
    return getattr(function, "__name__", "").partition(".")[0]


class CallWatcher(TorchFunctionMode):
    """Notices recurrent layers, and a `.view` that channels-last memory could not serve.

    Attributes:
        activations: The number of values in each tensor that was returned.
        saw_layers: Whether a convolution or a linear layer ran, so that the work is torch's.
    """

    def __init__(self) -> None:
        super().__init__()
        self.accepts_channels_last, self.is_recurrent, self.saw_layers = True, False, False
        self.activations: list[int] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self.is_recurrent |= _name(func) in _RECURRENT
        self.saw_layers |= _name(func) in ("conv2d", "linear")
        if isinstance(result, Tensor):
            self.activations.append(result.numel())
        if func in (Tensor.view, Tensor.view_as, torch.ops.aten.view.default) and args[0].ndim == 4:
            try:
                other = torch.empty_like(args[0], memory_format=torch.channels_last)
                func(other, *args[1:], **kwargs)
            except RuntimeError:
                self.accepts_channels_last = False
        return result


class DifferentiableRecurrence(TorchFunctionMode):
    """cuDNN gives no gradient for a recurrent layer in eval mode.

    So each is run in training mode without its dropout, which gives the same answers.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _name(func) in _RECURRENT and len(args) == 9:
            # A packed sequence's lengths come second, and move the other arguments along.
            dropout = 5 if isinstance(args[3], bool) else 6
            if not args[dropout + 1]:
                args = (*args[:dropout], 0.0, True, *args[dropout + 2 :])
        return func(*args, **(kwargs or {}))
