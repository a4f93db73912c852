"""Images on their way to a server that takes only JPEG."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from PIL import Image
from torch import Tensor

from evo_attack.data.pictures import to_picture, to_tensor


class Jpeg:
    """The same image always gives the same file."""

    def __init__(self, quality: int) -> None:
        self.quality = quality
        self._known: dict[bytes, bytes] = {}

    def file(self, picture: Image.Image) -> bytes:
        if self._known and (known := self._known.get(picture.tobytes())):
            return known
        file = io.BytesIO()
        # Kept as RGB, the best quality moves a value by one level at most. YCbCr moves it by four.
        picture.save(
            file, "JPEG", quality=self.quality, subsampling=0, keep_rgb=self.quality == 100
        )
        return file.getvalue()

    def files(self, images: Tensor) -> list[bytes]:
        return [self.file(to_picture(image)) for image in images.cpu()]

    def received(self, images: Tensor) -> Tensor:
        """uint8 (N, C, H, W) images, as the server decodes them."""
        return decoded(self.files(images)).to(images.device) if len(images) else images

    @contextmanager
    def sending_as_they_are(self, files: Iterable[bytes]) -> Iterator[None]:
        """These files' pixels go out as the files, since compressing again would move them."""
        self._known = {Image.open(io.BytesIO(file)).tobytes(): file for file in files}
        try:
            yield
        finally:
            self._known = {}


def decoded(files: Iterable[bytes]) -> Tensor:
    return torch.stack([to_tensor(Image.open(io.BytesIO(file))) for file in files]).contiguous()
