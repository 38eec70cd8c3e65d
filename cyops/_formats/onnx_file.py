"""An ONNX model's file and its external data: all that is read, and the work that they pay for."""

import math
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx

from .._checks import Array
from .files import regular_file

# The limit on work, in numbers read or written. docs/limits.md states it.
_FREE_WORK = 2**26
_WORK_PER_BYTE = 8


def count(shape: Iterable[float]) -> float:
    """Returns the number of elements in an array of this shape, for counting work.

    An empty axis counts as 1, because an operator may still walk the other axes.
    """
    return math.prod(max(float(size), 1.0) for size in shape)


class ModelFile:
    def __init__(self, path: str) -> None:
        try:
            self.model = onnx.load(path, load_external_data=False)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # each of its formats has its own errors
            raise ValueError(f"{path} must be an ONNX model, but: {error!s:.500}") from error
        if not (self.model.HasField("graph") and self.model.opset_import):
            raise ValueError(f"{path} must be an ONNX model, but it lacks a graph or an opset")
        # These differ in a cache that links a model and its data to files in another folder.
        self._folder = os.path.realpath(os.path.dirname(path))
        self._real_folder = os.path.dirname(os.path.realpath(path))
        self._data_files: set[str] = set()
        self.size = os.path.getsize(path)  # with the files of data that have been opened
        self._work = 0.0

    def spend(self, work: float, task: str) -> None:
        """Counts `work` against the limit. Call it before the work, so that a refusal is quick."""
        limit = _FREE_WORK + _WORK_PER_BYTE * self.size
        if not self._work + work <= limit:  # NaN too
            raise ValueError(
                f"the model must stay within load_onnx's limit of {limit:,} computed "
                f"numbers, but {task} takes it to {self._work + work:,.0f}: "
                f"store the weights as initialisers"
            )
        self._work += work

    def read(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
        if isinstance(tensor, onnx.SparseTensorProto):
            return self._read_sparse(tensor)
        if tensor.data_type == onnx.TensorProto.STRING:
            raise ValueError(f"the constant {tensor.name!r} must hold numbers, got text")
        if not onnx.external_data_helper.uses_external_data(tensor):
            self.spend(tensor.ByteSize() / 4, f"reading {tensor.name!r}")
            return onnx.numpy_helper.to_array(tensor)
        entries = {entry.key: entry.value for entry in tensor.external_data}
        path = self._data_path(entries.get("location", ""))
        size = regular_file(path).st_size
        if path not in self._data_files:
            self._data_files.add(path)
            self.size += size
        self.spend(min(abs(int(entries.get("length", size))), size) / 4, f"reading {tensor.name!r}")
        folder, entries["location"] = os.path.split(path)
        resolved = onnx.TensorProto(
            name=tensor.name,
            dims=tensor.dims,
            data_type=tensor.data_type,
            data_location=tensor.data_location,
            external_data=[onnx.StringStringEntryProto(key=k, value=v) for k, v in entries.items()],
        )
        return onnx.numpy_helper.to_array(resolved, folder)

    def _data_path(self, location: str) -> str:
        path = os.path.realpath(os.path.join(self._folder, location))
        is_inside = any(map(Path(path).is_relative_to, (self._folder, self._real_folder)))
        if os.path.isabs(location) or not is_inside:
            raise ValueError(
                f"external data must have a relative path that ends inside the model's folder, "
                f"got {location!r}"
            )
        return path

    def _read_sparse(self, tensor: onnx.SparseTensorProto) -> Array:
        self.spend(count(tensor.dims), f"the sparse {tensor.values.name!r}")
        values, indices = self.read(tensor.values), self.read(tensor.indices)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return dense
