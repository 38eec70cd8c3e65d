"""PyTorch's functions of each element, as operations of a program.

Each takes the `Operands` and then the arguments of its namesake. An argument that it lacks is a
`TypeError`, which leaves the step to the plain loop.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._cells import operations
from ..._cells.operations import where
from ..._cells.program import Value
from .._bridge.private import in_no_mode
from .stand_ins import WHOLE_DTYPES, Operands, StandIn, Unsupported

Handler = Callable[..., Any]
_EXACT_WHOLE = 1 << 24  # float32 holds every whole number below it


def _of_reals(known: Operands, function: Callable[..., Value], *items: Any, **how: bool) -> StandIn:
    values, axes = known.values(items)
    return known.stand_in(function(*values), axes, known.real_dtype(items, **how))


def _unary(function: Callable[[Value], Value] | str, makes_reals: bool = True) -> Handler:
    apply = (lambda x: x.apply(function)) if isinstance(function, str) else function
    return lambda known, input: _of_reals(known, apply, input, makes_reals=makes_reals)


def _binary(operation: str, is_reversed: bool = False) -> Handler:
    def handler(
        known: Operands, input: Any, other: Any, *, alpha: Any = None, rounding_mode: Any = None
    ) -> StandIn:
        items = (other, input) if is_reversed else (input, other)
        if rounding_mode or (operation in ("minimum", "maximum") and not isinstance(other, Tensor)):
            raise Unsupported("with a rounding mode or an axis")
        (first, second), axes = known.values(items)
        if (
            operation == "multiply"
            and getattr(input, "dtype", None) is getattr(other, "dtype", None) is torch.bool
        ):
            return known.stand_in(first * second, axes, torch.bool)
        dtype = known.real_dtype(items, operation == "divide")
        if operation == "subtract" and torch.bool in [getattr(x, "dtype", None) for x in items]:
            raise Unsupported("of a mask")  # which PyTorch refuses
        second = second if alpha is None else second * known.number(alpha)
        return known.stand_in(known.builder.apply(operation, first, second), axes, dtype)

    return handler


def _power(known: Operands, input: Any, exponent: Any) -> StandIn:
    simple = None if isinstance(exponent, Tensor) else operations.SIMPLE_POWERS.get(exponent)
    if simple:
        return _of_reals(known, simple, input)
    return _of_reals(known, lambda x, y: x.apply("power", y), input, exponent)


def _slope_at_a_bound(bound: Any) -> float:
    clamped: Any = torch.zeros(1, requires_grad=True).clamp_min(bound)
    slopes = clamped.grad_fn(torch.ones_like(clamped))
    return (slopes[0] if isinstance(slopes, tuple) else slopes).item()


# PyTorch's versions differ in the slope of `clamp` at a bound that is a number, or a tensor.
_BY_SLOPE = {1: ("floor", "ceiling"), 0.5: ("maximum", "minimum"), 0: ("above", "below")}
_CLAMPS = in_no_mode(lambda: [_BY_SLOPE[_slope_at_a_bound(b)] for b in (0, torch.zeros(1))])


def _clamp(known: Operands, input: Any, min: Any = None, max: Any = None) -> StandIn:
    names = _CLAMPS[isinstance(min, Tensor) or isinstance(max, Tensor)]
    bounds = {
        name: bound for name, bound in zip(names, (min, max), strict=True) if bound is not None
    }

    def clamped(x: Value, *values: Value) -> Value:
        for name, bound in zip(bounds, values, strict=True):
            x = x.apply(name, bound)
        return x

    if not bounds:
        raise Unsupported
    return _of_reals(known, clamped, input, *bounds.values())


def _add_scaled(operation: str) -> Handler:
    def handler(known: Operands, input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
        def added(x: Value, a: Value, b: Value, scale: Value) -> Value:
            return x + (a * scale).apply(operation, b)

        return _of_reals(known, added, input, tensor1, tensor2, value)

    return handler


def _hardtanh(known: Operands, input: Any, min_val: Any = -1.0, max_val: Any = 1.0) -> StandIn:
    if min_val > max_val:
        raise Unsupported
    return _of_reals(
        known,
        lambda x, low, high: x.apply("above", low).apply("below", high),
        input,
        min_val,
        max_val,
    )


def _leaky_relu(known: Operands, input: Any, negative_slope: Any = 0.01) -> StandIn:
    return _of_reals(
        known, lambda x, slope: where(x.apply("at_most", 0), x * slope, x), input, negative_slope
    )


def _elu(known: Operands, input: Any, alpha: Any = 1.0) -> StandIn:
    def elu(x: Value, scale: Value) -> Value:
        # It goes through tanh(x / 2), as exp(x) - 1 would cancel near 0.
        half = (where(x.apply("at_most", 0), x, 0) * 0.5).apply("tanh")
        return where(x.apply("at_most", 0), scale * (half + half) / (1 - half), x)

    return _of_reals(known, elu, input, alpha)


def _softplus(known: Operands, input: Any, beta: Any = 1.0, threshold: Any = 20.0) -> StandIn:
    def softplus(x: Value, sharpness: Value, limit: Value) -> Value:
        scaled = x * sharpness
        return where(limit.apply("less", scaled), x, scaled.apply("softplus") / sharpness)

    return _of_reals(known, softplus, input, beta, threshold)


def _gelu(known: Operands, input: Any, approximate: str = "none") -> StandIn:
    forms = {"none": lambda x: x * x.apply("normal_cdf"), "tanh": operations.gelu_by_tanh}
    return _of_reals(known, forms[approximate], input)


def _dropout(known: Operands, input: Any, p: float = 0.5, training: bool = True) -> StandIn:
    if not 0 <= p <= 1 or (training and p):
        raise Unsupported("in training, which draws anew for each step")
    return input


def _comparison(compare: Callable[[Value, Value], Value]) -> Handler:
    def handler(known: Operands, input: Any, other: Any) -> StandIn:
        (first, second), axes = known.values((input, other))
        dtypes = {x.dtype for x in (input, other) if isinstance(x, Tensor)}
        is_narrow = dtypes & {torch.uint8, torch.int8, torch.int16}
        exact = range(128) if is_narrow else range(1 - _EXACT_WHOLE, _EXACT_WHOLE)
        is_exact = dtypes == {torch.bool} or (isinstance(other, int) and other in exact)
        if not is_exact and known.real_dtype((input, other)) != known.dtype:
            raise Unsupported("in float32 beside float64")
        return known.stand_in(compare(first, second), axes, torch.bool)

    return handler


def _logical(combine: Callable[..., Value]) -> Handler:
    def handler(known: Operands, *masks: Tensor) -> StandIn:
        if any([mask.dtype != torch.bool for mask in masks]):
            raise Unsupported("of anything but masks")
        values, axes = known.values(masks)
        return known.stand_in(combine(*values), axes, torch.bool)

    return handler


def _where(known: Operands, condition: Tensor, input: Any, other: Any) -> StandIn:
    if condition.dtype != torch.bool:
        raise Unsupported("by anything but a mask")
    values, axes = known.values((condition, input, other))
    are_masks = {getattr(x, "dtype", None) for x in (input, other)} == {torch.bool}
    dtype = torch.bool if are_masks else known.real_dtype((input, other))
    return known.stand_in(where(*values), axes, dtype)


def _masked_fill(known: Operands, input: Tensor, mask: Tensor, value: Any) -> StandIn:
    result = _where(known, mask, value, input)
    if (result.shape, result.dtype) != (input.shape, input.dtype):
        raise Unsupported
    return result


def cast(known: Operands, input: StandIn, dtype: torch.dtype) -> StandIn:
    if dtype == input.dtype:
        return input
    value = known.value(input, input.ndim)
    is_exact = dtype in WHOLE_DTYPES and input.dtype == torch.bool
    is_exact |= dtype == torch.float32 and input.dtype in WHOLE_DTYPES
    if dtype == torch.bool:
        value = 1 - value.apply("equal", 0)
    elif not (is_exact or dtype == known.dtype):
        raise Unsupported(f"to {dtype}")
    return known.stand_in(value, input.ndim, dtype)


def _to(
    known: Operands,
    input: Any,
    *targets: Any,
    dtype: Any = None,
    device: Any = "cpu",
    non_blocking: bool = False,
) -> Any:
    """Handles `to`, and also `type_as`, in which the input may be an ordinary tensor."""
    for target in targets:
        if isinstance(target, Tensor):
            dtype, device = target.dtype, target.device
        elif isinstance(target, torch.dtype):
            dtype = target
        else:
            device = target
    if torch.device(device).type != "cpu":
        raise Unsupported("another device")
    dtype = dtype or input.dtype
    return cast(known, input, dtype) if type(input) is StandIn else input.to(device, dtype)


def _unequal(a: Value, b: Value) -> Value:
    return 1 - a.apply("equal", b)


# By the names that `torch`, `Tensor` and `functional` have for them.
HANDLERS: dict[str, Handler] = {
    "add __add__ __radd__": _binary("add"),
    "sub subtract __sub__": _binary("subtract"),
    "rsub __rsub__": _binary("subtract", True),
    "mul multiply __mul__ __rmul__": _binary("multiply"),
    "div divide true_divide __truediv__": _binary("divide"),
    "__rtruediv__": _binary("divide", True),
    "minimum min": _binary("minimum"),
    "maximum max": _binary("maximum"),
    "neg negative __neg__": _unary(Value.__neg__, False),
    "abs absolute __abs__": _unary("abs", False),
    "square": _unary(operations.SIMPLE_POWERS[2], False),
    "reciprocal": _unary(operations.SIMPLE_POWERS[-1]),
    "rsqrt": _unary(operations.rsqrt),
    **{name: _unary(name) for name in ("sqrt", "exp", "log", "log1p", "sigmoid", "tanh")},
    "pow __pow__": _power,
    "__rpow__": lambda known, input, other: _power(known, other, input),
    "lerp": lambda known, input, end, weight: _of_reals(known, operations.lerp, input, end, weight),
    "addcmul": _add_scaled("multiply"),
    "addcdiv": _add_scaled("divide"),
    "logsigmoid": _unary(lambda x: -(-x).apply("softplus"), False),
    "relu": _unary(lambda x: x.apply("above", 0), False),
    "silu": _unary(lambda x: x * x.apply("sigmoid"), False),
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "hardtanh": _hardtanh,
    "relu6": lambda known, input: _hardtanh(known, input, 0, 6),
    "expit": _unary("sigmoid"),
    "softplus": _softplus,
    "gelu": _gelu,
    "dropout": _dropout,
    "clamp clip": _clamp,
    "clamp_min": lambda known, input, min: _clamp(known, input, min),
    "clamp_max": lambda known, input, max: _clamp(known, input, None, max),
    "lt less __lt__": _comparison(lambda a, b: a.apply("less", b)),
    "le less_equal __le__": _comparison(lambda a, b: a.apply("at_most", b)),
    "gt greater __gt__": _comparison(lambda a, b: b.apply("less", a)),
    "ge greater_equal __ge__": _comparison(lambda a, b: b.apply("at_most", a)),
    "eq __eq__": _comparison(lambda a, b: a.apply("equal", b)),
    "ne not_equal __ne__": _comparison(_unequal),
    "isnan": lambda known, input: _comparison(_unequal)(known, input, input),
    "logical_not bitwise_not __invert__": _logical(lambda a: 1 - a),
    "logical_and bitwise_and __and__": _logical(Value.__mul__),
    "logical_or bitwise_or __or__": _logical(lambda a, b: a.apply("maximum", b)),
    "logical_xor bitwise_xor __xor__": _logical(_unequal),
    "where": _where,
    "masked_fill": _masked_fill,
    "to type_as": _to,
    "type": cast,
    "int": lambda known, input: cast(known, input, torch.int32),
    "long": lambda known, input: cast(known, input, torch.int64),
    "float": lambda known, input: cast(known, input, torch.float32),
    "double": lambda known, input: cast(known, input, torch.float64),
    "bool": lambda known, input: cast(known, input, torch.bool),
    "cpu positive __pos__": lambda known, input: input,
    "contiguous": lambda known, input: known.view(input, input.value, input.ndim),  # or a copy
    "clone": lambda known, input: known.stand_in(input.value, input.ndim, input.dtype),
    "detach": lambda known, input: known.view(
        input, known.value(input, input.ndim).apply("detach"), input.ndim
    ),
}
