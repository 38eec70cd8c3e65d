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
    """The gradients that `rnn_grad` returns, each in the shape and layout of its input.

    Attributes
    ----------
    x : ndarray
        The gradient of the input.
    hx : ndarray or None
        The gradient of the initial state, or None if that was None.
    flatten_weights : ndarray
        The gradient of all the weights and biases.

    Examples
    --------
    >>> inputs = np.ones((5, 3, 1)), None, np.ones(4)
    >>> out, _, reserve = cyops.rnn(*inputs, hidden_size=1)
    >>> grad = cyops.rnn_grad(np.ones_like(out), None, *inputs, reserve, hidden_size=1)
    >>> grad.x.shape, grad.hx
    ((5, 3, 1), None)
    """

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
        """Returns a new state for the stack to update. With one cell, `value` may be 2-D."""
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
    """Runs a stack of Elman cells on sequences of equal length, with MegEngine's weight layout.

    There is a cell for each layer and direction, ordered by layer and then by direction. At each
    step a cell computes::

        h = nonlinearity(x[t] @ Wih.T + bih + h @ Whh.T + bhh)

    Parameters
    ----------
    x : array_like
        The input, `(steps, batch, features)`.
    hx : array_like or None
        The initial state, `(cells, batch, H)`, or None for zeros. If there is only one cell, it may
        be `(batch, H)`.
    flatten_weights : array_like
        All the weights, in any shape, which is read flat. For each cell in turn it holds `Wih`,
        `(H, the cell's inputs)`, and `Whh`, `(H, H)`, followed by any `bih` and `bhh`, each `(H,)`.
    hidden_size : int
        The size H of each cell's state.
    num_layers : int, default 1
        The number of layers.
    bidirectional : bool, default False
        Whether each layer has a second cell, which runs from the last step to the first.
    bias : bool, default True
        Whether `flatten_weights` holds biases.
    batch_first : bool, default False
        Whether the first two axes of `x` and `out` are swapped. The other arrays are not affected.
    nonlinearity : {"tanh", "relu", "identity"}, default "tanh"
        The activation.

    Returns
    -------
    out : ndarray
        The output of the last layer, `(steps, batch, directions * H)`.
    hy : ndarray
        The final state, shaped like `hx`, or `(cells, batch, H)` if `hx` is None.
    reserve_space : ndarray
        Every state of every cell, `(cells, steps, batch, H)`, which `rnn_grad` needs. The states
        are in the order in which they were computed, so a reverse cell has its last step first.

    Examples
    --------
    >>> weights = np.zeros(2 * 4 + 2 * 2 + 2 + 2)  # Wih, Whh, bih and bhh
    >>> out, hy, reserve_space = cyops.rnn(np.ones((5, 3, 4)), None, weights, hidden_size=2)
    >>> out.shape, hy.shape, reserve_space.shape
    ((5, 3, 2), (1, 3, 2), (1, 5, 3, 2))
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
    """Computes the gradients of the inputs of `rnn` from those of its results.

    Parameters
    ----------
    grad_out : array_like
        The gradient of the result `out`, in its shape.
    grad_hy : array_like or None
        The gradient of the result `hy`, in its shape, or None for zeros.
    x, hx, flatten_weights : array_like
        As in `rnn`.
    reserve_space : array_like
        The third result of `rnn` for the same arguments.
    hidden_size, num_layers : int
        As in `rnn`.
    bidirectional, bias, batch_first : bool, optional
        As in `rnn`.
    nonlinearity : str, default "tanh"
        As in `rnn`.

    Returns
    -------
    RNNGradients
        The gradients of `x`, `hx` and `flatten_weights`.

    Examples
    --------
    >>> inputs = np.ones((5, 3, 4)), None, np.zeros(16)
    >>> out, _, reserve = cyops.rnn(*inputs, hidden_size=2)
    >>> grad = cyops.rnn_grad(np.ones_like(out), None, *inputs, reserve, hidden_size=2)
    >>> grad.flatten_weights.shape
    (16,)
    """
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
