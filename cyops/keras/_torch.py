"""The bridge to PyTorch: a node of autograd's graph, which saves the tape like any tensor."""

from collections.abc import Sequence
from typing import Any

import keras
import torch
from torch import Tensor

from .._arrays import empty
from ..torch._bridge.operator import is_training
from ..torch._bridge.private import outside_graphs
from ..torch._bridge.tensors import adopt_thread_limit, view
from ..torch._bridge.tracing import needs_standard_operators
from ._arrays import Loop, refuse_second_derivative

MASKED_OUTPUT = "last"


def has_accelerator() -> bool:
    return not keras.ops.zeros(()).is_cpu


def needs_own_loop(tensors: Sequence[Any]) -> bool:
    if needs_standard_operators(tensors) or torch.is_autocast_enabled("cpu"):
        return True
    return not all([tensor.is_cpu for tensor in tensors])  # as while Keras works out shapes


def _forward(loop: Loop, inputs: Sequence[Tensor], keeps_tape: bool) -> list[Tensor]:
    adopt_thread_limit()
    return [*map(torch.from_numpy, loop.new_outputs([*map(view, inputs)], keeps_tape))]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: Loop, *inputs: Tensor) -> Any:
        *results, tape = _forward(loop, inputs, True)
        ctx.loop, ctx.shapes = loop, [tuple(x.shape) for x in (inputs[0], *inputs[2:])]
        ctx.save_for_backward(tape, *inputs[:6])  # not the state, which a stateful layer overwrites
        return tuple(results)

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or needs_standard_operators(upstream):  # create_graph, or vmap
            refuse_second_derivative()
        tape, *inputs = map(view, ctx.saved_tensors)
        gradients = [empty(shape, tape.dtype) for shape in ctx.shapes]
        ctx.loop.backward(gradients, tape, inputs, [*map(view, upstream)])
        grad_x, *others = map(torch.from_numpy, gradients)
        return None, grad_x, None, *others


@outside_graphs
def run(loop: Loop, inputs: list[Any], training: bool) -> Sequence[Any]:
    return _Node.apply(loop, *inputs) if is_training(inputs) else _forward(loop, inputs, False)[:-1]
