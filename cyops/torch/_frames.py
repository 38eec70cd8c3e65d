"""A frame a call, where checking the arguments would take longer than the arithmetic.

A call of one step that has passed the checks leaves a `Plan`, under a key that holds all that
they looked at. A later call with the same key needs only the plan.
"""

import ctypes
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._checks import Array
from .._recurrent.stack import Stack
from ._operator import Call, Kernels
from ._recurrence import RECURRENCE, cells_of, dense_layout, formulas_of, parts_of, run_stack
from ._tensors import DTYPES, as_array, view
from ._tracing import PLAIN_TENSORS, is_followed

_MOST_PLANS = 256


class Plan:
    """Its arrays are the memory at the key's addresses, which they do not own.

    They are read only while tensors with that key are held, and so show what is in those now.
    """

    def __init__(self, call: Call) -> None:
        parts = parts_of(call)
        self.options, self.given_states = call.options, parts.options.given_states
        self.formulas = formulas_of(parts.options.mode, parts.options.directions)
        weights = [_at_address(weight) for weight in parts.weights]
        self.cells = cells_of(parts, weights)
        self.biases = [weight.data for weight in weights if weight.ndim == 1]
        self.layout = dense_layout(tuple(parts.x.shape), parts.options.batch_first)
        batch = len(self.layout.lengths)
        self.state_shapes = [(len(self.cells), batch, size) for size in parts.state_sizes]
        self.latest: tuple[bytes | None, Any] = None, None

    def stack(self) -> Stack:
        """It reads the matrices in place but copies the biases, so it lasts until those change."""
        biases, stack = self.latest
        now = b"".join(self.biases)
        if now != biases:
            stack = Stack(self.formulas, self.cells, single_step=True)
            self.latest = now, stack
        return stack

    def outputs(self, inputs: Sequence[Tensor], training: bool) -> list[Tensor]:
        x = as_array(inputs[0])
        if self.given_states == 2:
            state = [view(inputs[1]).copy(), view(inputs[2]).copy()]
        elif self.given_states:
            state = [view(inputs[1]).copy()]
        else:
            state = [np.zeros(shape, x.dtype) for shape in self.state_shapes]
        return [*map(torch.from_numpy, run_stack(self.stack(), x, self.layout, state, training))]


_plans: dict[Hashable, Plan] = {}


def _at_address(weight: Tensor) -> Array:
    memory = (ctypes.c_char * weight.nbytes).from_address(weight.data_ptr())
    return np.ndarray(weight.shape, DTYPES[weight.dtype], memoryview(memory))


def signature(module: torch.nn.RNNBase, x: Any, hx: Any) -> tuple[Hashable, list[Tensor]] | None:
    """The key and the inputs of a plain call of one step; None for any other."""
    if type(x) is not Tensor or x.is_nested or is_followed():
        return None
    shape, batch_first = x.shape, module.batch_first
    if len(shape) not in (2, 3) or shape[1 if batch_first and len(shape) == 3 else 0] != 1:
        return None
    if module.training and module.dropout and module.num_layers > 1:
        return None
    key = [
        module.mode, module.input_size, module.hidden_size, module.num_layers, module.bias,
        module.bidirectional, module.proj_size, batch_first, type(hx),
    ]  # fmt: skip
    inputs = [x] if hx is None else [x, *hx] if type(hx) in (tuple, list) else [x, hx]
    parameters: Any = module._parameters
    try:
        for part in inputs:
            if type(part) not in PLAIN_TENSORS:
                return None
            key += part.shape, part.dtype, part.layout, part.is_cpu
        for name in module._flat_weights_names:
            w = parameters[name]
            if type(w) not in PLAIN_TENSORS or not w.is_contiguous() or w.is_neg():
                return None
            key += w.data_ptr(), w.shape, w.dtype
            inputs.append(w)
    except (KeyError, RuntimeError):  # a computed weight; a sparse or nested tensor
        return None
    return tuple(key), inputs


def remember(key: Hashable, inputs: Sequence[Tensor], call: Call) -> None:
    """Makes the plan for a checked call, unless the checks had to convert one of its `inputs`."""
    parts = parts_of(call)
    if len(inputs) != len(call.inputs) or any(given.dtype != parts.x.dtype for given in inputs):
        return
    for given, weight in zip(inputs[1 + len(parts.state) :], parts.weights, strict=True):
        if given is not weight or as_array(weight).ctypes.data != weight.data_ptr():
            return
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()
    _plans[key] = Plan(call)


def run_planned(key: Hashable, inputs: list[Tensor]) -> tuple[Any, Any] | None:
    """The module's results, or None if the key has no plan."""
    plan = _plans.get(key)
    if plan is None:
        return None
    unbatched = inputs[0].ndim == 2
    if unbatched:
        for index in range(1, 1 + plan.given_states):
            inputs[index] = inputs[index].unsqueeze(1)
    if torch.is_grad_enabled() and any([part.requires_grad for part in inputs]):
        y, *final = Kernels.apply(RECURRENCE, plan.outputs, ((), plan.options), *inputs)
    else:
        y, *final = plan.outputs(inputs, False)
    if unbatched:
        final = [part.squeeze(1) for part in final]
    return y, final[0] if len(final) == 1 else tuple(final)
