"""A publisher's own resize and crop, kept as text so that it can be stored with a model."""

import json
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from evo_attack.errors import import_extra

Transform = Callable[[Image.Image], Tensor]
"""Gives uint8 (C, H, W) pixels, before any normalisation."""


def transform_text(library: str, settings: dict[str, Any]) -> str:
    return json.dumps([library, settings], sort_keys=True)


@lru_cache(maxsize=8)
def publishers_transform(text: str) -> Transform:
    library, settings = json.loads(text)
    return _LIBRARIES[library](settings)


def _of_timm(settings: dict[str, Any]) -> Transform:
    return import_extra("timm", "timm").data.create_transform(**settings, normalize=False)


def _of_torchvision(settings: dict[str, Any]) -> Transform:
    from torchvision import transforms

    interpolation = transforms.InterpolationMode(settings["interpolation"])
    resize = transforms.Resize(settings["resize_size"], interpolation)
    crop = transforms.CenterCrop(settings["crop_size"])
    return transforms.Compose([resize, crop, transforms.PILToTensor()])


def _of_transformers(settings: dict[str, Any]) -> Transform:
    kind = getattr(import_extra("transformers", "hf"), settings["class"])
    processor = kind.from_dict(settings["config"])
    return partial(_levels, processor, Scaling.of(processor, settings["channels"]))


class Scaling(NamedTuple):
    """What an image processor does to values. It is measured, since they do it in many ways.

    Attributes:
        black: With `white`, (C, 1, 1) in the order of the processor's output.
    """

    black: Tensor
    white: Tensor
    is_bgr: bool
    size: tuple[int, int]

    @classmethod
    def of(cls, processor: Any, channels: int) -> Scaling:
        plain = (Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "red"))
        images = [
            _processed(processor, one.convert("RGB" if channels == 3 else "L")) for one in plain
        ]
        height, width = images[0].shape[1:]
        black, white, red = (image[:, height // 2, width // 2, None, None] for image in images)
        is_bgr = bool(((red - black) / (white - black)).argmax() == 2)
        return cls(black, white, is_bgr, (height, width))


def _processed(processor: Any, picture: Image.Image) -> Tensor:
    return processor(picture, return_tensors="pt")["pixel_values"][0].double()


def _levels(processor: Any, scaling: Scaling, picture: Image.Image) -> Tensor:
    shares = (_processed(processor, picture) - scaling.black) / (scaling.white - scaling.black)
    levels = (255 * shares).round().clamp(0, 255).to(torch.uint8)
    return levels.flip(0) if scaling.is_bgr else levels


_LIBRARIES = {"timm": _of_timm, "torchvision": _of_torchvision, "transformers": _of_transformers}
