"""Seeds, and the protection of the user's global random generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derived_seed(*path: int) -> int:
    """An independent seed for each (seed, unit index, ...)."""
    return int(np.random.SeedSequence(list(path)).generate_state(1)[0])


@contextmanager
def private_global_generators(seed: int | None = None) -> Iterator[None]:
    """Let models, datasets and stock DEAP draw from the global generators, then put them back."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else range(0)
    with torch.random.fork_rng(devices=gpus):
        try:
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed)
                # torch.manual_seed would also reseed devices whose state was not saved.
                torch.default_generator.manual_seed(seed)
                for gpu in gpus:
                    torch.cuda.default_generators[gpu].manual_seed(seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
