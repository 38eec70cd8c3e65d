"""A stack of recurrent layers as one node of PyTorch's graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from .._checks import Array
from .._lod import Layout
from .._recurrent.kinds import CellWeights, Formula
from .._recurrent.stack import Stack, Tape
from ._tensors import as_array, as_gradients, as_tensors


class Plan(NamedTuple):
    """All that a call depends on besides its tensors."""

    formulas: Sequence[Formula]
    fields: Sequence[str]  # of `CellWeights`: those that each cell has, in order
    layout: Layout
    state_sizes: Sequence[int]  # of h, and of c for an LSTM

    def stack(self, weights: Sequence[Tensor]) -> Stack:
        arrays = map(as_array, weights)
        cells = [
            CellWeights(**{field: next(arrays) for field in self.fields})
            for _ in range(len(weights) // len(self.fields))
        ]
        return Stack(self.formulas, cells)

    def state(self, stack: Stack, h: Tensor | None, c: Tensor | None) -> list[Any]:
        """h and c, or their gradients, as copies for the stack to update; zeros for None."""
        shape = (len(stack.weights), len(self.layout.lengths))
        state: list[Array | None] = [None, None]
        for index, (size, part) in enumerate(zip(self.state_sizes, (h, c), strict=False)):
            if part is None:
                state[index] = np.zeros((*shape, size), stack.dtype)
            else:
                state[index] = as_array(part).copy()
        return state


class _TapeOwner(np.ndarray):
    """A byte that keeps a tape alive.

    Autograd manages only tensors. Saving this byte as one makes the tape last as long as the
    node's other buffers: until a backward pass without retain_graph, and not at all when
    checkpointed.
    """

    stack: Stack
    tape: Tape


# By the addresses of the saved tensors, because autograd may hand back other objects for them.
_owners: WeakValueDictionary[tuple[int, ...], _TapeOwner] = WeakValueDictionary()


def _addresses(tensors: Sequence[Tensor | None]) -> tuple[int, ...]:
    return tuple([tensor.data_ptr() for tensor in tensors if tensor is not None])


def _record(
    plan: Plan, x: Tensor, h: Tensor | None, c: Tensor | None, *weights: Tensor
) -> tuple[_TapeOwner, list[Array | None]]:
    owner = _TapeOwner(1, np.uint8)
    owner.stack = plan.stack(weights)
    state = plan.state(owner.stack, h, c)
    y, owner.tape = owner.stack.forward_with_tape(as_array(x), plan.layout, *state)
    return owner, [y, *state]


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, training: bool, *inputs: Any) -> tuple[Any, ...]:
        if not training:
            x, h, c, *weights = inputs
            stack = plan.stack(weights)
            state = plan.state(stack, h, c)
            y = stack.forward(as_array(x), plan.layout, *state)
            return as_tensors([y, *state])
        owner, results = _record(plan, *inputs)
        saved = (torch.from_numpy(owner), *inputs)
        _owners[_addresses(saved)] = owner
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.plan = plan
        return as_tensors(results)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        plan, saved = ctx.plan, ctx.saved_tensors  # raises if one was freed or edited in place
        inputs = saved[1:]
        owner = _owners.get(_addresses(saved))
        if owner is None:  # a saved-tensor hook moved them
            owner, _ = _record(plan, *inputs)
        stack = owner.stack
        grad_y, grad_h, grad_c = upstream
        if grad_y is None:
            grad_y = np.zeros((*inputs[0].shape[:-1], stack.width), stack.dtype)
        else:
            grad_y = as_array(grad_y)
        grad_state = plan.state(stack, grad_h, grad_c)
        needed = ctx.needs_input_grad[2:]
        grad_x, cells = stack.backward(
            owner.tape, grad_y, *grad_state, need_x=needed[0], need_weights=any(needed[3:])
        )
        arrays = [grad_x, *grad_state, *(w for cell in cells for w in cell if w is not None)]
        gradients = [arrays[index] if need else None for index, need in enumerate(needed)]
        return None, None, *as_gradients(gradients, *upstream, *inputs)


def run(plan: Plan, *inputs: Tensor | None) -> tuple[Any, ...]:
    """y, h and c from checked x, h, c and weights. The weights are packed anew on every call."""
    training = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    return _Recurrence.apply(plan, training, *inputs)
