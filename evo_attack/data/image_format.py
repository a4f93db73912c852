"""What a model says about the images that it takes."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from evo_attack.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

MAX_SIDE = 4096
Shape = tuple[int, int, int]
"""Channels, height, width."""


@dataclass(frozen=True)
class ImageFormat:
    """How an image of another size is brought to a model's.

    Attributes:
        shape: The model's input, or None where the model does not say.
        resize: Before the central crop, the length of the shorter side, or a height and width
            to squash to. None is the least size that covers `shape`.
        interpolation: The name of one of Pillow's resampling filters.
        likely_channels: A guess for a model with no `shape`, followed only if nothing is lost.
        transform: As JSON, the publisher's library and its settings. Its own resize and crop then
            take the place of `resize` and `interpolation`.
        flat_order: "CHW" or "HWC", if the model takes each image as one row of values.
    """

    shape: Shape | None = None
    resize: int | tuple[int, int] | None = None
    interpolation: str = "bicubic"
    likely_channels: int | None = None
    transform: str | None = None
    flat_order: str | None = None


def shape_of(images: Tensor) -> Shape:
    _, channels, height, width = images.shape
    return channels, height, width


def square_shape(values: int) -> Shape | None:
    """Of a square grey or colour image that has so many values."""
    for channels in (1, 3):
        side = math.isqrt(values // channels)
        if side and channels * side * side == values:
            return channels, side, side
    return None


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def check_size(shape: Shape) -> None:
    if max(shape) > MAX_SIDE:
        raise InputError(
            f"The images are {shape_text(shape)}, and the limit is {MAX_SIDE} a side. "
            "Give the model's input size (shape= or --shape)."
        )
