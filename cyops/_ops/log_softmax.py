"""log_softmax and its gradient."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._arrays import empty
from .._bfloat16 import from_bfloat16, is_uint16, to_bfloat16
from .._checks import (
    Array,
    check_disjoint,
    check_shape,
    check_writable,
    clean,
    flag,
    integer,
    is_bfloat16,
    is_floating,
    real_array,
)
from .._kernels import FLOAT32, KERNELS
from .._threads import get_num_threads

_FLOAT16 = np.dtype(np.float16)


def _result_dtype(bfloat16: bool, **values: Any) -> np.dtype:
    """Returns the 16-bit type that all the floating inputs share, or else float32 or float64."""
    dtypes = []
    for name, value in values.items():
        dtype = real_array(name, value).dtype.newbyteorder("=")
        if is_uint16(dtype) and not bfloat16:
            raise TypeError(
                f"{name} has dtype uint16, which is ambiguous: pass bfloat16=True if it holds "
                f"bfloat16 bits, or convert it to a floating type"
            )
        if is_uint16(dtype) or (is_floating(dtype) and not isinstance(value, (list, tuple, float))):
            dtypes.append(dtype)
    in_bfloat16 = [is_uint16(dtype) or is_bfloat16(dtype) for dtype in dtypes]
    if bfloat16 and not any(in_bfloat16):
        got = " and ".join(str(np.asarray(value).dtype) for value in values.values())
        raise TypeError(
            f"with bfloat16=True, {' or '.join(values)} must be a uint16 or bfloat16 array, "
            f"got {got}; to_bfloat16 converts numbers"
        )
    if dtypes and (all(in_bfloat16) or all(dtype == _FLOAT16 for dtype in dtypes)):
        return dtypes[-1]
    return np.dtype(np.float32 if dtypes and max(d.itemsize for d in dtypes) <= 4 else np.float64)


def _as_result_dtype(name: str, value: Any, dtype: np.dtype) -> Array:
    array = real_array(name, value)
    if is_uint16(array.dtype) != is_uint16(dtype):
        array = from_bfloat16(array) if is_uint16(array.dtype) else to_bfloat16(array)
    return clean(name, array, dtype)


def _check_out(out: Any, like: Array, **inputs: Any) -> None:
    check_writable("out", out, like.dtype, like.shape)
    for name, value in inputs.items():
        if value is not out and np.may_share_memory(out, value):
            array = np.asarray(value)
            same_layout = array.flags.c_contiguous and array.dtype == out.dtype
            if not (same_layout and array.ctypes.data == out.ctypes.data):
                check_disjoint("out", out, **{name: array})


def _run(x: Array, y: Array | None, axis: int, out: Array | None) -> Array:
    shape = x.shape
    rank = len(shape) or 1
    if type(axis) is not int:
        axis = integer("axis", axis)
    if not -rank <= axis < rank:
        raise ValueError(f"axis must be from {-rank} to {rank - 1} for shape {shape}, got {axis}")
    dtype = x.dtype
    if out is None:
        out = empty(shape, dtype)
    if x.size:
        kernels = KERNELS.get(dtype)
        storage = FLOAT32.AS_REAL
        if kernels is None:
            kernels = FLOAT32
            storage = FLOAT32.AS_FLOAT16 if dtype == _FLOAT16 else FLOAT32.AS_BFLOAT16
        kernels.log_softmax(
            x, y, out, shape=shape, axis=axis % rank, storage=storage, threads=get_num_threads()
        )
    return out


def log_softmax(
    x: ArrayLike, axis: int = -1, *, bfloat16: bool = False, out: Array | None = None
) -> Array:
    """Computes `x - log(sum(exp(x), axis))`, without overflow.

    Parameters
    ----------
    x : array_like
        The input, of any rank, 0 included.
    axis : int, default -1
        The axis to normalise along.
    bfloat16 : bool, default False
        Whether a uint16 array holds the bits of bfloat16 numbers, as from `to_bfloat16`. An
        `ml_dtypes.bfloat16` array does not need this.
    out : ndarray, optional
        A C-contiguous array of the result's shape and dtype to write into. It may be `x` itself,
        but must not overlap `x` otherwise.

    Returns
    -------
    y : ndarray
        The result, with the shape and dtype of `x`. Lists and integers give float64.

    Notes
    -----
    - float16 and bfloat16 are computed in float32, and rounded back to nearest even.
    - `-inf` beside finite values stays `-inf`. A slice with NaN, `+inf` or only `-inf` gives NaN
      throughout.
    - The bits of a result do not depend on the number of threads, or on the data at other indices
      of the axes before `axis`.

    Examples
    --------
    >>> cyops.log_softmax([1000.0, 1000.0]).round(3).tolist()
    [-0.693, -0.693]
    """
    if type(x) is np.ndarray and x.dtype in KERNELS and bfloat16 is False:
        array = clean("x", x, x.dtype)
    else:
        array = _as_result_dtype("x", x, _result_dtype(flag("bfloat16", bfloat16), x=x))
    if out is not None:
        _check_out(out, array, x=x)
    return _run(array, None, axis, out)


def log_softmax_grad(
    grad_out: ArrayLike,
    y: ArrayLike,
    axis: int = -1,
    *,
    bfloat16: bool = False,
    out: Array | None = None,
) -> Array:
    """Computes the gradient of the input of `log_softmax`.

    The gradient is `grad_out - exp(y) * sum(grad_out, axis)`.

    Parameters
    ----------
    grad_out : array_like
        The gradient of the result, shaped like `y`.
    y : array_like
        The result of `log_softmax`, not its input.
    axis : int, default -1
        As in `log_softmax`.
    bfloat16 : bool, default False
        As in `log_softmax`.
    out : ndarray, optional
        A C-contiguous array of the result's shape and dtype to write into. It may be `grad_out` or
        `y`, but must not overlap them otherwise.

    Returns
    -------
    grad_x : ndarray
        The gradient, shaped like `y`. Its dtype is chosen as in `log_softmax`. Two different
        floating types give float64 if that is one of them, and otherwise float32.

    Examples
    --------
    >>> y = cyops.log_softmax([0.0, 0.0])
    >>> cyops.log_softmax_grad([1.0, 0.0], y).round(3).tolist()
    [0.5, -0.5]
    """
    if (
        type(grad_out) is np.ndarray
        and type(y) is np.ndarray
        and grad_out.dtype is y.dtype
        and y.dtype in KERNELS
        and bfloat16 is False
    ):
        upstream, result = clean("grad_out", grad_out, y.dtype), clean("y", y, y.dtype)
    else:
        dtype = _result_dtype(flag("bfloat16", bfloat16), grad_out=grad_out, y=y)
        upstream = _as_result_dtype("grad_out", grad_out, dtype)
        result = _as_result_dtype("y", y, dtype)
    check_shape("grad_out", upstream, result.shape, "y.shape")
    if out is not None:
        _check_out(out, result, grad_out=grad_out, y=y)
    return _run(upstream, result, axis, out)
