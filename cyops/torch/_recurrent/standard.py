"""Recurrent layers on padded input with lengths, in PyTorch's standard operators.

Packing gives shapes that depend on the lengths, which most tracers cannot follow. Here each cell
runs over the padding too, and each sequence's results are picked out afterwards.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._bridge.lengths import up_to
from .._bridge.operator import Call
from .._bridge.tensors import as_tensor

# An extra input, 1 in the padding, moves each gate this far. That holds an LSTM's c, which PyTorch
# gives only for the last step, and stops a ReLU from growing. It must fit float16.
_SHUT = -3e4
_PADDING_WEIGHTS = {
    "LSTM": [_SHUT, -_SHUT, 0.0, 0.0],
    "GRU": [0.0, 0.0, 0.0],
    "RNN_TANH": [0.0],
    "RNN_RELU": [_SHUT],
}


def _reordered(x: Tensor, steps: Tensor) -> Tensor:
    """x[steps[t, n], n]"""
    return x.gather(0, steps.unsqueeze(2).expand(-1, -1, x.shape[2]))


def _run_cell(
    options: Any, x: Tensor, lengths: Tensor, state: list[Tensor], weights: Sequence[Tensor]
) -> list[Tensor]:
    """Forwards, on time-major x: y and the parts of the final state."""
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
    """As the recurrence's operator, for a call with lengths."""
    options, (x, *rest) = call.options, call.inputs
    x = x.transpose(0, 1) if options.batch_first else x
    directions, batch = 2 if options.bidirectional else 1, x.shape[1]
    cells = options.layers * directions
    sizes = [options.proj_size or options.hidden_size]
    sizes += [options.hidden_size] if options.mode == "LSTM" else []
    state = [x.new_zeros(cells, batch, size) for size in sizes]
    if options.has_state:
        state, rest = rest[: len(sizes)], rest[len(sizes) :]
    count = len(rest) // cells

    lengths = up_to(as_tensor(call.indices[0]).cpu(), x.shape[0]).reshape(batch).to(x.device)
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
