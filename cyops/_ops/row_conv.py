"""Row convolution: each feature is mixed with its own next few rows, or with earlier ones too."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._arrays import empty, new_rows
from .._checks import (
    Array,
    check_disjoint,
    check_shape,
    check_writable,
    clean,
    compute_dtype,
    flag,
    integer,
)
from .._kernels import KERNELS, kernels_for
from .._lod import Layout, LoDLike, check_sequences, layout_of
from .._threads import get_num_threads


class RowConvGradients(NamedTuple):
    """The gradients that `row_conv_grad` returns.

    Attributes
    ----------
    x : ndarray
        The gradient of the input, in its shape.
    weight : ndarray
        The gradient of the weight, `(context, features)`.

    Examples
    --------
    >>> grad = cyops.row_conv_grad(np.ones((5, 3)), np.ones((5, 3)), None, np.ones((2, 3)))
    >>> grad.x.shape, grad.weight.shape
    ((5, 3), (2, 3))
    """

    x: Array
    weight: Array


def check_shapes(x: tuple[int, ...], weight: tuple[int, ...]) -> None:
    check_sequences("x", x)
    if weight[1:] != x[-1:]:
        raise ValueError(
            f"weight must have shape (context, features) with the {x[-1]} features of x, "
            f"got {weight}"
        )


def checked_past(past: Any, context: int) -> int:
    past = integer("past", past, minimum=0)
    if past and past >= context:
        raise ValueError(f"past must be less than the {context} rows of weight, got {past}")
    return past


def _adds(accumulate: bool, out: object) -> bool:
    if flag("accumulate", accumulate) and out is None:
        raise ValueError("accumulate=True needs an out to add to, got out=None")
    return bool(accumulate)


def _check_out(name: str, out: Array, like: Array, **others: ArrayLike | None) -> None:
    """Checks an output array, and that it overlaps none of `others`.

    Those must be the caller's own arrays, because a clean copy would hide an overlap.
    """
    check_writable(name, out, like.dtype, like.shape)
    arrays = {key: np.asarray(other) for key, other in others.items() if other is not None}
    check_disjoint(name, out, **arrays)


def _target(out: Array | None, x: Array, layout: Layout, accumulate: bool) -> Array:
    """Returns the array for a result shaped like `x`.

    The kernel skips the padding, so that is zeroed here unless the call adds to `out`.
    """
    if out is None:
        return new_rows(x.shape, x.dtype, layout.has_padding)
    if layout.has_padding and not accumulate:
        out.fill(0)
    return out


def _are_ready(x: Any, weight: Any) -> bool:
    """Returns whether the kernel can take both as they are. This is quicker than cleaning them."""
    if type(x) is not np.ndarray or type(weight) is not np.ndarray:
        return False
    dtype = x.dtype
    if dtype is not weight.dtype or dtype not in KERNELS:
        return False
    return x.flags.carray and weight.flags.carray


def row_conv(
    x: ArrayLike,
    lod: LoDLike,
    weight: ArrayLike,
    *,
    past: int = 0,
    batch_first: bool = False,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """Convolves each feature with its own filter along each sequence.

    `y[t]` is the sum over `k` of `weight[k] * x[t + k - past]`. Rows outside the sequence count as
    zero. By default each row is thus mixed with the next few rows.

    Parameters
    ----------
    x : array_like
        The input. It is ragged, `(rows, features)`, or padded, `(steps, batch, features)`.
    lod : LoD, array_like of int or None
        The length of each sequence. None means that a ragged batch is one sequence, or that a
        padded batch has no padding.
    weight : array_like
        The filters, `(context, features)`. The context counts the current row, and may be longer
        than any sequence.
    past : int, default 0
        How many rows of the context lie before the current row. The most is `context - 1`, which
        makes the convolution causal, and `context // 2` centres it.
    batch_first : bool, default False
        Whether a padded `x` is `(batch, steps, features)`, as Paddle's dense form is.
    out : ndarray, optional
        A C-contiguous array of the result's shape and dtype to write into. It must not overlap an
        input.
    accumulate : bool, default False
        Whether to add the result to `out`, like Paddle's `ADD_TO`. This requires `out`, and leaves
        its padding as it was.

    Returns
    -------
    y : ndarray
        The result, shaped like `x`, and zero in any padding. It is `out` if that was given.

    Notes
    -----
    A sequence's result has the same bits in any batch and on any number of threads.

    Examples
    --------
    >>> cyops.row_conv([[1], [2], [3]], None, [[1], [10]]).tolist()
    [[21.0], [32.0], [3.0]]
    """
    rows: Any = x
    taps: Any = weight
    if not _are_ready(x, weight):
        dtype = compute_dtype(x=x, weight=weight)
        rows, taps = clean("x", x, dtype), clean("weight", weight, dtype)
    check_shapes(rows.shape, taps.shape)
    layout, past = layout_of(rows.shape, lod, batch_first), checked_past(past, len(taps))
    if accumulate is not False:
        accumulate = _adds(accumulate, out)
    if out is not None:
        _check_out("out", out, rows, x=x, weight=weight)
    out = _target(out, rows, layout, accumulate)
    kernels_for(rows.dtype, taps.shape[1]).row_conv(
        rows, layout, taps, out, add_result=accumulate, past=past, threads=get_num_threads()
    )
    return out


def row_conv_grad(
    grad_out: ArrayLike,
    x: ArrayLike,
    lod: LoDLike,
    weight: ArrayLike,
    *,
    past: int = 0,
    batch_first: bool = False,
    out: tuple[Array | None, Array | None] | None = None,
    accumulate: bool = False,
) -> RowConvGradients:
    """Computes the gradients of the input and the weight of `row_conv`.

    Parameters
    ----------
    grad_out : array_like
        The gradient of the result, shaped like `x`. Its padding is never read.
    x, lod, weight : array_like
        As in `row_conv`.
    past : int, default 0
        As in `row_conv`.
    batch_first : bool, default False
        As in `row_conv`.
    out : tuple of two ndarray or None, optional
        The arrays to write the gradients of `x` and of `weight` into, each under the rules for
        `out` in `row_conv`. A new array is made for a None.
    accumulate : bool, default False
        Whether to add to the arrays in `out`. With `out=(None, total)`, only the weight's gradient
        is summed over the calls.

    Returns
    -------
    RowConvGradients
        The gradients of `x` and `weight`. The first is zero in any padding. The second is zero in
        the rows that no sequence is long enough to use.

    Notes
    -----
    Both gradients have the same bits on any number of threads. A sequence's gradient of `x` also
    has the same bits in any batch.

    Examples
    --------
    >>> grad = cyops.row_conv_grad(np.ones((3, 1)), [[1], [2], [3]], None, [[1], [10]])
    >>> grad.x.tolist(), grad.weight.tolist()
    ([[1.0], [11.0], [11.0]], [[6.0], [5.0]])
    """
    signal: Any = grad_out
    rows: Any = x
    taps: Any = weight
    if _are_ready(x, weight) and _are_ready(x, grad_out):
        dtype = rows.dtype
    else:
        dtype = compute_dtype(grad_out=grad_out, x=x, weight=weight)
        rows, taps = clean("x", x, dtype), clean("weight", weight, dtype)
        signal = clean("grad_out", grad_out, dtype)
    check_shapes(rows.shape, taps.shape)
    layout, past = layout_of(rows.shape, lod, batch_first), checked_past(past, len(taps))
    check_shape("grad_out", signal, rows.shape, "x.shape")
    if accumulate is not False:
        accumulate = _adds(accumulate, out)
    out_x = out_weight = None
    if out is not None:
        if not isinstance(out, (tuple, list)):
            raise TypeError(f"out must be a pair, for x and weight, got {type(out).__name__}")
        if len(out) != 2:
            raise ValueError(f"out must be a pair, for x and weight, got a length of {len(out)}")
        out_x, out_weight = out
        inputs: dict[str, ArrayLike | None] = {"grad_out": grad_out, "x": x, "weight": weight}
        for name, target, like in (("out[0]", out_x, rows), ("out[1]", out_weight, taps)):
            if target is not None:
                _check_out(name, target, like, **inputs)
                inputs[name] = target
    grad_x = _target(out_x, rows, layout, accumulate)
    grad_weight = empty(taps.shape, dtype) if out_weight is None else out_weight
    add_x, add_weight = accumulate and out_x is not None, accumulate and out_weight is not None
    kernels_for(dtype, taps.shape[1]).row_conv(
        signal,
        layout,
        taps,
        grad_x,
        add_result=add_x,
        past=past,
        x=rows,
        grad_weight=grad_weight,
        add_grad_weight=add_weight,
        threads=get_num_threads(),
    )
    return RowConvGradients(grad_x, grad_weight)
