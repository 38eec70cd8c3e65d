"""Paddle's fused LSTM on a ragged batch."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._arrays import empty
from .._checks import Array, clean, compute_dtype, flag, shaped
from .._lod import Layout, LoDLike
from .._recurrent.kinds import CellWeights, Formula
from .._recurrent.stack import Stack
from ._paddle import activation, bias_row, check_hints, fused_inputs, initial_state

_GATE_ORDER = (1, 2, 0, 3)  # Paddle's gates are candidate, input, forget, output


class FusionLSTMGradients(NamedTuple):
    """The gradients that `fusion_lstm_grad` returns, each in the shape and layout of its input.

    Attributes
    ----------
    x, weight_x, weight_h : ndarray
        The gradients of the input and of the two weights.
    bias : ndarray
        The gradient of the bias, with that of any peepholes at its end.
    h0, c0 : ndarray or None
        The gradients of the initial states, or None if those were not given.

    Examples
    --------
    >>> weights = np.ones((4, 8)), np.ones((2, 8)), np.zeros((1, 8))
    >>> grad = cyops.fusion_lstm_grad(np.ones((5, 2)), np.ones((5, 4)), [3, 2], *weights)
    >>> grad.bias.shape, grad.h0
    ((1, 8), None)
    """

    x: Array
    weight_x: Array
    weight_h: Array
    bias: Array
    h0: Array | None
    c0: Array | None


def _formula(is_reverse: bool, gate: str, candidate: str, cell: str) -> Formula:
    return Formula(
        "lstm",
        _GATE_ORDER,
        gate=activation("gate_activation", gate),
        candidate=activation("candidate_activation", candidate),
        output=activation("cell_activation", cell),
        reverse=flag("is_reverse", is_reverse),
    )


def _prepare(
    formula: Formula, use_peepholes: bool | None, lod: LoDLike, **arrays: Any
) -> tuple[Stack, Array, Layout, Array, Array]:
    dtype = compute_dtype(**arrays)
    x, layout, weight_x, weight_h = fused_inputs(
        arrays["x"], lod, arrays["weight_x"], arrays["weight_h"], 4, dtype
    )
    units = len(weight_h)
    widths: tuple[int, ...] = (4 * units, 7 * units)
    if use_peepholes is not None:
        widths = (widths[flag("use_peepholes", use_peepholes)],)
    meaning = f"4 * hidden wide or 7 * hidden with peepholes (use_peepholes={use_peepholes})"
    bias = bias_row(clean("bias", arrays["bias"], dtype), widths, meaning)
    if (arrays["h0"] is None) != (arrays["c0"] is None):
        given = "c0" if arrays["h0"] is None else "h0"
        raise ValueError(f"h0 and c0 must be given both or neither, got only {given}")
    h = initial_state("h0", arrays["h0"], layout, weight_h)
    c = initial_state("c0", arrays["c0"], layout, weight_h)
    bias, peepholes = bias[: 4 * units], bias[4 * units :]
    weights = CellWeights(weight_x.T, weight_h.T, bias, np.zeros_like(bias))
    if peepholes.size:
        weights = weights._replace(weight_peephole=peepholes)
    return Stack([formula], [weights]), x, layout, h, c


def fusion_lstm(
    x: ArrayLike,
    lod: LoDLike,
    weight_x: ArrayLike,
    weight_h: ArrayLike,
    bias: ArrayLike,
    h0: ArrayLike | None = None,
    c0: ArrayLike | None = None,
    *,
    use_peepholes: bool | None = None,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
    use_seq: bool | None = None,
    use_mkldnn: bool | None = None,
) -> tuple[Array, Array]:
    """Runs an LSTM over a ragged batch, with weights in Paddle's layout.

    With a hidden size of H, and peepholes `pi`, `pf` and `po`, each row computes::

        zg, zi, zf, zo = x[t] @ weight_x + h @ weight_h + bias
        i, f = gate_activation(zi + pi * c), gate_activation(zf + pf * c)
        c = f * c + i * candidate_activation(zg)
        h = gate_activation(zo + po * c) * cell_activation(c)

    Parameters
    ----------
    x : array_like
        The ragged input, `(rows, features)`.
    lod : LoD, array_like of int or None
        The length of each sequence. None means one sequence.
    weight_x, weight_h : array_like
        The input weights, `(features, 4H)`, and the hidden weights, `(H, 4H)`. There are H columns
        each for the candidate and the input, forget and output gates, in that order.
    bias : array_like
        The bias, `(1, 4H)` or flat, in the same order. With peepholes it is `(1, 7H)`, and ends
        with those of the input, forget and output gates.
    h0, c0 : array_like, optional
        The initial states, each `(batch, H)`. Give both or neither. They default to zeros.
    use_peepholes : bool, optional
        The width of `bias` tells whether there are peepholes. If this is given, it must agree.
    is_reverse : bool, default False
        Whether to run each sequence from its last row to its first. Each result stays on the row of
        its input.
    gate_activation : {"sigmoid", "tanh", "relu", "identity"}, default "sigmoid"
        The activation of the three gates.
    cell_activation, candidate_activation : str, default "tanh"
        The activations of the cell's output and of the candidate, with the same choices.
    use_seq, use_mkldnn : bool, optional
        These choose a kernel in Paddle, and have no effect here.

    Returns
    -------
    hidden, cell : ndarray
        The values of `h` and of `c` after each row, each `(rows, H)`.

    Examples
    --------
    >>> weight_x, weight_h, bias = np.ones((4, 4 * 2)), np.ones((2, 4 * 2)), np.zeros((1, 4 * 2))
    >>> hidden, cell = cyops.fusion_lstm(np.ones((5, 4)), [3, 2], weight_x, weight_h, bias)
    >>> hidden.shape, cell.shape
    ((5, 2), (5, 2))
    """
    check_hints(use_seq=use_seq, use_mkldnn=use_mkldnn)
    formula = _formula(is_reverse, gate_activation, candidate_activation, cell_activation)
    stack, x, layout, h, c = _prepare(
        formula, use_peepholes, lod,
        x=x, weight_x=weight_x, weight_h=weight_h, bias=bias, h0=h0, c0=c0,
    )  # fmt: skip
    cell = empty((len(x), stack.width), stack.dtype)
    return stack.forward(x, layout, h, c, cell[None]), cell


def fusion_lstm_grad(
    grad_hidden: ArrayLike,
    x: ArrayLike,
    lod: LoDLike,
    weight_x: ArrayLike,
    weight_h: ArrayLike,
    bias: ArrayLike,
    h0: ArrayLike | None = None,
    c0: ArrayLike | None = None,
    *,
    grad_cell: ArrayLike | None = None,
    use_peepholes: bool | None = None,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
    use_seq: bool | None = None,
    use_mkldnn: bool | None = None,
) -> FusionLSTMGradients:
    """Computes the gradients of the inputs of `fusion_lstm`. This runs the forward pass again.

    Parameters
    ----------
    grad_hidden : array_like
        The gradient of the result `hidden`, `(rows, H)`.
    x, lod, weight_x, weight_h, bias, h0, c0 : array_like
        As in `fusion_lstm`.
    grad_cell : array_like, optional
        The gradient of the result `cell`, `(rows, H)`. It defaults to zeros.
    use_peepholes, is_reverse, use_seq, use_mkldnn : bool, optional
        As in `fusion_lstm`.
    gate_activation, cell_activation, candidate_activation : str, optional
        As in `fusion_lstm`.

    Returns
    -------
    FusionLSTMGradients
        The gradient of each input array.

    Examples
    --------
    >>> weights = np.ones((4, 8)), np.ones((2, 8)), np.zeros((1, 8))
    >>> cyops.fusion_lstm_grad(np.ones((5, 2)), np.ones((5, 4)), [3, 2], *weights).x.shape
    (5, 4)
    """
    check_hints(use_seq=use_seq, use_mkldnn=use_mkldnn)
    formula = _formula(is_reverse, gate_activation, candidate_activation, cell_activation)
    stack, x, layout, h, c = _prepare(
        formula, use_peepholes, lod, grad_hidden=grad_hidden, grad_cell=grad_cell,
        x=x, weight_x=weight_x, weight_h=weight_h, bias=bias, h0=h0, c0=c0,
    )  # fmt: skip
    shape = (len(x), stack.width)
    grad_hidden = shaped("grad_hidden", grad_hidden, stack.dtype, shape, "(rows, hidden)")
    grad_trace = None
    if grad_cell is not None:
        grad_trace = shaped("grad_cell", grad_cell, stack.dtype, shape, "(rows, hidden)")[None]
    _, tape = stack.forward_with_tape(x, layout, h, c)
    grad_h, grad_c = np.zeros_like(h), np.zeros_like(c)
    grad_x, (grad,) = stack.backward(x, layout, tape, grad_hidden, grad_h, grad_c, grad_trace)
    bias_parts = [part for part in (grad.bias_ih, grad.weight_peephole) if part is not None]
    return FusionLSTMGradients(
        grad_x,
        grad.weight_ih.T.copy(),
        grad.weight_hh.T.copy(),
        np.concatenate(bias_parts).reshape(np.shape(bias)),
        None if h0 is None else grad_h[0],
        None if c0 is None else grad_c[0],
    )
