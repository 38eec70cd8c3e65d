"""torch.nn's recurrent modules with another `forward`, which raises the same types of error."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import _plans
from ._operator import Call
from ._recurrence import MODES, RECURRENCE
from ._tensors import checked
from ._tracing import Leaf, needs_standard_operators, run_standard

_GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}


def _like(name: str, value: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    tensor = checked(name, value)
    if tensor.shape != shape:
        raise RuntimeError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")
    if tensor.dtype != dtype:
        raise RuntimeError(f"{name} must have the input's dtype, {dtype}, got {tensor.dtype}")
    return tensor


def _checked_input(x: Any, dtype: torch.dtype, features: int, packed: bool) -> Tensor:
    if isinstance(x, Tensor) and x.dtype != dtype:
        if not (x.is_floating_point() and torch.is_autocast_enabled("cpu")):
            raise ValueError(f"input must have the weights' dtype, {dtype}, got {x.dtype}")
        if x.dtype == torch.float64:
            message = f"cyops.torch narrows float64 input to the weights' {dtype} under autocast"
            warnings.warn(message, stacklevel=2)
        x = x.to(dtype)
    x = checked("input", x)
    shape = x.shape
    if packed and len(shape) != 2:
        raise RuntimeError(f"packed input must be 2-D, got shape {tuple(shape)}")
    if len(shape) not in (2, 3):
        raise ValueError(f"input must be 2-D or 3-D, got shape {tuple(shape)}")
    if shape[-1] != features:
        raise RuntimeError(f"input must have input_size = {features} features, got {shape[-1]}")
    return x


def _checked_weights(
    module: torch.nn.RNNBase, weights: list[Any], dtype: torch.dtype, directions: int
) -> list[Tensor]:
    units, outputs = module.hidden_size, module.proj_size or module.hidden_size
    rows = _GATES[module.mode] * units
    rest: list[tuple[int, ...]] = [(rows, outputs)]
    if module.bias:
        rest += [(rows,), (rows,)]
    if module.proj_size:
        rest += [(outputs, units)]
    shapes = [(rows, module.input_size), *rest] * directions
    shapes += [(rows, directions * outputs), *rest] * (directions * (module.num_layers - 1))
    named = zip(module._flat_weights_names, weights, shapes, strict=True)
    return [_like(name, weight, dtype, shape) for name, weight, shape in named]


def _checked_state(
    module: torch.nn.RNNBase, hx: Any, dtype: torch.dtype, cells: int, batch: Any
) -> list[Tensor]:
    """h, and c for an LSTM. `batch` is () if they lack that axis, or None if any size will do."""
    if module.mode != "LSTM":
        parts = [("hx", hx, module.hidden_size)]
    elif not isinstance(hx, (tuple, Sequence, Tensor)):
        raise TypeError(f"hx must be a pair (h, c), got {type(hx).__name__}")
    elif len(hx) != 2:
        raise RuntimeError(f"hx must be a pair (h, c), got {len(hx)} items")
    else:
        outputs = module.proj_size or module.hidden_size
        parts = [("hx[0]", hx[0], outputs), ("hx[1]", hx[1], module.hidden_size)]
    if batch is None:
        name, h, _ = parts[0]
        if checked(name, h).ndim != 3:
            raise RuntimeError(f"{name} must be 3-D for packed input, got shape {tuple(h.shape)}")
        batch = (h.shape[1],)
    state = [_like(name, part, dtype, (cells, *batch, size)) for name, part, size in parts]
    return state if batch else [part.unsqueeze(1) for part in state]


def _run_with_dropout(
    module: torch.nn.RNNBase,
    x: Tensor,
    state: list[Tensor],
    weights: list[Tensor],
    indices: list[Any],
    options: list[int],
) -> list[Tensor]:
    """A node for each layer, with PyTorch's own dropout between them."""
    directions, count = 2 if module.bidirectional else 1, len(weights) // module.num_layers
    finals = []
    for layer in range(module.num_layers):
        if layer:
            x = torch.dropout(x, module.dropout, True)
        own_state = [part[layer * directions : (layer + 1) * directions] for part in state]
        own_weights = weights[layer * count : (layer + 1) * count]
        x, *final = RECURRENCE.run([x, *own_state, *own_weights], indices, options)
        finals.append(final)
    return [x, *[torch.cat(parts) for parts in zip(*finals, strict=True)]]


class _OnKernels(Leaf, torch.nn.RNNBase):
    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        if torch.compiler.is_dynamo_compiling():
            return self._forward(input, hx)
        return self._forward_eagerly(input, hx)

    # Dynamo gives up on recurrent modules unless allow_rnn is set, but would go on to compile
    # each function that they call.
    @torch.compiler.disable
    def _forward_eagerly(self, sequences: Any, hx: Any) -> tuple[Any, Any]:
        signature = _plans.signature(self, sequences, hx)
        planned = signature and _plans.run_planned(signature, sequences)
        return planned or self._forward(sequences, hx, signature)

    def _forward(self, sequences: Any, hx: Any, signature: Any = None) -> tuple[Any, Any]:
        own: Any = self._parameters
        if needs_standard_operators((sequences, hx, *own.values())):
            return run_standard(self.mode.partition("_")[0], super().forward, sequences, hx)
        # Read each weight once: a parametrization computes it, and functional_call replaces it.
        weights = [own[n] if n in own else getattr(self, n) for n in self._flat_weights_names]
        dtype = checked("weight_ih_l0", weights[0]).dtype
        packed = isinstance(sequences, PackedSequence)
        x = _checked_input(sequences.data if packed else sequences, dtype, self.input_size, packed)
        directions = 2 if self.bidirectional else 1
        weights = _checked_weights(self, weights, dtype, directions)

        padded = x.ndim == 3
        batch_first = padded and self.batch_first
        state = []
        if hx is not None:
            batch = (x.shape[0 if batch_first else 1],) if padded else None if packed else ()
            state = _checked_state(self, hx, dtype, self.num_layers * directions, batch)
        dropout = self.training and self.dropout > 0 and self.num_layers > 1
        # PyTorch draws its masks time first. Doing so too makes a seed give the same ones.
        transposed = dropout and batch_first
        if transposed:
            x, batch_first = x.transpose(0, 1), False

        indices = [sequences.batch_sizes, sequences.unsorted_indices] if packed else []
        options = [  # as in `Options`
            MODES.index(self.mode), directions, 1 if self.bias else 0, 1 if self.proj_size else 0,
            1 if batch_first else 0, len(state),
        ]  # fmt: skip
        y: Any
        if dropout:
            y, *final = _run_with_dropout(self, x, state, weights, indices, options)
        else:
            inputs = [x, *state, *weights]
            y, *final = RECURRENCE.run(inputs, indices, options)
            if signature:
                _plans.remember(signature, Call(inputs, indices, options))

        if packed:
            y = PackedSequence(y, *sequences[1:])
        elif transposed:
            y = y.transpose(0, 1)
        elif not padded:
            final = [part.squeeze(1) for part in final]
        return y, final[0] if len(final) == 1 else tuple(final)


class LSTM(_OnKernels, torch.nn.LSTM):
    """`torch.nn.LSTM` for the CPU: the same constructor, parameters, inputs and results."""


class GRU(_OnKernels, torch.nn.GRU):
    """`torch.nn.GRU` for the CPU: the same constructor, parameters, inputs and results."""


class RNN(_OnKernels, torch.nn.RNN):
    """`torch.nn.RNN` for the CPU: the same constructor, parameters, inputs and results."""
