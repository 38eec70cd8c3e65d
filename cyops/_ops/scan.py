"""Linear recurrences: the plain scan and Mamba's selective scan, with their gradients."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._arrays import new_rows, new_state, zeros
from .._checks import Array, clean, compute_dtype, flag, shaped
from .._kernels import KERNELS, kernels_for
from .._lod import Layout, LoDLike, layout_of
from .._threads import get_num_threads


class LinearScanGradients(NamedTuple):
    """The gradients of `linear_scan`, shaped like its inputs."""

    a: Array
    b: Array
    state: Array


class SelectiveScanGradients(NamedTuple):
    """The gradients of `selective_scan`. Those of D, z and delta_bias are None where they were."""

    u: Array
    delta: Array
    A: Array
    B: Array
    C: Array
    D: Array | None
    z: Array | None
    delta_bias: Array | None
    state: Array


Shapes = dict[str, tuple[tuple[int, ...], str]]  # that each array must have, and what they mean


def _sequences(
    name: str, value: ArrayLike, lod: LoDLike, batch_first: bool, dtype: np.dtype
) -> tuple[Array, Layout]:
    rows = clean(name, value, dtype)
    return rows, layout_of(rows.shape, lod, batch_first, data=name)


def linear_shapes(b: tuple[int, ...], batch: int) -> Shapes:
    state = (batch, b[-1]), "(batch, channels)"
    return {"a": (b, "b.shape"), "b": (b, "b.shape"), "state": state}


def _linear_inputs(
    a: ArrayLike, b: ArrayLike, lod: LoDLike, state: Any, batch_first: bool, dtype: np.dtype
) -> tuple[Layout, Shapes, Array, Array, Array]:
    b, layout = _sequences("b", b, lod, batch_first, dtype)
    shapes = linear_shapes(b.shape, len(layout.lengths))
    state = new_state("state", state, dtype, *shapes["state"])
    return layout, shapes, shaped("a", a, dtype, *shapes["a"]), b, state


def linear_scan(
    a: ArrayLike,
    b: ArrayLike,
    lod: LoDLike = None,
    state: ArrayLike | None = None,
    *,
    reverse: bool = False,
    batch_first: bool = False,
) -> tuple[Array, Array]:
    """`h = a[t] * h + b[t]` down each sequence: every `h`, shaped like `b`, and the last.

    `a` and `b` are ragged, (rows, channels), or padded, and then the result is zero in the padding.
    `h` starts from `state`, (batch, channels), or from zero. `reverse` starts at the last row.
    """
    dtype = compute_dtype(a=a, b=b, state=state)
    layout, _, a, b, state = _linear_inputs(a, b, lod, state, batch_first, dtype)
    y, kernels = new_rows(b.shape, dtype, layout.has_padding), kernels_for(dtype, b.shape[-1])
    kernels.linear_scan(
        kernels.Schedule(layout), a, b, state, y=y, reverse=flag("reverse", reverse),
        threads=get_num_threads(),
    )  # fmt: skip
    return y, state


def linear_scan_grad(
    grad_y: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    lod: LoDLike = None,
    state: ArrayLike | None = None,
    *,
    grad_state: ArrayLike | None = None,
    reverse: bool = False,
    batch_first: bool = False,
) -> LinearScanGradients:
    """The gradients of `linear_scan`, given those of its two results."""
    dtype = compute_dtype(grad_y=grad_y, a=a, b=b, state=state, grad_state=grad_state)
    layout, shapes, a, b, state = _linear_inputs(a, b, lod, state, batch_first, dtype)
    grad_y = shaped("grad_y", grad_y, dtype, *shapes["b"])
    grad_state = new_state("grad_state", grad_state, dtype, *shapes["state"])
    grad_a, grad_b = [new_rows(b.shape, dtype, layout.has_padding) for _ in range(2)]
    kernels = kernels_for(dtype, b.shape[-1])
    kernels.linear_scan_grad(
        kernels.Schedule(layout), grad_y, a, b, state, grad_a=grad_a, grad_b=grad_b,
        grad_state=grad_state, reverse=flag("reverse", reverse), threads=get_num_threads(),
    )  # fmt: skip
    return LinearScanGradients(grad_a, grad_b, grad_state)


def selective_shapes(u: tuple[int, ...], A: tuple[int, ...], batch: int) -> Shapes:
    if len(A) != 2:
        raise ValueError(f"A must be 2-D, (channels, N), got shape {A}")
    *rows, channels = u
    like_u, by_channel = (u, "u.shape"), ((channels,), "(channels,)")
    by_row = (*rows, A[1]), "(*u.shape[:-1], N)"
    state = (batch, channels, A[1]), "(batch, channels, N)"
    shapes = [like_u, like_u, ((channels, A[1]), "(channels, N)"), by_row, by_row, by_channel]
    names = SelectiveScanGradients._fields
    return dict(zip(names, [*shapes, like_u, by_channel, state], strict=True))


def _selective_inputs(
    arrays: tuple[Any, ...], lod: LoDLike, batch_first: bool, **upstream: Any
) -> tuple[Layout, Shapes, SelectiveScanGradients]:
    """The arrays come in the order of their gradients, and leave with the same names."""
    given = dict(zip(SelectiveScanGradients._fields, arrays, strict=True))
    dtype = compute_dtype(**given, **upstream)
    given["u"], layout = _sequences("u", given["u"], lod, batch_first, dtype)
    given["A"] = clean("A", given["A"], dtype)
    shapes = selective_shapes(given["u"].shape, given["A"].shape, len(layout.lengths))
    for name, shape in shapes.items():
        if given[name] is not None or name not in ("D", "z", "delta_bias", "state"):
            given[name] = shaped(name, given[name], dtype, *shape)
    return layout, shapes, SelectiveScanGradients(**given)


def selective_scan(
    u: ArrayLike,
    lod: LoDLike,
    delta: ArrayLike,
    A: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    *,
    D: ArrayLike | None = None,
    z: ArrayLike | None = None,
    delta_bias: ArrayLike | None = None,
    delta_softplus: bool = False,
    state: ArrayLike | None = None,
    batch_first: bool = False,
) -> tuple[Array, Array]:
    """Mamba's recurrence down each sequence: `y`, shaped like `u`, and the last `h`.

        d = delta[t] + delta_bias, through softplus if asked
        h = exp(d * A) * h + d * u[t] * B[t]
        y[t] = (h @ C[t] + D * u[t]) * silu(z[t])

    `u`, `delta` and `z` are (rows, channels), and `B` and `C` (rows, N); or all five are padded.
    `A` is real, (channels, N). `h` starts from `state`, (batch, channels, N), or from zero.
    """
    arrays = (u, delta, A, B, C, D, z, delta_bias, state)
    layout, shapes, inputs = _selective_inputs(arrays, lod, batch_first)
    dtype = inputs.u.dtype
    inputs = inputs._replace(state=new_state("state", inputs.state, dtype, *shapes["state"]))
    y, kernels = new_rows(inputs.u.shape, dtype, layout.has_padding), KERNELS[dtype]
    kernels.selective_scan(
        kernels.Schedule(layout), inputs, y=y, softplus=flag("delta_softplus", delta_softplus),
        threads=get_num_threads(),
    )  # fmt: skip
    return y, inputs.state


def selective_scan_grad(
    grad_y: ArrayLike,
    u: ArrayLike,
    lod: LoDLike,
    delta: ArrayLike,
    A: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    *,
    D: ArrayLike | None = None,
    z: ArrayLike | None = None,
    delta_bias: ArrayLike | None = None,
    delta_softplus: bool = False,
    state: ArrayLike | None = None,
    grad_state: ArrayLike | None = None,
    batch_first: bool = False,
) -> SelectiveScanGradients:
    """The gradients of `selective_scan`, given those of its two results.

    It runs the recurrence again from checkpoints, so no array of rows * channels * N exists.
    """
    arrays = (u, delta, A, B, C, D, z, delta_bias, state)
    layout, shapes, inputs = _selective_inputs(
        arrays, lod, batch_first, grad_y=grad_y, grad_state=grad_state
    )
    dtype = inputs.u.dtype
    grad_y = shaped("grad_y", grad_y, dtype, *shapes["u"])
    gradients: dict[str, Any] = dict.fromkeys(shapes)
    for name, like in zip(inputs._fields, inputs, strict=True):
        if name == "state":
            gradients[name] = new_state("grad_state", grad_state, dtype, *shapes[name])
        elif like is not None and name in ("u", "delta", "z"):
            gradients[name] = new_rows(like.shape, dtype, layout.has_padding)
        elif like is not None:  # a sum
            gradients[name] = zeros(like.shape, dtype)
    results, kernels = SelectiveScanGradients(**gradients), KERNELS[dtype]
    kernels.selective_scan_grad(
        kernels.Schedule(layout), grad_y, inputs, gradients=results,
        softplus=flag("delta_softplus", delta_softplus), threads=get_num_threads(),
    )  # fmt: skip
    return results
