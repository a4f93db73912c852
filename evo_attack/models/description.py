"""A network, and all that is known about how to call it and how to read its answers."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from evo_attack.data.classes import Classes
from evo_attack.data.image_format import ImageFormat, Shape
from evo_attack.settings import Layout, Outputs

PREPROCESSING = ("layout", "input_range", "mean", "std", "outputs", "output_key")
"""The fields that say how the network is called, and how its answer is read."""


@dataclass(frozen=True, eq=False)
class Description:
    """Attacks see plain pixels; all else sits in here.

    Attributes:
        network: The module or callable, which takes normalised images in `layout`.
        mean: With `std`, applied once pixels are in `input_range`: one value, or one per channel.
        batch_limits: The fewest and the most images that the network takes in one call.
        spec: As it was given, credentials and all. `name` is what may be shown.
        token: Tells this object from all others, so that a worker loads it only once.
        options: What `load_model` was told beside the spec, so that a run can be repeated.
    """

    network: Callable[..., Any] = field(repr=False)
    name: str
    format: ImageFormat = field(default_factory=ImageFormat)
    classes: Classes = field(default_factory=Classes, repr=False)
    layout: Layout = "nchw"
    input_range: tuple[float, ...] = (0.0, 1.0)
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    outputs: Outputs = "auto"
    output_key: str | None = None
    differentiable: bool = True
    spec: str | None = field(default=None, repr=False)
    token: str = field(default_factory=lambda: uuid.uuid4().hex, init=False, repr=False)
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    batch_limits: tuple[int, int | None] = (1, None)

    @property
    def shape(self) -> Shape | None:
        return self.format.shape

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.classes.names

    @property
    def remote(self) -> bool:
        return getattr(self.network, "remote", None) is True

    def describe(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in ("name", "shape", *PREPROCESSING, "options")},
            "from_spec": self.name == self.spec or (self.remote and "://" in self.name),
            "named": self.classes.are_words,
        }
