"""Calling a step on stand-ins, to learn its program or why it has none.

Whatever depends on neither the state nor x is left to PyTorch, and becomes a constant.
"""

import gc
import inspect
from collections.abc import Callable
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..._cells.program import Program, Value
from .._bridge.private import is_in_custom_function
from . import elementwise, features
from .nests import Path, leaves, rebuilt, step_results
from .randomness import RandomState
from .stand_ins import Operands, StandIn, Unsupported

_NAMED = {
    name: handler
    for names, handler in (elementwise.HANDLERS | features.HANDLERS).items()
    for name in names.split()
}


def _functions(name: str) -> list[Any]:
    found = [getattr(owner, name, None) for owner in (torch, Tensor, functional, torch.special)]
    return [function for function in found if callable(function)]


def _in_place_name(name: str) -> str:
    return f"__i{name[2:]}" if name.startswith("__") else f"{name}_"


_HANDLERS = {function: _NAMED[name] for name in _NAMED for function in _functions(name)}
_HANDLERS[Tensor.where] = lambda known, input, condition, other: _NAMED["where"](
    known, condition, input, other
)
_IN_PLACE = {f: _NAMED[name] for name in _NAMED for f in _functions(_in_place_name(name))}
for _name in ("detach_", "squeeze_", "unsqueeze_"):  # which change more than the numbers
    for _function in _functions(_name):
        del _IN_PLACE[_function]
del _HANDLERS[torch.dropout], _IN_PLACE[torch.dropout_]  # whose last parameter has another name

_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "is_cpu", "is_cuda", "is_nested")
_QUESTIONS = {
    *[getattr(Tensor, name).__get__ for name in _PROPERTIES],
    *[f for name in ("size", "dim", "numel", "is_floating_point") for f in _functions(name)],
    Tensor.__len__,
}
_CONVERSIONS = ("__bool__", "__float__", "__int__", "__index__", "item", "tolist", "numpy")
_BRANCHES = (*_CONVERSIONS, "any", "all")
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_EFFECTS = ("__setitem__", "__set__", "backward", "grad", "register_hook", "retain_grad")


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", repr(function))
    return function.__self__.__name__ if name == "__get__" else name


def _has_effects(function: Any, keywords: dict[str, Any]) -> bool:
    """Whether a call does more than give a result, so that making it once is not enough."""
    name = getattr(function, "__name__", "").partition(".")[0]
    if name.startswith("__"):
        is_in_place = name.startswith("__i") and hasattr(Tensor, f"__{name[3:]}")
    else:
        is_in_place = name.endswith("_")
    has_options = any([keywords.get(option) is not None for option in ("out", "generator")])
    return is_in_place or name in _EFFECTS or has_options or bool(keywords.get("inplace"))


def _has_stand_ins(items: Any) -> bool:
    for item in items:
        if type(item) is StandIn or (isinstance(item, (tuple, list)) and _has_stand_ins(item)):
            return True
    return False


def _users_line() -> str:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "cyops"):
        frame = frame.f_back
    return "" if frame is None else f" ({frame.f_code.co_filename}, line {frame.f_lineno})"


class _Tracer(TorchFunctionMode):
    def __init__(self, known: Operands) -> None:
        self.known, self.records_gradients = known, torch.is_grad_enabled()
        self.refusal: str | None = None  # the first, which holds even if the step catches it

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        keywords = kwargs or {}
        if self.records_gradients and is_in_custom_function():
            problem = "a custom autograd function"
        elif function in _QUESTIONS:
            return function(*args, **keywords)
        elif _has_stand_ins(args) or (keywords and _has_stand_ins(keywords.values())):
            try:
                return self._traced(function, args, keywords)
            except Unsupported as error:
                problem = f"{_name_of(function)} {error}".strip()
            except Exception:  # the plain loop will take these arguments, or word the error
                problem = f"{_name_of(function)} with these arguments"
        elif _has_effects(function, keywords):
            problem = f"{_name_of(function)}, which changes more than its result"
        else:
            return function(*args, **keywords)
        self.refusal = self.refusal or f"uses {problem}{_users_line()}"
        raise Unsupported(self.refusal)

    def _traced(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        if torch.is_grad_enabled() != self.records_gradients:
            raise Unsupported("within no_grad or enable_grad")
        handler, is_in_place = _HANDLERS.get(function), False
        if keywords:
            keywords = {_NUMPY_NAMES.get(name, name): item for name, item in keywords.items()}
            is_in_place = keywords.pop("inplace", False)
        if handler is None:
            handler, is_in_place = _IN_PLACE.get(function), True
        if handler is None:
            is_branch = _name_of(function) in _BRANCHES
            raise Unsupported("to read or branch on values" if is_branch else "")
        result = handler(self.known, *arguments, **keywords)
        if not is_in_place or result is arguments[0]:
            return result
        target = arguments[0]
        is_own = type(target) is StandIn and target.is_alone
        if not is_own or (target.shape, target.dtype) != (result.shape, result.dtype):
            raise Unsupported("in place, on a tensor that is not the step's own")
        target.value = result.value
        return target


class DrawsNumbers(Unsupported):
    def __init__(self, message: str, before: RandomState, after: RandomState) -> None:
        super().__init__(message)
        self.before, self.after = before, after  # the trace


class Form(NamedTuple):
    """How one of a program's results becomes a tensor."""

    axes: int
    dtype: torch.dtype


class Trace(NamedTuple):
    program: Program
    known: Operands
    nests: tuple[Any, Any]  # the forms of the state and the y that the step returned
    forms: list[Form]  # of the states and then the outputs


def _result(known: Operands, tensor: Tensor) -> Value:
    """The value of a tensor that the step returned. One that is no stand-in is a constant."""
    if tensor.ndim not in (1, 2) or len(tensor) != known.batch:
        raise Unsupported(f"returns a tensor of shape {tuple(tensor.shape)}")
    try:
        if tensor.dtype not in (torch.bool, torch.float32, known.dtype):  # which reals might round
            raise Unsupported(f"of {tensor.dtype}")
        return known.value(tensor, tensor.ndim)
    except Unsupported as error:
        raise Unsupported(f"returns a copy {error}") from None


def _call(step: Callable[..., Any], state: Any, x: Any, known: Operands) -> Any:
    """Calls the step under the tracer, and resets the random generators if it drew from them."""
    tracer, before = _Tracer(known), RandomState()
    try:
        with tracer:
            results = step(state, x)
    except Exception as error:
        tracer.refusal = tracer.refusal or f"raises an error on stand-ins: {error}"
    after = RandomState()
    if not before.is_like(after):
        before.restore()
        raise DrawsNumbers(tracer.refusal or "draws random numbers", before, after)
    if tracer.refusal:
        raise Unsupported(tracer.refusal)
    return results


def _trace(
    step: Callable[..., Any],
    state: Any,
    xs: Any,
    states: dict[Path, Tensor],
    inputs: list[Tensor],
    dtype: torch.dtype,
) -> Trace:
    """Calls the step on stand-ins, and collects its program.

    `states` and `inputs` are the checked tensors of `state` and `xs`, with the steps first.
    """
    steps, batch = inputs[0].shape[:2]
    known, given = Operands(batch, dtype), []
    for kind, tensors, lead in [
        ("state", states.values(), (batch,)),
        ("input", inputs, (steps, batch)),
    ]:
        for tensor in tensors:
            axes = tensor.ndim - len(lead) + 1
            width = tensor.shape[-1] if axes == 2 else 1
            value = known.builder.add(kind, width, (), known.add_tensor(tensor, (*lead, width)))
            given.append(known.stand_in(value, axes, tensor.dtype, False))
    remaining = iter(given)
    new_state, y = step_results(
        _call(step, rebuilt(state, remaining), rebuilt(xs, remaining), known)
    )
    following, outputs = leaves("the state that step returns", new_state), leaves("y", y)
    if [*following] != [*states] or any(
        [(following[p].shape, following[p].dtype) != (x.shape, x.dtype) for p, x in states.items()]
    ):
        raise Unsupported(
            "returns a state of another form, order, shape or dtype than it was given"
        )
    carried = [(x.value, _result(known, following[p])) for x, p in zip(given, states, strict=False)]
    program = known.builder.program(carried, [_result(known, x) for x in outputs.values()])
    forms = [Form(x.ndim, x.dtype) for x in (*states.values(), *outputs.values())]
    return Trace(program, known, rebuilt((new_state, y), repeat(inputs[0])), forms)


def trace(*arguments: Any) -> Trace:
    """Runs `_trace`, and then checks that the step has kept no stand-in."""
    found = _trace(*arguments)
    if any([item() is not None for item in found.known.made]):
        gc.collect(1)  # as only a new cycle of garbage may hold it
        if any([item() is not None for item in found.known.made]):
            raise Unsupported("keeps one of its tensors; return it in y instead")
    return found
