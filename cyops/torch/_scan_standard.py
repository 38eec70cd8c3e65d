"""The scans as loops of PyTorch's standard operators, for tracers and other devices."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ._bridge.lengths import padded, sequence_of_rows, step_mask

Step = Callable[..., tuple[Tensor, Tensor]]  # from the state and a step's inputs: y and the state


def _over_padded(
    step: Step, state: Tensor, inputs: Sequence[Tensor], lengths: Any, reverse: bool
) -> list[Tensor]:
    """Of (batch, steps, ...)."""
    mask = step_mask(lengths, inputs[0])
    columns = [part.unbind(1) for part in [mask, *[torch.where(mask, x, 0) for x in inputs]]]
    steps, outputs = list(zip(*columns, strict=True)), []
    for is_on, *values in steps[::-1] if reverse else steps:
        y, advanced = step(state, *values)
        state = torch.where(is_on if state.ndim == 2 else is_on.unsqueeze(2), advanced, state)
        outputs.append(torch.where(is_on, y, 0))
    if not outputs:
        return [inputs[0].clone(), state.clone()]
    return [torch.stack(outputs[::-1] if reverse else outputs, 1), state]


def _scan(
    step: Step, state: Tensor, inputs: Sequence[Tensor], lod: Any, batch_first: bool, reverse: bool
) -> list[Tensor]:
    """y, which is shaped like the first input, and the last state."""
    if inputs[0].ndim == 3:
        inputs = inputs if batch_first else [x.transpose(0, 1) for x in inputs]
        y, state = _over_padded(step, state, inputs, lod, reverse)
        return [y if batch_first else y.transpose(0, 1).contiguous(), state]
    if lod is None:
        y, state = _over_padded(step, state, [x.unsqueeze(0) for x in inputs], None, reverse)
        return [y[0], state]
    parts, rows = [padded(x, lod) for x in inputs], inputs[0].shape[0]
    lengths = parts[0][1]
    y, state = _over_padded(step, state, [x for x, _ in parts], lengths, reverse)
    ends = lengths.cumsum(0)
    sequences = sequence_of_rows(ends, rows)
    return [y[sequences, torch.arange(rows) - (ends - lengths)[sequences]], state]


def linear_scan(
    arrays: dict[str, Tensor], lod: Any, batch_first: bool, reverse: bool
) -> list[Tensor]:
    def step(h: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        h = a * h + b
        return h, h

    return _scan(step, arrays["state"], [arrays["a"], arrays["b"]], lod, batch_first, reverse)


def selective_scan(
    arrays: dict[str, Tensor], lod: Any, batch_first: bool, softplus: bool
) -> list[Tensor]:
    A, D, bias = arrays["A"], arrays.get("D"), arrays.get("delta_bias")

    def step(
        h: Tensor, u: Tensor, delta: Tensor, B: Tensor, C: Tensor, z: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        d = delta if bias is None else delta + bias
        d = functional.softplus(d, threshold=40) if softplus else d  # 20 is too low for float64
        h = (d.unsqueeze(2) * A).exp() * h + (d * u).unsqueeze(2) * B.unsqueeze(1)
        y = (h * C.unsqueeze(1)).sum(2)
        y = y if D is None else y + D * u
        return y if z is None else y * functional.silu(z), h

    inputs = [arrays[name] for name in ("u", "delta", "B", "C", "z") if name in arrays]
    return _scan(step, arrays["state"], inputs, lod, batch_first, False)
