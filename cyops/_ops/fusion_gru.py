"""Paddle's fused GRU on a ragged batch."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._arrays import empty
from .._checks import Array, clean, compute_dtype, flag, shaped
from .._lod import Layout, LoDLike
from .._recurrent.kinds import CellWeights, Formula
from .._recurrent.stack import Stack
from ._paddle import activation as paddle_activation
from ._paddle import bias_row, check_hints, fused_inputs, initial_state

_GATE_ORDER = (1, 0, 2)  # Paddle's gates are update, reset, candidate


class FusionGRUGradients(NamedTuple):
    """The gradients that `fusion_gru_grad` returns, each in the shape and layout of its input.

    Attributes
    ----------
    x, weight_x, weight_h : ndarray
        The gradients of the input and of the two weights.
    bias, h0 : ndarray or None
        The gradients of the bias and of the initial state. Each is None if it was not given.

    Examples
    --------
    >>> x, weight_x, weight_h = np.ones((5, 4)), np.ones((4, 6)), np.ones((2, 6))
    >>> grad = cyops.fusion_gru_grad(np.ones((5, 2)), x, [3, 2], weight_x, weight_h)
    >>> grad.x.shape, grad.bias
    ((5, 4), None)
    """

    x: Array
    weight_x: Array
    weight_h: Array
    bias: Array | None
    h0: Array | None


def _formula(origin_mode: bool, is_reverse: bool, candidate: str, gate: str) -> Formula:
    return Formula(
        "gru",
        _GATE_ORDER,
        gate=paddle_activation("gate_activation", gate),
        candidate=paddle_activation("activation", candidate),
        reset_after=False,
        reverse=flag("is_reverse", is_reverse),
        update_keeps_state=flag("origin_mode", origin_mode),
    )


def _blocks(weight_h: Array) -> list[Array]:
    """Returns views of the two matrices that lie one after the other in Paddle's `weight_h`.

    The first, (H, 2H), is for the gates, and the second, (H, H), is for the candidate.
    """
    units, flat = len(weight_h), weight_h.reshape(-1)
    return [flat[: 2 * units**2].reshape(units, -1), flat[2 * units**2 :].reshape(units, -1)]


def _prepare(formula: Formula, lod: LoDLike, **arrays: Any) -> tuple[Stack, Array, Layout, Array]:
    dtype = compute_dtype(**arrays)
    x, layout, weight_x, weight_h = fused_inputs(
        arrays["x"], lod, arrays["weight_x"], arrays["weight_h"], 3, dtype
    )
    units = len(weight_h)
    columns = np.concatenate(_blocks(weight_h), 1, empty(weight_h.shape, dtype))
    weights = CellWeights(weight_x.T, columns.T)
    if arrays["bias"] is not None:
        bias = bias_row(clean("bias", arrays["bias"], dtype), (3 * units,), "3 * hidden wide")
        weights = weights._replace(bias_ih=bias, bias_hh=np.zeros_like(bias))
    h = initial_state("h0", arrays["h0"], layout, weight_h)
    return Stack([formula], [weights]), x, layout, h


def fusion_gru(
    x: ArrayLike,
    lod: LoDLike,
    weight_x: ArrayLike,
    weight_h: ArrayLike,
    bias: ArrayLike | None = None,
    h0: ArrayLike | None = None,
    *,
    origin_mode: bool = False,
    is_reverse: bool = False,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    use_seq: bool | None = None,
    use_mkldnn: bool | None = None,
) -> Array:
    """Runs a GRU over a ragged batch, with weights in Paddle's layout.

    With a hidden size of H, each row computes::

        au, ar, ag = x[t] @ weight_x + bias
        u, r = gate_activation([au, ar] + h @ Wur)
        g = activation(ag + (r * h) @ Wg)
        h = u * g + (1 - u) * h

    Unlike in PyTorch's GRU, the reset gate `r` acts before the matrix product.

    Parameters
    ----------
    x : array_like
        The ragged input, `(rows, features)`.
    lod : LoD, array_like of int or None
        The length of each sequence. None means one sequence.
    weight_x : array_like
        The input weights, `(features, 3H)`. There are H columns each for the update gate, the reset
        gate and the candidate, in that order.
    weight_h : array_like
        The hidden weights, `(H, 3H)`. They are not split into gates by columns. Read flat, the
        array holds the matrix `Wur`, `(H, 2H)`, and then the matrix `Wg`, `(H, H)`.
    bias : array_like, optional
        The bias, `(1, 3H)` or flat, in the order of the columns of `weight_x`.
    h0 : array_like, optional
        The initial state, `(batch, H)`. It defaults to zeros.
    origin_mode : bool, default False
        Whether the update gate weighs the old state instead: `h = u * h + (1 - u) * g`.
    is_reverse : bool, default False
        Whether to run each sequence from its last row to its first. Each result stays on the row of
        its input.
    activation, gate_activation : {"sigmoid", "tanh", "relu", "identity"}
        The activation of the candidate, tanh by default, and of the gates, sigmoid by default.
    use_seq, use_mkldnn : bool, optional
        These choose a kernel in Paddle, and have no effect here.

    Returns
    -------
    hidden : ndarray
        The value of `h` after each row, `(rows, H)`.

    Examples
    --------
    >>> x, weight_x, weight_h = np.ones((5, 4)), np.ones((4, 3 * 2)), np.ones((2, 3 * 2))
    >>> cyops.fusion_gru(x, [3, 2], weight_x, weight_h).shape
    (5, 2)
    """
    check_hints(use_seq=use_seq, use_mkldnn=use_mkldnn)
    formula = _formula(origin_mode, is_reverse, activation, gate_activation)
    stack, x, layout, h = _prepare(
        formula, lod, x=x, weight_x=weight_x, weight_h=weight_h, bias=bias, h0=h0
    )
    return stack.forward(x, layout, h, None)


def fusion_gru_grad(
    grad_hidden: ArrayLike,
    x: ArrayLike,
    lod: LoDLike,
    weight_x: ArrayLike,
    weight_h: ArrayLike,
    bias: ArrayLike | None = None,
    h0: ArrayLike | None = None,
    *,
    origin_mode: bool = False,
    is_reverse: bool = False,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    use_seq: bool | None = None,
    use_mkldnn: bool | None = None,
) -> FusionGRUGradients:
    """Computes the gradients of the inputs of `fusion_gru`. This runs the forward pass again.

    Parameters
    ----------
    grad_hidden : array_like
        The gradient of the result, `(rows, H)`.
    x, lod, weight_x, weight_h, bias, h0 : array_like
        As in `fusion_gru`.
    origin_mode, is_reverse, use_seq, use_mkldnn : bool, optional
        As in `fusion_gru`.
    activation, gate_activation : str, optional
        As in `fusion_gru`.

    Returns
    -------
    FusionGRUGradients
        The gradient of each input array.

    Examples
    --------
    >>> x, weight_x, weight_h = np.ones((5, 4)), np.ones((4, 6)), np.ones((2, 6))
    >>> cyops.fusion_gru_grad(np.ones((5, 2)), x, [3, 2], weight_x, weight_h).weight_h.shape
    (2, 6)
    """
    check_hints(use_seq=use_seq, use_mkldnn=use_mkldnn)
    formula = _formula(origin_mode, is_reverse, activation, gate_activation)
    stack, x, layout, h = _prepare(
        formula, lod, grad_hidden=grad_hidden,
        x=x, weight_x=weight_x, weight_h=weight_h, bias=bias, h0=h0,
    )  # fmt: skip
    units = stack.width
    grad_hidden = shaped("grad_hidden", grad_hidden, stack.dtype, (len(x), units), "(rows, hidden)")
    _, tape = stack.forward_with_tape(x, layout, h, None)
    grad_h = np.zeros_like(h)
    grad_x, (grad,) = stack.backward(x, layout, tape, grad_hidden, grad_h, None)
    grad_weight_h = empty((units, 3 * units), stack.dtype)
    gates, candidate = _blocks(grad_weight_h)
    gates[...], candidate[...] = grad.weight_hh[: 2 * units].T, grad.weight_hh[2 * units :].T
    return FusionGRUGradients(
        grad_x,
        grad.weight_ih.T.copy(),
        grad_weight_h,
        None if bias is None or grad.bias_ih is None else grad.bias_ih.reshape(np.shape(bias)),
        None if h0 is None else grad_h[0],
    )
