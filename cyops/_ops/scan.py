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
    """The gradients that `linear_scan_grad` returns.

    Attributes
    ----------
    a, b : ndarray
        The gradients of `a` and `b`, in their shape. They are zero in any padding.
    state : ndarray
        The gradient of the initial state, `(batch, channels)`. It is an array even if no state was
        given.

    Examples
    --------
    >>> ones = np.ones((3, 2))
    >>> grad = cyops.linear_scan_grad(ones, ones, ones)
    >>> grad.a.shape, grad.state.shape
    ((3, 2), (1, 2))
    """

    a: Array
    b: Array
    state: Array


class SelectiveScanGradients(NamedTuple):
    """The gradients that `selective_scan_grad` returns, each shaped like its input.

    Attributes
    ----------
    u, delta, A, B, C : ndarray
        The gradients of the arguments with these names.
    D, z, delta_bias : ndarray or None
        The gradients of the optional arguments. Each is None if its argument was not given.
    state : ndarray
        The gradient of the initial state, `(batch, channels, N)`. It is an array even if no state
        was given.

    Examples
    --------
    >>> u, A, B = np.ones((3, 2)), -np.ones((2, 4)), np.ones((3, 4))
    >>> grad = cyops.selective_scan_grad(u, u, None, u, A, B, B)
    >>> grad.D, grad.state.shape
    (None, (1, 2, 4))
    """

    u: Array
    delta: Array
    A: Array
    B: Array
    C: Array
    D: Array | None
    z: Array | None
    delta_bias: Array | None
    state: Array


Shapes = dict[str, tuple[tuple[int, ...], str]]  # each array's required shape, and its meaning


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
    """Runs the recurrence `h = a[t] * h + b[t]` along each sequence.

    Parameters
    ----------
    a, b : array_like
        The factors and the terms, in the same shape. They are ragged, `(rows, channels)`, or
        padded, `(steps, batch, channels)`.
    lod : LoD, array_like of int or None
        The length of each sequence. None means that a ragged batch is one sequence, or that a
        padded batch has no padding.
    state : array_like, optional
        The initial `h` of each sequence, `(batch, channels)`. It defaults to zeros.
    reverse : bool, default False
        Whether to run each sequence from its last row to its first.
    batch_first : bool, default False
        Whether padded arrays start with `(batch, steps)` rather than `(steps, batch)`.

    Returns
    -------
    y : ndarray
        The value of `h` after each row, shaped like `b`. It is zero in any padding.
    state : ndarray
        The final `h` of each sequence, `(batch, channels)`. Passing it to the call for the next
        chunk gives the same bits as one call on the whole sequence.

    Examples
    --------
    >>> y, state = cyops.linear_scan(np.full((3, 1), 0.5), np.ones((3, 1)))
    >>> y.tolist(), state.tolist()
    ([[1.0], [1.5], [1.75]], [[1.75]])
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
    """Computes the gradients of the inputs of `linear_scan` from those of its results.

    Parameters
    ----------
    grad_y : array_like
        The gradient of the result `y`, shaped like `b`.
    a, b, lod, state : array_like
        As in `linear_scan`.
    grad_state : array_like, optional
        The gradient of the final state, `(batch, channels)`. It defaults to zeros.
    reverse, batch_first : bool, default False
        As in `linear_scan`.

    Returns
    -------
    LinearScanGradients
        The gradients of `a`, `b` and the initial state.

    Examples
    --------
    >>> ones = np.ones((3, 1))
    >>> cyops.linear_scan_grad(ones, 0.5 * ones, ones).b.tolist()
    [[1.75], [1.5], [1.0]]
    """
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
    """Checks `arrays`, which are in the order of the fields of `SelectiveScanGradients`.

    That tuple also serves to return the checked inputs, because they have the same names.
    """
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
    """Runs Mamba's recurrence along each sequence.

    Each channel has a state of N numbers, so `h` is `(channels, N)`. Each row computes::

        d = delta[t] + delta_bias
        d = softplus(d)  # only with delta_softplus
        h = exp(d[:, None] * A) * h + outer(d * u[t], B[t])
        y[t] = (h @ C[t] + D * u[t]) * silu(z[t])

    Parameters
    ----------
    u : array_like
        The input. It is ragged, `(rows, channels)`, or padded, `(steps, batch, channels)`.
    lod : LoD, array_like of int or None
        The length of each sequence. None means that a ragged batch is one sequence, or that a
        padded batch has no padding.
    delta : array_like
        The step sizes, shaped like `u`.
    A : array_like
        The rates at which the state changes, `(channels, N)`. They must be real, and negative rates
        make the state decay.
    B, C : array_like
        The weights with which each row writes the state and reads it. They are `(rows, N)`, or
        `(steps, batch, N)` if `u` is padded.
    D : array_like, optional
        The weight with which `u` is added to the output, `(channels,)`.
    z : array_like, optional
        The gate of the output, shaped like `u`. Without it, the output is not gated.
    delta_bias : array_like, optional
        A bias for the step sizes, `(channels,)`.
    delta_softplus : bool, default False
        Whether the step sizes go through softplus, after the bias is added.
    state : array_like, optional
        The initial `h` of each sequence, `(batch, channels, N)`. It defaults to zeros.
    batch_first : bool, default False
        Whether padded arrays start with `(batch, steps)` rather than `(steps, batch)`.

    Returns
    -------
    y : ndarray
        The output, shaped like `u`. It is zero in any padding.
    state : ndarray
        The final `h` of each sequence, `(batch, channels, N)`. Passing it to the call for the next
        chunk gives the same bits as one call on the whole sequence.

    Notes
    -----
    NaN and infinity spread as they would in a plain loop, except that `exp` already overflows when
    its result reaches 0.7 times the dtype's largest number.

    Examples
    --------
    >>> u, A, B = np.ones((5, 2)), -np.ones((2, 4)), np.ones((5, 4))
    >>> y, state = cyops.selective_scan(u, [3, 2], 0.1 * u, A, B, B)
    >>> y.shape, state.shape
    ((5, 2), (2, 2, 4))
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
    """Computes the gradients of the inputs of `selective_scan` from those of its results.

    Parameters
    ----------
    grad_y : array_like
        The gradient of the result `y`, shaped like `u`.
    u, lod, delta, A, B, C, D, z, delta_bias, state : array_like
        As in `selective_scan`.
    delta_softplus, batch_first : bool, default False
        As in `selective_scan`.
    grad_state : array_like, optional
        The gradient of the final state, `(batch, channels, N)`. It defaults to zeros.

    Returns
    -------
    SelectiveScanGradients
        The gradient of each input array.

    Notes
    -----
    The recurrence is run again from a few saved states, so the states of all the rows,
    `(rows, channels, N)`, are never in memory together.

    Examples
    --------
    >>> u, A, B = np.ones((5, 2)), -np.ones((2, 4)), np.ones((5, 4))
    >>> grad = cyops.selective_scan_grad(np.ones((5, 2)), u, [3, 2], 0.1 * u, A, B, B)
    >>> grad.A.shape, grad.B.shape
    ((2, 4), (5, 4))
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
        elif like is not None:  # the kernel adds to these gradients
            gradients[name] = zeros(like.shape, dtype)
    results, kernels = SelectiveScanGradients(**gradients), KERNELS[dtype]
    kernels.selective_scan_grad(
        kernels.Schedule(layout), grad_y, inputs, gradients=results,
        softplus=flag("delta_softplus", delta_softplus), threads=get_num_threads(),
    )  # fmt: skip
    return results
