"""MegEngine's stacked Elman network on a full, padded batch."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._arrays import empty, new_state
from .._checks import Array, choice, clean, compute_dtype, flag, integer, shaped
from .._lod import layout_of
from .._recurrent.kinds import NONLINEARITIES, CellWeights, Formula
from .._recurrent.stack import Stack


class RNNGradients(NamedTuple):
    x: Array
    hx: Array | None
    flatten_weights: Array


def _split_weights(
    flat: Array, inputs: int, units: int, layers: int, directions: int, bias: bool
) -> list[CellWeights]:
    """Views of each cell's weight_ih, weight_hh and biases, which lie one after another."""
    upper = directions * units
    size = upper * (inputs + (layers - 1) * upper + layers * (units + 2 * bias))
    if flat.size != size:
        raise ValueError(
            f"flatten_weights must have {size} elements for {inputs} inputs, hidden_size={units}, "
            f"num_layers={layers}, bidirectional={directions == 2} and bias={bias}, got {flat.size}"
        )
    rest = flat.reshape(-1)
    cells = []
    for k in range(layers * directions):
        width = inputs if k < directions else upper
        weight_ih, rest = rest[: units * width].reshape(units, width), rest[units * width :]
        weight_hh, rest = rest[: units * units].reshape(units, units), rest[units * units :]
        biases, rest = rest[: 2 * bias * units].reshape(-1, units), rest[2 * bias * units :]
        cells.append(CellWeights(weight_ih, weight_hh, *biases))
    return cells


class _Network:
    """The checked arguments of `rnn` and `rnn_grad`."""

    def __init__(
        self,
        arrays: dict[str, Any],
        hidden_size: int,
        num_layers: int,
        bidirectional: bool,
        bias: bool,
        batch_first: bool,
        nonlinearity: str,
    ) -> None:
        units = integer("hidden_size", hidden_size, minimum=1)
        layers = integer("num_layers", num_layers, minimum=1)
        self.directions = 1 + flag("bidirectional", bidirectional)
        self.batch_first = flag("batch_first", batch_first)
        activation = (choice("nonlinearity", nonlinearity, NONLINEARITIES), 0.0, 0.0)
        self.dtype = compute_dtype(**arrays)
        x = clean("x", arrays["x"], self.dtype)
        if x.ndim != 3:
            axes = "batch, steps" if batch_first else "steps, batch"
            raise ValueError(f"x must be 3-D, ({axes}, features), got shape {x.shape}")
        self.x = x
        self.layout = layout_of(x.shape, None, batch_first)
        steps, batch, inputs = (x.swapaxes(0, 1) if batch_first else x).shape
        self.state_shape = (layers * self.directions, batch, units)
        self.trace_shape = (layers * self.directions, steps * batch, units)
        self.reserve_shape = (layers * self.directions, steps, batch, units)
        flat = clean("flatten_weights", arrays["flatten_weights"], self.dtype)
        self.stack = Stack(
            [
                Formula("elman", (0,), candidate=activation, reverse=reverse)
                for reverse in (False, True)[: self.directions]
            ],
            _split_weights(flat, inputs, units, layers, self.directions, flag("bias", bias)),
        )

    def swapped(self, array: Array) -> Array:
        """Converts (..., steps, batch, size) to the order of x, or back."""
        return np.ascontiguousarray(array.swapaxes(-3, -2)) if self.batch_first else array

    def state(self, name: str, value: ArrayLike | None) -> Array:
        """A copy for the stack to update. A single cell's may lack the first axis."""
        if value is not None:
            value = clean(name, value, self.dtype)
            value = value[None] if self.state_shape == (1, *value.shape) else value
        meaning = "(layers * directions, batch, hidden)"
        return new_state(name, value, self.dtype, self.state_shape, meaning)

    def upper_inputs(self, reserve_space: Array) -> list[Array]:
        """The outputs of all layers but the last. The reverse direction's states run backwards."""
        outputs = list(reserve_space[: -self.directions : self.directions])
        if self.directions == 2:
            pairs = zip(outputs, reserve_space[1:-2:2, ::-1], strict=True)
            outputs = [np.concatenate(pair, axis=2) for pair in pairs]
        return [self.swapped(output) for output in outputs]


def rnn(
    x: ArrayLike,
    hx: ArrayLike | None,
    flatten_weights: ArrayLike,
    *,
    hidden_size: int,
    num_layers: int = 1,
    bidirectional: bool = False,
    bias: bool = True,
    batch_first: bool = False,
    nonlinearity: str = "tanh",
) -> tuple[Array, Array, Array]:
    """Runs an Elman network over `x` (T, B, I) and returns `out`, `hy` and `reserve_space`.

    With K = layers * directions cells, `hx` and `hy` are (K, B, H), or (B, H) for one cell, and
    `out` is (T, B, directions * H). `reserve_space` (K, T, B, H) has each cell's states, in the
    order computed. `flatten_weights` holds each cell's weight_ih, weight_hh and, with `bias`,
    bias_ih and bias_hh, one after another. `batch_first` transposes `x` and `out` only.
    """
    arrays = {"x": x, "hx": hx, "flatten_weights": flatten_weights}
    net = _Network(arrays, hidden_size, num_layers, bidirectional, bias, batch_first, nonlinearity)
    h = net.state("hx", hx)
    trace = empty(net.trace_shape, net.dtype)
    out = net.stack.forward(net.x, net.layout, h, None, trace)
    reserve_space = net.swapped(trace.reshape(len(h), *out.shape[:2], h.shape[2]))
    return out, h if hx is None else h.reshape(np.shape(hx)), reserve_space


def rnn_grad(
    grad_out: ArrayLike,
    grad_hy: ArrayLike | None,
    x: ArrayLike,
    hx: ArrayLike | None,
    flatten_weights: ArrayLike,
    reserve_space: ArrayLike,
    *,
    hidden_size: int,
    num_layers: int = 1,
    bidirectional: bool = False,
    bias: bool = True,
    batch_first: bool = False,
    nonlinearity: str = "tanh",
) -> RNNGradients:
    """The gradients of `rnn`'s inputs, from its `reserve_space`. `grad_hy` may be None."""
    arrays = {"x": x, "hx": hx, "flatten_weights": flatten_weights}
    arrays |= {"grad_out": grad_out, "grad_hy": grad_hy, "reserve_space": reserve_space}
    net = _Network(arrays, hidden_size, num_layers, bidirectional, bias, batch_first, nonlinearity)
    h, grad_h = net.state("hx", hx), net.state("grad_hy", grad_hy)
    grad_out = shaped("grad_out", grad_out, net.dtype, (*net.x.shape[:2], net.stack.width))
    meaning = "(layers * directions, steps, batch, hidden)"
    states = shaped("reserve_space", reserve_space, net.dtype, net.reserve_shape, meaning)
    trace = net.swapped(states).reshape(net.trace_shape)
    tape = net.stack.elman_tape([net.x, *net.upper_inputs(states)], net.layout, h, trace)
    grad_x, cells = net.stack.backward(net.x, net.layout, tape, grad_out, grad_h, None)
    flat = np.concatenate([part for cell in cells for part in cell if part is not None], axis=None)
    return RNNGradients(
        grad_x,
        None if hx is None else grad_h.reshape(np.shape(hx)),
        flat.reshape(np.shape(flatten_weights)),
    )
