"""bfloat16, which NumPy lacks, held as its bits: the high half of a float32's."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._checks import any_array, clean, is_bfloat16, real_array
from ._kernels import FLOAT32


def is_uint16(dtype: np.dtype) -> bool:
    return dtype.char == "H"


def _float32_bits(x: NDArray[Any]) -> NDArray[np.uint32]:
    """Returns the bits of `x` as float32, flat, ready to be rounded to bfloat16.

    A value that float32 cannot hold gets the neighbour whose last bit is odd. Rounding that again
    gives the same result as rounding the exact value once.
    """
    with np.errstate(all="ignore"):
        floats = clean("x", x, np.dtype(np.float32)).reshape(-1)
        bits = floats.view(np.uint32)
        if x.dtype.itemsize <= (4 if x.dtype.kind == "f" else 2):
            return bits
        exact = x.reshape(-1)
        return (bits - (np.abs(floats) > np.abs(exact + 0.0))) | (floats != exact)


def to_bfloat16(x: ArrayLike) -> NDArray[np.uint16]:
    """Rounds numbers to bfloat16. NumPy lacks that type, so the result holds its bits.

    Parameters
    ----------
    x : array_like
        Real numbers, in any shape.

    Returns
    -------
    bits : ndarray of uint16
        The bits of the nearest bfloat16 to each number, with ties to even. NaN stays NaN.

    Examples
    --------
    >>> cyops.to_bfloat16([1.0, -2.0]).tolist()
    [16256, 49152]
    """
    array = real_array("x", x)
    bits = np.empty(array.shape, np.uint16)
    FLOAT32.round_to_bfloat16(_float32_bits(array), bits.reshape(-1))
    return bits


def from_bfloat16(bits: ArrayLike) -> NDArray[np.float32]:
    """Converts bfloat16 numbers to float32, exactly.

    Parameters
    ----------
    bits : array_like
        The numbers' bits, as integers from 0 to 65535, or an `ml_dtypes.bfloat16` array.

    Returns
    -------
    x : ndarray of float32
        The numbers, in the same shape.

    Examples
    --------
    >>> cyops.from_bfloat16(cyops.to_bfloat16([1.0, 3.14159])).tolist()
    [1.0, 3.140625]
    """
    array = any_array("bits", bits)
    if is_bfloat16(array.dtype):
        return array.astype(np.float32)
    if array.size and not is_uint16(array.dtype):
        if array.dtype.kind not in "iu":
            raise TypeError(f"bits must be uint16 or bfloat16, got dtype {array.dtype}")
        if array.min() < 0 or array.max() > 0xFFFF:
            raise ValueError(f"bits must lie in 0 to 65535, got {array.min()} to {array.max()}")
    wide = np.empty(array.shape, np.float32)
    FLOAT32.widen_bfloat16(clean("bits", array, np.dtype(np.uint16)).reshape(-1), wide.reshape(-1))
    return wide
