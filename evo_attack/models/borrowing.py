"""Using somebody's modules and handing them back as they were."""

import inspect
import threading
from annotationlib import Format
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from evo_attack.errors import InputError

_BORROWERS = WeakKeyDictionary[nn.Module, int]()
"""The thread that has borrowed each module."""
_RETURNS = threading.Condition()


class ModuleGuard:
    """Borrowed modules, in eval mode, whose tensors are as before once they are given back.

    They work on copies, except that weights on an accelerator stay in place and have their copy on
    the host: a large model leaves no room for a second one.

    The modules themselves are kept, not copied, so that their hooks and counters see every call.
    """

    def __init__(self, waits: bool = False) -> None:
        self._waits, self._claimed = waits, list[nn.Module]()
        self._roots: list[nn.Module] = []
        self._modules: dict[nn.Module, tuple[bool | None, dict[str, Tensor | None]]] = {}
        self._replaced: list[tuple[nn.Module, str, nn.Parameter]] = []
        self._tensors: dict[Tensor, Tensor] = {}
        self._backups: dict[Tensor, Tensor] = {}

    def borrow(self, root: nn.Module) -> None:
        if root in self._modules:
            return
        self._claim(list(root.modules()))
        self._roots.append(root)
        for module in root.modules():
            training = getattr(module, "training", None)  # a frozen TorchScript module has no mode
            self._modules.setdefault(module, (training, dict(module._buffers.items())))
        self._replace_inference_tensors(root)
        for tensor in chain(root.parameters(), root.buffers()):
            if tensor not in self._tensors and not nn.parameter.is_lazy(tensor):
                self._tensors[tensor] = tensor.data
                if isinstance(tensor, nn.Parameter) and not (tensor.is_cpu or tensor.is_meta):
                    self._backups[tensor] = tensor.data.cpu()
                else:
                    tensor.data = tensor.data.clone()
        if self._modules[root][0] is not None:
            set_mode(root, False)

    @torch.inference_mode(False)
    def _replace_inference_tensors(self, root: nn.Module) -> None:
        """Those of a module that was built in inference mode can take no part in a gradient."""
        for module in root.modules():
            for name, weight in list(module._parameters.items()):
                if weight is not None and _is_inference(weight):
                    self._replaced.append((module, name, weight))
                    module._parameters[name] = nn.Parameter(weight.clone(), requires_grad=False)
            for name, buffer in list(module._buffers.items()):
                if buffer is not None and _is_inference(buffer):
                    module._buffers[name] = buffer.clone()

    def _claim(self, modules: list[nn.Module]) -> None:
        thread = threading.get_ident()
        with _RETURNS:
            while any(_BORROWERS.get(module, thread) != thread for module in modules):
                if not self._waits:
                    raise InputError(
                        "Another thread is using this module. Wait for it, or give each run its "
                        "own copy (copy.deepcopy)."
                    )
                _RETURNS.wait()
            fresh = [module for module in modules if module not in _BORROWERS]
            _BORROWERS.update(dict.fromkeys(fresh, thread))
            self._claimed += fresh

    def release(self) -> None:
        """Let other threads have the modules, as they now are."""
        with _RETURNS:
            for module in self._claimed:
                _BORROWERS.pop(module, None)  # at exit the collector may have been first
            self._claimed = []
            _RETURNS.notify_all()

    @contextmanager
    def borrowing_all_called(self) -> Iterator[None]:
        """Also borrow the modules that a plain function turns out to call.

        One that is on the CPU follows its input to an accelerator.
        """
        thread = threading.get_ident()

        def borrow_if_ours(module: nn.Module, inputs: Any) -> None:
            # A function that calls a `Model` opens a guard of its own, which ends sooner.
            if threading.get_ident() == thread and _BORROWERS.get(module) != thread:
                self.borrow(module)
                if inputs and isinstance(inputs[0], Tensor) and not inputs[0].is_cpu:
                    own = {*module.parameters(), *module.buffers()} & self._tensors.keys()
                    if all(tensor.is_cpu for tensor in own):
                        self.move(inputs[0].device, own)

        with register_module_forward_pre_hook(borrow_if_ours):
            yield

    @property
    def has_convolutions(self) -> bool:
        return any(
            tensor.ndim == 4 and isinstance(tensor, nn.Parameter) for tensor in self._tensors
        )

    def move(self, device: torch.device | None, only: Iterable[Tensor] | None = None) -> None:
        """With no `device`, each tensor goes back to the one that it came from."""
        for tensor in self._tensors if only is None else only:
            tensor.data = tensor.data.to(device or self._tensors[tensor].device)
        for module in self._modules:
            if isinstance(module, nn.RNNBase):  # or cuDNN would gather its weights at every call
                module.flatten_parameters()

    def lay_out(self, layout: torch.memory_format) -> None:
        for tensor in self._tensors:
            in_place = tensor in self._backups and tensor.device == self._tensors[tensor].device
            if tensor.ndim == 4 and not in_place:
                tensor.data = tensor.data.clone(memory_format=layout)

    def give_back(self) -> None:
        for root in self._roots:
            if (training := self._modules[root][0]) is not None:
                set_mode(root, training)
        for module, (training, buffers) in self._modules.items():
            if training is not None:
                module.training = training
            for name, buffer in buffers.items():
                module._buffers[name] = buffer
        for module, name, weight in self._replaced:
            module._parameters[name] = weight
        for tensor, data in self._tensors.items():
            tensor.data = data
        for tensor, backup in self._backups.items():
            tensor.data.copy_(backup)
        self.release()


def set_mode(module: nn.Module, training: bool) -> None:
    if not all(map(_train_sets_a_mode, module.modules())):
        for part in module.modules():
            part.training = training
        return
    with suppress(NotImplementedError):  # an exported program has no modes
        module.train(training)


def _train_sets_a_mode(module: nn.Module) -> bool:
    """Some libraries' `train` begins a training job."""
    if type(module).train is nn.Module.train:
        return True
    first = next(
        iter(inspect.signature(module.train, annotation_format=Format.STRING).parameters.values()),
        None,
    )
    return first is not None and (first.name == "mode" or isinstance(first.default, bool))


def _is_inference(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and tensor.is_inference()
