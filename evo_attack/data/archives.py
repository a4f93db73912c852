"""Arrays in .npz files, read a slice at a time."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from evo_attack.errors import InputError, listed

MAX_UNPACKED_BYTES = 2**40
MAX_BYTES_READ_WHOLE = 2**31
"""For the labels, and for images stored in Fortran order."""
_IMAGE_KEYS = ("images", "x", "data", "x_test", "arr_0")
_LABEL_KEYS = ("labels", "label", "y", "targets", "y_test", "arr_1")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path} as a NumPy archive: {error}") from error


class StoredArray:
    """One array of an archive. The member stays open, so reading in order unpacks it once."""

    def __init__(self, path: Path, key: str, whole: bool = False) -> None:
        self._path = path
        with zipfile.ZipFile(path) as archive:
            self._stream = archive.open(f"{key}.npy")
        old = npy.read_magic(self._stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        self.shape, self._by_column, self.dtype = read_header(self._stream)
        if self.dtype.hasobject:
            raise InputError(f"{key!r} in {path} holds pickled objects, which are never loaded.")
        self._start = self._stream.tell()
        limit = MAX_BYTES_READ_WHOLE if whole or self._by_column else MAX_UNPACKED_BYTES
        if math.prod(self.shape) * self.dtype.itemsize > limit:
            raise InputError(f"{key!r} in {path} unpacks to more than {limit >> 30} GB.")

    def __getitem__(self, rows: slice | list[int]) -> np.ndarray:
        with _reading(self._path):
            if self._by_column:
                self._stream.seek(0)
                return npy.read_array(self._stream)[rows]
            if isinstance(rows, list):
                return np.concatenate([self[row : row + 1] for row in rows])
            start, stop, _ = rows.indices(self.shape[0])
            row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
            self._stream.seek(self._start + start * row_bytes)
            values = np.frombuffer(self._stream.read((stop - start) * row_bytes), self.dtype)
            return values.reshape(stop - start, *self.shape[1:])

    def __del__(self) -> None:
        if hasattr(self, "_stream"):
            self._stream.close()


def open_archive(path: Path, with_labels: bool) -> tuple[StoredArray, np.ndarray | None]:
    """An archive's images, and its labels if it has any."""
    with _reading(path), path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        keys = {key.lower(): key for key in archive.files}
        image_key, label_key = (
            next((keys[key] for key in usual if key in keys), None)
            for usual in (_IMAGE_KEYS, _LABEL_KEYS)
        )
        if image_key is None or (with_labels and label_key is None and len(keys) > 1):
            raise InputError(
                f"{path} must hold `images`, and `labels` or nothing else. "
                f"It holds: {listed(archive.files, 10) or 'nothing'}."
            )
        labels = None
        if with_labels and label_key:
            StoredArray(path, label_key, whole=True)  # which checks its size
            labels = archive[label_key]
        return StoredArray(path, image_key), labels
