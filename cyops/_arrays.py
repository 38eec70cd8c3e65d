"""C-contiguous arrays. Large new ones reuse freed memory, as fresh pages are slow to fault in."""

import math
from typing import Any

import numpy as np

from ._checks import Array, clean, shaped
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


def new_rows(shape: tuple[int, ...], dtype: np.dtype, has_padding: bool) -> Array:
    """Allocates a kernel's result. Kernels do not write padding, so a padded result is zeroed."""
    return zeros(shape, dtype) if has_padding else empty(shape, dtype)


def new_state(
    name: str, value: Any, dtype: np.dtype, shape: tuple[int, ...], meaning: str
) -> Array:
    """A checked copy of a state or of its gradient, for a kernel to update; zeros for None."""
    if value is None:
        return np.zeros(shape, dtype)
    return copy_of(shaped(name, value, dtype, shape, meaning), dtype)
