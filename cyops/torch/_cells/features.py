"""PyTorch's products and functions along the features, with handlers as in `elementwise`."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ..._cells import operations
from ..._cells.program import Value
from .elementwise import Handler
from .stand_ins import Operands, StandIn, Unsupported

_ACROSS = "across the batch, which mixes sequences"


def _features(known: Operands, input: Any, dim: Any = 1) -> Value:
    """The value of a stand-in of (batch, features). `dim` must name the axis of the features."""
    if type(input) is not StandIn:
        raise Unsupported
    if input.ndim != 2 or dim not in (1, -1, (1,), (-1,), [1], [-1]):
        raise Unsupported(_ACROSS)
    return known.value(input, 2)


def _reals(known: Operands, input: Any, dim: Any = 1) -> Value:
    if input.dtype != known.dtype:
        raise Unsupported(f"of {input.dtype}")
    return _features(known, input, dim)


def _pieces(known: Operands, input: StandIn, dim: int, sizes: Any) -> tuple[StandIn, ...]:
    x = _features(known, input, dim)
    if isinstance(sizes, int):
        sizes = [min(sizes, x.width - start) for start in range(0, x.width, sizes)]
    if sum(sizes) != x.width or min(sizes) < 1:
        raise Unsupported("into these sizes")
    edges = pairwise(accumulate(sizes, initial=0))
    return tuple([known.view(input, x.columns(*pair), 2) for pair in edges])


def _chunk(known: Operands, input: StandIn, chunks: int, dim: int = 0) -> Any:
    return _pieces(known, input, dim, -(-input.shape[-1] // chunks))


def _split(known: Operands, input: Any, split_size_or_sections: Any, dim: int = 0) -> Any:
    return _pieces(known, input, dim, split_size_or_sections)


def _unbind(known: Operands, input: StandIn, dim: int = 0) -> Any:
    x = _features(known, input, dim)
    return tuple([known.view(input, x.columns(n, n + 1), 1) for n in range(x.width)])


def _index(known: Operands, input: Any, index: Any) -> StandIn:
    first, *rest = index if type(index) is tuple else [index]
    keeps_batch = first is ... or (type(first) is slice and first == slice(None))
    if type(input) is not StandIn or not keeps_batch:
        raise Unsupported("of anything but [:, columns]")
    if rest and rest[-1] is None:
        return _unsqueeze(known, _index(known, input, (first, *rest[:-1])), 1)
    if not rest:
        return known.view(input, known.value(input, input.ndim), input.ndim)
    (last,), x = rest, _features(known, input)
    if isinstance(last, (Tensor, bool)):
        raise Unsupported("by a tensor")
    columns = range(x.width)[last]
    if isinstance(columns, int):
        return known.view(input, x.columns(columns, columns + 1), 1)
    if not columns or columns.step < 0:
        raise Unsupported("by an empty slice")
    spans = [(columns.start, columns.stop)] if columns.step == 1 else [(n, n + 1) for n in columns]
    return known.view(input, known.builder.cat([x.columns(*span) for span in spans]), 2)


def _select(known: Operands, input: Any, dim: int, index: int) -> StandIn:
    _features(known, input, dim)
    return _index(known, input, (..., index))


def _narrow(known: Operands, input: Any, dim: int, start: int, length: int) -> StandIn:
    x = _features(known, input, dim)
    columns = range(x.width)[start:]
    return known.view(input, x.columns(columns[0], columns[range(length)[-1]] + 1), 2)


def _reshape(known: Operands, input: Any, *sizes: Any) -> StandIn:
    """Handles a reshape to the same shape, or between (batch,) and (batch, 1)."""
    shape = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes
    x, batch = known.value(input, input.ndim), known.batch
    shapes = [(batch, x.width), (-1, x.width), (batch, -1), *[(batch,), (-1,)] * (x.width == 1)]
    if type(input) is not StandIn or shape not in shapes:
        raise Unsupported(f"to {shape}")
    return known.view(input, x, len(shape))


def _unsqueeze(known: Operands, input: StandIn, dim: int) -> StandIn:
    if input.ndim != 1 or dim not in (1, -1):
        raise Unsupported("to anything but (batch, 1)")
    return _reshape(known, input, -1, 1)


def _squeeze(known: Operands, input: StandIn, dim: Any = None) -> StandIn:
    squeezed = range(input.ndim) if dim is None else [range(input.ndim)[dim]]
    if 0 in squeezed and known.batch == 1:
        raise Unsupported("of the batch")
    drops = 1 in squeezed and input.shape[1] == 1
    return known.view(input, known.value(input, input.ndim), 1 if drops else input.ndim)


def _expand(known: Operands, input: Any, *sizes: Any) -> Tensor:
    shape = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes
    if type(input) is not StandIn:
        return input.expand(shape)
    if len(shape) != input.ndim or shape[0] not in (-1, known.batch):
        raise Unsupported(f"to {shape}")
    x = known.value(input, input.ndim)
    width = x.width if shape[1:] in ((), (-1,)) else range(1, shape[1] + 1)[-1]
    return known.view(input, x.spread(width), input.ndim)


def _joined(known: Operands, tensors: Sequence[Tensor], dim: int, axes: int) -> StandIn:
    if dim not in (1, -1) or any([x.ndim != axes or len(x) != known.batch for x in tensors]):
        raise Unsupported(_ACROSS if dim in (0, -2) else "of these shapes")
    parts = [known.value(x, axes) for x in tensors]
    return known.stand_in(known.builder.cat(parts), 2, known.real_dtype(tensors))


def _fold(function: Callable[[Value], Value]) -> Handler:
    def handler(known: Operands, input: Any, dim: Any = None, keepdim: bool = False) -> StandIn:
        return known.stand_in(function(_reals(known, input, dim)), 1 + bool(keepdim), known.dtype)

    return handler


def _spread_about_mean(function: Callable[[Value], Value]) -> Handler:
    def handler(
        known: Operands,
        input: Any,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: Any = None,
    ) -> StandIn:
        def of_variance(x: Value) -> Value:
            centred = x - operations.mean(x)
            count = max(x.width - (bool(unbiased) if correction is None else correction), 0)
            return function((centred * centred).fold("sum") / count)

        if isinstance(dim, bool):  # which then means `unbiased`
            raise Unsupported(_ACROSS)
        return _fold(of_variance)(known, input, dim, keepdim)

    return handler


def _root(variance: Value) -> Value:
    """The square root of a variance. As in PyTorch, its gradient at 0 is zero."""
    is_zero = variance.apply("equal", 0)
    return operations.where(is_zero, 0, operations.where(is_zero, 1, variance).apply("sqrt"))


def _softmax(function: Callable[[Value], Value]) -> Handler:
    def handler(
        known: Operands, input: Any, dim: Any = None, _stacklevel: int = 3, dtype: Any = None
    ) -> StandIn:
        if dtype is not None or not isinstance(_stacklevel, int):  # a dtype, by its position
            raise Unsupported("with a dtype")
        return known.stand_in(function(_reals(known, input, dim)), 2, known.dtype)

    return handler


def _vector(known: Operands, vector: Any, width: int) -> Value:
    """A layer's bias or gain."""
    if vector.shape != (width,) or vector.dtype != known.dtype or type(vector) is StandIn:
        raise Unsupported("with such a bias or gain")
    return known.value(vector, 2)


def _layer_norm(
    known: Operands,
    input: Any,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> StandIn:
    x = _reals(known, input)
    if tuple(normalized_shape) != (x.width,):
        raise Unsupported(_ACROSS)
    y = operations.normalised(x, known.number(eps))
    y = y if weight is None else y * _vector(known, weight, x.width)
    y = y if bias is None else y + _vector(known, bias, x.width)
    return known.stand_in(y, 2, known.dtype)


def _times(known: Operands, input: Any, weight: Any, is_transposed: bool, addend: Any) -> Value:
    x, matrix = _reals(known, input), known.matrix(weight)
    outputs, inputs = weight.shape[:: -1 if is_transposed else 1]
    if inputs != x.width or torch.is_autocast_enabled("cpu"):
        raise Unsupported("of these shapes, or under autocast")
    return x.times(matrix, outputs, is_transposed, addend)


def _affine(known: Operands, input: Any, weight: Any, bias: Any) -> Value:
    addend = None if bias is None else _vector(known, bias, len(weight))
    return _times(known, input, weight, False, addend)


def _linear(known: Operands, input: Any, weight: Any, bias: Any = None) -> StandIn:
    return known.stand_in(_affine(known, input, weight, bias), 2, known.dtype)


def _matmul(known: Operands, input: Any, other: Any) -> StandIn:
    if other.ndim == 1 and type(other) is not StandIn:
        return known.stand_in(_times(known, input, other.unsqueeze(1), True, None), 1, known.dtype)
    return known.stand_in(_times(known, input, other, True, None), 2, known.dtype)


def _addmm(
    known: Operands, input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1
) -> StandIn:
    if input.dtype != known.dtype or beta == 0:
        raise Unsupported
    addend = known.value(input, 2)
    if beta == alpha == 1:
        return known.stand_in(_times(known, mat1, mat2, True, addend), 2, known.dtype)
    product = _times(known, mat1, mat2, True, None) * known.number(alpha)
    return known.stand_in(
        product + addend.spread(product.width) * known.number(beta), 2, known.dtype
    )


def _cell(gates: int, advance: Callable[..., Any]) -> Handler:
    """Makes the handler of one of PyTorch's cells.

    `advance` takes the gates' sums for x, those for h, and then the parts of the state. It gives
    the parts of the next state.
    """

    def handler(
        known: Operands,
        input: Any,
        hx: Any,
        w_ih: Any,
        w_hh: Any,
        b_ih: Any = None,
        b_hh: Any = None,
    ) -> Any:
        state, units = [hx] if isinstance(hx, Tensor) else [*hx], w_hh.shape[1]
        forms = {(part.shape, part.dtype) for part in state}
        if forms != {((known.batch, units), known.dtype)} or {len(w_ih), len(w_hh)} != {
            gates * units
        }:
            raise Unsupported("of these shapes")
        sums = [
            _affine(known, x, weight, bias)
            if type(x) is StandIn
            else known.value(torch.nn.functional.linear(x, weight, bias), 2)
            for x, weight, bias in [(input, w_ih, b_ih), (state[0], w_hh, b_hh)]
        ]
        results = advance(*sums, *[known.value(part, 2) for part in state])
        parts = tuple([known.stand_in(part, 2, known.dtype) for part in results])
        return parts if gates == 4 else parts[0]

    return handler


def _gates(sums: Value, units: int) -> list[Value]:
    return [sums.columns(start, start + units) for start in range(0, sums.width, units)]


def _lstm(of_x: Value, of_h: Value, h: Value, c: Value) -> list[Value]:
    i, f, g, o = _gates(of_x + of_h, h.width)
    c = f.apply("sigmoid").apply("multiply_add", c, i.apply("sigmoid") * g.apply("tanh"))
    return [o.apply("sigmoid") * c.apply("tanh"), c]


def _gru(of_x: Value, of_h: Value, h: Value) -> list[Value]:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = _gates(of_x, h.width), _gates(of_h, h.width)
    new = (x_r + h_r).apply("sigmoid").apply("multiply_add", h_n, x_n).apply("tanh")
    return [(x_z + h_z).apply("sigmoid").apply("multiply_add", h - new, new)]


def _like(make: Callable[..., Tensor]) -> Handler:
    """Makes the handler of `zeros_like` or its kin. Its result is a constant, not a stand-in."""
    return lambda known, input, *arguments, **options: make(
        input.shape, *arguments, **{"dtype": input.dtype, "device": "cpu"} | options
    )


def _new(name: str) -> Handler:
    return lambda known, input, *arguments, **options: getattr(
        torch.empty((), dtype=input.dtype, device="cpu"), name
    )(*arguments, **options)


HANDLERS: dict[str, Handler] = {
    "chunk": _chunk,
    "split split_with_sizes": _split,
    "select": _select,
    "narrow": _narrow,
    "unbind": _unbind,
    "__getitem__": _index,
    "reshape view": _reshape,
    "view_as reshape_as": lambda known, input, other: _reshape(known, input, other.shape),
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    "expand": _expand,
    "expand_as": lambda known, input, other: _expand(known, input, other.shape),
    "cat concat concatenate": lambda known, tensors, dim=0: _joined(known, tensors, dim, 2),
    "hstack": lambda known, tensors: _joined(known, tensors, 1, 2),
    "stack": lambda known, tensors, dim=0: _joined(known, tensors, dim, 1),
    "sum": _fold(lambda x: x.fold("sum")),
    "mean": _fold(operations.mean),
    "var": _spread_about_mean(lambda variance: variance),
    "std": _spread_about_mean(_root),
    "softmax": _softmax(operations.softmax),
    "log_softmax": _softmax(operations.log_softmax),
    "layer_norm": _layer_norm,
    "linear": _linear,
    "matmul __matmul__": _matmul,
    "mm": lambda known, input, mat2: known.stand_in(
        _times(known, input, mat2, True, None), 2, known.dtype
    ),
    "addmm": _addmm,
    "lstm_cell": _cell(4, _lstm),
    "gru_cell": _cell(3, _gru),
    "rnn_tanh_cell": _cell(1, lambda of_x, of_h, h: [(of_x + of_h).apply("tanh")]),
    "rnn_relu_cell": _cell(1, lambda of_x, of_h, h: [(of_x + of_h).apply("above", 0)]),
    **{f"{name}_like": _like(getattr(torch, name)) for name in ("zeros", "ones", "full")},
    **{name: _new(name) for name in ("new_zeros", "new_ones", "new_full", "new_tensor")},
}
