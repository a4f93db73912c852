"""Labels in memory, as class indices."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from evo_attack.data.classes import Classes
from evo_attack.errors import InputError


def to_indices(given: Any, classes: Classes, what: str = "labels") -> Tensor:
    """int64 (N,) from numbers, class names or one-hot rows; a single value gives (1,)."""
    if isinstance(given, Tensor):
        given = given.detach().cpu().double()
    try:
        values = np.atleast_1d(np.asarray(given))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} must be class numbers or names, one per image.") from error
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
        values = values.argmax(1)
    if values.ndim != 1:
        raise InputError(f"{what} must hold one class per image, but have shape {values.shape}.")
    if values.dtype.kind in "USO":
        return torch.tensor(classes.indices(values.astype(str).tolist(), what), dtype=torch.int64)
    values = values.astype(np.float64)
    unusable = ~((values >= 0) & (values < 2**31) & (values == values.round()))
    if unusable.any():
        raise InputError(f"{what} must be whole numbers from 0 up; found {values[unusable][0]:g}.")
    return torch.from_numpy(values.astype(np.int64))
