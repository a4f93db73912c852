"""One image's search for the largest c at which minimising c |r|^2 + loss(x + r) still fools."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

SHARPNESS = 20.0
"""The loss at the original. A sharp loss ignores the classes that are out of the race."""
TRIES_OF_C = 3
MOST_TRIES_OF_C = 12
OPTIONS = {"maxiter": 12, "maxfun": 24, "maxcor": 5, "ftol": 1e-4, "gtol": 0}
BISECTIONS = 8


class Question(NamedTuple):
    """A flat [0, 1] image, the class to reach, and what to divide the scores by.

    With the `final` one, `ran_low` says that the budget cut the search short.
    """

    image: np.ndarray
    target: int
    softness: float
    final: bool = False
    ran_low: bool = False


class Reply(NamedTuple):
    loss: float
    gradient: np.ndarray
    reached: bool


class _BudgetLow(Exception):
    pass


class LeastChange:
    """Its last question is its result, an 8-bit image. It asks at most `budget`."""

    def __init__(self, ask: Callable[[Question], Reply], original: np.ndarray, budget: int) -> None:
        self._ask, self.original, self.left = ask, original, budget
        self._kept_back = min(BISECTIONS + 1, (budget + 1) // 2)
        self.best: np.ndarray | None = None
        self.latest, self._ran_low = original, False

    def find(self, rivals: list[int], gaps: list[float]) -> None:
        """Aim at the rival whose boundary seems nearest. `gaps` say how far each one trails."""
        self.target, self.softness = rivals[0], 1.0
        with suppress(_BudgetLow):
            slopes = [self._slope(*rival) for rival in zip(rivals, gaps, strict=True)]
            nearest = int(np.argmax(slopes))
            self._aim(rivals[nearest], gaps[nearest])
            if slopes[nearest] > 0:
                # For a linear model, this c would put the minimum on the boundary.
                self._search_c(slopes[nearest] ** 2 / (4 * SHARPNESS))
        image = self._onto_the_grid()
        self._ask(Question(image, self.target, self.softness, final=True, ran_low=self._ran_low))

    def _aim(self, target: int, gap: float) -> None:
        self.target, self.softness = target, gap / SHARPNESS

    def _slope(self, target: int, gap: float) -> float:
        self._aim(target, gap)
        return float(np.linalg.norm(self._reply(self.original).gradient))

    def _search_c(self, c: float) -> None:
        fooling, failing, successes = 0.0, math.inf, 0
        for _ in range(MOST_TRIES_OF_C):
            if self._minimise(c):
                fooling, successes = c, successes + 1
            else:
                failing = c
            if successes >= TRIES_OF_C or failing < 1.5 * fooling:
                return
            if failing == math.inf:
                c *= 2
            else:
                c = math.sqrt(fooling * failing) if fooling else c / 4

    def _minimise(self, c: float) -> bool:
        """Go on from the latest image, and say whether the minimum fools the model.

        The box is kept by projecting the image and its slope. SciPy reads `bounds` value by value
        in Python, which for a photo takes several times as long as the model.
        """
        lowest, fools = math.inf, False

        def objective(free: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal lowest, fools
            image = free.clip(0, 1)
            reply, change = self._reply(image), image - self.original
            value = change @ change + reply.loss / c
            if value < lowest:
                lowest, fools, self.latest = value, reply.reached, image
            if reply.reached and (self.best is None or change @ change < self.best @ self.best):
                self.best = change
            slope = 2 * change + reply.gradient / c
            slope[((free <= 0) & (slope > 0)) | ((free >= 1) & (slope < 0))] = 0
            return value, slope

        # With bounds SciPy's first step is the whole slope, and without them it has length 1.
        # On defended models the first is far better, so that slope is made the unit.
        start = self.latest
        first = objective(start)
        unit = float(np.linalg.norm(first[1]))

        def in_units(step: np.ndarray) -> tuple[float, np.ndarray]:
            value, slope = objective(start + unit * step) if step.any() else first
            return value, unit * slope

        minimize(in_units, np.zeros_like(start), jac=True, method="L-BFGS-B", options=OPTIONS)
        return fools

    def _onto_the_grid(self) -> np.ndarray:
        """The least multiple of the best change that still fools once it is rounded to 8 bits."""
        change = self.latest - self.original if self.best is None else self.best
        failing, fooling, scale = 0.0, math.inf, 1.0

        # Without it, values that moved alike would cross a level all at once, and overshoot.
        dither = 0.3 * (np.arange(len(change)) * 0.618034 % 1 - 0.5)

        def scaled(factor: float) -> np.ndarray:
            return np.rint(np.clip(self.original + factor * change, 0, 1) * 255 + dither) / 255

        self._kept_back = 1
        with suppress(_BudgetLow):
            for attempt in range(2 * BISECTIONS if change.any() else 0):
                if self._reply(scaled(scale)).reached:
                    fooling = scale
                else:
                    failing = scale
                if fooling - failing < 0.005 * scale:
                    break
                stride = 1 + 0.02 * 2**attempt
                if failing and fooling < math.inf:
                    scale = (failing + fooling) / 2
                else:
                    scale = scale * stride if failing else scale / stride
        return scaled(fooling if fooling < math.inf else 1.0)

    def _reply(self, image: np.ndarray) -> Reply:
        if self.left <= self._kept_back:
            self._ran_low = True
            raise _BudgetLow
        self.left -= 1
        return self._ask(Question(image, self.target, self.softness))
