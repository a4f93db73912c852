"""Using somebody's modules and handing them back as they were."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook


class Loan:
    """Borrowed modules, in eval mode and working on copies of their tensors.

    The modules themselves are kept, not copied, so that their hooks and counters see every call.
    """

    def __init__(self) -> None:
        self._roots: list[nn.Module] = []
        self._modules: dict[nn.Module, tuple[bool, dict[str, Tensor | None]]] = {}
        self._tensors: dict[Tensor, Tensor] = {}

    def borrow(self, root: nn.Module) -> None:
        if root in self._modules:
            return
        self._roots.append(root)
        for module in root.modules():
            self._modules.setdefault(module, (module.training, dict(module._buffers.items())))
        for tensor in chain(root.parameters(), root.buffers()):
            if tensor not in self._tensors and not nn.parameter.is_lazy(tensor):
                self._tensors[tensor] = tensor.data
                tensor.data = tensor.data.clone()
        set_mode(root, False)

    @contextmanager
    def borrowing_all_called(self) -> Iterator[None]:
        """Also borrow the modules that a plain function turns out to call."""
        thread = threading.get_ident()

        def borrow_if_ours(module: nn.Module, _: Any) -> None:
            if threading.get_ident() == thread:
                self.borrow(module)

        with register_module_forward_pre_hook(borrow_if_ours):
            yield

    @property
    def has_convolutions(self) -> bool:
        return any(
            tensor.ndim == 4 and isinstance(tensor, nn.Parameter) for tensor in self._tensors
        )

    def move(self, device: torch.device) -> None:
        for tensor in self._tensors:
            tensor.data = tensor.data.to(device)

    def lay_out(self, layout: torch.memory_format) -> None:
        for tensor in self._tensors:
            if tensor.ndim == 4:
                tensor.data = tensor.data.clone(memory_format=layout)

    def give_back(self) -> None:
        for root in self._roots:
            set_mode(root, self._modules[root][0])
        for module, (training, buffers) in self._modules.items():
            module.training = training
            for name, buffer in buffers.items():
                module._buffers[name] = buffer
        for tensor, data in self._tensors.items():
            tensor.data = data


def set_mode(module: nn.Module, training: bool) -> None:
    with suppress(NotImplementedError):  # an exported program has no modes
        module.train(training)
