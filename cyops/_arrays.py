"""C-contiguous arrays. Large new ones reuse freed memory, as fresh pages are slow to fault in."""

from collections.abc import Callable

import numpy as np

from ._checks import Array
from ._kernels import FLOAT32

empty: Callable[[tuple[int, ...], np.dtype], Array] = FLOAT32.empty  # for any dtype
any_overlap: Callable[[Array, Array, Array | None], bool] = FLOAT32.any_overlap


def zeros(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    array = empty(shape, dtype)
    array.fill(0)
    return array


def copy_of(array: Array, dtype: np.dtype) -> Array:
    copy = empty(array.shape, dtype)
    copy[...] = array
    return copy
