"""How the axes of a model's input are ordered, and how to tell from its declared sizes."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from evo_attack.data.image_format import Shape, square_shape
from evo_attack.errors import InputError
from evo_attack.settings import Layout


def arranged(images: Tensor, layout: Layout) -> Tensor:
    """NCHW images in another layout."""
    if layout == "nchw":
        return images
    if layout == "nhw":
        return images.squeeze(1)
    ordered = images.permute(0, 2, 3, 1).contiguous() if layout.endswith("nhwc") else images
    return ordered.flatten(1) if layout.startswith("flat") else ordered


def has_batch_axis(sizes: Sequence[int | None], shape: Shape | None, layout: Layout | None) -> bool:
    """Of an input with these declared sizes. Some take a single image, such as (3, 32, 32)."""
    if len(sizes) < 3:
        return len(sizes) == 2 and not (shape and tuple(sizes) == shape[1:])
    if len(sizes) > 3 or layout == "nhw":
        return True
    channels_last = (
        sizes[2] in (1, 3) and (sizes[0] is None) == (sizes[1] is None) and sizes[0] != 1
    )
    return not (sizes[0] == 3 or channels_last)


def as_declared(batch: np.ndarray, sizes: Sequence[int | None] | None) -> np.ndarray:
    """Without its batch axis, or with its flat rows folded, if the declared sizes are so."""
    if not sizes or batch.ndim == len(sizes):
        return batch
    if batch.ndim > len(sizes):
        return batch[0]
    return batch.reshape(len(batch), *(size or -1 for size in sizes[1:]))


def read_sizes(
    sizes: Sequence[int | None] | None, shape: Shape | None, layout: Layout | None
) -> tuple[Shape | None, Layout, int | None]:
    """The shape, the layout and the channels, from one image's declared sizes (None if free).

    `shape` and `layout` are what the user said, if anything.
    """
    if not sizes:
        return shape, layout or "nchw", None
    if _is_one_line(sizes):
        values = None if None in sizes else math.prod(size or 1 for size in sizes)
        shape = shape or square_shape(values or 0)
        if layout is None and 3 in sizes and len(sizes) > 1:
            layout = "flat-nhwc" if sizes[-1] == 3 else "flat-nchw"
        if layout is None and (shape is None or shape[0] == 3):
            raise _open_question(sizes, "flat-nchw or flat-nhwc")
        layout = "flat-nhwc" if layout in ("nhwc", "flat-nhwc") else "flat-nchw"
        fits = shape is None or values in (None, math.prod(shape))
        return _agreed(shape, fits, sizes), layout, None
    if len(sizes) == 2:
        layout, ordered = "nhw", [1, *sizes]
    elif len(sizes) == 3:
        first, last = sizes[0] in (1, 3), sizes[2] in (1, 3)
        if layout is None and first == last:
            raise _open_question(sizes, "nchw or nhwc")
        layout = layout or ("nchw" if first else "nhwc")
        ordered = list(sizes) if layout == "nchw" else [sizes[2], *sizes[:2]]
    else:
        ordered = [0]
    if ordered[0] not in (1, 3, None):
        raise InputError(
            f"An input of {_text(sizes)} is no grey or colour image in layout {layout}."
        )
    assert layout is not None
    channels, height, width = ordered
    shape = shape or ((channels, height, width) if channels and height and width else None)
    fits = shape is None or all(
        size in (None, own) for size, own in zip(ordered, shape, strict=True)
    )
    return _agreed(shape, fits, sizes), layout, channels


def _is_one_line(sizes: Sequence[int | None]) -> bool:
    """Such as (784,), (784, 1) or (3, 1024): no picture is so narrow."""
    long = [size for size in sizes if size not in (1, 3)]
    return len(sizes) == 1 or (len(long) == 1 and (long[0] or 0) > 3 and sizes.count(3) < 2)


def _agreed(shape: Shape | None, fits: bool, sizes: Sequence[int | None]) -> Shape | None:
    if not fits:
        raise InputError(f"shape is {shape}, but the model declares {_text(sizes)}.")
    return shape


def _open_question(sizes: Sequence[int | None], choices: str) -> InputError:
    return InputError(f"An input of {_text(sizes)} leaves the layout open: give it as {choices}.")


def _text(sizes: Sequence[int | None]) -> str:
    return f"(N, {', '.join(str(size or '?') for size in sizes)})"
