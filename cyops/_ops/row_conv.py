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
    """The gradients of `row_conv`, shaped like its inputs."""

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
    """`others` come as the caller gave them: a clean copy would hide an overlap."""
    check_writable(name, out, like.dtype, like.shape)
    arrays = {key: np.asarray(other) for key, other in others.items() if other is not None}
    check_disjoint(name, out, **arrays)


def _target(out: Array | None, x: Array, layout: Layout, accumulate: bool) -> Array:
    """Where a result shaped like `x` goes, with the padding, which the kernel skips, done."""
    if out is None:
        return new_rows(x.shape, x.dtype, layout.has_padding)
    if layout.has_padding and not accumulate:
        out.fill(0)
    return out


def _are_ready(x: Any, weight: Any) -> bool:
    """Whether the kernel can take them as they are, which is quicker to see than to ensure."""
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
    """`y[t] = sum over k of weight[k] * x[t + k - past]`, for the rows inside the sequence of `t`.

    `x` is ragged, (rows, features), or padded, (steps, batch, features) or with `batch_first`
    (batch, steps, features). `weight` is (context, features); the context counts the current row
    and may exceed any length. The result is shaped like `x` and is zero in the padding. A `past`
    of `context - 1` makes the convolution causal, and `context // 2` centres it.

    `out` receives the result and is returned. It must be C-contiguous, have the result's dtype and
    overlap no input. `accumulate=True` requires `out` and adds to it; its padding stays as it was.

    A sequence's result has the same bits in any batch and on any number of threads.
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
    """The gradients of `row_conv` for `x` and `weight`, given `grad_out`, shaped like `x`.

    The padding of `grad_out` is never read and that of the `x` gradient is zero. Rows of `weight`
    that no sequence is long enough to use get a zero gradient.

    `out` is a pair, for `x` and for `weight`, each under the rules of `row_conv`'s `out`. A None in
    it is allocated and holds the plain gradient, so `out=(None, total), accumulate=True` sums only
    the weight gradient over calls.

    Both gradients have the same bits on any number of threads, and that for `x` in any batch.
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
