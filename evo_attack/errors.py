"""What the package raises and warns, and the checks that settings share."""

import importlib
import math
import warnings
from collections.abc import Collection, Sequence
from numbers import Integral
from types import ModuleType
from typing import Any

from evo_attack.redaction import without_url_credentials


class EndsCall(Exception):
    """What can end a call to the model. `unsent`: how many of its images never went out."""

    unsent = 0


class EvoAttackError(EndsCall):
    """A fault whose message names its cause. The command line prints it without a traceback."""

    def __init__(self, message: str = "") -> None:
        # Messages quote what the user typed, and a URL can be typed in any place.
        super().__init__(without_url_credentials(message))


class InputError(EvoAttackError, ValueError):
    """A model, image, label or setting that cannot be used as given."""


class Unsupported(InputError):
    """A method needs more than the model tells. A comparison skips it."""


class NoGradients(Unsupported):
    """A backward pass failed. The message is the reason alone."""


class NoHead(InputError):
    """A published network has no trained classifier on top. It can still be a surrogate."""


class UnlistedClasses(InputError):
    """Classes came by name, and the model has no list of them. Its answers may supply one.

    Attributes:
        sent: The images that the model received before this showed.
    """

    sent = 0


class ModelError(EvoAttackError, RuntimeError):
    """The model failed while it was being asked."""


class QueriesExhausted(EndsCall):
    """The next call to the model would pass `max_queries`."""


class EvoAttackWarning(UserWarning):
    """Something that puts a run's figures in doubt."""


def warn(message: str) -> None:
    warnings.warn(message, EvoAttackWarning, stacklevel=2)


def require_integer(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of {least} or more, not {value!r}.")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def listed(items: Sequence[object], most: int = 5) -> str:
    """The first few items, for a message."""
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def described(error: BaseException) -> str:
    """Somebody else's exception as a short phrase."""
    return f"{type(error).__name__}: {str(error).strip()[:500]}"


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether this error, or one that caused it, says so."""
    if error is None:
        return False
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "failed to allocate")
    named = "MemoryError" in type(error).__name__ or any(p in str(error).lower() for p in phrases)
    return named or is_out_of_memory(error.__cause__)


def import_extra(module: str, extra: str, package: str | None = None) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {module} (the `{extra}` extra). Install it: "
            f"pip install {package or module}"
        ) from error


def parse_amount(name: str, amount: Any) -> float:
    try:
        above, _, below = amount.partition("/") if isinstance(amount, str) else (amount, "", "")
        value = float(above) / float(below or 1)
    except TypeError, ValueError, ZeroDivisionError:
        value = math.nan
    if not 0 < value < math.inf:
        raise InputError(f"{name} must be a positive number or a fraction, not {amount!r}.")
    return value
