"""torch.nn's recurrent modules with another `forward`, which raises the same types of error."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._checks import whole_numbers
from .._lod import Layout, layout_of
from .._recurrent.kinds import Formula
from .._recurrent.spec import make_spec
from ._recurrence import Plan, run
from ._tensors import checked


class _Architecture(NamedTuple):
    formulas: Sequence[Formula]
    fields: Sequence[str]
    weight_shapes: dict[str, tuple[int, ...]]
    state_sizes: Sequence[int]


@lru_cache(maxsize=256)
def _architecture(
    mode: str, inputs: int, units: int, layers: int, both_ways: bool, bias: bool, projection: int
) -> _Architecture:
    kind, _, nonlinearity = mode.partition("_")  # "LSTM", "GRU", "RNN_TANH" or "RNN_RELU"
    options: dict[str, Any] = {"nonlinearity": nonlinearity} if nonlinearity else {}
    if projection:
        options["proj_size"] = projection
    spec = make_spec(
        kind, inputs, units, layers, bidirectional=bool(both_ways), bias=bias, **options
    )
    fields = list(spec.cell_shapes(0))
    return _Architecture(spec.formulas(), fields, spec.weight_shapes(), spec.state_sizes)


def _packed_layout(packed: PackedSequence) -> Layout:
    """In the caller's order, so states need no sorting. Checked, as anyone can build one."""
    sizes = whole_numbers("input.batch_sizes", packed.batch_sizes.numpy())
    counts, rows = sizes.tolist(), len(packed.data)
    if sizes.ndim != 1 or not counts or counts[-1] < 0 or counts != sorted(counts, reverse=True):
        raise RuntimeError(f"input.batch_sizes must be counts that never increase, got {sizes}")
    if sum(counts) != rows:
        raise RuntimeError(f"input.batch_sizes must sum to the {rows} rows, got {sum(counts)}")
    positions = np.arange(counts[0], dtype=np.int64)
    if packed.unsorted_indices is not None:
        order = whole_numbers("input.unsorted_indices", packed.unsorted_indices)
        if order.ndim != 1 or not np.array_equal(np.sort(order), positions):
            raise RuntimeError(
                f"input.unsorted_indices must be an order of {counts[0]} sequences, got {order}"
            )
        positions = order
    lengths = (-sizes).searchsorted(-positions)
    return Layout(lengths, positions, 0, False, sizes.cumsum() - sizes)


def _like(name: str, value: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    tensor = checked(name, value)
    if tensor.shape != shape:
        raise RuntimeError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")
    if tensor.dtype != dtype:
        raise RuntimeError(f"{name} must have the input's dtype, {dtype}, got {tensor.dtype}")
    return tensor


def _input_and_weights(
    module: torch.nn.RNNBase, shapes: dict[str, tuple[int, ...]], x: Any, packed: bool
) -> tuple[Tensor, list[Tensor]]:
    # Read each attribute once: a parametrization computes it, and functional_call replaces it.
    weights = [getattr(module, name) for name in shapes]
    dtype = checked("weight_ih_l0", weights[0]).dtype
    if isinstance(x, Tensor) and x.dtype != dtype:
        if not (x.is_floating_point() and torch.is_autocast_enabled("cpu")):
            raise ValueError(f"input must have the weights' dtype, {dtype}, got {x.dtype}")
        x = x.to(dtype)
    x = checked("input", x)
    if packed and x.ndim != 2:
        raise RuntimeError(f"packed input must be 2-D, got shape {tuple(x.shape)}")
    if x.ndim not in (2, 3):
        raise ValueError(f"input must be 2-D or 3-D, got shape {tuple(x.shape)}")
    if x.shape[-1] != module.input_size:
        raise RuntimeError(
            f"input must have input_size = {module.input_size} features, got {x.shape[-1]}"
        )
    pairs = zip(shapes.items(), weights, strict=True)
    return x, [_like(name, weight, dtype, shape) for (name, shape), weight in pairs]


def _initial_state(
    hx: Any, dtype: torch.dtype, shape: tuple[int, ...], sizes: Sequence[int]
) -> list[Tensor | None]:
    """h and c. `shape` is theirs up to the last axis."""
    if hx is None:
        return [None, None]
    if len(sizes) == 1:
        return [_like("hx", hx, dtype, (*shape, sizes[0])), None]
    if not isinstance(hx, (Sequence, Tensor)):
        raise TypeError(f"hx must be a pair (h, c), got {type(hx).__name__}")
    if len(hx) != 2:
        raise RuntimeError(f"hx must be a pair (h, c), got {len(hx)} items")
    return [_like(f"hx[{i}]", hx[i], dtype, (*shape, size)) for i, size in enumerate(sizes)]


def _run_with_dropout(
    plan: Plan, rate: float, x: Tensor, state: list[Tensor | None], weights: list[Tensor]
) -> list[Any]:
    """A node for each layer, with PyTorch's own dropout between them."""
    directions, fields = len(plan.formulas), len(plan.fields)
    finals = []
    for first in range(0, len(weights) // fields, directions):
        last = first + directions
        if first:
            x = torch.dropout(x, rate, True)
        own_state = [None if part is None else part[first:last] for part in state]
        x, *final = run(plan, x, *own_state, *weights[first * fields : last * fields])
        finals.append(final)
    return [x, *(None if p[0] is None else torch.cat(p) for p in zip(*finals, strict=True))]


@torch.compiler.disable
def _forward(module: torch.nn.RNNBase, sequences: Any, hx: Any) -> tuple[Any, Any]:
    formulas, fields, shapes, sizes = _architecture(
        module.mode, module.input_size, module.hidden_size, module.num_layers,
        module.bidirectional, module.bias, module.proj_size,
    )  # fmt: skip
    packed = isinstance(sequences, PackedSequence)
    x, weights = _input_and_weights(module, shapes, sequences.data if packed else sequences, packed)
    dropout = module.training and module.dropout > 0 and module.num_layers > 1
    unbatched = x.ndim == 2 and not packed
    # PyTorch draws its masks time first. Doing so too makes a seed give the same ones.
    transposed = dropout and module.batch_first and x.ndim == 3
    if transposed:
        x = x.transpose(0, 1)
    if packed:
        layout = _packed_layout(sequences)
    else:
        layout = layout_of(x.shape, None, module.batch_first and not transposed)

    cells = module.num_layers * len(formulas)
    state_shape = (cells,) if unbatched else (cells, len(layout.lengths))
    state = _initial_state(hx, x.dtype, state_shape, sizes)
    if unbatched:
        state = [None if part is None else part.unsqueeze(1) for part in state]
    plan = Plan(formulas, fields, layout, sizes)
    if dropout:
        y, h, c = _run_with_dropout(plan, module.dropout, x, state, weights)
    else:
        y, h, c = run(plan, x, *state, *weights)

    if packed:
        y = sequences._replace(data=y)
    elif transposed:
        y = y.transpose(0, 1)
    elif unbatched:
        h, c = h.squeeze(1), None if c is None else c.squeeze(1)
    return y, h if c is None else (h, c)


class _OnKernels(torch.nn.RNNBase):
    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            return super().forward(input, hx)  # an exported graph holds PyTorch's own operator
        return _forward(self, input, hx)

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError("cyops.torch cannot be scripted; use torch.export or torch.jit.trace")


class LSTM(_OnKernels, torch.nn.LSTM):
    """`torch.nn.LSTM` for the CPU: the same constructor, parameters, inputs and results."""


class GRU(_OnKernels, torch.nn.GRU):
    """`torch.nn.GRU` for the CPU: the same constructor, parameters, inputs and results."""


class RNN(_OnKernels, torch.nn.RNN):
    """`torch.nn.RNN` for the CPU: the same constructor, parameters, inputs and results."""
