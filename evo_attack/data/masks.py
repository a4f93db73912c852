"""From the user's `mask=` to the pixels that each search may change."""

import os
import re
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from evo_attack.data.image_format import ImageFormat, Shape
from evo_attack.data.pictures import as_viewed, fitted, open_picture
from evo_attack.data.source import ImageSource
from evo_attack.errors import InputError, listed

_BOX = re.compile(r"\s*(-?[0-9]{1,9})" + r"\s*,\s*(-?[0-9]{1,9})" * 3 + r"\s*")


@dataclass(frozen=True, eq=False)
class Mask:
    """Where the images of a run may change.

    Attributes:
        allowed: bool (images, 1, H, W), true where a pixel may change.
        option: How `--mask` names it, if it can.
    """

    allowed: Tensor
    option: str | None

    @classmethod
    def given(cls, mask: Any, source: ImageSource, image_format: ImageFormat) -> Mask:
        _, height, width = source.shape
        if isinstance(mask, tuple | list) and all(isinstance(edge, Real) for edge in mask):
            mask = ",".join(f"{edge:g}" for edge in mask)
        option = str(mask) if isinstance(mask, str | Path) else None
        if isinstance(mask, str) and (box := _BOX.fullmatch(mask)):
            allowed = _of_box(list(map(int, box.groups())), height, width)
        elif option is not None or isinstance(mask, Image.Image):
            allowed = _of_picture(mask, (1, height, width), image_format)
        else:
            allowed = _of_array(mask, source)
        if len(empty := (~allowed.flatten(1).any(1)).nonzero()[:, 0].tolist()):
            names = [source.names[place] for place in empty]
            where = f" of image {listed(names)}" if len(allowed) > 1 else ""
            raise InputError(f"The mask lets no pixel{where} change. White, or true, may change.")
        return cls(allowed[:, None].expand(len(source), -1, -1, -1), option)

    @property
    def distinct(self) -> Tensor:
        """Only one, if all the images share it."""
        return self.allowed[:1] if self.allowed.stride(0) == 0 else self.allowed

    def __str__(self) -> str:
        allowed = self.distinct
        return f"{100 * int(allowed.count_nonzero()) / allowed.numel():.3g}% of the pixels"


def _of_box(edges: list[int], height: int, width: int) -> Tensor:
    left, top, right, bottom = edges
    if not (0 <= left < right <= width and 0 <= top < bottom <= height):
        raise InputError(
            f"The box {left},{top},{right},{bottom} does not fit. It is left,top,right,bottom, "
            f"within the model's input of 0,0,{width},{height}."
        )
    allowed = torch.zeros(1, height, width, dtype=torch.bool, device="cpu")
    allowed[:, top:bottom, left:right] = True
    return allowed


def _of_picture(mask: str | Path | Image.Image, shape: Shape, image_format: ImageFormat) -> Tensor:
    """It is resized and cropped as the images are."""
    if isinstance(mask, Image.Image):
        picture = as_viewed(mask, opaque=True)
    elif os.path.isfile(path := Path(mask).expanduser()):  # noqa: PTH113 (Path fails on long names)
        picture = open_picture(path, opaque=True)
    else:
        raise InputError(f"The mask {mask} is neither a file nor a box such as 8,8,24,24.")
    levels = np.asarray(picture.convert("L"))
    # Segmentation tools save their masks as 0 and 1.
    white = Image.fromarray((levels >= (1 if levels.max() == 1 else 128)).astype(np.uint8) * 255)
    return fitted(white, shape, image_format) >= 128


def _of_array(mask: Any, source: ImageSource) -> Tensor:
    try:
        values = (
            mask.detach().cpu() if isinstance(mask, Tensor) else torch.from_numpy(np.array(mask))
        )
    except (TypeError, ValueError) as error:
        raise InputError(
            f"A mask is a bool array, a picture or a box, not {mask!r:.80}."
        ) from error
    given, size = tuple(values.shape), source.shape[1:]
    values = values.squeeze(1) if values.ndim == 4 else values[None] if values.ndim == 2 else values
    if values.shape[1:] != size or len(values) not in (1, len(source), source.total):
        raise InputError(f"The mask has shape {given}, not {size} or {(source.total, *size)}.")
    if values.dtype != torch.bool and set(values.unique().tolist()) - {0} not in (
        {1},
        {255},
        set(),
    ):
        raise InputError("A mask must hold only true and false, 0 and 1, or 0 and 255.")
    return values[list(source.places)].bool() if len(values) == source.total > 1 else values != 0
