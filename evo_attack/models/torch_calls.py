"""Watching and adjusting the torch functions that a network calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def _is_recurrent(function: Callable[..., Any]) -> bool:
    """An exported program calls them by such names as `lstm.input`."""
    return getattr(function, "__name__", "").partition(".")[0] in _RECURRENT


class CallWatcher(TorchFunctionMode):
    """Notices recurrent layers, and a `.view` that channels-last memory could not serve."""

    accepts_channels_last, is_recurrent = True, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self.is_recurrent |= _is_recurrent(func)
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
        if _is_recurrent(func) and len(args) == 9:
            # A packed sequence's lengths come second, and move the other arguments along.
            dropout = 5 if isinstance(args[3], bool) else 6
            if not args[dropout + 1]:
                args = (*args[:dropout], 0.0, True, *args[dropout + 2 :])
        return func(*args, **(kwargs or {}))
