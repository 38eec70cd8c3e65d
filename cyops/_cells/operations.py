"""The operations on each element, and the usual functions in terms of them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .program import Operand, Value


class Operation(NamedTuple):
    kernel: str
    # From the result's gradient, the result and the operands: a gradient or None for each operand.
    derivative: Callable[..., tuple[Any, ...]] | None = None


def where(condition: Value, yes: Operand, no: Operand) -> Value:
    return condition.apply("where", yes, no)


def _split(to_first: Value, g: Value) -> tuple[Value, Value]:
    return where(to_first, g, 0), where(to_first, 0, g)


def _halved_at_ties(g: Value, a: Value, b: Value) -> tuple[Value, Value]:
    """The gradients of the larger of a and b."""
    g = where(a.apply("equal", b), g * 0.5, g)
    return where(a.apply("less", b), 0, g), where(b.apply("less", a), 0, g)


def _power_gradients(g: Value, y: Value, base: Value, power: Value) -> tuple[Value, Value]:
    of_base = where(power.apply("equal", 0), 0, g * power * base.apply("power", power - 1))
    is_flat = base.apply("equal", 0) * power.builder.apply("at_most", 0, power)
    return of_base, g * where(is_flat, 0, y * base.apply("log"))


def _sign(x: Value) -> Value:
    return x.builder.apply("less", 0, x) - x.apply("less", 0)


def _normal_density(x: Value) -> Value:
    return (x * x * -0.5).apply("exp") * (1 / math.sqrt(2 * math.pi))


# At ties and kinks, each derivative is PyTorch's.
OPERATIONS = {
    "detach": Operation("copy"),
    "add": Operation("add", lambda g, y, a, b: (g, g)),
    "subtract": Operation("subtract", lambda g, y, a, b: (g, -g)),
    "multiply": Operation("multiply", lambda g, y, a, b: (g * b, g * a)),
    "divide": Operation("divide", lambda g, y, a, b: (g / b, -(g * (y / b)))),
    "multiply_add": Operation("multiply_add", lambda g, y, a, b, c: (g * b, g * a, g)),
    "maximum": Operation("maximum", lambda g, y, a, b: _halved_at_ties(g, a, b)),
    "minimum": Operation("minimum", lambda g, y, a, b: _halved_at_ties(g, b, a)),
    # A bound that leaves the gradient at a tie to the first operand.
    "floor": Operation("maximum", lambda g, y, a, b: _split(b.apply("at_most", a), g)),
    "ceiling": Operation("minimum", lambda g, y, a, b: _split(a.apply("at_most", b), g)),
    # A bound that is a number, and takes the gradient at a tie away, as in relu.
    "above": Operation("maximum", lambda g, y, a, b: (where(y.apply("at_most", b), 0, g), None)),
    "below": Operation("minimum", lambda g, y, a, b: (where(b.apply("at_most", y), 0, g), None)),
    "less": Operation("less"),
    "at_most": Operation("at_most"),
    "equal": Operation("equal"),
    "where": Operation("where", lambda g, y, condition, a, b: (None, *_split(condition, g))),
    "abs": Operation("abs", lambda g, y, a: (g * _sign(a),)),
    "sqrt": Operation("sqrt", lambda g, y, a: (g / (y + y),)),
    "exp": Operation("exp", lambda g, y, a: (g * y,)),
    "log": Operation("log", lambda g, y, a: (g / a,)),
    "log1p": Operation("log1p", lambda g, y, a: (g / (a + 1),)),
    "power": Operation("power", _power_gradients),
    "sigmoid": Operation("sigmoid", lambda g, y, a: (g.apply("sigmoid_grad", y),)),
    "tanh": Operation("tanh", lambda g, y, a: (g.apply("tanh_grad", y),)),
    "softplus": Operation("softplus", lambda g, y, a: (g * a.apply("sigmoid"),)),
    "normal_cdf": Operation("normal_cdf", lambda g, y, a: (g * _normal_density(a),)),
    # Only a derivative has these.
    "sigmoid_grad": Operation("sigmoid_grad"),
    "tanh_grad": Operation("tanh_grad"),
}


def mean(x: Value) -> Value:
    return x.fold("sum") / x.width


def rsqrt(x: Value) -> Value:
    return 1 / x.apply("sqrt")


# Powers that are quicker and more exact than by the logarithm.
SIMPLE_POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.apply("sqrt"),
    -0.5: rsqrt,
    -1: lambda x: 1 / x,
}


def lerp(start: Value, end: Value, weight: Value) -> Value:
    """Interpolates from the nearer end, so that weights of 0 and 1 give the ends exactly."""
    is_near = weight.apply("abs").apply("less", 0.5)
    nearer, rest = where(is_near, start, end), where(is_near, weight, weight - 1)
    return rest.apply("multiply_add", end - start, nearer)


def gelu_by_tanh(x: Value) -> Value:
    inner = (x * x * 0.044715 + 1) * x * math.sqrt(2 / math.pi)
    return x * (inner + inner).apply("sigmoid")


def less_largest(x: Value) -> Value:
    return x - x.fold("largest").apply("detach")


def softmax(x: Value) -> Value:
    powers = less_largest(x).apply("exp")
    return powers / powers.fold("sum")


def log_softmax(x: Value) -> Value:
    x = less_largest(x)
    return x - x.apply("exp").fold("sum").apply("log")


def normalised(x: Value, epsilon: Operand) -> Value:
    """Shifts and scales each row to a mean of 0 and a variance of 1."""
    centred = x - mean(x)
    return centred * rsqrt(mean(centred * centred) + epsilon)
