"""What LSTM, GRU and RNN have in common: running, stepping and gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._arrays import any_overlap, copy_of, new_state
from .._checks import (
    Array,
    check_disjoint,
    check_writable,
    clean,
    integer,
    shaped,
    whole_numbers,
)
from .._lod import Indices, Layout, LoDLike, layout_of, single_steps
from .._quantized import Matrix
from .._recurrent.kinds import KINDS
from .._recurrent.precision import gains_by_rounding, permits_rounding
from .._recurrent.spec import Spec, make_spec, name_cells, to_cells
from .._recurrent.stack import Stack
from .base import BaseLayer, LayerT

State = Any  # an array (layers * directions, batch, size), or a pair (h, c) of them for an LSTM


class LayerGradients(NamedTuple):
    """The gradients that the `backward` function of an `LSTM`, `GRU` or `RNN` returns.

    Attributes
    ----------
    x : ndarray
        The gradient of the input, in the shape of `x`. It is zero in any padding.
    state : ndarray or pair of ndarray
        The gradient of the initial state, even if that state was None. For an LSTM it is a pair,
        for h and c.
    weights : dict of str to ndarray
        The gradients of the weights, summed over the batch, with the keys and shapes of
        `state_dict()`.

    Examples
    --------
    >>> y, _, backward = cyops.GRU(4, 8).vjp(np.ones((5, 4)), [2, 3])
    >>> gradients = backward(np.ones_like(y))
    >>> gradients.x.shape, gradients.state.shape, gradients.weights["weight_ih_l0"].shape
    ((5, 4), (1, 2, 8), (24, 4))
    """

    x: Array
    state: State
    weights: dict[str, Array]


def _checked_streams(streams: ArrayLike, rows: int, count: int) -> Indices:
    slots = whole_numbers("streams", streams)
    if slots.shape != (rows,):
        raise ValueError(
            f"streams must have an index for each of x's {rows} rows, got {slots.shape}"
        )
    indices = slots.tolist()
    if indices and not 0 <= min(indices) <= max(indices) < count:
        raise ValueError(f"streams must index the state's {count} streams from 0, got {slots}")
    if len(set(indices)) < rows:
        raise ValueError(f"streams must not repeat an index, got {slots}")
    return slots


def _check_steppable(name: str, part: Any, dtype: np.dtype, shape: tuple[int, ...]) -> None:
    try:
        check_writable(name, part, dtype, shape)
    except ValueError as error:
        if part.shape != shape or part.flags.c_contiguous:
            raise
        raise ValueError(
            f"{error}; to pick or reorder streams use {name}.take(indices, axis=1), "
            "as indexing by a list gives another memory order"
        ) from None


class RecurrentLayer(BaseLayer):
    """A stack of recurrent cells. The caller holds the state."""

    __slots__ = ("_cell_count", "_formulas", "_has_cell_state", "_output_size", "_stack")
    _sizes = ("input_size", "hidden_size")
    _spec: Spec

    @classmethod
    def _make_spec(cls, config: Mapping[str, Any]) -> Spec:
        return make_spec(cls._kind, **config)

    def _start(self, spec: Spec, weights: Mapping[str, Any] | None, rng: Any = None) -> None:
        # Listing the names of an absurd number of layers would take for ever.
        if weights is not None and spec.num_layers > max(len(weights), 1):
            raise ValueError(f"the weights must cover {spec.num_layers} layers, got {[*weights]}")
        self._formulas = spec.formulas()
        self._cell_count = spec.num_layers * spec.directions
        self._has_cell_state = KINDS[spec.kind].has_cell_state
        self._output_size = spec.output_size
        super()._start(spec, weights, rng)

    def _pack(self, weights: dict[str, Matrix]) -> None:
        self._stack = Stack(self._formulas, to_cells(self._spec, weights))

    def _weights(self) -> dict[str, Matrix]:
        return name_cells(self._spec, self._stack.weights)

    def quantize(self: LayerT, dtype: DTypeLike, *, input_dtype: DTypeLike | None = None) -> LayerT:
        """Returns a smaller copy for inference, whose matrix products run in integers.

        Parameters
        ----------
        dtype : {"int8", "int16"}
            The type of the products. int8 is smaller and faster, and int16 is more exact.
        input_dtype : {"int8", "int16", "float32"}, optional
            The type of the product with the first layer's input. Raw features can differ hugely
            in size, so the default is one step wider than `dtype`: "int16" for "int8", and
            "float32" for "int16".

        Returns
        -------
        layer : LSTM, GRU or RNN
            The quantised copy. Its biases, states and results are float32, even if this layer is
            float64. Its `vjp` raises an error.
        """
        return self._quantized(dtype, input_dtype=input_dtype)

    def zero_state(self, batch: int) -> State:
        """Returns a state of zeros, from which sequences or streams start.

        Parameters
        ----------
        batch : int
            The number of sequences or streams.

        Returns
        -------
        state : ndarray or pair of ndarray
            An array of shape `(num_layers * directions, batch, size)`, or a pair `(h, c)` of such
            arrays for an LSTM.
        """
        batch = integer("batch", batch, minimum=0)
        h, c = self._copy_state("state", None, batch)
        return h if c is None else (h, c)

    def __call__(
        self, x: ArrayLike, lod: LoDLike = None, state: State = None, *, batch_first: bool = False
    ) -> tuple[Array, State]:
        """Runs the layer over a batch of sequences.

        Parameters
        ----------
        x : array_like
            A ragged batch, `(rows, input_size)`, or a padded one, `(steps, batch, input_size)`. It
            is cast to the layer's dtype.
        lod : LoD or array_like of int, optional
            The length of each sequence. Without it, a 2-D `x` is one sequence, and a 3-D `x` has no
            padding.
        state : array_like or pair of array_like, optional
            The initial state, which is zero by default and is not changed. It is an array h of
            shape `(num_layers * directions, batch, size)`, ordered by layer and then by direction.
            For an LSTM it is a pair `(h, c)`. `size` is `hidden_size`, except that the h of a
            projected LSTM has `proj_size`.
        batch_first : bool, default False
            Whether a 3-D `x` is `(batch, steps, input_size)`. It does not affect the state.

        Returns
        -------
        y : ndarray
            The last layer's h at every step. It is ragged or padded as `x` is, and is zero in the
            padding. Its last axis has `directions * size` features, with the forward direction
            first.
        state : ndarray or pair of ndarray
            The state of each sequence after its own last step.
        """
        stack = self._stack
        x, layout = self._sequences(x, lod, batch_first)
        h, c = self._copy_state("state", state, len(layout.lengths))
        y = stack.forward(x, layout, h, c)
        return y, h if c is None else (h, c)

    def step(self, x: ArrayLike, state: State, *, streams: ArrayLike | None = None) -> Array:
        """Advances each stream by one frame, and updates `state` in place.

        The layer must run forwards only, so it cannot be `bidirectional` or `reverse`.

        Parameters
        ----------
        x : array_like, shape (streams, input_size)
            One frame for each stream that takes part.
        state : ndarray or pair of ndarray
            The state of all the streams, as `zero_state` or a call returns it. Its arrays must be
            writable, C-contiguous and of the layer's dtype.
        streams : array_like of int, shape (streams,), optional
            For each row of `x`, the index of its stream in `state`. No index may repeat. The other
            streams stay as they are. By default `x` has a row for every stream, in order.

        Returns
        -------
        y : ndarray, shape (streams, size)
            The output for each row of `x`.

        Notes
        -----
        To pick or reorder the streams of a state, call `take(indices, axis=1)` on each of its
        arrays. Indexing with a list can give another memory order, which `step` refuses.

        A call that fails or is interrupted has advanced either all the layers or none. Several
        threads may step one state at the same time if their `streams` do not overlap.
        """
        spec = self._spec
        if spec.bidirectional or spec.reverse:
            direction = "bidirectional" if spec.bidirectional else "reverse"
            raise ValueError(f"step needs a layer that runs forwards only, got a {direction} one")
        dtype = spec.dtype
        x = clean("x", x, dtype)
        if x.ndim != 2 or x.shape[1] != spec.input_size:
            raise ValueError(f"x must have shape (streams, {spec.input_size}), got {x.shape}")
        h, c = self._pair("state", state)
        count, slots = len(x), None
        if streams is not None and getattr(h, "ndim", 0) == 3:
            count = h.shape[1]
            slots = _checked_streams(streams, len(x), count)
        h_name = "state[0]" if self._has_cell_state else "state"
        _check_steppable(h_name, h, dtype, (self._cell_count, count, self._output_size))
        if self._has_cell_state:
            _check_steppable("state[1]", c, dtype, (self._cell_count, count, spec.hidden_size))
        if any_overlap(x, h, c):  # much quicker than the checks that say which
            check_disjoint(h_name, h, x=x, **{"state[1]": c})
            check_disjoint("state[1]", c, x=x)
        return self._stack.forward(x, single_steps(len(x)), h, c, None, slots)

    def vjp(
        self,
        x: ArrayLike,
        lod: LoDLike = None,
        state: State = None,
        *,
        batch_first: bool = False,
        precision: DTypeLike | None = None,
    ) -> tuple[Array, State, Callable[..., LayerGradients]]:
        """Runs the layer, and also returns a function that computes its gradients.

        The name stands for vector-Jacobian product. A quantised layer has no gradients.

        Parameters
        ----------
        x, lod, state, batch_first : array_like, LoD, array_like, bool
            As in a call of the layer.
        precision : {"int16", "float32"}, optional
            With "int16", a float32 call that is large enough to gain speed rounds the factors of
            its matrix products to 16 bits, in both passes. By default nothing is rounded.

        Returns
        -------
        y : ndarray
            The output, as from a call.
        state : ndarray or pair of ndarray
            The final state, as from a call.
        backward : callable
            `backward(grad_y, grad_state=None)` takes the loss's gradients for `y` and for the final
            state, and returns `LayerGradients`. Either argument may be None, which counts as zero.
            The function keeps a copy of `x` and the weights of this call, and may be called more
            than once.
        """
        self._check_trainable()
        stack = self._stack
        x, layout = self._sequences(x, lod, batch_first)
        batch = len(layout.lengths)
        h, c = self._copy_state("state", state, batch)
        x = copy_of(x, x.dtype)
        if permits_rounding(precision) and gains_by_rounding(self._spec.hidden_size, layout):
            stack = Stack(self._formulas, stack.weights, rounds=True)
        y, tape = stack.forward_with_tape(x, layout, h, c)
        shape = y.shape

        def backward(grad_y: ArrayLike | None, grad_state: State = None) -> LayerGradients:
            if grad_y is None:
                grad_y = np.zeros(shape, stack.dtype)
            grad_y = shaped("grad_y", grad_y, stack.dtype, shape, "y.shape")
            grad_h, grad_c = self._copy_state("grad_state", grad_state, batch)
            grad_x, cells = stack.backward(x, layout, tape, grad_y, grad_h, grad_c)
            grad_state = grad_h if grad_c is None else (grad_h, grad_c)
            return LayerGradients(grad_x, grad_state, name_cells(self._spec, cells))

        return y, h if c is None else (h, c), backward

    def _sequences(self, x: ArrayLike, lod: LoDLike, batch_first: bool) -> tuple[Array, Layout]:
        x = clean("x", x, self._spec.dtype)
        shape = x.shape
        layout = layout_of(shape, lod, batch_first)
        if shape[-1] != self._spec.input_size:
            raise ValueError(f"x must have {self._spec.input_size} features, got shape {shape}")
        return x, layout

    def _pair(self, name: str, state: State) -> tuple[Any, Any]:
        if not self._has_cell_state:
            return state, None
        if not isinstance(state, (tuple, list)):
            raise TypeError(f"{name} must be a pair (h, c), got {type(state).__name__}")
        if len(state) != 2:
            raise ValueError(f"{name} must be a pair (h, c), got {len(state)} items")
        return state[0], state[1]

    def _copy_state(self, name: str, state: State, batch: int) -> tuple[Array, Array | None]:
        """Returns copies of h and c that the stack may update, or zeros if `state` is None."""
        dtype, meaning = self._spec.dtype, "(layers * directions, batch, size)"
        shape = (self._cell_count, batch, self._output_size)
        if not self._has_cell_state:
            return new_state(name, state, dtype, shape, meaning), None
        h, c = (None, None) if state is None else self._pair(name, state)
        h = new_state(name + "[0]", h, dtype, shape, meaning)
        shape = (self._cell_count, batch, self._spec.hidden_size)
        return h, new_state(name + "[1]", c, dtype, shape, meaning)
