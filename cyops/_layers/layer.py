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
        """A copy for inference whose products are in "int8" or "int16". All else is float32.

        `input_dtype` is that of the first layer's input product: by default, one step wider.
        """
        return self._quantized(dtype, input_dtype=input_dtype)

    def zero_state(self, batch: int) -> State:
        """The state before the first step of `batch` sequences or streams."""
        batch = integer("batch", batch, minimum=0)
        h, c = self._copy_state("state", None, batch)
        return h if c is None else (h, c)

    def __call__(
        self, x: ArrayLike, lod: LoDLike = None, state: State = None, *, batch_first: bool = False
    ) -> tuple[Array, State]:
        """The output, in the form of `x`, and each sequence's final state."""
        stack = self._stack
        x, layout = self._sequences(x, lod, batch_first)
        h, c = self._copy_state("state", state, len(layout.lengths))
        y = stack.forward(x, layout, h, c)
        return y, h if c is None else (h, c)

    def step(self, x: ArrayLike, state: State, *, streams: ArrayLike | None = None) -> Array:
        """The output for one frame of each stream, `x` (streams, features). Updates `state`.

        `streams` gives each row's index in `state`, whose other streams are left as they are.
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
        """As a call, and also `backward(grad_y, grad_state=None)`, which gives the gradients.

        `backward` holds its own copy of all that it needs, and may be called more than once. A
        gradient given as None counts as zero. With `precision="int16"`, a call that is large enough
        to gain rounds the factors of its products to 16 bits, in both passes.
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
        """h and c for the stack to update; zeros for None."""
        dtype, meaning = self._spec.dtype, "(layers * directions, batch, size)"
        shape = (self._cell_count, batch, self._output_size)
        if not self._has_cell_state:
            return new_state(name, state, dtype, shape, meaning), None
        h, c = (None, None) if state is None else self._pair(name, state)
        h = new_state(name + "[0]", h, dtype, shape, meaning)
        shape = (self._cell_count, batch, self._spec.hidden_size)
        return h, new_state(name + "[1]", c, dtype, shape, meaning)
