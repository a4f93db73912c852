"""Single pictures: decoded as a viewer shows them, brought to a model's size, and saved."""

import hashlib
import io
import os
import shutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps
from torch import Tensor

from evo_attack.data.image_format import ImageFormat, Shape
from evo_attack.data.transforms import publishers_transform
from evo_attack.errors import InputError

IMAGE_SUFFIXES = frozenset({
    ".apng", ".avif", ".bmp", ".dib", ".gif", ".heic", ".heif", ".j2k", ".jfif", ".jif", ".jp2",
    ".jpe", ".jpeg", ".jpf", ".jpg", ".jpx", ".mpo", ".pbm", ".pcx", ".pgm", ".png", ".pnm", ".ppm",
    ".qoi", ".tga", ".tif", ".tiff", ".webp",
})  # fmt: skip
MAX_PIXELS = 2**27
"""The largest file that is decoded: above any phone's photo."""


def open_picture(path: Path, opaque: bool = False) -> Image.Image:
    """The file's picture, in mode L or RGB."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            opened = Image.open(path)
        with opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            return as_viewed(opened, opaque)
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} ({error})") from error


def as_viewed(picture: Image.Image, opaque: bool = False) -> Image.Image:
    """Upright, 8 bits deep, and on white where it is transparent, unless it must be `opaque`."""
    # Pillow keeps the high byte of 16-bit colour, and only its plan for decoding says so.
    was_deep = ";16" in str(getattr(picture, "tile", "")) and "BGR;16" not in str(picture.tile)  # type: ignore[attr-defined]
    picture = ImageOps.exif_transpose(picture)
    if picture.mode == "F":
        raise InputError("floating-point pictures have no fixed scale; save it with 8 or 16 bits")
    if picture.mode.startswith("I"):
        levels = np.asarray(picture)
        if levels.min() < 0 or levels.max() > 65535:
            raise InputError("its values do not fit in 16 bits")
        require_16_bits_used(int(levels.max()))
        return Image.fromarray(np.rint(levels / 257).astype(np.uint8))
    if was_deep:
        require_16_bits_used(256 * int(np.asarray(picture.convert("RGB")).max()))
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        try:
            source, screen = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(picture, source, screen, outputMode="RGB") or picture
        except ImageCms.PyCMSError as error:
            raise InputError(f"its colour profile is broken: {error}") from error
    mode = "L" if picture.mode in ("1", "L", "LA") else "RGB"
    if picture.has_transparency_data:
        if opaque and np.asarray(picture.convert("RGBA"))[..., 3].min() < 255:
            raise InputError(
                "what its transparent parts mean is unclear; save it in black and white"
            )
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture if picture.mode == mode else picture.convert(mode)


def require_16_bits_used(highest: int, opening: str = "") -> None:
    """Cameras and scanners keep 8 to 14 bits in wider numbers, and do not say how many."""
    if 0 < highest < 2**14:
        raise InputError(
            f"{opening}its values reach only {highest:,} of 65,535, so it would be read as nearly "
            "black; scale it to 8 bits as the model expects"
        )


def fitted(picture: Image.Image, shape: Shape, image_format: ImageFormat) -> Tensor:
    """The picture as a uint8 tensor of `shape`. One of the right size is not resampled."""
    channels, height, width = shape
    picture = picture.convert("L" if channels == 1 else "RGB")
    if picture.size != (width, height) and image_format.transform:
        assert image_format.shape is not None
        as_model_takes = picture.convert("L" if image_format.shape[0] == 1 else "RGB")
        levels = publishers_transform(image_format.transform)(as_model_takes)
        picture = to_picture(levels).convert(picture.mode)
    elif picture.size != (width, height):
        size = _size_before_crop(picture.size, (width, height), image_format.resize)
        picture = picture.resize(size, Image.Resampling[image_format.interpolation.upper()])
        left, top = round((size[0] - width) / 2), round((size[1] - height) / 2)
        picture = picture.crop((left, top, left + width, top + height))
    return to_tensor(picture)


def _size_before_crop(
    size: tuple[int, int], wanted: tuple[int, int], resize: int | tuple[int, int] | None
) -> tuple[int, int]:
    if isinstance(resize, tuple):
        return resize[1], resize[0]
    if resize is not None:
        return size[0] * resize // min(size), size[1] * resize // min(size)
    scale = max(wanted[0] / size[0], wanted[1] / size[1])
    return round(size[0] * scale), round(size[1] * scale)


def to_picture(image: Tensor) -> Image.Image:
    """From a uint8 (C, H, W) tensor."""
    planes = [Image.fromarray(plane) for plane in image.cpu().numpy()]
    return Image.merge(("L", "LA", "RGB", "RGBA")[len(planes) - 1], planes)


def save_png(image: Tensor, path: Path) -> None:
    to_picture(image).save(path, "PNG", compress_level=1)


def save_pictures(folder: Path, pictures: Mapping[str, Tensor | bytes]) -> None:
    """Each under its file name: pixels as a PNG, and a file's content as it is."""
    # One fooling image may hold hundreds of classes, and is compressed once for them all.
    alike: dict[bytes, list[str]] = {}
    for name, picture in pictures.items():
        content = picture if isinstance(picture, bytes) else picture.contiguous().numpy().data
        alike.setdefault(hashlib.sha256(content).digest(), []).append(name)
    copies = {first: others for first, *others in alike.values()}

    def save(name: str) -> None:
        if isinstance(picture := pictures[name], bytes):
            (folder / name).write_bytes(picture)
        else:
            save_png(picture, folder / name)
        for other in copies[name]:
            shutil.copyfile(folder / name, folder / other)

    if pictures:
        folder.mkdir(exist_ok=True)
        each_in_parallel(save, list(copies))


def each_in_parallel[T](function: Callable[[str], T], names: Sequence[str]) -> list[T]:
    """For work on picture files, during which Pillow releases the interpreter's lock."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        return list(pool.map(function, names))


def to_tensor(picture: Image.Image) -> Tensor:
    """uint8 (C, H, W), from a picture in mode L or RGB."""
    levels = torch.from_numpy(np.array(picture))
    return levels.view(picture.height, picture.width, -1).permute(2, 0, 1)


def read_picture(path: Path) -> Tensor:
    return to_tensor(open_picture(path))
