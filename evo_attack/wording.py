"""Numbers as the terminal, the pictures and the reports write them."""

import math


def percent(probability: float) -> str:
    """Rounded down, so that a confidence is never overstated."""
    return f"{math.floor(probability * 10_000 + 1e-3) / 100:.2f}%"


def share(count: int, total: int) -> str:
    """A rate that names its denominator."""
    return f"{count:,} of {total:,}" + (f" ({count / total:.1%})" if total else "")
