"""Which searches an audit may run, in their order."""

import math
from typing import NamedTuple

from evo_attack.data.image_format import Shape
from evo_attack.methods.base import Method
from evo_attack.methods.query_only import L2, Linf, Patch, Pixel
from evo_attack.methods.suites import Entry, Threats
from evo_attack.methods.with_gradients import APGD, SparsePGD
from evo_attack.threats import PixelThreat, Threat

MOST_LEVELS, MOST_RMS, MOST_PIXELS = "128/255", 0.25, 400
"""How large a change the searches for the least one begin from."""


class Step(NamedTuple):
    """A search for the least change has this `weight` in the whole audit.

    One of the survivors at a usual bound is `last`, and has that weight for each of them.

    Attributes:
        without_gradients: Whether it is needed only where there are none.
        narrows: Whether it is to begin near the least changes that have been found by then.
    """

    entry: Entry
    weight: float
    without_gradients: bool = False
    narrows: bool = False


def usual_threats(shape: Shape) -> list[Threat]:
    """Those of a default comparison, from the small bounds to the large."""
    threats = dict.fromkeys(entry.method.threat for entry in Threats().entries())
    return [own for own in threats if own.name != "pixel" or own.bound <= shape[1] * shape[2]]


def audit_steps(shape: Shape) -> list[Step]:
    """The large bounds go first: an image that holds there needs no search at the small ones."""
    _, height, width = shape
    pixels = min(max(height * width // 20, 8), MOST_PIXELS, height * width)
    length = max(round(MOST_RMS * math.sqrt(math.prod(shape)), 1), 1)
    noise, spread = Linf(MOST_LEVELS, shrink=True), L2(length, shrink=True)
    steps = [
        Step(Entry(APGD(MOST_LEVELS, shrink=True)), 0.07),
        Step(Entry(APGD(length, "l2", shrink=True)), 0.06),
        Step(Entry(SparsePGD(pixels, shrink=True)), 0.05),
        Step(Entry(noise, with_surrogate=True), 0.05),
        Step(Entry(spread, with_surrogate=True), 0.05),
        Step(Entry(noise), 0.08),
        Step(Entry(noise, labels_only=True), 0.05),
        Step(Entry(spread), 0.06),
        # By scores it drops one pixel a step, so labels first show where to begin.
        Step(Entry(Pixel(pixels, shrink=True), labels_only=True), 0.04, without_gradients=True),
        Step(Entry(Pixel(pixels, shrink=True)), 0.08, narrows=True),
        Step(Entry(Patch(max(min(height, width) // 2, 1), shrink=True)), 0.04),
    ]
    for threat in reversed(usual_threats(shape)):
        with_gradients, by_queries = _methods_for(threat)
        # One pixel leaves few candidates, so its searches level off early.
        weight = 0.2 if threat == PixelThreat(1) else 1
        steps.append(Step(Entry(with_gradients, last=True), 0.6 * weight))
        if threat.name != "pixel":  # paint hardly transfers
            steps.append(Step(Entry(by_queries, last=True, with_surrogate=True), 0.1))
        steps.append(Step(Entry(by_queries, last=True), weight))
    return steps


def _methods_for(threat: Threat) -> tuple[Method, Method]:
    if threat.name == "pixel":
        return SparsePGD(int(threat.bound)), Pixel(int(threat.bound))
    if threat.name == "linf":
        return APGD(threat.bound / 255), Linf(threat.bound / 255)
    return APGD(threat.bound, "l2"), L2(threat.bound)
