"""Conversions between lists of sequences, ragged batches and padded batches. Any dtype."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._checks import Array, any_array, flag, is_floating
from ._lod import Indices, LoD, LoDLike, padded_layout, ragged_lod


def _with_rows(name: str, value: ArrayLike) -> Array:
    array = any_array(name, value)
    if array.ndim == 0:
        raise ValueError(f"{name} must have an axis of rows, got the scalar {value!r}")
    return array


def _occupied(lengths: Indices, steps: int) -> Array:
    """Returns a mask of shape (batch, steps) that is true outside the padding."""
    return np.arange(steps) < lengths[:, None]


def _suits_mask(by_sequence: Array) -> bool:
    """Returns whether one boolean mask copies this batch faster than a slice for each sequence.

    A mask moves rows one at a time, though it moves single numbers in runs. A slice moves a whole
    sequence at once, which pays only if the sequences are long.
    """
    return by_sequence.ndim == 2 or by_sequence.shape[1] < 16 or len(by_sequence) == 0


def scatter_rows(x: Array, lengths: Indices, padded: Array, batch_first: bool) -> Array:
    """Writes the ragged batch `x` into `padded`, and returns `padded`. The padding is untouched."""
    by_sequence = padded if batch_first else padded.swapaxes(0, 1)
    if _suits_mask(by_sequence):
        by_sequence[_occupied(lengths, by_sequence.shape[1])] = x
    else:
        start = 0
        for n, length in enumerate(lengths.tolist()):
            by_sequence[n, :length] = x[start : start + length]
            start += length
    return padded


def rows_of_mask(mask: Array, batch_first: bool = True, backwards: bool = False) -> Indices:
    """Returns the rows of a padded batch where `mask` is true, in the order of a ragged batch.

    They index the padded array seen as 2-D. With `backwards`, each sequence starts at its end.
    """
    places = np.arange(mask.size).reshape(mask.shape)
    places, mask = (places, mask) if batch_first else (places.T, mask.T)
    return places[:, ::-1][mask[:, ::-1]] if backwards else places[mask]


def _is_number(dtype: np.dtype) -> bool:
    return dtype.kind in "biuc" or is_floating(dtype)


def _joined(parts: list[Array]) -> Array:
    """Concatenates `parts`, but refuses to turn numbers into text, as NumPy would."""
    dtypes = {part.dtype for part in parts}
    if len({_is_number(dtype) or dtype.kind for dtype in dtypes}) == 1:
        with suppress(TypeError):
            return np.concatenate(parts)
    raise TypeError(f"arrays must have dtypes of one kind, got {sorted(map(str, dtypes))}")


def _filler(value: Any, x: Array) -> Array:
    """Returns `value` as a row of `x`. Casting may round it, but not cut, wrap or overflow."""
    given = any_array("value", value)
    if _is_number(x.dtype) and not _is_number(given.dtype):
        raise TypeError(f"value must be a number, as x has dtype {x.dtype}, got {value!r}")
    kind = x.dtype.kind
    with suppress(ValueError, TypeError), np.errstate(all="ignore"):
        if given.dtype.kind != "c" or kind == "c":
            row = np.broadcast_to(given.astype(x.dtype), x.shape[1:])
            if kind in "biuSU":
                is_kept = row == (given.astype(kind) if kind in "SU" else given)
            else:
                is_kept = not _is_number(x.dtype) or np.isfinite(row) == np.isfinite(given)
            if np.all(is_kept):
                return row
    raise ValueError(
        f"value must fit x's dtype {x.dtype} and rows of shape {x.shape[1:]}, got {value!r}"
    )


def pack(arrays: Iterable[ArrayLike]) -> tuple[Array, LoD]:
    """Joins a list of sequences into a ragged batch.

    Parameters
    ----------
    arrays : iterable of array_like
        At least one sequence, each of shape `(length, ...)`. Their rows may have any shape and
        dtype, but all must have the same shape, and numbers cannot be mixed with text. `[]` may
        stand for an empty sequence.

    Returns
    -------
    x : ndarray, shape (rows, ...)
        The rows of all the sequences, one sequence after another.
    lod : LoD
        The lengths of the sequences.

    Examples
    --------
    >>> x, lod = cyops.pack([[1, 2], [], [3, 4, 5]])
    >>> x.tolist(), lod
    ([1, 2, 3, 4, 5], LoD([2, 0, 3]))
    """
    if not np.iterable(arrays):
        raise TypeError(f"arrays must be a list of sequences, got {type(arrays).__name__}")
    given: list[Any] = list(arrays)
    if not given:
        raise ValueError("arrays must hold at least one sequence, got none")
    if {*map(type, given)} == {np.ndarray}:
        with suppress(TypeError, ValueError):  # the checks below explain, or know a way
            return np.concatenate(given, casting="no"), LoD([*map(len, given)])
    parts = [_with_rows(f"arrays[{n}]", part) for n, part in enumerate(given)]
    # An empty list has no width or dtype of its own to pass on.
    telling = [n for n, part in enumerate(parts) if part.shape != (0,)] or [0]
    row_shape = parts[telling[0]].shape[1:]
    for n in telling:
        if parts[n].shape[1:] != row_shape:
            raise ValueError(
                f"arrays[{n}] must have rows of shape {row_shape}, like arrays[{telling[0]}], "
                f"got {parts[n].shape[1:]}"
            )
    return _joined([parts[n] for n in telling]), LoD([len(part) for part in parts])


def unpack(x: ArrayLike, lod: LoDLike) -> list[Array]:
    """Splits a ragged batch into a list of its sequences.

    Parameters
    ----------
    x : array_like, shape (rows, ...)
        The ragged batch, of any dtype.
    lod : LoD, array_like of int or None
        The length of each sequence. None means that `x` is one sequence.

    Returns
    -------
    arrays : list of ndarray
        The sequences, which are views of `x`.

    Examples
    --------
    >>> cyops.unpack(np.arange(5), [2, 3])
    [array([0, 1]), array([2, 3, 4])]
    """
    x = _with_rows("x", x)
    return [x[start:stop] for start, stop in pairwise(ragged_lod(lod, len(x)).offsets.tolist())]


def pad(x: ArrayLike, lod: LoDLike, *, batch_first: bool = False, value: Any = 0) -> Array:
    """Turns a ragged batch into a padded one, which is as long as the longest sequence.

    Parameters
    ----------
    x : array_like, shape (rows, ...)
        The ragged batch, of any dtype.
    lod : LoD, array_like of int or None
        The length of each sequence. None means that `x` is one sequence.
    batch_first : bool, default False
        Whether the result is `(batch, steps, ...)`.
    value : scalar or array_like, default 0
        What to put after the end of each sequence. It must fit the dtype of `x`, and broadcast to
        the shape of one row.

    Returns
    -------
    padded : ndarray, shape (steps, batch, ...)
        The padded batch, with the dtype of `x`.

    Examples
    --------
    >>> cyops.pad([1, 2, 3, 4, 5], [2, 3], batch_first=True, value=-1).tolist()
    [[1, 2, -1], [3, 4, 5]]
    """
    x = _with_rows("x", x)
    batch_first = flag("batch_first", batch_first)
    lengths = ragged_lod(lod, len(x)).lengths
    steps = int(lengths.max(initial=0))
    leading = (len(lengths), steps) if batch_first else (steps, len(lengths))
    if type(value) is int and value == 0 and _is_number(x.dtype):
        padded = np.zeros(leading + x.shape[1:], x.dtype)
    else:
        padded = np.full(leading + x.shape[1:], _filler(value, x), x.dtype)
    return scatter_rows(x, lengths, padded, batch_first)


def unpad(padded: ArrayLike, lod: LoDLike, *, batch_first: bool = False) -> Array:
    """Turns a padded batch into a ragged one, by leaving out its padding.

    Parameters
    ----------
    padded : array_like, shape (steps, batch, ...)
        The padded batch, of any dtype.
    lod : LoD, array_like of int or None
        The length of each sequence. None means that there is no padding.
    batch_first : bool, default False
        Whether `padded` is `(batch, steps, ...)`.

    Returns
    -------
    x : ndarray, shape (rows, ...)
        The rows of all the sequences, one sequence after another.

    Examples
    --------
    >>> cyops.unpad([[1, 2, 0], [3, 4, 5]], [2, 3], batch_first=True).tolist()
    [1, 2, 3, 4, 5]
    """
    padded = any_array("padded", padded)
    if padded.ndim < 2:
        raise ValueError(f"padded must have axes for steps and batch, got shape {padded.shape}")
    batch_first = flag("batch_first", batch_first)
    by_sequence = padded if batch_first else padded.swapaxes(0, 1)
    batch, steps = by_sequence.shape[:2]
    lengths = padded_layout(steps, batch, lod, batch_first).lengths
    if _suits_mask(by_sequence):
        return by_sequence[_occupied(lengths, steps)]
    parts = [by_sequence[n, :length] for n, length in enumerate(lengths.tolist())]
    return np.concatenate(parts, dtype=padded.dtype)
