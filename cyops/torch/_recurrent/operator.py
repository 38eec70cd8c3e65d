"""A stack of recurrent layers as one operator. It checks the arrays that the kernels will read."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._arrays import empty
from ..._checks import Array, clean, whole_numbers
from ..._kernels import host
from ..._lod import Layout, layout_of, plain_lengths
from ..._recurrent.kinds import CellWeights
from ..._recurrent.spec import make_spec
from ..._recurrent.stack import Stack, tape_widths
from .._bridge.operator import Call, Operator
from .._bridge.tensors import as_tensor, borrow, borrow_cells, copy, view
from .standard import run_masked


class Options(NamedTuple):
    """Of a call whose inputs are x, the parts of the state if it has one, and the weights.

    A packed x has the indices `batch_sizes` and `unsorted_indices`. Other 2-D x is one sequence.
    A 3-D x may have the one index `lengths`.
    """

    mode: str  # this and the next six are the module's
    input_size: int
    hidden_size: int
    proj_size: int
    bias: bool
    bidirectional: bool
    batch_first: bool
    has_state: bool
    layers: int  # that the call runs
    first_layer: int = 0


class _Model:
    """What follows from the options alone."""

    def __init__(self, options: Options) -> None:
        kind, _, nonlinearity = options.mode.partition("_")
        own: dict[str, Any] = {"nonlinearity": nonlinearity} if nonlinearity else {}
        spec = make_spec(kind, 1, 1, bidirectional=options.bidirectional, bias=options.bias, **own)
        spec = spec._replace(
            input_size=options.input_size,
            hidden_size=options.hidden_size,
            proj_size=options.proj_size,
        )
        layers = range(options.first_layer, options.first_layer + options.layers)
        self.shapes = {
            suffix: CellWeights._make(map(spec.cell_shapes(layer).get, CellWeights._fields))
            for layer, suffix in spec._replace(num_layers=layers.stop).cells()
            if layer in layers
        }
        self.features = spec.cell_shapes(layers.start)["weight_ih"][1]
        self.formulas, self.state_sizes = spec.formulas(), spec.state_sizes
        self.first_weight = 1 + len(self.state_sizes) * options.has_state  # among the inputs
        sizes = options.hidden_size, spec.output_size
        self.tape_width = sum(tape_widths(self.formulas, options.layers, *sizes))

    def stack(self, call: Call, dtype: np.dtype, single_step: bool) -> Stack:
        """On the weights as they are now. No later call reuses it, so it is never stale."""
        cells = borrow_cells(call.inputs[self.first_weight :], self.shapes, dtype)
        return Stack(self.formulas, cells, single_step=single_step)


_model_of = lru_cache(maxsize=256)(_Model)


class _Batch:
    """What follows from the options, the shape of x and, if it is packed, its indices."""

    def __init__(self, fields: tuple[Any, ...], shape: tuple[int, ...], *indices: Any) -> None:
        options = Options(*fields)
        self.model = model = _model_of(options)
        features, is_packed = model.features, len(indices) == 2
        if is_packed and len(shape) != 2:
            raise RuntimeError(f"packed input must be 2-D, got shape {shape}")
        if len(shape) not in (2, 3):
            raise ValueError(f"input must be 2-D or 3-D, got shape {shape}")
        if shape[-1] != features:
            raise RuntimeError(f"input must have input_size = {features} features, got {shape[-1]}")
        if is_packed:
            self.layout = _packed_layout(shape[0], *indices)
        else:
            lengths = indices[0] if indices else None
            self.layout = layout_of(shape, lengths, options.batch_first, "lengths")
        count = len(self.layout.lengths)
        self.is_frame = math.prod(shape[:-1]) <= count
        axis = (count,) if indices or len(shape) == 3 else ()  # which one sequence's state lacks
        self.y_shape = (*shape[:-1], len(model.formulas) * model.state_sizes[0])
        self.state_shapes = [(len(model.shapes), *axis, size) for size in model.state_sizes]

    def state(self, given: Sequence[Any], dtype: np.dtype) -> list[Array]:
        """h and c, or their gradients, as copies for the stack to update; zeros if not given."""
        state, names = [], ("hx[0]", "hx[1]") if len(self.state_shapes) == 2 else ("hx",)
        for name, shape, tensor in zip_longest(names, self.state_shapes, given):
            part = np.zeros(shape, dtype) if tensor is None else copy(tensor)
            host.check_tensor(name, part, shape, dtype)
            state.append(part)
        return state


unpacked_batch = lru_cache(maxsize=64)(_Batch)


def x_and_batch(call: Call) -> tuple[Any, _Batch]:
    x, make = borrow(call.inputs[0]), _Batch if call.indices else unpacked_batch
    return x, make(call.options, x.shape, *call.indices)


def h_and_c(state: list[Array]) -> tuple[Array, Array | None]:
    """As the stack takes them, with an axis for the batch."""
    parts = state if state[0].ndim == 3 else [part[:, None] for part in state]
    return parts[0], parts[1] if len(parts) == 2 else None


def _packed_layout(rows: int, batch_sizes: Array, unsorted_indices: Array | None) -> Layout:
    """In the caller's order, so states need no sorting. Checked, as anyone can build one."""
    measured = plain_lengths(batch_sizes)
    if measured is None:
        measured = plain_lengths(whole_numbers("input.batch_sizes", batch_sizes))
    counts = measured[0].tolist() if measured else []
    if not (measured and counts and counts == sorted(counts, reverse=True)):
        raise RuntimeError(
            f"input.batch_sizes must be counts that never increase, got {batch_sizes}"
        )
    sizes, step_rows, total, batch = measured
    if total != rows:
        raise RuntimeError(f"input.batch_sizes must sum to the {rows} rows, got {total}")
    if unsorted_indices is None:
        positions = np.arange(batch, dtype=np.int64)
    else:
        positions = whole_numbers("input.unsorted_indices", unsorted_indices)
        if positions.ndim != 1 or sorted(positions.tolist()) != list(range(batch)):
            raise RuntimeError(
                f"input.unsorted_indices must be an order of {batch} sequences, got {positions}"
            )
    return Layout((-sizes).searchsorted(-positions), positions, 0, False, step_rows)


class _Recurrence(Operator):
    def forward(self, call: Call, training: bool) -> list[Array]:
        x, batch = x_and_batch(call)
        state = batch.state(call.inputs[1 : batch.model.first_weight], x.dtype)
        stack = batch.model.stack(call, x.dtype, batch.is_frame)
        if not training:
            return [stack.forward(x, batch.layout, *h_and_c(state)), *state]
        # With room for any padding, so that its size follows from the shapes.
        tape = empty((math.prod(x.shape[:-1]) * batch.model.tape_width,), x.dtype)
        y, _ = stack.forward_with_tape(x, batch.layout, *h_and_c(state), tape=tape)
        return [y, *state, tape]

    def backward(
        self, call: Call, tape: Tensor, upstream: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Any]:
        x, batch = x_and_batch(call)
        model, stack = batch.model, batch.model.stack(call, x.dtype, single_step=True)
        grad_y = np.zeros(batch.y_shape, x.dtype) if upstream[0] is None else borrow(upstream[0])
        grad_state = batch.state(upstream[1:], x.dtype)
        grad_x, cells = stack.backward(
            x,
            batch.layout,
            clean("tape", view(tape), x.dtype),
            grad_y,
            *h_and_c(grad_state),
            need_x=needed[0],
            need_weights=any(needed[model.first_weight :]),
        )
        grad_weights = [part for cell in cells for part in cell if part is not None]
        return [grad_x, *grad_state[: model.first_weight - 1], *grad_weights]

    def fake(self, call: Call, training: bool) -> list[Tensor]:
        (x, *rest), options, model = call.inputs, call.options, _model_of(call.options)
        batch: Any
        if options.has_state:
            batch = rest[0].shape[1:-1]
        elif len(call.indices) < 2:
            batch = [x.shape[0 if options.batch_first else 1]] if x.ndim == 3 else []
        elif call.indices[1] is not None:
            batch = call.indices[1].shape
        else:
            batch = [torch.library.get_ctx().new_dynamic_size()]
        outputs = model.state_sizes[0]
        y = x.new_empty((*x.shape[:-1], len(model.formulas) * outputs))
        final = [x.new_empty((len(model.shapes), *batch, size)) for size in model.state_sizes]
        tape = x.new_empty(math.prod(x.shape[:-1]) * model.tape_width)
        return [y, *final, tape] if training else [y, *final]

    def standard(self, call: Call) -> Sequence[Tensor]:
        if len(call.indices) == 1:
            return run_masked(call)
        options, model = call.options, _model_of(call.options)
        x, *state = call.inputs[: model.first_weight]
        batch_sizes, order = map(as_tensor, call.indices or (None, None))
        axis = 0 if options.batch_first else 1
        unbatched = x.ndim == 2 and batch_sizes is None
        if unbatched:
            x, state = x.unsqueeze(axis), [part.unsqueeze(1) for part in state]
        if not state:
            batch = x.shape[axis] if batch_sizes is None else int(call.indices[0][0])
            state = [x.new_zeros(len(model.shapes), batch, size) for size in model.state_sizes]
        elif order is not None:
            state = [part[:, order.argsort()] for part in state]
        function = getattr(torch, options.mode.lower())
        hx, weights = state if len(state) == 2 else state[0], call.inputs[model.first_weight :]
        arguments = (hx, weights, options.bias, options.layers, 0.0, True, options.bidirectional)
        if batch_sizes is None:
            y, *final = function(x, *arguments, options.batch_first)
        else:
            y, *final = function(x, batch_sizes, *arguments)
        if order is not None:
            final = [part[:, order] for part in final]
        return [y.squeeze(axis), *[part.squeeze(1) for part in final]] if unbatched else [y, *final]


RECURRENCE = _Recurrence("recurrence", Options)
