"""torch.nn's recurrent modules with another `forward`, which raises the same types of error."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ._frames import run_frame
from ._operator import Call, is_training
from ._private import stored_weights
from ._recurrence import RECURRENCE, Options
from ._tensors import checked, suits_kernels
from ._tracing import Leaf, needs_standard_operators, run_standard


def _checked_input(x: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(x, Tensor) and x.dtype != dtype:
        if not (x.is_floating_point() and torch.is_autocast_enabled("cpu")):
            raise ValueError(f"input must have the weights' dtype, {dtype}, got {x.dtype}")
        if x.dtype == torch.float64:
            message = f"cyops.torch narrows float64 input to the weights' {dtype} under autocast"
            warnings.warn(message, stacklevel=2)
        x = x.to(dtype)
    return checked("input", x)


def _checked_pair(hx: Any) -> list[Tensor]:
    if not isinstance(hx, (tuple, Sequence, Tensor)):
        raise TypeError(f"hx must be a pair (h, c), got {type(hx).__name__}")
    if len(hx) != 2:
        raise RuntimeError(f"hx must be a pair (h, c), got {len(hx)} items")
    return [checked("hx[0]", hx[0]), checked("hx[1]", hx[1])]


def _run_with_dropout(call: Call, first_weight: int, rate: float) -> list[Tensor]:
    """A node for each layer, with PyTorch's own dropout between them."""
    x, *state = call.inputs[:first_weight]
    options, weights = call.options, call.inputs[first_weight:]
    directions, count = 2 if options.bidirectional else 1, len(weights) // options.layers
    cells = options.layers * directions
    for part in state:
        if part.shape[:1] != (cells,):
            raise RuntimeError(f"hx must have shape ({cells}, ...), got {tuple(part.shape)}")
    # PyTorch draws its masks time first. Doing so too makes a seed give the same ones.
    transposed = options.batch_first and x.ndim == 3
    x = x.transpose(0, 1) if transposed else x
    finals = []
    for layer in range(options.layers):
        if layer:
            x = torch.dropout(x, rate, True)
        own_state = [part[layer * directions : (layer + 1) * directions] for part in state]
        own_weights = weights[layer * count : (layer + 1) * count]
        own_options = options._replace(batch_first=False, first_layer=layer, layers=1)
        x, *final = RECURRENCE.run(Call([x, *own_state, *own_weights], call.indices, own_options))
        finals.append(final)
    y = x.transpose(0, 1) if transposed else x
    return [y, *[torch.cat(parts) for parts in zip(*finals, strict=True)]]


def _drops_out(module: torch.nn.RNNBase) -> bool:
    return module.training and module.dropout > 0 and module.num_layers > 1


def _options(module: torch.nn.RNNBase, hx: Any) -> tuple[Any, ...]:
    """The fields of `Options`."""
    return (
        module.mode, int(module.input_size), int(module.hidden_size), int(module.proj_size),
        bool(module.bias), bool(module.bidirectional), bool(module.batch_first), hx is not None,
        int(module.num_layers),
    )  # fmt: skip


class _OnKernels(Leaf, torch.nn.RNNBase):
    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        if torch.compiler.is_dynamo_compiling():
            return self._forward(input, hx, stored_weights(self), _options(self, hx))
        return self._forward_eagerly(input, hx)

    # Dynamo gives up on recurrent modules unless allow_rnn is set, but would go on to compile
    # each function that they call.
    @torch.compiler.disable
    def _forward_eagerly(self, sequences: Any, hx: Any) -> tuple[Any, Any]:
        stored, options = stored_weights(self), _options(self, hx)
        results = not _drops_out(self) and run_frame(options, sequences, hx, [*stored.values()])
        return results or self._forward(sequences, hx, stored, options)

    def _forward(self, sequences: Any, hx: Any, stored: Any, options: Any) -> tuple[Any, Any]:
        weights = [*stored.values()]
        # Computing a weight may draw random numbers, so it is left to PyTorch if the call is.
        if any([w is None for w in weights]) and not needs_standard_operators((sequences, hx)):
            stays = all([suits_kernels(w) for w in [*self.parameters()][:1]])
            weights = [getattr(self, name) for name in stored] if stays else weights
        if needs_standard_operators((sequences, hx, *weights)):
            return run_standard(self.mode.partition("_")[0], super().forward, sequences, hx)
        if not suits_kernels(weights[0]):
            return super().forward(sequences, hx)
        weights = [*map(checked, stored, weights)]

        packed = isinstance(sequences, PackedSequence)
        data = [_checked_input(sequences.data if packed else sequences, weights[0].dtype)]
        if hx is not None:
            data += _checked_pair(hx) if self.mode == "LSTM" else [checked("hx", hx)]
        if is_training(data + weights) and not all([w.requires_grad for w in weights]):
            data = [part.clone() for part in data]  # torch.nn lets these change meanwhile
        indices = [sequences.batch_sizes, sequences.unsorted_indices] if packed else []
        call = Call(data + weights, indices, Options(*options))

        y: Any
        if _drops_out(self):
            y, *final = _run_with_dropout(call, len(data), self.dropout)
        else:
            y, *final = RECURRENCE.run(call)
        if packed:
            y = PackedSequence(y, *sequences[1:])
        return y, final[0] if len(final) == 1 else tuple(final)


class LSTM(_OnKernels, torch.nn.LSTM):
    """`torch.nn.LSTM`, faster on the CPU: the same constructor, parameters, inputs and results."""


class GRU(_OnKernels, torch.nn.GRU):
    """`torch.nn.GRU`, faster on the CPU: the same constructor, parameters, inputs and results."""


class RNN(_OnKernels, torch.nn.RNN):
    """`torch.nn.RNN`, faster on the CPU: the same constructor, parameters, inputs and results."""
