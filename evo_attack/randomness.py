"""Seeds, and the protection of the user's global random generators."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import RLock
from typing import ClassVar

import numpy as np
import torch
from torch.backends import cudnn


class _Blocks:
    """The open blocks of all threads. The last to close restores what the first one found."""

    lock: ClassVar = RLock()
    open = 0
    restore_first: Callable[[], None]


def derived_seed(*path: int) -> int:
    """An independent seed for each (seed, unit index, ...)."""
    return int(np.random.SeedSequence(list(path)).generate_state(1)[0])


@contextmanager
def private_global_generators(seed: int | None = None) -> Iterator[None]:
    """Let models, datasets and stock DEAP draw from the global generators, then put them back."""
    with _Blocks.lock:
        restore = saved_global_generators()
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
            # torch.manual_seed would also reseed devices whose state was not saved.
            for generator in _torch_generators():
                generator.manual_seed(seed)
            # Timing cuDNN's algorithms would also cost seconds for each new batch size.
            cudnn.benchmark, cudnn.deterministic = False, True
        if _Blocks.open == 0:
            _Blocks.restore_first = restore
        _Blocks.open += 1
    try:
        yield
    finally:
        with _Blocks.lock:
            _Blocks.open -= 1
            (restore if _Blocks.open else _Blocks.restore_first)()


@contextmanager
def exclusive_global_generators(seed: int) -> Iterator[None]:
    """For a short piece of stock code, which a run in another thread must not reseed."""
    with _Blocks.lock, private_global_generators(seed):
        yield


def _torch_generators() -> list[torch.Generator]:
    return [torch.default_generator, *torch.cuda.default_generators]


def saved_global_generators() -> Callable[[], None]:
    """The function returned puts them back as they are now, with cuDNN's choice of algorithms."""
    generators = _torch_generators()
    python_state, numpy_state = random.getstate(), np.random.get_state()
    states = [generator.get_state() for generator in generators]
    algorithms = cudnn.benchmark, cudnn.deterministic

    def restore() -> None:
        cudnn.benchmark, cudnn.deterministic = algorithms
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)

    return restore
