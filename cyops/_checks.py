"""Argument checks. A message names the argument, what was expected and what came."""

import operator
import sys
import warnings
from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]

_FLOAT32 = np.dtype(np.float32)
_FLOAT64 = np.dtype(np.float64)
_INT64_LIMIT = 2**63


def warn(message: str) -> None:
    """A `UserWarning` that points at the line which called cyops, however deep it is raised."""
    frame, level, outermost = sys._getframe(), 1, 1
    while frame.f_back:
        if frame.f_globals.get("__name__", "").partition(".")[0] == "cyops":
            outermost = level
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=outermost + 1)


def _has_masked(value: Any, axes: int) -> bool:
    """Whether a masked array hides an element, also as a row of nested lists."""
    if isinstance(value, (list, tuple)):
        return axes > 1 and any(_has_masked(row, axes - 1) for row in value)
    is_subclass = type(value) is not np.ndarray and isinstance(value, np.ndarray)
    return is_subclass and bool(np.count_nonzero(np.ma.getmask(value)))


def _warn_of_mask(name: str, value: Any, axes: int) -> None:
    if _has_masked(value, axes):
        warn(
            f"{name} has masked elements, but cyops ignores the mask and uses the values under it; "
            f"replace them with .filled(value), or leave their rows out"
        )


def any_array(name: str, value: Any) -> Array:
    """`numpy.asarray`, with the argument's name in its errors and a warning if it drops a mask."""
    if type(value) is np.ndarray:
        return value
    try:
        array = np.asarray(value)
    except ValueError as error:
        advice = "cyops.pack joins sequences of unequal length"
        raise ValueError(f"{name} must be a rectangular array ({advice}): {error}") from error
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} must convert to a NumPy array: {error}") from error
    _warn_of_mask(name, value, array.ndim)
    return array


def is_bfloat16(dtype: np.dtype) -> bool:
    """Whether this is the dtype of the ml_dtypes package, which need not be installed."""
    return dtype.kind == "V" and dtype.name == "bfloat16"


def is_floating(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def real_array(name: str, value: Any) -> Array:
    """`value` as an array of real numbers, in its own dtype and layout."""
    array = any_array(name, value)
    if array.dtype.kind not in "fiub" and not is_floating(array.dtype):
        got = "None" if value is None else f"{type(value).__name__} of dtype {array.dtype}"
        raise TypeError(f"{name} must be an array of real numbers, got {got}")
    return array


def clean(name: str, value: Any, dtype: np.dtype) -> Array:
    """`value` as the kernels need it: of `dtype`, C-contiguous and aligned. Copies if it must."""
    if type(value) is not np.ndarray or value.dtype is not dtype:
        with np.errstate(all="ignore"):  # padding may hold anything
            value = real_array(name, value).astype(dtype, order="C", copy=False)
    flags = value.flags
    return value if flags.c_contiguous and flags.aligned else value.copy()


def compute_dtype(**values: Any) -> np.dtype:
    """The dtype to compute in: float32 if the widest floating array fits it, and else float64.

    Lists and arrays of integers do not count. Without any floating array, the result is float64.
    """
    widest = 0
    for name, value in values.items():
        if value is not None and not isinstance(value, (list, tuple, float)):
            dtype = (value if type(value) is np.ndarray else real_array(name, value)).dtype
            if is_floating(dtype):
                widest = max(widest, dtype.itemsize)
    return _FLOAT32 if 0 < widest <= 4 else _FLOAT64


def float_dtype(name: str, value: DTypeLike) -> np.dtype:
    """`value`, which must mean float32 or float64, in native byte order."""
    try:
        dtype = np.dtype(value)
    except (TypeError, ValueError, SyntaxError) as error:
        raise TypeError(f"{name} must be float32 or float64, got {value!r}") from error
    if value is None or dtype.char not in "fd":
        raise ValueError(f"{name} must be float32 or float64, got {value!r}")
    return _FLOAT32 if dtype.char == "f" else _FLOAT64


def whole_numbers(name: str, value: Any) -> NDArray[np.int64]:
    """A fresh int64 copy of `value`. Floats are accepted if they are whole."""
    array = any_array(name, value)
    kind = array.dtype.kind
    if kind == "O" and all(isinstance(item, int) for item in array.flat):
        kind = "u"  # Python integers, possibly too large
    if kind not in "iuf":
        raise TypeError(f"{name} must hold integers, got {type(value).__name__} of {array.dtype}")
    if kind != "i":
        exact = array.astype(np.float64) if kind == "f" else array
        fits = (exact > -_INT64_LIMIT) & (exact < _INT64_LIMIT)
        bad = array[~np.asarray(fits & (np.trunc(exact) == exact) if kind == "f" else fits, bool)]
        if bad.size:
            raise ValueError(f"{name} must hold whole numbers that fit in int64, got {bad[0]}")
    return array.astype(np.int64, order="C")


def check_shape(name: str, array: Any, shape: tuple[int, ...], meaning: str = "") -> None:
    """Raises `ValueError` unless the array or tensor has this shape. `meaning` names the axes."""
    if array.shape != shape:
        expected = f"{meaning} = {shape}" if meaning else shape
        raise ValueError(f"{name} must have shape {expected}, got {tuple(array.shape)}")


def shaped(
    name: str, value: Any, dtype: np.dtype, shape: tuple[int, ...], meaning: str = ""
) -> Array:
    """`clean`, for an argument whose shape is known."""
    array = clean(name, value, dtype)
    check_shape(name, array, shape, meaning)
    return array


def check_matrix(name: str, array: Array, meaning: str) -> None:
    if array.ndim != 2:
        raise ValueError(f"{name} must be 2-D, {meaning}, got shape {array.shape}")


def check_writable(name: str, array: Any, dtype: np.dtype, shape: tuple[int, ...]) -> None:
    """Checks an array that a call writes into. Unlike an input, it cannot be mended by a copy."""
    if type(array) is not np.ndarray:
        if not isinstance(array, np.ndarray):
            got = type(array).__name__
            raise TypeError(f"{name} must be a NumPy array to write into, got {got}")
        _warn_of_mask(name, array, array.ndim)
    if array.dtype != dtype:
        raise TypeError(f"{name} must have dtype {dtype}, got {array.dtype}")
    check_shape(name, array, shape)
    flags = array.flags
    if not flags.writeable:
        raise ValueError(f"{name} must be writable, got a read-only array")
    if not (flags.c_contiguous and flags.aligned):
        raise ValueError(f"{name} must be C-contiguous and aligned, got strides {array.strides}")


def check_disjoint(name: str, written: Array, **others: Array | None) -> None:
    for other_name, other in others.items():
        if other is not None and np.may_share_memory(written, other):
            raise ValueError(f"{name} must not overlap {other_name}, but they share memory")


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    if isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    try:
        whole = operator.index(value)
    except TypeError as error:
        raise TypeError(f"{name} must be an integer, got {value!r}") from error
    if minimum is not None and whole < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {whole}")
    return whole


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    try:
        return float(value)
    except OverflowError as error:
        raise ValueError(f"{name} must fit a float, got {value}") from error


def flag(name: str, value: Any) -> bool:
    """True, False, 1 or 0. Anything else is refused, as the text "false" would count as true."""
    if value is True or value is False:
        return value
    if isinstance(value, (int, np.integer, np.bool_)) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, got {value!r}")


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """One of the lower-case `options`, given in any letter case."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if not isinstance(value, str) or value.lower() not in options:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be one of {', '.join(options)}, got {value!r}")
    return value.lower()
