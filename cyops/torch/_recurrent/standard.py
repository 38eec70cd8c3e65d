"""Recurrent layers in PyTorch's standard operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from .._bridge.lengths import padded_lengths, step_mask
from .._bridge.operator import Call
from .._bridge.tensors import as_tensor
from .arguments import state_parts
from .batch import model_of

# An extra input, 1 in the padding, moves each gate this far. That holds an LSTM's c, which PyTorch
# gives only for the last step, and stops a ReLU from growing. It must fit float16.
_SHUT = -3e4
_PADDING_WEIGHTS = {
    "LSTM": [_SHUT, -_SHUT, 0.0, 0.0],
    "GRU": [0.0, 0.0, 0.0],
    "RNN_TANH": [0.0],
    "RNN_RELU": [_SHUT],
}


def run_unmasked(call: Call) -> list[Tensor]:
    """Returns y and the parts of the final state, for a call without lengths."""
    options, model = call.options, model_of(call.options)
    x, *state = call.inputs[: model.first_weight]
    batch_sizes, order = map(as_tensor, (call.indices.batch_sizes, call.indices.unsorted_indices))
    axis = 0 if options.batch_first else 1
    unbatched = x.ndim == 2 and batch_sizes is None
    if unbatched:
        x, state = x.unsqueeze(axis), [part.unsqueeze(1) for part in state]
    if not state:
        batch = x.shape[axis] if batch_sizes is None else int(call.indices.batch_sizes[0])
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


def run_packed(module: Any, forward: Callable[..., Any], x: Tensor, hx: Any, lengths: Any) -> Any:
    """y and the final state's parts from torch.nn's `forward`, for lengths that can be read.

    That takes the module's own weights, which cuDNN wants in the one buffer where they lie. An
    empty sequence cannot be packed, so it gets a step of zeros, whose results are dropped.
    """
    batch_first = bool(module.batch_first)
    lengths = padded_lengths(lengths, x, batch_first, "lengths")
    mask = step_mask(lengths, x if batch_first else x.transpose(0, 1))
    has_steps, mask = mask[:, 0], mask if batch_first else mask.transpose(0, 1)
    x = torch.where(mask, x, 0)
    y, final = forward(pack_padded_sequence(x, lengths.clamp(min=1), batch_first, False), hx)
    y, _ = pad_packed_sequence(y, batch_first, total_length=x.shape[batch_first])
    initial = state_parts(module.mode, hx) or [0, 0]
    pairs = zip(state_parts(module.mode, final), initial, strict=False)
    return [torch.where(mask, y, 0), *[torch.where(has_steps, new, old) for new, old in pairs]]


def _reordered(x: Tensor, steps: Tensor) -> Tensor:
    """Gathers the steps of a time-major x: the result's [t, n] is x[steps[t, n], n]."""
    return x.gather(0, steps.unsqueeze(2).expand(-1, -1, x.shape[2]))


def _run_cell(
    options: Any, x: Tensor, lengths: Tensor, state: list[Tensor], weights: Sequence[Tensor]
) -> list[Tensor]:
    """Runs one cell forwards over a time-major x. Returns y and the parts of the final state."""
    is_padding = (torch.arange(x.shape[0], device=x.device).unsqueeze(1) >= lengths).unsqueeze(2)
    x = torch.cat([x.masked_fill(is_padding, 0), is_padding.to(x.dtype)], 2)
    column = torch.tensor(_PADDING_WEIGHTS[options.mode], dtype=weights[0].dtype, device=x.device)
    column = column.unsqueeze(1).expand(-1, options.hidden_size).reshape(-1, 1)
    weights = [torch.cat([weights[0], column], 1), *weights[1:]]
    function, hx = getattr(torch, options.mode.lower()), state if len(state) == 2 else state[0]
    y, _, *c = function(x, hx, weights, options.bias, 1, 0.0, True, False, False)
    h = _reordered(torch.cat([state[0].to(y.dtype), y]), lengths.unsqueeze(0))
    return [y.masked_fill(is_padding, 0), h, *c]


def run_masked(call: Call) -> list[Tensor]:
    """Returns y and the parts of the final state, for a call with lengths.

    Packing gives shapes that depend on the lengths, which most tracers cannot follow. Here each
    cell runs over the padding too, and each sequence's results are picked out afterwards.
    """
    options, (x, *rest) = call.options, call.inputs
    lengths = padded_lengths(call.indices.lengths, x, options.batch_first, "lengths").to(x.device)
    x = x.transpose(0, 1) if options.batch_first else x
    directions, batch = 2 if options.bidirectional else 1, x.shape[1]
    cells = options.layers * directions
    sizes = [options.proj_size or options.hidden_size]
    sizes += [options.hidden_size] if options.mode == "LSTM" else []
    state = [x.new_zeros(cells, batch, size) for size in sizes]
    if options.has_state:
        state, rest = rest[: len(sizes)], rest[len(sizes) :]
    count = len(rest) // cells

    step = torch.arange(x.shape[0], device=x.device).unsqueeze(1)
    backwards = torch.where(step < lengths, lengths - 1 - step, step)
    finals = []
    for first in range(0, cells, directions):
        outputs = []
        for cell in range(first, first + directions):
            own = [part[cell : cell + 1] for part in state], rest[cell * count : (cell + 1) * count]
            signal = _reordered(x, backwards) if cell > first else x
            y, *final = _run_cell(options, signal, lengths, *own)
            outputs.append(_reordered(y, backwards) if cell > first else y)
            finals.append(final)
        x = torch.cat(outputs, 2)
    y = x.transpose(0, 1) if options.batch_first else x
    return [y, *[torch.cat(parts) for parts in zip(*finals, strict=True)]]
