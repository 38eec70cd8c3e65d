"""Linear recurrences: the plain scan and Mamba's selective scan, with their gradients."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._arrays import copy_of, empty, zeros
from .._checks import Array, clean, compute_dtype, flag, shaped
from .._kernels import KERNELS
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


def _sequences(
    name: str, value: ArrayLike, lod: LoDLike, batch_first: bool, dtype: np.dtype
) -> tuple[Array, Layout]:
    rows = clean(name, value, dtype)
    if rows.ndim not in (2, 3):
        hint = f"; for one channel, pass {name}[:, None]" if rows.ndim == 1 else ""
        raise ValueError(
            f"{name} must be ragged, (rows, channels), or padded, (steps, batch, channels), "
            f"got shape {rows.shape}{hint}"
        )
    return rows, layout_of(rows.shape, lod, batch_first, data=name)


def _new_state(
    name: str, value: ArrayLike | None, dtype: np.dtype, shape: tuple[int, ...]
) -> Array:
    """For a kernel to update."""
    if value is None:
        return zeros(shape, dtype)
    meaning = "(batch, channels)" if len(shape) == 2 else "(batch, channels, N)"
    return copy_of(shaped(name, value, dtype, shape, meaning), dtype)


def _new_rows(like: Array, layout: Layout) -> Array:
    return (zeros if layout.has_padding else empty)(like.shape, like.dtype)


def _linear_inputs(
    a: ArrayLike, b: ArrayLike, lod: LoDLike, state: Any, batch_first: bool, dtype: np.dtype
) -> tuple[Layout, Array, Array, Array]:
    b, layout = _sequences("b", b, lod, batch_first, dtype)
    state = _new_state("state", state, dtype, (len(layout.lengths), b.shape[-1]))
    return layout, shaped("a", a, dtype, b.shape, "b.shape"), b, state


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
    layout, a, b, state = _linear_inputs(a, b, lod, state, batch_first, dtype)
    y, kernels = _new_rows(b, layout), KERNELS[dtype]
    kernels.run_linear_scan(
        kernels.Schedule(layout), a, b, state, y, reverse=flag("reverse", reverse),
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
    layout, a, b, state = _linear_inputs(a, b, lod, state, batch_first, dtype)
    grad_y = shaped("grad_y", grad_y, dtype, b.shape, "b.shape")
    grad_state = _new_state("grad_state", grad_state, dtype, state.shape)
    grad_a, grad_b, kernels = _new_rows(a, layout), _new_rows(b, layout), KERNELS[dtype]
    kernels.run_linear_scan(
        kernels.Schedule(layout), a, b, state, grad_a, reverse=flag("reverse", reverse),
        grad_y=grad_y, grad_b=grad_b, grad_state=grad_state, threads=get_num_threads(),
    )  # fmt: skip
    return LinearScanGradients(grad_a, grad_b, grad_state)


def selective_shapes(
    u: tuple[int, ...], A: tuple[int, ...], batch: int
) -> dict[str, tuple[tuple[int, ...], str]]:
    """Given those of u and A: the shape that each array must have, and what it means."""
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
) -> tuple[Layout, SelectiveScanGradients]:
    """The arrays come in the order of their gradients, and leave with the same names."""
    given = dict(zip(SelectiveScanGradients._fields, arrays, strict=True))
    dtype = compute_dtype(**given, **upstream)
    given["u"], layout = _sequences("u", given["u"], lod, batch_first, dtype)
    given["A"] = clean("A", given["A"], dtype)
    shapes = selective_shapes(given["u"].shape, given["A"].shape, len(layout.lengths))
    for name, shape in shapes.items():
        if given[name] is not None or name not in ("D", "z", "delta_bias", "state"):
            given[name] = shaped(name, given[name], dtype, *shape)
    return layout, SelectiveScanGradients(**given)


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
    layout, inputs = _selective_inputs(arrays, lod, batch_first)
    dtype, shape = inputs.u.dtype, (len(layout.lengths), *inputs.A.shape)
    inputs = inputs._replace(state=_new_state("state", inputs.state, dtype, shape))
    y, kernels = _new_rows(inputs.u, layout), KERNELS[dtype]
    kernels.run_selective_scan(
        kernels.Schedule(layout), inputs, y, softplus=flag("delta_softplus", delta_softplus),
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
    layout, inputs = _selective_inputs(
        arrays, lod, batch_first, grad_y=grad_y, grad_state=grad_state
    )
    dtype, shape = inputs.u.dtype, (len(layout.lengths), *inputs.A.shape)
    grad_y = shaped("grad_y", grad_y, dtype, inputs.u.shape, "u.shape")
    gradients: dict[str, Any] = {"state": _new_state("grad_state", grad_state, dtype, shape)}
    for name, like in zip(inputs._fields[:-1], inputs, strict=False):
        if like is None or name in ("u", "delta", "z"):
            gradients[name] = None if like is None else _new_rows(like, layout)
        else:  # a sum
            gradients[name] = zeros(like.shape, dtype)
    results, kernels = SelectiveScanGradients(**gradients), KERNELS[dtype]
    kernels.run_selective_scan(
        kernels.Schedule(layout), inputs, grad_y, gradients=results,
        softplus=flag("delta_softplus", delta_softplus), threads=get_num_threads(),
    )  # fmt: skip
    return results
