"""What follows from a call's options and shapes. The kernels rely on the checks here."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from ..._checks import Array, whole_numbers
from ..._kernels import host
from ..._lod import Layout, ShapeCache, layout_of, plain_lengths
from ..._recurrent.kinds import CellWeights
from ..._recurrent.precision import gains_by_rounding
from ..._recurrent.spec import make_spec
from ..._recurrent.stack import tape_widths
from .._bridge.operator import Call
from .._bridge.tensors import borrow, copy


class Options(NamedTuple):
    """The options of a call. Its inputs are x, the parts of the state if any, and the weights."""

    mode: str  # this and the next six are the module's
    input_size: int
    hidden_size: int
    proj_size: int
    bias: bool
    bidirectional: bool
    batch_first: bool
    has_state: bool
    may_round: bool
    layers: int  # how many layers the call runs
    first_layer: int = 0
    later_layers: int = 0  # how many of the module's layers come after those


@lru_cache(maxsize=256)
def label(mode: str, inputs: int, units: int, projected: int, layers: int, both_ways: bool) -> str:
    """A kind and size of module, for a profile."""
    parts = [str(inputs), str(units), *[f"{layers} layers"] * (layers > 1)]
    parts += ["bidirectional"] * both_ways + [f"projected to {projected}"] * (projected > 0)
    return f"{mode.partition('_')[0]}({', '.join(parts)})"


class Indices(NamedTuple):
    """Where the sequences lie in x.

    A padded x may have `lengths`, and a packed x has the other two fields. A 2-D x that is not
    packed is one sequence.
    """

    lengths: Any = None
    batch_sizes: Any = None
    unsorted_indices: Any = None


class Model:
    """The formulas, shapes of weights and sizes that follow from a call's options alone."""

    def __init__(self, options: Options) -> None:
        kind, _, nonlinearity = options.mode.partition("_")
        own: dict[str, Any] = {"nonlinearity": nonlinearity} if nonlinearity else {}
        spec = make_spec(kind, 1, 1, bidirectional=options.bidirectional, bias=options.bias, **own)
        layers = range(options.first_layer, options.first_layer + options.layers)
        # The sizes are checked later, against the weights, with PyTorch's type of error.
        self.spec = spec = spec._replace(
            input_size=options.input_size,
            hidden_size=options.hidden_size,
            proj_size=options.proj_size,
            num_layers=layers.stop,
        )
        self.shapes = {
            suffix: CellWeights._make(map(spec.cell_shapes(layer).get, CellWeights._fields))
            for layer, suffix in spec.cells()
            if layer in layers
        }
        self.features = spec.cell_shapes(layers.start)["weight_ih"][1]
        sizes: Any = options.input_size, options.hidden_size, options.proj_size
        depth = layers.stop + options.later_layers
        self.label = label(options.mode, *sizes, depth, options.bidirectional)
        self.formulas, self.state_sizes = spec.formulas(), spec.state_sizes
        self.first_weight = 1 + len(self.state_sizes) * options.has_state  # among the inputs
        sizes = options.hidden_size, spec.output_size
        self.tape_width = sum(tape_widths(self.formulas, options.layers, *sizes))


model_of = lru_cache(maxsize=256)(Model)


class CallShapes:
    """A call's layout and shapes, from the shape of x, the options' fields and the indices."""

    def __init__(
        self, shape: tuple[int, ...], fields: tuple[Any, ...], indices: Indices | None = None
    ) -> None:
        options = Options(*fields)
        lengths, batch_sizes, unsorted_indices = indices or Indices()
        self.model = model = model_of(options)
        features, is_packed = model.features, batch_sizes is not None
        if is_packed and len(shape) != 2:
            raise RuntimeError(f"packed input must be 2-D, got shape {shape}")
        if len(shape) not in (2, 3):
            raise ValueError(f"input must be 2-D or 3-D, got shape {shape}")
        if shape[-1] != features:
            raise RuntimeError(f"input must have input_size = {features} features, got {shape[-1]}")
        if is_packed:
            self.layout = _packed_layout(shape[0], batch_sizes, unsorted_indices)
        else:
            self.layout = layout_of(shape, lengths, options.batch_first, "lengths")
        count = len(self.layout.lengths)
        # On one frame or a few rows, packing the weights costs more than it saves. The largest
        # weights need more rows to repay it, as their packed copy leaves the cache.
        self.is_brief = math.prod(shape[:-1]) <= max(count, 4, options.hidden_size // 100)
        self.rounds = options.may_round and gains_by_rounding(options.hidden_size, self.layout)
        self.is_brief &= not self.rounds
        axis = (count,) if is_packed or len(shape) == 3 else ()  # which one sequence's state lacks
        self.y_shape = (*shape[:-1], len(model.formulas) * model.state_sizes[0])
        self.state_shapes = [(len(model.shapes), *axis, size) for size in model.state_sizes]

    def state(self, given: Sequence[Any], dtype: np.dtype) -> list[Array]:
        """h and c, or their gradients, as copies for the stack to update; zeros if not given."""
        state, names = [], ("hx[0]", "hx[1]") if len(self.state_shapes) == 2 else ("hx",)
        for name, shape, tensor in zip_longest(names, self.state_shapes, given):
            part = np.zeros(shape, dtype) if tensor is None else copy(tensor)
            host.check_tensor(name, part, shape, dtype)
            state.append(part)
        return state


full_batches = ShapeCache(CallShapes)  # for the calls that have no indices


def x_and_batch(call: Call) -> tuple[Any, CallShapes]:
    x, indices = borrow(call.inputs[0]), call.indices
    if indices.lengths is None and indices.batch_sizes is None:
        return x, full_batches[x.shape, call.options]
    return x, CallShapes(x.shape, call.options, indices)


def h_and_c(state: list[Array]) -> tuple[Array, Array | None]:
    """Views of h and c with an axis for the batch, as the stack takes them. c may be None."""
    parts = state if state[0].ndim == 3 else [part[:, None] for part in state]
    return parts[0], parts[1] if len(parts) == 2 else None


def _packed_layout(rows: int, batch_sizes: Array, unsorted_indices: Array | None) -> Layout:
    """The layout of a `PackedSequence`, whose fields are checked, as anyone can build one.

    The sequences keep the caller's order, so states need no sorting.
    """
    measured = plain_lengths(batch_sizes)
    if measured is None:
        measured = plain_lengths(whole_numbers("input.batch_sizes", batch_sizes))
    counts = measured[0].tolist() if measured else []
    if not (measured and counts and counts == sorted(counts, reverse=True)):
        raise RuntimeError(
            f"input.batch_sizes must be counts that never increase, got {batch_sizes}"
        )
    sizes, step_rows, total, batch = measured
    if total != rows:
        raise RuntimeError(f"input.batch_sizes must sum to the {rows} rows, got {total}")
    if unsorted_indices is None:
        positions = np.arange(batch, dtype=np.int64)
    else:
        positions = whole_numbers("input.unsorted_indices", unsorted_indices)
        if positions.ndim != 1 or sorted(positions.tolist()) != list(range(batch)):
            raise RuntimeError(
                f"input.unsorted_indices must be an order of {batch} sequences, got {positions}"
            )
    return Layout((-sizes).searchsorted(-positions), positions, 0, False, step_rows)
