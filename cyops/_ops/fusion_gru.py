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
    """The buffer holds a (H, 2H) matrix for the gates and then a (H, H) one, not columns."""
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
    """Runs a GRU, reset before the product, over ragged `x` (rows, M) and returns (rows, H).

    `weight_x` (M, 3H) and `bias` (1, 3H) have parts for update, reset and candidate. `weight_h` is
    (H, 3H) in name only: it holds a (H, 2H) matrix for the gates, then a (H, H) one. The update
    gate weighs the old state if `origin_mode`, else the candidate. `h0` is (sequences, H).
    `use_seq` and `use_mkldnn` have no effect.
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
    """The gradients of `fusion_gru`'s inputs. It runs the forward pass again."""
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
