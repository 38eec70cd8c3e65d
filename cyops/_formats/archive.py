"""The entries of an uncompressed .npz that nobody vouches for.

Every size that a file claims is checked against the bytes that it has, before allocating. zipfile
is imported on first use, to keep `import cyops` quick.
"""

import io
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from .._checks import Array

if TYPE_CHECKING:
    from zipfile import ZipFile

_DIRECTORY_LIMIT = 2**24  # bytes in the zip's list of entries: room for 100,000 arrays
_LISTING_BYTES = 46 + 28  # the most for an entry in that list, besides its name

Check = Callable[[tuple[int, ...], np.dtype], None]


def check_listable(names: Iterable[str]) -> None:
    """Refuses to write what `opened` might refuse to read."""
    size = sum(_LISTING_BYTES + len(f"{name}.npy") for name in names)
    if size > _DIRECTORY_LIMIT:
        raise ValueError(f"model's list of entries must fit {_DIRECTORY_LIMIT} bytes, got {size}")


class _CautiousReader(io.BufferedReader):
    """A file that refuses huge reads until zipfile has read its list of entries.

    zipfile reads that list in one piece, however long the file claims that it is.
    """

    is_listed = False

    def read(self, size: int | None = -1) -> bytes:
        if not self.is_listed and size is not None and size > _DIRECTORY_LIMIT:
            raise ValueError(f"its list of entries must fit {_DIRECTORY_LIMIT} bytes, got {size}")
        return super().read(size)


class Archive:
    def __init__(self, file: "ZipFile", size: int) -> None:
        self._file = file
        self.names = [name.removesuffix(".npy") for name in file.namelist()]
        self.unread = size  # one allowance for all entries, since a zip's may overlap

    def array(self, name: str, check: Check, limit: float = math.inf) -> Array:
        """Reads the entry `name`, if its shape and dtype pass `check` and it fits `limit` bytes."""
        from zipfile import ZIP_STORED

        if f"{name}.npy" not in self._file.NameToInfo:
            raise ValueError(f"it has no {name}")
        info = self._file.getinfo(f"{name}.npy")
        if info.compress_type != ZIP_STORED:
            raise ValueError(f"{name} must be stored as save wrote it, got a compressed entry")
        with self._file.open(info) as entry:
            if np.lib.format.read_magic(entry) != (1, 0):
                raise ValueError(f"{name} must be in version 1.0 of the .npy format")
            shape, _, dtype = np.lib.format.read_array_header_1_0(entry)
            stored = info.file_size - entry.tell()
        check(shape, dtype)
        size, limit = math.prod(shape) * dtype.itemsize, min(limit, self.unread)
        if size > limit:
            raise ValueError(f"{name} must fit {limit} bytes, got {size}")
        if size != stored:  # also because the checksum is tested only at an entry's end
            raise ValueError(f"{name} must have {size} bytes, got {stored}")
        self.unread -= info.file_size
        with self._file.open(info) as entry:
            return np.lib.format.read_array(entry, allow_pickle=False)

    def exactly(
        self, name: str, shape: tuple[int, ...], codes: str, limit: float = math.inf
    ) -> Array:
        """Reads the entry `name`, which must have this shape and one of these dtype codes."""

        def check(found: tuple[int, ...], dtype: np.dtype) -> None:
            if found != shape or dtype.char not in codes:
                wanted = np.dtype(codes[0]).name
                raise ValueError(f"{name} must be {wanted} {shape}, got {dtype} {found}")

        return self.array(name, check, limit)


@contextmanager
def opened(path: str) -> Iterator[Archive]:
    """Opens an archive. Bad contents raise a ValueError, also within the `with` block."""
    from zipfile import ZipFile

    with _CautiousReader(io.FileIO(path)) as file:
        try:
            with ZipFile(file) as archive:
                file.is_listed = True
                yield Archive(archive, os.fstat(file.fileno()).st_size)
        except MemoryError:
            raise
        except Exception as error:  # zipfile, NumPy and json each have several for bad bytes
            raise ValueError(
                f"cannot load {path}, which must be an intact file from cyops.save or layer.save: "
                + (str(error) or "it ends early")
            ) from error
