"""A model made ready on a device, for the length of one run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from evo_attack.data.classes import Classes
from evo_attack.data.image_format import shape_text
from evo_attack.errors import (
    EndsCall,
    EvoAttackError,
    InputError,
    ModelError,
    NoGradients,
    UnlistedClasses,
    described,
)
from evo_attack.models.backend import Backend, Dispatch, Resend
from evo_attack.models.borrowing import ModuleGuard
from evo_attack.models.description import Description
from evo_attack.models.devices import BatchSizes, batch_size_by_activations, choose_device
from evo_attack.models.layouts import arranged
from evo_attack.models.outputs import OutputReader
from evo_attack.models.torch_calls import CallWatcher, DifferentiableRecurrence

GPU_REFUSED = "GPU refused"
TENSOR_REFUSED = "tensor refused"


class Session:
    """Calls the network with its normalisation, in its precision and its fastest layout.

    Attributes:
        device: Where the caller keeps its tensors, and where scores come back.
        rounding: The relative error to expect between two answers to the same image.
        most_that_fit: The batch size to which a lack of memory has driven the run.
        roomy_batch: The batch size for which the first call has shown room, or else 0.
    """

    def __init__(
        self, model: Description, device: torch.device, guard: ModuleGuard, compile: bool
    ) -> None:
        self.model, self.device = model, device
        self.layout = torch.contiguous_format
        self.most_that_fit: int | None = None
        self.roomy_batch = 0
        backend = model.network if isinstance(model.network, Backend) else None
        self.batches_per_call = backend.batches_per_call if backend else 1
        self.reader, self._takes_numpy = OutputReader(model), model.input_type == "numpy"
        self.network_device = torch.device("cpu") if backend or self._takes_numpy else device
        self._tensor_failure = ""
        # GPUs convolve in TF32, and a server may have one.
        self.rounding = 1e-4 if device.type == "cpu" and not model.remote else 5e-3
        self._guard, self.compiles = guard, compile
        self._call: Callable[[Any], Any] = self._first_call
        self._compiled: Callable[[Any], Any] | None = None
        self._sizes: BatchSizes | None = None
        self._dtype = model.input_dtype or torch.float32
        if isinstance(model.network, nn.Module):
            guard.borrow(model.network)
            if _is_quantised(model.network):  # whose kernels are for the CPU alone
                self.network_device = torch.device("cpu")
            guard.move(self.network_device)
            self._dtype = model.input_dtype or _input_dtype(model.network)
        if device.type == "cpu":
            _keep_freed_memory()
        self._normalise = any(model.mean) or any(value != 1 for value in model.std)
        self._mean = torch.tensor(model.mean, device=device).view(-1, 1, 1)
        self._std = torch.tensor(model.std, device=device).view(-1, 1, 1)

    def scores(
        self,
        images: Tensor,
        batch_size: int | None = None,
        resend: Resend | None = None,
        of_classes: bool = True,
    ) -> Tensor:
        """(N, columns) outputs, float32 or wider, for uint8 or [0, 1] float NCHW images.

        A `Backend` cuts them into batches itself, and reports what it sends again. Outputs
        that are not `of_classes` keep their shape.
        """
        inputs, dispatch = self._prepared(images), Dispatch(len(images), resend)
        try:
            parts = self._forward(inputs, batch_size or len(images), dispatch)
        except EndsCall as error:
            error.unsent = dispatch.close()
            raise
        except Exception as error:
            failure = self._failure(images, error)
            failure.unsent = dispatch.close()
            raise failure from error
        read = self.reader.table if of_classes else self.reader.any_tensor
        try:
            tables = [read(returned, count) for count, returned in parts]
        except EvoAttackError as error:
            if isinstance(error, UnlistedClasses):
                error.sent = len(images)
            if isinstance(self.model.network, Backend):
                error.args = (self.model.network.scrubbed(str(error)),)
            raise
        if len({table.shape[1:] for table in tables}) > 1:
            raise ModelError("The model's replies differ in their number of scores.")
        scores = tables[0] if len(tables) == 1 else torch.cat(tables)
        for dtype in (self._dtype, scores.dtype):
            if dtype.is_floating_point:
                self.rounding = max(self.rounding, 4 * torch.finfo(dtype).eps)
        wide = scores.dtype in (torch.float64, torch.int64, torch.int32)
        # A copy, since a network may write its next answer into the same memory.
        return scores.to(self.device, torch.float64 if wide else torch.float32, copy=True)

    def pieces(self, count: int) -> list[int]:
        """The sizes of the calls in which so many images are best sent."""
        return self._sizes.pieces(count) if self._sizes else [count]

    def uncompiled_scores(self, *arguments: Any) -> Tensor:
        """`scores`, from the network as it was given."""
        compiled, self._compiled = self._compiled, None
        try:
            return self.scores(*arguments)
        finally:
            self._compiled = compiled or self._compiled

    def expect(self, classes: Classes) -> None:
        """For a network whose classes have been changed in place."""
        self.model = replace(self.model, classes=classes)
        self.reader = OutputReader(self.model)

    def require_told_apart(self, classes: Tensor | None) -> None:
        """A model that answers by name cannot show which of two namesakes it means."""
        names = self.model.class_names
        for index in (
            classes.unique().tolist() if self.reader.by_name and classes is not None else ()
        ):
            if 0 <= index < len(names) and (first := names.index(names[index])) < index:
                raise InputError(
                    f"The model answers by name, and classes {first} and {index} are both called "
                    f"{names[index]!r}. It cannot tell them apart, so use {first} for both."
                )

    def _failure(self, images: Tensor, error: Exception) -> ModelError:
        cause = described(error)
        if self._tensor_failure and self._takes_numpy and self._call == self._first_call:
            cause = f"as a tensor, {self._tensor_failure}; as a NumPy array, {cause}"
        elif not self._takes_numpy:
            self._tensor_failure = cause
        return ModelError(
            f"The model failed on {len(images)} image(s) of {shape_text(images.shape[1:])} "
            f"({cause}). If it takes another size, order of axes or fewer images at once, set "
            "shape (--shape), layout (--layout) or batch_size (--batch-size)."
        )

    def _forward(
        self, inputs: Tensor, batch_size: int, dispatch: Dispatch
    ) -> list[tuple[int, Any]]:
        network = self.model.network
        if not isinstance(network, Backend):
            if self._takes_numpy and inputs.requires_grad:
                raise NoGradients("the model takes NumPy arrays, which carry none")
            inputs = inputs if self._dtype.is_floating_point else inputs.round()
            inputs = inputs.to(self.network_device, self._dtype)
            call = self._compiled or self._call
            dispatch.send(len(inputs))
            return [(len(inputs), call(inputs.numpy() if self._takes_numpy else inputs))]
        array = network.converted(inputs.cpu().numpy())
        batches = [array[start : start + batch_size] for start in range(0, len(array), batch_size)]
        return network.answer(batches, dispatch)

    def _prepared(self, images: Tensor) -> Tensor:
        # Always a fresh tensor: a network may change its input in place.
        inputs = images.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if self.model.channel_order == "bgr":
            inputs = inputs.flip(1)
        black, white = self.model.input_range
        full = 255 if images.dtype == torch.uint8 else 1
        if white - black != full:
            inputs /= full / (white - black)
        if black:
            inputs += black
        if self._normalise:
            if max(len(self._mean), len(self._std)) > inputs.shape[1]:
                raise InputError("mean and std have more values than the images have channels.")
            inputs.sub_(self._mean).div_(self._std)
        # Last, since arithmetic across three interleaved channels is several times slower.
        return arranged(inputs.to(memory_format=self.layout), self.model.layout)

    def fall_back(self, error: Exception, may_leave_device: bool) -> str | None:
        """After a failed call, give up one optimisation and name it; None if there is none."""
        if self.layout == torch.channels_last:
            self._lay_out(torch.contiguous_format)
            return "channels-last refused"
        is_module = isinstance(self.model.network, nn.Module)
        # A function may come to a module or a tensor on the CPU that its first call did not use.
        strayed = not is_module and isinstance(error.__cause__, RuntimeError)
        may_leave_device &= strayed or self._call == self._first_call
        if may_leave_device and self.network_device.type != "cpu":
            self.network_device, self._sizes = torch.device("cpu"), None
            self._guard.move(self.network_device if is_module else None)
            return GPU_REFUSED
        if (
            self._call == self._first_call
            and not (self._takes_numpy or self.model.input_type)
            and not isinstance(self.model.network, nn.Module | Backend)
        ):
            self._takes_numpy, self.network_device = True, torch.device("cpu")
            return TENSOR_REFUSED
        return None

    def _first_call(self, inputs: Any) -> Any:
        """Watching one real call tells what the network accepts, at no extra query."""
        network = self.model.network
        with self._guard.borrowing_all_called(), CallWatcher() as watcher:
            returned = _with_recurrent_gradients(network, inputs)
        if (
            self._guard.has_convolutions
            and watcher.accepts_channels_last
            and self.model.layout == "nchw"
            and not self._takes_numpy
        ):
            self._lay_out(torch.channels_last)
        is_free = self.model.batch_limits[0] == 1
        if self.network_device.type != "cpu" and self._guard.has_convolutions and is_free:
            self._sizes = BatchSizes()
        if self.network_device.type == "cpu" and watcher.saw_layers and _shows_its_work(network):
            self.roomy_batch = batch_size_by_activations(watcher.activations, len(inputs))

        def ready(call: Callable[[Any], Any]) -> Callable[[Any], Any]:
            return partial(_with_recurrent_gradients, call) if watcher.is_recurrent else call

        self._call = ready(network)
        if self.compiles:
            self._compiled = ready(torch.compile(network, dynamic=True))
        return returned

    def _lay_out(self, layout: torch.memory_format) -> None:
        self.layout = layout
        self._guard.lay_out(layout)


@contextmanager
def open_session(
    model: Description, device: str | None, compile: bool = False, *, waits: bool = False
) -> Iterator[Session]:
    """The user's modules are as they were when the block ends, however it ends.

    Modules that another thread is using are refused, unless the session `waits` for them.
    """
    guard = ModuleGuard(waits)
    try:
        yield Session(model, choose_device(device, model.network), guard, compile)
    finally:
        guard.give_back()


def _keep_freed_memory() -> None:
    """Spare each batch the page faults of fresh memory, which can cost a third of the time.

    glibc returns freed memory to the system above twice the largest block (to 32 MB) yet freed.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def _with_recurrent_gradients(network: Callable[[Tensor], Any], inputs: Any) -> Any:
    needs_gradient = isinstance(inputs, Tensor) and inputs.requires_grad
    with DifferentiableRecurrence() if needs_gradient else nullcontext():
        return network(inputs)


def _shows_its_work(network: object) -> bool:
    """A function may call anything, and TorchScript's operations cannot be watched."""
    return isinstance(network, nn.Module) and not any(
        isinstance(module, torch.jit.ScriptModule) for module in network.modules()
    )


def _is_quantised(network: nn.Module) -> bool:
    return any(".quantized." in type(module).__module__ for module in network.modules())


def _input_dtype(network: nn.Module) -> torch.dtype:
    floating = (weight.dtype for weight in network.parameters() if weight.is_floating_point())
    return next(floating, torch.float32)
