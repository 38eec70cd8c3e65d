"""Matrices of int8 or int16 weights with a scale for each row, and the limits that they keep to.

The limits are what lets the kernels' sums be exact, so weights from a file are checked too.

- int8: of each 16 columns, the products with columns 0, 1, 4, 5, 8, 9, 12 and 13 are summed in 16
  bits, and so are the others. The inputs are 0 to 127, so the positive weights of such a chain add
  up to at most 258, and the negative ones likewise.
- int16: a row's Euclidean norm is at most 46340, as the inputs' is, so a product is below 2**31.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from ._checks import Array, check_shape, clean
from ._kernels import FLOAT32

INTEGER_DTYPES = ("int8", "int16")
_FLOAT32 = np.dtype(np.float32)
_LARGEST_LOAD = {"int8": 258, "int16": 46340}
# A scale must be a normal number, and finite when multiplied back.
_PEAK_RANGE = np.float32(1e-30), np.finfo(np.float32).max * np.float32(1 - 2**-22)
# `quantize` tries numbers of steps this far from the safe one, and takes that which rounds best.
_NEAR_TRIALS = (0, 1, 2, -1, -2, -3, -4, -5, -6, -7)
# Rounding a row moves its safe number a little. These count only if they round far better, so that
# a row that was quantised before finds its own integers again.
_FAR_TRIALS = (3, 4, 5, -8, -9, -10)
_FAR_HANDICAP = 100  # times their squared error
_SCALE = "_scale"  # after a matrix's name, for its scales in a file or a pickle
_FACTOR = "_factor"  # and for its factors, if it has any


class Quantized(NamedTuple):
    """The matrix `values * scales[:, None] * factors`."""

    values: Array  # (outputs, depth), int8 or int16
    scales: Array  # (outputs,), float32
    factors: Array | None = None  # (depth,), float32: the inputs take these before they are rounded

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


Matrix = Array | Quantized


def dtype_name(argument: str, value: Any, options: Collection[str] = INTEGER_DTYPES) -> str:
    """Returns the one of `options` that `value` names, in any letter case or as a NumPy type."""
    refusal = f"{argument} must be one of {', '.join(options)}, got {value!r}"
    if value is None:  # which NumPy takes for float64
        raise TypeError(refusal)
    if isinstance(value, str) and value.lower() in options:  # but the code "B" is not "b"
        return value.lower()
    try:
        name = np.dtype(value).name
    except (TypeError, ValueError, SyntaxError) as error:
        raise (ValueError if isinstance(value, str) else TypeError)(refusal) from error
    if name not in options:
        raise ValueError(refusal)
    return name


def checked_quantisation(
    weights: Any, inputs: Any, dtype: np.dtype
) -> tuple[str | None, str | None]:
    if weights is None:
        if inputs is not None:
            raise ValueError(f"input_dtype must be None without a weight_dtype, got {inputs!r}")
        return None, None
    weights = dtype_name("weight_dtype", weights)
    if dtype != np.float32:
        raise ValueError(f"dtype must be float32 for a quantised layer, got {dtype}")
    if inputs is None:  # raw features span many decades, so their product is a step wider
        return weights, "int16" if weights == "int8" else "float32"
    return weights, dtype_name("input_dtype", inputs, (*INTEGER_DTYPES, "float32"))


def check_finite(name: str, array: Array) -> None:
    if not np.isfinite(array).all():
        raise ValueError(
            f"{name} must be finite in float32 in a quantised layer, got NaN or infinity"
        )


def _load(rows: Array, dtype: str) -> Array:
    """Returns, for each row, the quantity that `_LARGEST_LOAD` bounds. Exact for whole numbers."""
    if dtype == "int16":
        return np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % 16))).astype(np.float32, copy=False)
    words = padded.reshape(len(rows), padded.shape[1] // 16, 4, 2, 2)
    total, magnitude = (np.einsum("rnwhb->rnh", part) for part in (words, np.abs(words)))
    return (magnitude + np.abs(total)).max(axis=(1, 2)) / 2


def quantize(matrix: Array, dtype: str) -> Quantized:
    """Rounds finite float32 weights to integers, as finely as the limits allow.

    A row's largest weight becomes a whole number of steps. The numbers near the largest safe one
    are tried, and the one that rounds the row best is taken. A row that was quantised before
    therefore keeps its integers.
    """
    peaks = np.clip(np.abs(matrix).max(axis=1), *_PEAK_RANGE)
    unit = matrix / peaks[:, None]
    largest, limit = np.iinfo(dtype).max, _LARGEST_LOAD[dtype]
    # Rounding moves a weight by at most a half, and at most doubles it.
    rounding = 4 if dtype == "int8" else min(0.5 * matrix.shape[1] ** 0.5 + 1, limit / 2 + 1)
    safe = np.floor((limit - rounding) / np.maximum(_load(unit, dtype), 1e-3)).astype(np.float32)
    safe = np.clip(safe, 1, largest)
    steps, least_error = safe.copy(), np.full(len(matrix), np.inf, np.float32)
    for offset in (*_NEAR_TRIALS, *_FAR_TRIALS):
        candidate = np.clip(safe + offset, 1, largest)
        residue = unit * candidate[:, None]
        values = np.rint(residue)
        residue -= values
        error = np.einsum("ij,ij->i", residue, residue) / candidate**2
        error *= 1 if offset in _NEAR_TRIALS else _FAR_HANDICAP
        (rows,) = (error < least_error).nonzero()
        rows = rows[_load(values[rows], dtype) <= limit]
        steps[rows], least_error[rows] = candidate[rows], error[rows]
    return Quantized(np.rint(unit * steps[:, None]).astype(dtype), peaks / steps)


def quantize_first(matrix: Array, dtype: str) -> Quantized:
    """As `quantize`, for the weights of features whose sizes may differ widely."""
    factors = FLOAT32.input_factors(matrix)
    return quantize(matrix if factors is None else matrix / factors, dtype)._replace(
        factors=factors
    )


def requantize(name: str, steps: Array, scales: Array, dtype: str) -> Quantized:
    """Quantises `steps * scales[:, None]`, where `steps` holds whole numbers.

    Rows that are within the limits keep their integers and scales.
    """
    with np.errstate(over="ignore"):
        reals = steps * scales[:, None]
    check_finite(name, reals)
    matrix = quantize(reals, dtype)
    fits = np.abs(steps).max(axis=1) <= np.iinfo(dtype).max
    fits &= _load(steps, dtype) <= _LARGEST_LOAD[dtype]
    matrix.values[fits], matrix.scales[fits] = steps[fits], scales[fits]
    return matrix


def checked(name: str, matrix: Quantized, dtype: str | None, shape: tuple[int, ...]) -> Quantized:
    """Checks that `matrix` keeps to the limits, and returns it in arrays that suit the kernels."""
    if dtype is None or matrix.values.dtype.name != dtype:
        raise ValueError(f"{name} must be {dtype or 'floating point'}, got {matrix.values.dtype}")
    check_shape(name, matrix.values, shape)
    scales = clean(name + _SCALE, matrix.scales, _FLOAT32)
    check_shape(name + _SCALE, scales, shape[:1])
    check_finite(name + _SCALE, scales)
    values = clean(name, matrix.values, np.dtype(dtype))
    if (load := _load(values, dtype).max()) > _LARGEST_LOAD[dtype]:
        raise ValueError(
            f"{name} must be as quantize makes it, got a row whose sums could overflow: "
            f"{load:.0f} is above {_LARGEST_LOAD[dtype]}"
        )
    factors = matrix.factors
    if factors is not None:
        factors = clean(name + _FACTOR, factors, _FLOAT32)
        check_shape(name + _FACTOR, factors, shape[1:])
        if not ((factors > 0) & (factors <= 1)).all():
            raise ValueError(f"{name}{_FACTOR} must be above 0 and at most 1, got {factors}")
    matrix = Quantized(values, scales, factors)
    with np.errstate(over="ignore"):
        check_finite(name, as_reals(matrix))
    return matrix


def real_dtype(matrix: Matrix) -> np.dtype:
    """The floating-point dtype of products with this matrix."""
    return _FLOAT32 if isinstance(matrix, Quantized) else matrix.dtype


def as_reals(matrix: Matrix) -> Array:
    """Returns the matrix as a new array of floats."""
    if isinstance(matrix, Quantized):
        reals = matrix.values * matrix.scales[:, None]
        return reals if matrix.factors is None else reals * matrix.factors
    return matrix.copy()


def to_stored(weights: Mapping[str, Matrix]) -> dict[str, Array]:
    """Returns the weights as plain arrays, for a file or a pickle."""
    arrays = {}
    for name, matrix in weights.items():
        if isinstance(matrix, Quantized):
            arrays[name], arrays[name + _SCALE] = matrix.values, matrix.scales
            if matrix.factors is not None:
                arrays[name + _FACTOR] = matrix.factors
        else:
            arrays[name] = matrix
    return arrays


def from_stored(arrays: Mapping[str, Array]) -> dict[str, Any]:
    """The inverse of `to_stored`. Its matrices are not yet `checked`."""
    return {
        name: Quantized(array, arrays[name + _SCALE], arrays.get(name + _FACTOR))
        if name + _SCALE in arrays
        else array
        for name, array in arrays.items()
        if not name.endswith((_SCALE, _FACTOR))
    }


def has_factors(stored_names: Collection[str]) -> bool:
    return any(name.endswith(_FACTOR) for name in stored_names)


def stored_arrays(
    shapes: Mapping[str, tuple[int, ...]],
    dtype: np.dtype,
    integer_dtypes: Mapping[str, str],
    stored_names: Collection[str],
) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
    """The shape and dtype of each array that `to_stored` gives for weights of these `shapes`.

    `stored_names` shows which matrices have factors.
    """
    arrays = {
        name: (shape, np.dtype(integer_dtypes.get(name, dtype))) for name, shape in shapes.items()
    }
    for name in integer_dtypes:
        arrays[name + _SCALE] = shapes[name][:1], _FLOAT32
        if name + _FACTOR in stored_names:
            arrays[name + _FACTOR] = shapes[name][1:], _FLOAT32
    return arrays
