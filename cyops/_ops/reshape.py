"""Paddle's reshape. It moves no data of its own, so it needs no kernel."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from .._checks import Array, any_array, flag, whole_numbers


def _resolve(requested: list[int], old: tuple[int, ...]) -> list[int]:
    """Replaces each 0 by the old extent at its position, and a -1 by what is left."""
    if min(requested, default=0) < -1 or requested.count(-1) > 1:
        raise ValueError(f"shape may have one -1 and no other negative extent, got {requested}")
    if 0 in requested[len(old) :]:
        raise ValueError(
            f"shape may have a 0 only within the {len(old)} axes of x, got {requested}"
        )
    shape = [extent or old[axis] for axis, extent in enumerate(requested)]
    size, known = math.prod(old), abs(math.prod(shape))
    if -1 in shape:
        if known == 0:
            raise ValueError(f"shape cannot infer a -1 beside an empty axis, got {requested}")
        shape[shape.index(-1)] = size // known
    if math.prod(shape) != size:
        raise ValueError(f"shape must hold the {size} elements of x {old}, got {requested}")
    return shape


def _reshaped(name: str, array: Array, shape: list[int], inplace: bool) -> Array:
    try:
        result = (array if inplace else array.copy()).reshape(shape)
    except ValueError as error:  # too many axes, or absurd extents beside an empty one
        raise ValueError(f"the shape must be one that NumPy can hold, got {shape}") from error
    if inplace and result.size and not np.may_share_memory(result, array):
        raise ValueError(
            f"{name} must be viewable as {tuple(shape)} for inplace=True, "
            f"got shape {array.shape} with strides {array.strides}"
        )
    return result


def _array(name: str, value: ArrayLike, inplace: bool) -> Array:
    array = any_array(name, value)
    # A list or a scalar has no memory to view: each conversion makes a new array.
    if flag("inplace", inplace) and array.size and not np.may_share_memory(array, value):
        raise TypeError(f"{name} must be an array for inplace=True, got {type(value).__name__}")
    return array


def reshape(x: ArrayLike, shape: ArrayLike, *, inplace: bool = False) -> Array:
    """Gives an array a new shape, by Paddle's rules.

    Parameters
    ----------
    x : array_like
        The array, of any dtype.
    shape : array_like of int
        The new shape. An integer array is read flat. A 0 keeps the extent that `x` has at that
        position, and one -1 stands for whatever extent is left.
    inplace : bool, default False
        Whether to return a view rather than a copy. It is an error if no view is possible.

    Returns
    -------
    y : ndarray
        The elements of `x` in the new shape.

    Examples
    --------
    >>> cyops.reshape(np.zeros((2, 3, 4)), [0, -1]).shape
    (2, 12)
    """
    x = _array("x", x, inplace)
    requested = whole_numbers("shape", shape).reshape(-1).tolist()
    return _reshaped("x", x, _resolve(requested, x.shape), inplace)


def reshape_grad(grad_out: ArrayLike, x_shape: ArrayLike, *, inplace: bool = False) -> Array:
    """Computes the gradient of the input of `reshape`, which is `grad_out` in the input's shape.

    Parameters
    ----------
    grad_out : array_like
        The gradient of the result.
    x_shape : array_like of int
        The shape of the input. It is taken literally: 0 is an empty axis, and -1 is an error.
    inplace : bool, default False
        As in `reshape`.

    Returns
    -------
    grad_x : ndarray
        The elements of `grad_out` in the shape `x_shape`.

    Examples
    --------
    >>> cyops.reshape_grad(np.ones((2, 12)), (2, 3, 4)).shape
    (2, 3, 4)
    """
    grad_out = _array("grad_out", grad_out, inplace)
    shape = whole_numbers("x_shape", x_shape).reshape(-1).tolist()
    if min(shape, default=0) < 0 or math.prod(shape) != grad_out.size:
        raise ValueError(
            f"x_shape must be a shape with the {grad_out.size} elements of grad_out, got {shape}"
        )
    return _reshaped("grad_out", grad_out, shape, inplace)
