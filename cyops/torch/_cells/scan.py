"""The public `scan`: its checks, and its choice between the kernels and the plain loop."""

from collections.abc import Callable
from functools import lru_cache, partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ..._cells.plan import constant_results
from ..._checks import flag, warn
from ..._lod import Layout, padded_layout
from ..._process.report import open_reports, record
from .._bridge.lengths import padded_lengths
from .._bridge.operator import Call
from .._bridge.private import outside_graphs
from .._bridge.tensors import copies, is_dense
from .._bridge.tracing import FOLLOWED, are_readable, is_compiling
from .loop import run_loop
from .nests import leaves, rebuilt
from .operator import SCAN, NoIndices, Options
from .randomness import RandomState
from .stand_ins import READABLE_DTYPES, Unsupported
from .trace import DrawsNumbers, Trace, trace


def _function_of(step: Any) -> Any:
    """The function behind a module, a method or a partial."""
    while isinstance(step, partial):
        step = step.func
    if isinstance(step, torch.nn.Module):
        step = step.forward
    return step if hasattr(step, "__code__") else type(step).__call__


@lru_cache(maxsize=1024)
def _verdict(code: Any, program: Any) -> list[bool]:
    """A flag for a step's code and its program, which is set once two traces have agreed."""
    return [False]


def _are_alike(first: Trace, second: Trace) -> bool:
    def is_same(a: Tensor, b: Tensor) -> bool:
        return a is b or (a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all()))

    is_same_program = first.program == second.program
    is_same_program &= str(first.known.numbers) == str(second.known.numbers)  # as NaN is not NaN
    return is_same_program and all(map(is_same, first.known.tensors, second.known.tensors))


def _checked_trace(step: Any, make_trace: Callable[[], Trace]) -> Trace:
    """Traces the step, twice if its program is new, so as to catch counters and hidden state."""
    first = make_trace()
    verdict = _verdict(getattr(_function_of(step), "__code__", None), first.program)
    if not verdict[0]:
        # A checkpoint counts the tensors that are saved, and will not repeat this trace.
        with saved_tensors_hooks(Tensor.detach, Tensor.detach):
            second = make_trace()
        if not _are_alike(first, second):
            raise Unsupported(
                "computes something else on each call, and tracing has made two calls too many; "
                "pass what changes in xs"
            )
        verdict[0] = True
    return first


def _kernel_inputs(found: Trace) -> list[Tensor]:
    """The program's arrays, in its dtype and with the shapes that it reads."""
    known, inputs = found.known, []
    for x, shape in zip(known.tensors, known.shapes, strict=True):
        x = x if x.dtype == known.dtype else x.to(known.dtype)
        inputs.append(x if x.shape == shape else x.reshape(shape))
    return inputs


def _on_kernels(found: Trace, layout: Layout, reverse: bool, batch_first: bool, label: str) -> Any:
    program, inputs, count = found.program, _kernel_inputs(found), len(found.program.carried)
    is_recording = torch.is_grad_enabled()
    needed = frozenset([n for n, x in enumerate(inputs) if is_recording and x.requires_grad])
    if needed:  # a program may put the last state into the first one's tensor
        inputs[:count] = [x.clone() for x in inputs[:count]]
    how = (layout, len(inputs[count]), reverse, batch_first, needed, label)
    results = [*SCAN.run(Call(inputs, NoIndices(), Options(program, found.known.numbers, *how)))]
    for number in constant_results(program, needed) if needed else ():
        results[number] = results[number].detach()
    for number, (x, form) in enumerate(zip(results, found.forms, strict=True)):
        x = x.transpose(0, 1) if batch_first and number >= count else x
        x = x.squeeze(-1) if form.axes == 1 else x
        results[number] = x if x.dtype == form.dtype else x.to(form.dtype)
    return rebuilt(found.nests, iter(results))


def _kernel_dtype(states: list[Tensor], inputs: list[Tensor]) -> torch.dtype:
    """The dtype to compute in, if the kernels can take these tensors. Inputs have steps first."""
    batch, dtypes = inputs[0].shape[1:2], {x.dtype for x in (*states, *inputs)}
    for shape in [*[x.shape for x in states], *[x.shape[1:] for x in inputs]]:
        if len(shape) not in (1, 2) or shape[:1] != batch or 0 in shape[1:]:
            got = f"{tuple(shape)}, not (batch,) or (batch, features)"
            raise Unsupported(f"takes a tensor of shape {got}")
    dtype = torch.float64 if torch.float64 in dtypes else torch.float32
    if any([x.dtype not in (dtype, torch.bool) for x in states]):
        raise Unsupported(f"has a state that is neither {dtype} nor a mask")
    return dtype


def _quiet_obstacle(tensors: list[Tensor], lengths: Any) -> str | None:
    """Why the call gets the loop without a warning, as no other step would do better."""
    if not are_readable((*tensors, lengths)):
        return FOLLOWED
    if torch.is_autocast_enabled("cpu") or not all([is_dense(x, READABLE_DTYPES) for x in tensors]):
        return "half precision or another device"
    return None if all([x.numel() for x in tensors]) else "no steps or no sequences"


def _loop(step: Any, state: Any, xs: Any, first: Tensor, lengths: Any, *how: bool) -> Any:
    if lengths is not None and first.ndim < 2:
        raise ValueError(f"lengths needs xs with a batch, got shape {tuple(first.shape)}")
    if lengths is not None:
        lengths = padded_lengths(lengths, first.new_empty(*first.shape[:2], 0), False, "lengths")
    return run_loop(step, state, xs, lengths, *how)


@outside_graphs
def _scan_eagerly(
    step: Any,
    state: Any,
    xs: Any,
    inputs: list[Tensor],
    lengths: Any,
    reverse: bool,
    batch_first: bool,
) -> Any:
    states = leaves("state", state)
    label = f"scan({getattr(_function_of(step), '__qualname__', 'step')})" if open_reports else ""
    reason = quiet = _quiet_obstacle([*states.values(), *inputs], lengths)
    draw = None
    if not quiet:
        try:
            dtype = _kernel_dtype([*states.values()], inputs)
            steps, batch = inputs[0].shape[:2]
            layout = padded_layout(steps, batch, copies(lengths), False, "lengths")
            found = _checked_trace(step, partial(trace, step, state, xs, states, inputs, dtype))
        except Unsupported as error:
            reason, draw = f"its step {error}", error if isinstance(error, DrawsNumbers) else None
        else:
            return _on_kernels(found, layout, reverse, batch_first, label)
    start = perf_counter()
    results = _loop(step, state, xs, inputs[0], lengths, reverse, batch_first)
    if draw and draw.before.is_like(RandomState()):  # the step has kept what the trace drew
        draw.after.restore()
    if open_reports:
        record(label, False, str(reason), start)
    if not quiet:  # only now, as the loop may have had a better error
        warn(f"cyops.torch.scan runs as a plain loop, as {reason}")
    return results


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    state: Any,
    xs: Any,
    *,
    lengths: Any = None,
    reverse: bool = False,
    batch_first: bool = False,
) -> tuple[Any, Any]:
    """Runs a cell over sequences, as a loop of `state, y = step(state, x)` would.

    The results and their gradients are those of that loop, apart from rounding. A step that the
    kernels cannot run gets the plain loop, and a warning that says why.

    Parameters
    ----------
    step : callable
        It takes the state and one step of `xs`, and returns the next state and an output, which may
        be None. It may use modules and tensors from outside, and those get their gradients. It is
        called on stand-ins, and not for each step, so it must not count, keep or change anything.
    state : Tensor, or tuples, lists and dicts of tensors
        The first state, of (batch,) or (batch, features). It may be None if there is none.
    xs : Tensor, or tuples, lists and dicts of tensors
        The inputs, of (steps, batch) or (steps, batch, features).
    lengths : Tensor or list of int, optional
        The number of steps of each sequence. A sequence's padding is never read.
    reverse : bool
        Whether each sequence runs from its last step to its first. `ys` keeps the order of `xs`.
    batch_first : bool
        Whether `xs` and `ys` start with (batch, steps).

    Returns
    -------
    state : like `state`
        Each sequence's state after its last step.
    ys : like the step's output
        The outputs of all steps, with zeros in the padding.

    Examples
    --------
    >>> import torch
    >>> import cyops.torch
    >>> def step(total, x):
    ...     total = 0.5 * total + x
    ...     return total, total
    >>> last, ys = cyops.torch.scan(step, torch.zeros(2), torch.ones(3, 2), lengths=[3, 1])
    >>> last.tolist(), ys.tolist()
    ([1.75, 1.0], [[1.0, 1.0], [1.5, 0.0], [1.75, 0.0]])
    """
    if not callable(step):
        raise TypeError(f"step must be a function of the state and x, got {type(step).__name__}")
    reverse, batch_first = flag("reverse", reverse), flag("batch_first", batch_first)
    inputs = [*leaves("xs", xs).values()]
    if not inputs or any([x.ndim <= batch_first for x in inputs]):
        got = [tuple(x.shape) for x in inputs] or "no tensor"
        raise ValueError(f"xs must hold tensors that have an axis for the steps, got {got}")
    inputs = [x.transpose(0, 1) for x in inputs] if batch_first else inputs
    if any([x.shape[0] != inputs[0].shape[0] for x in inputs]):
        counts = [x.shape[0] for x in inputs]
        raise ValueError(f"the tensors of xs must have the same number of steps, got {counts}")
    if is_compiling():
        return _loop(step, state, xs, inputs[0], lengths, reverse, batch_first)
    return _scan_eagerly(step, state, xs, inputs, lengths, reverse, batch_first)
