"""A layer as one uncompressed .npz: `format_version`, `kind`, `config` (JSON) and the weights.

Reading checks every size that a file claims against the bytes that it has, before allocating.
json and zipfile are imported on first use, to keep `import cyops` quick.
"""

import io
import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from .._checks import Array
from .._quantized import Matrix, from_stored, stored_arrays, to_stored
from .._recurrent.kinds import KINDS
from .._recurrent.spec import make_spec
from .._recurrent.weights import LayerSpec, check_names
from .files import FilePath, file_name, regular_file, replacing
from .foreign import Parts

if TYPE_CHECKING:
    from zipfile import ZipFile


FORMAT_VERSION = 2  # the newest; a file has the oldest that can hold it
_DESCRIPTION = ("format_version", "kind", "config")
_DESCRIPTION_LIMIT = 2**16  # bytes in each of those entries
_DIRECTORY_LIMIT = 2**24  # bytes in the zip's list of entries: room for 100,000 arrays


def write(path: FilePath, spec: LayerSpec, weights: Mapping[str, Matrix]) -> None:
    import json

    version = 2 if spec.weight_dtype else 1
    description = (np.int64(version), spec.kind, json.dumps(spec.config()))
    entries: dict = {**dict(zip(_DESCRIPTION, description, strict=True)), **to_stored(weights)}
    with replacing(file_name(path)) as file:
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
    if not 1 <= version <= FORMAT_VERSION:
        advice = ": it needs a newer cyops" if version > FORMAT_VERSION else ""
        raise ValueError(f"format_version must be 1 to {FORMAT_VERSION}, got {version}{advice}")
    kind = _entry(archive, "kind", (), "U", _DESCRIPTION_LIMIT).item()
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, got {kind!r}")
    config = json.loads(_entry(archive, "config", (), "U", _DESCRIPTION_LIMIT).item())
    spec = make_spec(kind, **config)

    names = [name.removesuffix(".npy") for name in archive.namelist()]
    if spec.weight_dtype and version < 2:
        raise ValueError(f"format_version must be 2 for a quantised layer, got {version}")
    needed = spec.weight_count() * (1 if spec.weight_dtype else spec.dtype.itemsize)
    if needed > file_size or spec.num_layers > len(names):
        raise ValueError(
            f"its config needs {needed} bytes in {spec.num_layers} layers, but it has "
            f"{file_size} bytes in {len(names)} entries"
        )
    arrays = stored_arrays(spec.weight_shapes(), spec.dtype, spec.integer_dtypes())
    check_names(arrays, set(names).difference(_DESCRIPTION))
    weights = {
        name: _entry(archive, name, shape, dtype.char, file_size)
        for name, (shape, dtype) in arrays.items()
    }
    return kind, Parts(config, from_stored(weights))


def read(path: FilePath) -> tuple[str, Parts]:
    """The layer's kind, and its checked options and weights."""
    from zipfile import ZipFile

    path = file_name(path)
    regular_file(path)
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
