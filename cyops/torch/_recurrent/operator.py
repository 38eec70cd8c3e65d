"""A stack of recurrent layers as one operator."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._arrays import empty
from ..._checks import Array, clean
from ..._process.report import record
from ..._recurrent.stack import Stack
from .._bridge.operator import Call, Operator
from .._bridge.tensors import DTYPE_NAMES, borrow, borrow_cells, view
from .batch import CallShapes, Indices, Options, h_and_c, model_of, x_and_batch
from .standard import run_masked, run_unmasked


def _stack(batch: CallShapes, call: Call, dtype: np.dtype, unpacked: bool) -> Stack:
    """A stack on the call's weights as they are now. No later call reuses it, so none is stale."""
    model = batch.model
    cells = borrow_cells(call.inputs[model.first_weight :], model.shapes, dtype)
    return Stack(model.formulas, cells, unpacked=unpacked, rounds=batch.rounds)


class _Recurrence(Operator):
    def forward(self, call: Call, training: bool) -> list[Array]:
        x, batch = x_and_batch(call)
        state = batch.state(call.inputs[1 : batch.model.first_weight], x.dtype)
        stack = _stack(batch, call, x.dtype, batch.is_brief)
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
        model, stack = batch.model, _stack(batch, call, x.dtype, unpacked=True)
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

    def report(self, call: Call, start: float, calls: int) -> None:
        options = call.options
        rounds = options.may_round and x_and_batch(call)[1].rounds
        dtype = DTYPE_NAMES[call.inputs[0].dtype]
        precision = "int16" if rounds and dtype == "float32" else dtype
        record(model_of(options).label, True, precision, start, 0 if options.first_layer else calls)

    def shapes(self, call: Call) -> list[Sequence[Any]]:
        (x, *rest), options, model = call.inputs, call.options, model_of(call.options)
        batch: Any
        if options.has_state:
            batch = rest[0].shape[1:-1]
        elif call.indices.batch_sizes is None:
            batch = [x.shape[0 if options.batch_first else 1]] if x.ndim == 3 else []
        elif call.indices.unsorted_indices is not None:
            batch = call.indices.unsorted_indices.shape
        else:
            batch = [torch.library.get_ctx().new_dynamic_size()]
        y = (*x.shape[:-1], len(model.formulas) * model.state_sizes[0])
        final = [(len(model.shapes), *batch, size) for size in model.state_sizes]
        return [y, *final, [math.prod(x.shape[:-1]) * model.tape_width]]

    def standard(self, call: Call) -> Sequence[Tensor]:
        return run_unmasked(call) if call.indices.lengths is None else run_masked(call)


RECURRENCE = _Recurrence("recurrence", Indices, Options)
