"""Repeated calls. In a short one, checking the arguments would take longer than the arithmetic.

A call that has passed the checks leaves a `Plan`, under a key that holds all that they looked at.
A later call with the same key needs only the plan.
"""

import ctypes
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._checks import Array
from .._lod import layout_of
from .._recurrent.stack import Stack
from ._operator import Call, Kernels, is_training
from ._recurrence import RECURRENCE, cells_of, formulas_of, parts_of, run_stack
from ._tensors import DTYPES, as_array, copies, view
from ._tracing import PLAIN_TENSORS, is_followed

_MOST_PLANS = 256


class Plan:
    """Its arrays are the memory at the key's addresses, which they do not own.

    They are used only while tensors with that key are held, and so show what is in those now.
    """

    def __init__(self, call: Call) -> None:
        parts = parts_of(call)
        self.options, self.given_states = call.options, parts.options.given_states
        self.weights = [_at_address(weight) for weight in parts.weights]
        self.cells = cells_of(parts, self.weights)
        self.packed = bool(call.indices)
        self.unbatched = parts.x.ndim == 2 and not self.packed

    def outputs(self, call: Call, training: bool) -> list[Tensor]:
        return [*map(torch.from_numpy, RECURRENCE.forward(call, training, self.cells))]


class FramePlan(Plan):
    """For calls of one step, whose stack packs nothing and so can be kept."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        parts = parts_of(call)
        self.formulas = formulas_of(parts.options.mode, parts.options.directions)
        self.biases = [weight.data for weight in self.weights if weight.ndim == 1]
        self.layout = layout_of(tuple(parts.x.shape), None, bool(parts.options.batch_first))
        batch = len(self.layout.lengths)
        self.state_shapes = [(len(self.cells), batch, size) for size in parts.state_sizes]
        self.copiers = [_copier(part) for part in (parts.x, *parts.state)]
        self.latest: tuple[bytes | None, Any] = None, None

    def stack(self) -> Stack:
        """It reads the matrices in place but copies the biases, so it lasts until those change."""
        biases, stack = self.latest
        now = b"".join(self.biases)
        if now != biases:
            stack = Stack(self.formulas, self.cells, single_step=True)
            self.latest = now, stack
        return stack

    def outputs(self, call: Call, training: bool) -> list[Tensor]:
        inputs, copiers = call.inputs, self.copiers
        x = copiers[0](inputs[0])
        if self.given_states == 2:
            state = [copiers[1](inputs[1]), copiers[2](inputs[2])]
        elif self.given_states:
            state = [copiers[1](inputs[1])]
        else:
            state = [np.zeros(shape, x.dtype) for shape in self.state_shapes]
        return [*map(torch.from_numpy, run_stack(self.stack(), x, self.layout, state, training))]


_plans: dict[Hashable, Plan] = {}


def _at_address(weight: Tensor) -> Array:
    memory = (ctypes.c_char * weight.nbytes).from_address(weight.data_ptr())
    return np.ndarray(weight.shape, DTYPES[weight.dtype], memoryview(memory))


def _copier(example: Tensor) -> Callable[[Tensor], Array]:
    """What copies tensors of this shape and dtype. For a frame it is quicker than `view`."""
    shape, dtype = tuple(example.shape), DTYPES[example.dtype]
    memory_at = (ctypes.c_char * example.nbytes).from_address

    def copy(tensor: Tensor) -> Array:
        address = tensor.data_ptr()
        if not address or tensor.is_neg() or not tensor.is_contiguous():
            return view(tensor).copy()
        return np.ndarray(shape, dtype, bytearray(memory_at(address)))

    return copy


Signature = tuple[Hashable, list[Tensor], bool]  # the key, the inputs, and whether it is a frame


def signature(module: torch.nn.RNNBase, sequences: Any, hx: Any) -> Signature | None:
    """Of a plain call; None for any other. Calls of any length but one step share a key."""
    packed = type(sequences) is PackedSequence
    x = sequences.data if packed else sequences
    if type(x) is not Tensor or x.is_nested or is_followed():
        return None
    if module.training and module.dropout and module.num_layers > 1:
        return None
    sizes, batch_first = [*x.shape], module.batch_first
    if len(sizes) not in (2, 3):
        return None
    is_frame = sizes.pop(1 if batch_first and len(sizes) == 3 else 0) == 1 and not packed
    key: list[Any] = [
        module.mode, module.input_size, module.hidden_size, module.num_layers, module.bias,
        module.bidirectional, module.proj_size, batch_first, type(hx),
        is_frame, *sizes, x.dtype, x.layout, x.is_cpu,
    ]  # fmt: skip
    if packed:
        key += map(type, sequences)
    inputs = [x]
    parameters: Any = module._parameters
    try:
        for part in () if hx is None else hx if type(hx) in (tuple, list) else (hx,):
            if type(part) not in PLAIN_TENSORS:
                return None
            key += part.shape, part.dtype, part.layout, part.is_cpu
            inputs.append(part)
        for name in module._flat_weights_names:
            w = parameters[name]
            if type(w) not in PLAIN_TENSORS or not w.is_contiguous() or w.is_neg():
                return None
            key += w.data_ptr(), w.shape, w.dtype
            inputs.append(w)
    except (KeyError, RuntimeError):  # a computed weight; a sparse or nested tensor
        return None
    return tuple(key), inputs, is_frame


def remember(signature: Signature, call: Call) -> None:
    """Makes the plan for a checked call, unless the checks had to convert one of its inputs."""
    key, inputs, is_frame = signature
    parts = parts_of(call)
    if len(inputs) != len(call.inputs) or any(given.dtype != parts.x.dtype for given in inputs):
        return
    for given, weight in zip(inputs[1 + len(parts.state) :], parts.weights, strict=True):
        if given is not weight or as_array(weight).ctypes.data != weight.data_ptr():
            return
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()
    _plans[key] = FramePlan(call) if is_frame else Plan(call)


def run_planned(signature: Signature, sequences: Any) -> tuple[Any, Any] | None:
    """The module's results, or None if the call has no plan."""
    key, inputs, _ = signature
    plan = _plans.get(key)
    if plan is None:
        return None
    if plan.unbatched:
        for index in range(1, 1 + plan.given_states):
            inputs[index] = inputs[index].unsqueeze(1)
    indices = copies([sequences.batch_sizes, sequences.unsorted_indices]) if plan.packed else ()
    y: Any
    if is_training(inputs):
        y, *final = Kernels.apply((RECURRENCE, plan.outputs, indices, plan.options), *inputs)
    else:
        y, *final = plan.outputs(Call(inputs, indices, plan.options), False)
    if plan.packed:
        y = PackedSequence(y, *sequences[1:])
    elif plan.unbatched:
        final = [part.squeeze(1) for part in final]
    return y, final[0] if len(final) == 1 else tuple(final)
