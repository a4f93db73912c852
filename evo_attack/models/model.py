"""A classifier together with its preprocessing and class names."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from evo_attack.classes import Classes
from evo_attack.image_format import ImageFormat, Shape
from evo_attack.settings import Outputs


@dataclass(frozen=True, eq=False)
class Model:
    """What `load_model` returns. Attacks see plain pixels; all else sits in here.

    Attributes:
        network: The module or callable, which takes normalised float NCHW images.
        mean: With `std`, the normalisation applied to [0, 1] pixels: one value, or one per channel.
        batch_limits: The fewest and the most images that the network takes in one call.
    """

    network: Callable[..., Any] = field(repr=False)
    name: str
    format: ImageFormat = field(default_factory=ImageFormat)
    classes: Classes = field(default_factory=Classes, repr=False)
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    outputs: Outputs = "auto"
    output_key: str | None = None
    differentiable: bool = True
    batch_limits: tuple[int, int | None] = (1, None)

    @property
    def shape(self) -> Shape | None:
        return self.format.shape

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.classes.names

    def describe(self) -> dict[str, Any]:
        described = ("name", "shape", "mean", "std", "outputs", "output_key")
        return {name: getattr(self, name) for name in described} | {"named": self.classes.are_words}
