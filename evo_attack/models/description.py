"""A network, and all that is known about how to call it and how to read its answers."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from evo_attack.data.classes import Classes
from evo_attack.data.image_format import ImageFormat, Shape
from evo_attack.data.jpeg import Jpeg
from evo_attack.redaction import without_secret_options
from evo_attack.settings import ChannelOrder, InputType, Layout, Outputs

PREPROCESSING = ("layout", "channel_order", "input_range", "mean", "std", "outputs", "output_key")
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
        input_dtype: Of a tensor, where the network's weights do not show it.
        has_head: False where its outputs are known to be features.
        untrained: Whether its weights are known to be random.
        learning_cost: If its class names were learned from its answers, the queries that took.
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
    channel_order: ChannelOrder = "rgb"
    input_type: InputType | None = None
    input_dtype: torch.dtype | None = None
    has_head: bool = True
    untrained: bool = False
    learning_cost: int = 0

    @property
    def shape(self) -> Shape | None:
        return self.format.shape

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.classes.names

    @property
    def remote(self) -> bool:
        return getattr(self.network, "remote", None) is True

    @property
    def takes_files(self) -> bool:
        """Whether it is a server that is sent each image as a PNG or JPEG."""
        return self.remote and getattr(self.network, "takes_files", False)

    @property
    def jpeg(self) -> Jpeg | None:
        """How each image is compressed on its way to a server, if it is."""
        return getattr(self.network, "jpeg", None) if self.remote else None

    def describe(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in ("name", "shape", *PREPROCESSING)},
            "options": without_secret_options(self.options),
            "jpeg": self.jpeg and self.jpeg.quality,
            "from_spec": self.name == self.spec or (self.remote and "://" in self.name),
            "named": self.classes.are_words,
        }
