"""How many queries an audit may send, and on how many images."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from torch import nn

from evo_attack.data.image_format import Shape
from evo_attack.errors import InputError, require_integer
from evo_attack.models.devices import choose_device
from evo_attack.models.model import Model

SERVED_QUERIES, FEWEST_QUERIES = 20_000, 500
WORK, QUERIES = {"cpu": 9e12, "cuda": 8e14}, {"cpu": (6000, 400_000), "cuda": (50_000, 1_000_000)}
"""By device: the floating-point operations of a default audit, and its fewest and most queries."""
USUAL_WORK_PER_PIXEL = 70_000
"""A ResNet's. A network that does far fewer is held up by its memory, and so is little quicker."""
ENOUGH_IMAGES = 100
"""From here on, the searches grow until each image has 4,000 queries."""
MOST_IMAGES, MOST_PER_IMAGE = 1000, 4000
SECONDS_PER_QUERY, SECONDS_PER_VALUE, SECONDS_PER_GENERATION = 1e-4, 2e-8, 3e-3
"""About what the searches themselves take."""


@contextmanager
def counting_operations(model: Model) -> Iterator[list[int]]:
    """Gathers those of each call to a convolution or a linear layer, if the model shows any."""
    counts: list[int] = []

    def note(layer: Any, _: object, output: Any) -> None:
        counts.append(2 * output.numel() * math.prod(layer.weight.shape[1:]))

    layers = model.network.modules() if isinstance(model.network, nn.Module) else ()
    with ExitStack() as hooks:
        for layer in layers:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                hooks.enter_context(layer.register_forward_hook(note))
        yield counts


@dataclass
class Effort:
    """The dial, with the clock that `minutes` go by.

    Attributes:
        earlier_seconds: What the audit has taken before it was resumed or topped up.
    """

    minutes: float | None
    max_queries: int | None
    earlier_seconds: float = 0
    _began: float = field(default_factory=time.perf_counter)

    def __post_init__(self) -> None:
        if self.max_queries is not None:
            require_integer("An audit's max_queries", self.max_queries, least=FEWEST_QUERIES)
        minutes = self.minutes
        if minutes is not None and not (isinstance(minutes, Real) and 0 < minutes <= 1e6):
            raise InputError(f"minutes must be above 0 and at most a million, not {minutes!r}.")

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + time.perf_counter() - self._began

    @property
    def seconds_left(self) -> float:
        return math.inf if self.minutes is None else max(60 * self.minutes - self.seconds, 0)

    def allowance(
        self,
        model: Model,
        shape: Shape,
        images: int,
        device: str | None,
        rate: float = math.inf,
        work: int | None = None,
    ) -> int:
        """With no dial it owes nothing to the clock, so that a seed fixes the audit.

        `rate` is the model's queries a second, and `work` the operations of one.
        """
        if self.minutes is not None:
            each = 1 / max(rate, 0.01) + SECONDS_PER_QUERY + SECONDS_PER_VALUE * math.prod(shape)
            fitting = max(int(60 * self.minutes / each), FEWEST_QUERIES)
            return min(fitting, self.max_queries or fitting)
        if self.max_queries is not None:
            return self.max_queries
        if model.remote:
            return SERVED_QUERIES
        on_gpu = model.differentiable and choose_device(device, model.network).type == "cuda"
        kind, usual = "cuda" if on_gpu else "cpu", USUAL_WORK_PER_PIXEL * shape[1] * shape[2]
        fewest, most = QUERIES[kind]
        fitting = int(round(WORK[kind] / max(work or usual, usual / 3), -3))
        return min(max(min(fitting, MOST_PER_IMAGE * images), fewest), most)


def images_for(allowance: int, has_gradients: bool) -> int:
    """The images and the queries for each grow alike. Without gradients each needs more."""
    balanced = math.sqrt(allowance / (11 if has_gradients else 30))
    balanced = min(balanced, max(ENOUGH_IMAGES, math.sqrt(allowance / 40)))
    images = min(balanced, max(allowance / 400, 4), MOST_IMAGES)
    return int(round(images, -1) if images > 50 else round(images))
