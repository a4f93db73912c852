"""Images that come as arrays: their scale follows from the dtype, their layout from the shape."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evo_attack.data.image_format import ImageFormat, Shape, square_shape
from evo_attack.data.pictures import MAX_PIXELS, fitted, require_16_bits_used, to_picture
from evo_attack.data.source import ImageSource
from evo_attack.errors import InputError, listed

_ROUNDING_SLACK = 0.5 / 255
_LAYOUTS = {2: ("HW",), 3: ("CHW", "HWC", "NHW"), 4: ("NCHW", "NHWC")}
_VALUES_PER_CHECK = 2**24
MAX_IMAGES = 10**7
_MOST_BYTES_HELD = 2**31


def to_uint8(values: Any) -> Tensor:
    """A CPU tensor of 8-bit levels, which may share memory with `values`."""
    if not isinstance(values, Tensor):
        if values.dtype.kind not in "buif":
            raise InputError(f"Images must be numbers, not {values.dtype}.")
        values = torch.from_numpy(np.array(values, values.dtype.newbyteorder("="), order="C"))
    values = values.detach().cpu()
    if values.dtype == torch.uint8:
        return values
    if values.dtype == torch.uint16:
        values = values.float() / 65535
    elif values.dtype != torch.bool and not values.is_floating_point():
        raise InputError(
            f"Images of {values.dtype} have no fixed scale. Convert them to uint8 (0 to 255) or "
            "to floats in [0, 1]."
        )
    values = values.float()
    _check_unit_range(*(float(bound) for bound in values.aminmax()))
    return (values * 255).round_().clamp_(0, 255).to(torch.uint8)


def _check_unit_range(low: float, high: float) -> None:
    if not np.isfinite([low, high]).all():
        raise InputError("The images hold NaN or infinite values.")
    found = f"Float images must lie in [0, 1], but these run from {low:.3g} to {high:.3g}."
    if low < -_ROUNDING_SLACK:
        raise InputError(
            f"{found} They look normalised: pass plain pixels, and give the normalisation to the "
            "model (mean= and std=, or --mean and --std)."
        )
    if high > 1 + _ROUNDING_SLACK:
        raise InputError(f"{found} If their scale is 0 to 255, divide by 255 or convert to uint8.")


def find_layout(shape: tuple[int, ...], image_format: ImageFormat, count: int | None) -> str:
    """The meaning of each axis, such as "NHWC". `count` is the number of labels, if known."""
    if len(shape) == 1 or (len(shape) == 2 and _is_table_of_images(shape, image_format, count)):
        return _flat_layout(shape, image_format)
    layouts = [name for name in _LAYOUTS.get(len(shape), ()) if _sizes(shape, name)[1] in (1, 3)]
    if not layouts or 0 in shape:
        raise InputError(
            f"An array of shape {shape} holds no grey or colour images. "
            "Expected (N, C, H, W) or (N, H, W, C), with 1 or 3 channels."
        )
    channels = image_format.shape[0] if image_format.shape else image_format.likely_channels
    for fits in (
        lambda sizes: sizes[1:] == image_format.shape,
        lambda sizes: sizes[0] == count,
        lambda sizes: sizes[1] == channels,
        lambda sizes: min(sizes[2:]) > 3,
    ):
        layouts = [name for name in layouts if fits(_sizes(shape, name))] or layouts
    readings = {_sizes(shape, name) for name in layouts}
    # Two readings that give the same sizes differ only by transposing three colour channels.
    harmless = len(readings) == 1 and (min(readings)[1] == 1 or image_format.shape is not None)
    if len(layouts) > 1 and not harmless:
        raise InputError(
            f"An array of shape {shape} is ambiguous: its axes could be {listed(layouts)}. Pass "
            "(N, C, H, W), and if need be give the model its shape (shape= or --shape)."
        )
    return layouts[0]


def _is_table_of_images(
    shape: tuple[int, ...], image_format: ImageFormat, count: int | None
) -> bool:
    """Or else it is one grey picture."""
    rows, values = shape
    if image_format.shape and values == math.prod(image_format.shape):
        return rows == 1 or count != 1
    if count == 1 or rows == values or (image_format.shape and shape == image_format.shape[1:]):
        return False
    return count == rows or (values >= 64 and square_shape(values) is not None)


def _flat_layout(shape: tuple[int, ...], image_format: ImageFormat) -> str:
    """A lower-case letter is an axis that has been flattened."""
    wanted = image_format.shape
    order = image_format.flat_order or ("CHW" if wanted and wanted[0] == 1 else None)
    if wanted is None or math.prod(wanted) != shape[-1] or order is None or 0 in shape:
        raise InputError(
            f"An array of shape {shape} looks like images as flat rows. Reshape it to "
            "(N, C, H, W) or (N, H, W, C), or give a model that takes such rows its shape (shape= "
            "or --shape) and, for colour, its layout. One grey picture is (1, 1, H, W)."
        )
    return "N" * (len(shape) - 1) + order.lower()


def _sizes(shape: tuple[int, ...], layout: str) -> tuple[int, ...]:
    return tuple(shape[layout.index(axis)] if axis in layout else 1 for axis in "NCHW")


def as_nchw(images: Tensor, layout: str) -> Tensor:
    order = [layout.index(axis) for axis in "NCHW" if axis in layout]
    return images.permute(order).reshape(_sizes(tuple(images.shape), layout))


class ArraySource(ImageSource):
    """Anything with a `shape` whose first axis takes a slice or a list."""

    def __init__(
        self,
        array: Any,
        image_format: ImageFormat,
        count: int | None,
        choose: Callable[[int], Sequence[int]] = range,
    ) -> None:
        """`count` is the number of labels, if known. `choose` picks from so many images."""
        self._array, self._format = array, image_format
        self.in_memory = isinstance(array, Tensor | np.ndarray)
        layout, sizes = find_layout(tuple(array.shape), image_format, count), tuple(array.shape)
        self._layout, self._row_sizes = layout.upper(), None
        if not layout.isupper():
            assert image_format.shape is not None
            self._row_sizes = [image_format.shape["chw".index(axis)] for axis in layout[-3:]]
            sizes = (*sizes[:-1], *self._row_sizes)
        self.total, channels, height, width = _sizes(sizes, self._layout)
        self._stored_shape = (channels, height, width)
        if self.total > MAX_IMAGES or height * width > MAX_PIXELS:
            raise InputError(
                f"An array of shape {tuple(array.shape)} is past the limit of {MAX_IMAGES:,} "
                f"images of {MAX_PIXELS:,} pixels."
            )
        self.shape: Shape = image_format.shape or (channels, height, width)
        self.places = choose(self.total)
        self.names = list(map(str, self.places))
        if array.dtype not in (torch.uint8, np.uint8):
            for _ in self._parts():  # each is checked as it is read
                pass
        if array.dtype in (torch.uint16, np.uint16, ">u2"):
            highest = max(int(np.asarray(self._stored(*span)).max()) for span in self._spans())
            require_16_bits_used(highest, "The array is unclear: ")

    def images(self, start: int, stop: int) -> Tensor:
        images = self._levels(start, stop)
        if images.shape[1:] == self.shape:
            return images.clone(memory_format=torch.contiguous_format)
        resized = [fitted(to_picture(image), self.shape, self._format) for image in images]
        return torch.stack(resized).contiguous()

    def take(self, indices: Sequence[int]) -> tuple[Tensor, Tensor | None]:
        array = self._array
        if not (
            isinstance(array, Tensor) and array.shape[1:] == self.shape and self._layout == "NCHW"
        ):
            return super().take(indices)
        chosen = list(indices)
        labels = None if self.labels is None else self.labels[chosen]
        return to_uint8(array[[self.places[index] for index in chosen]]).contiguous(), labels

    def stored_parts(self) -> Iterator[memoryview]:
        return (part.contiguous().numpy().data for part in self._parts())

    def _spans(self) -> Iterator[tuple[int, int]]:
        step = max(1, _VALUES_PER_CHECK // math.prod(self._stored_shape))
        return ((start, min(start + step, len(self))) for start in range(0, len(self), step))

    def _parts(self) -> Iterator[Tensor]:
        return (self._levels(*span) for span in self._spans())

    def _stored(self, start: int, stop: int) -> Any:
        places = self.places[start:stop]
        rows = slice(places.start, places.stop) if isinstance(places, range) else places
        return self._array[rows if "N" in self._layout else slice(None)]

    def _levels(self, start: int, stop: int) -> Tensor:
        levels = to_uint8(self._stored(start, stop))
        if self._row_sizes:
            levels = levels.unflatten(-1, self._row_sizes)
        return as_nchw(levels, self._layout)


def held_in_memory(source: ImageSource) -> ImageSource:
    """For reading many times in random order. A source too large for that is returned as it is."""
    if len(source) * math.prod(source.shape) > _MOST_BYTES_HELD:
        return source
    held = ArraySource(source.images(0, len(source)), ImageFormat(source.shape), len(source))
    for name in ("names", "labels", "origin", "labels_origin", "selection"):
        setattr(held, name, getattr(source, name))
    return held
