"""Networks that run outside torch, and take NumPy arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from threading import Lock
from typing import Any

import numpy as np

from evo_attack.errors import InputError

Resend = Callable[[int, str], None]
"""Told how many images are about to be sent again, and why. It raises if they may not be."""


class Abandoned(Exception):
    """Another batch of the same call has failed for good."""


class Dispatch:
    """The images of one call, which are all counted before the first goes out.

    If the call fails, those that never left are taken off the count again.
    """

    def __init__(self, count: int, resend: Resend | None = None) -> None:
        self._unsent, self._resend = count, resend
        self._is_closed, self._lock = False, Lock()

    def send(self, count: int) -> None:
        """So many go out now."""
        with self._lock:
            if self._is_closed:
                raise Abandoned
            self._unsent -= count

    def repeat(self, count: int, cause: str) -> None:
        """So many are to go out once more."""
        with self._lock:
            if self._is_closed:
                raise Abandoned
            if self._resend:
                self._resend(count, cause)
            self._unsent += count

    def close(self) -> int:
        """Let nothing more go out, and say how many images never did."""
        with self._lock:
            self._is_closed = True
            return self._unsent


class Backend(ABC):
    """Attributes describe the input, as far as the backend has declared it."""

    sizes: Sequence[int | None] | None = None
    """Of each axis, the batch first; None where it is free."""
    dtype: np.dtype = np.dtype(np.float32)
    class_names: Sequence[str] = ()
    most_per_call: int | None = None
    remote = takes_files = False
    first_exchange: tuple[str, str] | None = None
    """Of a server: a request and its reply, shortened and safe to show."""
    batches_per_call = 16
    """Enough to keep it busy, and few enough that little is lost if the call fails."""

    def __call__(self, inputs: Any) -> Any:
        return self.answer([self.converted(np.asarray(inputs))], Dispatch(len(inputs)))[0][1]

    @abstractmethod
    def answer(self, batches: list[np.ndarray], dispatch: Dispatch) -> list[tuple[int, Any]]:
        """In order, what was returned for each batch or part of one, and for how many images."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes when the model does."""

    def scrubbed(self, message: str) -> str:
        """A message that quotes an answer, made safe to show."""
        return message

    def converted(self, inputs: np.ndarray) -> np.ndarray:
        if self.dtype.kind in "iu":
            limits, inputs = np.iinfo(self.dtype), np.rint(inputs)
            if inputs.min() < limits.min or inputs.max() > limits.max:
                raise InputError(
                    f"The model takes {self.dtype}, which cannot hold normalised values."
                )
        return np.ascontiguousarray(inputs, self.dtype)


def declared_sizes(sizes: Sequence[Any]) -> list[int | None]:
    """Free sizes come as -1, a name or nothing, and fixed ones sometimes as text."""
    return [int(size) if str(size).isdecimal() and int(size) > 0 else None for size in sizes]
