"""A layer as one uncompressed .npz: `format_version`, `kind`, `config` (JSON) and the weights.

Reading checks every size that a file claims against the bytes that it has, before allocating.
json and zipfile are imported on first use, to keep `import cyops` quick.
"""

import io
import math
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from .._checks import Array
from .foreign import Parts
from .spec import GATES, Spec, make_spec
from .weights import check_names

if TYPE_CHECKING:
    from zipfile import ZipFile

FilePath = str | bytes | os.PathLike[str] | os.PathLike[bytes]

FORMAT_VERSION = 1
_DESCRIPTION = ("format_version", "kind", "config")
_DESCRIPTION_LIMIT = 2**16  # bytes in each of those entries
_DIRECTORY_LIMIT = 2**24  # bytes in the zip's list of entries: room for 100,000 arrays


def file_name(path: FilePath) -> str:
    try:
        return os.fsdecode(path)
    except TypeError as error:
        raise TypeError(f"path must be a file's name, got {type(path).__name__}") from error


def _regular_file(path: str) -> os.stat_result:
    """A device must not be replaced, and reading one or a pipe may never end."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"path must be a regular file, got a folder, pipe or device: {path}")
    return status


@contextmanager
def _replacing(path: str) -> Iterator[BinaryIO]:
    """As `open(path, "wb")`, but the file changes all at once, and only if the block succeeds."""
    mode = None
    if os.path.exists(path):
        mode = stat.S_IMODE(_regular_file(path).st_mode)
        os.close(os.open(path, os.O_WRONLY))  # a rename would ignore that it is read-only
    target = os.path.realpath(path) if os.path.islink(path) else path
    draft = os.path.join(os.path.dirname(target), f".cyops-{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            if mode is not None:
                os.chmod(draft, mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        if error.filename == draft:
            raise OSError(error.errno, error.strerror, path) from None
        raise
    finally:
        with suppress(OSError):
            os.remove(draft)


def write(path: FilePath, spec: Spec, weights: Mapping[str, Array]) -> None:
    import json

    description = (np.int64(FORMAT_VERSION), spec.kind, json.dumps(spec.config()))
    entries: dict = {**dict(zip(_DESCRIPTION, description, strict=True)), **weights}
    with _replacing(file_name(path)) as file:
        np.savez(file, **entries)


class _CautiousReader(io.BufferedReader):
    """zipfile reads the list of entries whole, however long. NumPy reads weights in pieces."""

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > _DIRECTORY_LIMIT:
            raise ValueError(f"its list of entries must fit {_DIRECTORY_LIMIT} bytes, got {size}")
        return super().read(size)


def _entry(archive: "ZipFile", name: str, shape: tuple[int, ...], codes: str, limit: int) -> Array:
    """An array of this shape, with one of these dtype codes, in at most `limit` bytes."""
    from zipfile import ZIP_STORED

    if f"{name}.npy" not in archive.NameToInfo:
        raise ValueError(f"it has no {name}")
    info = archive.getinfo(f"{name}.npy")
    if info.compress_type != ZIP_STORED:
        raise ValueError(f"{name} must be stored as save wrote it, got a compressed entry")
    with archive.open(info) as entry:
        if np.lib.format.read_magic(entry) != (1, 0):
            raise ValueError(f"{name} must be in version 1.0 of the .npy format")
        found, _, dtype = np.lib.format.read_array_header_1_0(entry)
        stored = info.file_size - entry.tell()
    if found != shape or dtype.char not in codes:
        raise ValueError(f"{name} must be {np.dtype(codes[0]).name} {shape}, got {dtype} {found}")
    size = math.prod(shape) * dtype.itemsize
    if size > limit:
        raise ValueError(f"{name} must fit {limit} bytes, got {size}")
    if size != stored:  # also because the checksum is tested only at an entry's end
        raise ValueError(f"{name} must have {size} bytes, got {stored}")
    with archive.open(info) as entry:
        return np.lib.format.read_array(entry, allow_pickle=False)


def _read_archive(archive: "ZipFile", file_size: int) -> tuple[str, Parts]:
    import json

    version = _entry(archive, "format_version", (), "qli", _DESCRIPTION_LIMIT).item()
    if version != FORMAT_VERSION:
        advice = ": it needs a newer cyops" if version > FORMAT_VERSION else ""
        raise ValueError(f"format_version must be {FORMAT_VERSION}, got {version}{advice}")
    kind = _entry(archive, "kind", (), "U", _DESCRIPTION_LIMIT).item()
    if kind not in GATES:
        raise ValueError(f"kind must be one of {', '.join(GATES)}, got {kind!r}")
    config = json.loads(_entry(archive, "config", (), "U", _DESCRIPTION_LIMIT).item())
    spec = make_spec(kind, **config)

    names = [name.removesuffix(".npy") for name in archive.namelist()]
    needed = spec.weight_count() * spec.dtype.itemsize
    if needed > file_size or spec.num_layers > len(names):
        raise ValueError(
            f"its config needs {needed} bytes in {spec.num_layers} layers, but it has "
            f"{file_size} bytes in {len(names)} entries"
        )
    shapes = spec.weight_shapes()
    check_names(shapes, set(names).difference(_DESCRIPTION))
    weights = {
        name: _entry(archive, name, shape, spec.dtype.char, needed)
        for name, shape in shapes.items()
    }
    return kind, Parts(config, weights)


def read(path: FilePath) -> tuple[str, Parts]:
    """The layer's kind, and its checked options and weights."""
    from zipfile import ZipFile

    path = file_name(path)
    _regular_file(path)
    with _CautiousReader(io.FileIO(path)) as file:
        try:
            with ZipFile(file) as archive:
                return _read_archive(archive, os.fstat(file.fileno()).st_size)
        except MemoryError:
            raise
        except Exception as error:  # zipfile, NumPy and json each have several for bad bytes
            raise ValueError(
                f"cannot load {path}, which must be an intact file from layer.save: "
                + (str(error) or "it ends early")
            ) from error
