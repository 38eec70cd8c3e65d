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
    """Runs an LSTM over ragged `x` (rows, M) and returns `hidden` and `cell`, each (rows, H).

    `weight_x` is (M, 4H) and `weight_h` (H, 4H), in parts for the candidate and the input, forget
    and output gates. `bias` is (1, 4H), or (1, 7H) with the three gates' peepholes at its end. `h0`
    and `c0` are (sequences, H). `use_seq` and `use_mkldnn` have no effect.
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
    """The gradients of `fusion_lstm`'s inputs. It runs the forward pass again."""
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
