"""torch.nn's recurrent modules with another `forward`, which raises the same types of error."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._lod import layout_of
from .._bridge.operator import Call, is_training
from .._bridge.private import stored_weights
from .._bridge.tensors import checked, copies, suits_kernels
from .._bridge.tracing import Leaf, needs_standard_operators, run_standard
from .arguments import (
    checked_data,
    drops_out,
    given_lengths,
    indices_of,
    module_results,
    options_of,
    state_parts,
)
from .frame import run_frame
from .operator import RECURRENCE, Options
from .standard import run_masked

_Runner = Callable[[Call], Sequence[Tensor]]


def _run_with_dropout(run: _Runner, call: Call, first_weight: int, rate: float) -> list[Tensor]:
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
        x, *final = run(Call([x, *own_state, *own_weights], call.indices, own_options))
        finals.append(final)
    y = x.transpose(0, 1) if transposed else x
    return [y, *[torch.cat(parts) for parts in zip(*finals, strict=True)]]


def _run_layers(module: Any, run: _Runner, call: Call, first_weight: int) -> Sequence[Tensor]:
    if drops_out(module):
        return _run_with_dropout(run, call, first_weight, module.dropout)
    return run(call)


def _hand_over(module: Any, sequences: Any, hx: Any, lengths: Any, weights: list[Any]) -> Any:
    """To PyTorch's own operators."""
    if lengths is None:
        return super(OnKernels, module).forward(sequences, hx)
    indices, state = indices_of(sequences, lengths), state_parts(module.mode, hx)
    if state:
        module.check_forward_args(sequences, hx, None)
    else:
        module.check_input(sequences, None)
    if not (torch.compiler.is_dynamo_compiling() or needs_standard_operators((sequences, lengths))):
        # Only for its messages.
        layout_of(tuple(sequences.shape), copies(lengths), bool(module.batch_first), "lengths")
    names = stored_weights(module)
    weights = [getattr(module, n) if w is None else w for n, w in zip(names, weights, strict=True)]
    call = Call([sequences, *state, *weights], indices, Options(*options_of(module, hx)))
    return module_results(sequences, _run_layers(module, run_masked, call, 1 + len(state)))


def _forward(
    module: Any, sequences: Any, hx: Any, lengths: Any, stored: Any, options: Any
) -> tuple[Any, Any]:
    arguments, weights = (sequences, hx, lengths), [*stored.values()]
    # Computing a weight may draw random numbers, so it is left to PyTorch if the call is.
    if any([w is None for w in weights]) and not needs_standard_operators(arguments):
        stays = all([suits_kernels(w) for w in [*module.parameters()][:1]])
        weights = [getattr(module, name) for name in stored] if stays else weights
    if needs_standard_operators((*arguments, *weights)):
        return run_standard(module.mode.partition("_")[0], _hand_over, module, *arguments, weights)
    if not suits_kernels(weights[0]):
        return _hand_over(module, *arguments, weights)

    weights = [*map(checked, stored, weights)]
    data = checked_data(module.mode, sequences, hx, weights[0].dtype)
    if is_training(data + weights) and not all([w.requires_grad for w in weights]):
        data = [part.clone() for part in data]  # torch.nn lets these change meanwhile
    call = Call(data + weights, indices_of(sequences, lengths), Options(*options))
    return module_results(sequences, _run_layers(module, RECURRENCE.run, call, len(data)))


# Dynamo gives up on recurrent modules unless allow_rnn is set, but would go on to compile each
# function that they call.
@torch.compiler.disable
def _forward_eagerly(module: Any, sequences: Any, hx: Any, lengths: Any) -> tuple[Any, Any]:
    stored, options = module._cyops_weights(), options_of(module, hx)
    is_plain = lengths is None and not drops_out(module)
    results = is_plain and run_frame(options, sequences, hx, [*stored.values()])
    return results or _forward(module, sequences, hx, lengths, stored, options)


class OnKernels(Leaf, torch.nn.RNNBase):
    """A library's subclass may stand in front, so helpers are functions or have our prefix."""

    _cyops_weights = stored_weights

    def forward(self, input: Any, hx: Any = None, *_: Any, lengths: Any = None) -> tuple[Any, Any]:
        """`lengths` goes with padded input, as if that were packed and the result padded again."""
        lengths = given_lengths(_, lengths)
        if torch.compiler.is_dynamo_compiling():
            return _forward(self, input, hx, lengths, self._cyops_weights(), options_of(self, hx))
        return _forward_eagerly(self, input, hx, lengths)


class LSTM(OnKernels, torch.nn.LSTM):
    """`torch.nn.LSTM`, faster on the CPU: the same constructor, parameters, inputs and results."""


class GRU(OnKernels, torch.nn.GRU):
    """`torch.nn.GRU`, faster on the CPU: the same constructor, parameters, inputs and results."""


class RNN(OnKernels, torch.nn.RNN):
    """`torch.nn.RNN`, faster on the CPU: the same constructor, parameters, inputs and results."""
