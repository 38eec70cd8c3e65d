"""A scan as a plain loop of PyTorch's operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._bridge.lengths import count_to
from .nests import leaves, rebuilt, step_results


def _chosen(is_on: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    """Takes each sequence's part from `yes` or from `no`, by the mask `is_on` of (batch,)."""
    return torch.where(is_on.reshape(-1, *[1] * (yes.ndim - 1)).to(yes.device), yes, no)


def _held(is_on: Tensor, new: Any, old: Any) -> Any:
    """The new state of the sequences that are on, and the old one of the others, in new tensors."""
    parts, before = leaves("the state that step returns", new), leaves("state", old)
    if sorted(map(str, parts)) != sorted(map(str, before)):
        raise ValueError("with lengths, step must return a state of the form that it was given")
    return rebuilt(new, iter([_chosen(is_on, x, before[path]) for path, x in parts.items()]))


class _Filler:
    """Gives the step harmless inputs and states for the sequences that are in their padding.

    Such a sequence repeats its last step, and an empty one copies the longest sequence. The results
    are dropped. But a step on anything else might not be finite, and its slope times a gradient of
    zero would then be NaN.
    """

    def __init__(self, lengths: Tensor, state: Any) -> None:
        own, longest = count_to(lengths.shape[0]), functional.pad(lengths, (0, 1)).argmax()
        self.sources = torch.where(lengths > 0, own, longest)
        self.lengths = lengths[self.sources]
        self.state = rebuilt(
            state, iter([x[self.sources] for x in leaves("state", state).values()])
        )

    def inputs(self, x: Tensor) -> Tensor:
        times = torch.minimum(count_to(x.shape[0]).unsqueeze(1), self.lengths - 1).clamp(min=0)
        x = x[times, self.sources].transpose(0, 1)
        return _chosen(self.lengths > 0, x, x.new_zeros(())).transpose(0, 1)

    def next_state(self, is_on: Tensor, state: Any) -> Any:
        """The state to give to the step. It is a copy, so the step may change it."""
        self.state = _held(is_on, state, self.state)
        return rebuilt(self.state, iter([x.clone() for x in leaves("state", self.state).values()]))


def run_loop(
    step: Callable[..., Any], state: Any, xs: Any, lengths: Any, reverse: bool, batch_first: bool
) -> tuple[Any, Any]:
    """Calls `step` once for each step, as `scan` describes. `lengths` is None or checked."""
    inputs = [x.transpose(0, 1) if batch_first else x for x in leaves("xs", xs).values()]
    steps, axis = inputs[0].shape[0], 1 if batch_first else 0
    if steps == 0:  # only a call can show the form of y
        _, y = step_results(step(state, rebuilt(xs, (x.new_zeros(x.shape[1:]) for x in inputs))))
        empty = [part.unsqueeze(axis).narrow(axis, 0, 0) for part in leaves("y", y).values()]
        return state, rebuilt(y, iter(empty))
    if lengths is not None:
        filler = _Filler(lengths, state)
        inputs = [*map(filler.inputs, inputs)]
    columns, outputs = [x.unbind(0) for x in inputs], []
    for time in range(steps - 1, -1, -1) if reverse else range(steps):
        given = state if lengths is None else filler.next_state(lengths > time, state)
        new, y = step_results(step(given, rebuilt(xs, iter([x[time] for x in columns]))))
        parts = leaves("y", y)
        if lengths is not None:
            new = _held(lengths > time, new, state)
            parts = {p: _chosen(lengths > time, x, x.new_zeros(())) for p, x in parts.items()}
        state = new
        outputs.append(parts)
    outputs = outputs[::-1] if reverse else outputs
    stacked = [torch.stack([output[path] for output in outputs], axis) for path in parts]
    return state, rebuilt(y, iter(stacked))
