"""A stack of recurrent layers as one operator."""

from collections.abc import Sequence
from ctypes import addressof, c_char
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from .._checks import Array, whole_numbers
from .._kernels import host
from .._lod import Layout, layout_of
from .._recurrent.kinds import CellWeights, Formula
from .._recurrent.spec import make_spec
from .._recurrent.stack import Stack, Tape
from ._operator import Call, Operator
from ._tensors import DTYPES, as_array, as_tensor, view

MODES = ("LSTM", "GRU", "RNN_TANH", "RNN_RELU")
# Bytes of recurrent weights up to which making a stack twice would show in a training step's time.
# A larger one is not kept between the passes, when FSDP means the memory to be free.
_SMALL_STACK = 1 << 19


class Options(NamedTuple):
    """Of a call whose inputs are x, the given parts of the state, and the weights.

    A packed x has the indices `batch_sizes` and `unsorted_indices`. Other 2-D x is one sequence.
    """

    mode: int  # in MODES
    directions: int
    bias: int
    projected: int
    batch_first: int
    given_states: int


class Parts(NamedTuple):
    options: Options
    x: Tensor
    state: Sequence[Tensor]
    weights: Sequence[Tensor]
    per_cell: int  # weights
    state_sizes: tuple[int, ...]  # of h, and of c for an LSTM


def parts_of(call: Call) -> Parts:
    options, inputs = Options._make(call.options), call.inputs
    first = 1 + options.given_states
    rows, outputs = inputs[first + 1].shape  # of weight_hh
    sizes = (outputs, rows // 4) if MODES[options.mode] == "LSTM" else (outputs,)
    per_cell = 2 + 2 * options.bias + options.projected
    return Parts(options, inputs[0], inputs[1:first], inputs[first:], per_cell, sizes)


@lru_cache
def formulas_of(mode: int, directions: int) -> Sequence[Formula]:
    kind, _, nonlinearity = MODES[mode].partition("_")
    options: dict[str, Any] = {"nonlinearity": nonlinearity} if nonlinearity else {}
    return make_spec(kind, 1, 1, 1, bidirectional=directions == 2, **options).formulas()


def cells_of(parts: Parts, weights: list[Any]) -> list[CellWeights]:
    count = parts.per_cell
    cells = [weights[first : first + count] for first in range(0, len(weights), count)]
    if not parts.options.bias:
        cells = [[*cell[:2], None, None, *cell[2:]] for cell in cells]
    return [CellWeights(*cell) for cell in cells]


def _stack(parts: Parts, single_step: bool, cells: Sequence[CellWeights] = ()) -> Stack:
    """From the weights as they are now: no later call reuses it, so it is never stale."""
    cells = cells or cells_of(parts, [as_array(weight) for weight in parts.weights])
    formulas = formulas_of(parts.options.mode, parts.options.directions)
    return Stack(formulas, cells, single_step=single_step)


def _packed_layout(rows: int, batch_sizes: Array, unsorted_indices: Array | None) -> Layout:
    """In the caller's order, so states need no sorting. Checked, as anyone can build one."""
    measured = host.plain_lengths(batch_sizes)
    if measured is None:
        measured = host.plain_lengths(whole_numbers("input.batch_sizes", batch_sizes))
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


def _addresses(weights: Sequence[Tensor]) -> list[tuple[int, bool]]:
    return [(weight.data_ptr(), weight.is_contiguous()) for weight in weights]


def _state(parts: Parts, batch: int, given: Sequence[Tensor | None]) -> list[Any]:
    """h and c, or their gradients, as copies for the stack to update; zeros if not given."""
    cells = len(parts.weights) // parts.per_cell
    state: list[Array | None] = [None, None]
    for index, size in enumerate(parts.state_sizes):
        part, shape = given[index] if given else None, (cells, batch, size)
        if part is None:
            state[index] = np.zeros(shape, DTYPES[parts.x.dtype])
        elif part.shape == shape:
            state[index] = view(part).copy()
        else:  # a packed batch's size is not known sooner
            raise RuntimeError(f"hx must have shape {shape}, got {tuple(part.shape)}")
    return state


class _TapeOwner(np.ndarray):
    """A byte that keeps a tape alive.

    Autograd manages only tensors. Saving this byte as one makes the tape last as long as the
    node's other buffers: until a backward pass without retain_graph, and not at all when
    checkpointed. The tape lacks x, as it must point into no tensor: FSDP frees and moves them.
    """

    tape: Tape
    batch: int
    stack: Stack | None = None  # a small one, good only while the weights stay at `addresses`
    addresses: list[tuple[int, bool]]


# By the byte's address, because autograd may hand back another tensor for it.
_owners: WeakValueDictionary[int, _TapeOwner] = WeakValueDictionary()


def run_stack(
    stack: Stack, x: Array, layout: Layout, state: list[Array], training: bool
) -> list[Array]:
    """y, the `state`, updated in place, and if `training` the tape's owner."""
    h, c = state if len(state) == 2 else (state[0], None)
    if not training:
        return [stack.forward(x, layout, h, c), *state]
    y, tape = stack.forward_with_tape(x, layout, h, c)
    del tape.inputs[0]
    owner = _TapeOwner(1, np.uint8)
    owner.fill(0)
    owner.tape, owner.batch = tape, len(layout.lengths)
    _owners[addressof(c_char.from_buffer(owner.data))] = owner
    return [y, *state, owner]


class _Recurrence(Operator):
    def forward(self, call: Call, training: bool, cells: Sequence[CellWeights] = ()) -> list[Array]:
        """`cells`, if given, are the memory of the call's weights."""
        parts = parts_of(call)
        x = as_array(parts.x)
        if call.indices:
            layout = _packed_layout(len(x), *call.indices)
            steps = len(call.indices[0])
        else:
            layout = layout_of(x.shape, None, bool(parts.options.batch_first))
            steps = x.shape[parts.options.batch_first]
        state = _state(parts, len(layout.lengths), parts.state)
        stack = _stack(parts, single_step=steps <= 1, cells=cells)
        outputs: list[Any] = run_stack(stack, x, layout, state[: len(parts.state_sizes)], training)
        if training and sum([cell.weight_hh.nbytes for cell in stack.weights]) <= _SMALL_STACK:
            outputs[-1].stack = stack
            outputs[-1].addresses = _addresses(parts.weights)
        return outputs

    def backward(
        self, call: Call, memo: Tensor, upstream: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Any]:
        owner: Any = _owners.get(memo.data_ptr())
        if owner is None:  # a saved-tensor hook has moved the byte
            owner = self.forward(call, True)[-1]
        parts = parts_of(call)
        x, given, stack = as_array(parts.x), len(parts.state), owner.stack
        if stack is None or owner.addresses != _addresses(parts.weights):
            stack = _stack(parts, single_step=True)  # packs nothing; this pass packs transposes
        if upstream[0] is None:
            grad_y = np.zeros((*x.shape[:-1], stack.width), stack.dtype)
        else:
            grad_y = as_array(upstream[0])
        grad_state = _state(parts, owner.batch, upstream[1:])
        tape = Tape(owner.tape.schedule, [x, *owner.tape.inputs], owner.tape.records)
        grad_x, cells = stack.backward(
            tape, grad_y, *grad_state, need_x=needed[0], need_weights=any(needed[1 + given :])
        )
        return [grad_x, *grad_state[:given], *(w for cell in cells for w in cell if w is not None)]

    def fake(self, call: Call, training: bool) -> list[Tensor]:
        options, x, state, weights, per_cell, sizes = parts_of(call)
        batch: Any
        if state:
            batch = state[0].shape[1]
        elif not call.indices:
            batch = x.shape[1 - options.batch_first] if x.ndim == 3 else 1
        elif call.indices[1] is not None:
            batch = call.indices[1].shape[0]
        else:
            batch = torch.library.get_ctx().new_dynamic_size()
        y = x.new_empty((*x.shape[:-1], options.directions * sizes[0]))
        final = [x.new_empty((len(weights) // per_cell, batch, size)) for size in sizes]
        return [y, *final, x.new_empty(1, dtype=torch.uint8)] if training else [y, *final]

    def standard(self, call: Call) -> Sequence[Tensor]:
        options, x, state, weights, per_cell, sizes = parts_of(call)
        cells, axis = len(weights) // per_cell, 1 - options.batch_first
        batch_sizes, order = map(as_tensor, call.indices or (None, None))
        unbatched = x.ndim == 2 and batch_sizes is None
        if unbatched:
            x = x.unsqueeze(axis)
        if not state:
            batch = x.shape[axis] if batch_sizes is None else int(call.indices[0][0])
            state = [x.new_zeros(cells, batch, size) for size in sizes]
        elif order is not None:
            state = [part[:, order.argsort()] for part in state]
        function = getattr(torch, MODES[options.mode].lower())
        layers, both_ways = cells // options.directions, options.directions == 2
        hx = state if len(state) == 2 else state[0]
        arguments = (hx, weights, bool(options.bias), layers, 0.0, True, both_ways)
        if batch_sizes is None:
            y, *final = function(x, *arguments, bool(options.batch_first))
        else:
            y, *final = function(x, batch_sizes, *arguments)
        if order is not None:
            final = [part[:, order] for part in final]
        return [y.squeeze(axis) if unbatched else y, *final]


RECURRENCE = _Recurrence("recurrence")
