"""C-contiguous arrays. Large new ones reuse freed memory, as fresh pages are slow to fault in."""

import math

import numpy as np

from ._checks import Array, clean
from ._kernels import host

_FEWEST_POOLED = 1 << 14  # elements
_MOST_TO_FILL = 1 << 23  # elements; beyond it, pages of padding had better stay untouched

empty = host.empty
any_overlap = host.any_overlap


def zeros(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    if math.prod(shape) > _MOST_TO_FILL:
        return np.zeros(shape, dtype)
    array = empty(shape, dtype)
    array.fill(0)
    return array


def copy_of(array: Array, dtype: np.dtype) -> Array:
    if array.dtype is dtype and array.size < _FEWEST_POOLED:
        return array.copy()
    copy = empty(array.shape, dtype)
    copy[...] = array if array.dtype == dtype else clean("array", array, dtype)
    return copy
