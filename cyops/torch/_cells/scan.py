"""The public `scan`: its checks, and its choice between the kernels and the plain loop."""

import gc
from collections.abc import Callable
from functools import lru_cache, partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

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
from .stand_ins import READABLE_DTYPES, Unsupported
from .trace import Trace, trace


def _function_of(step: Any) -> Any:
    """The function behind a module, a method or a partial."""
    while isinstance(step, partial):
        step = step.func
    if isinstance(step, torch.nn.Module):
        step = step.forward
    return step if hasattr(step, "__code__") else type(step).__call__


@lru_cache(maxsize=1024)
def _verdict(code: Any, program: Any) -> list[bool]:
    """It becomes true once two traces of that code have given that program and like constants."""
    return [False]


def _are_alike(first: Trace, second: Trace) -> bool:
    def is_same(a: Tensor, b: Tensor) -> bool:
        return a is b or (a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all()))

    is_same_program = first.program == second.program
    is_same_program &= str(first.known.numbers) == str(second.known.numbers)  # as NaN is not NaN
    return is_same_program and all(map(is_same, first.known.tensors, second.known.tensors))


def _checked_trace(step: Any, make_trace: Callable[[], Trace]) -> Trace:
    """A program that is new for this step is traced again, to catch counters and hidden state."""
    first = make_trace()
    verdict = _verdict(getattr(_function_of(step), "__code__", None), first.program)
    if not verdict[0]:
        second = make_trace()
        if not _are_alike(first, second):
            raise Unsupported("computes something else on each call; pass what changes in xs")
        made = second.known.made
        del second
        if any(item() is not None for item in made):
            gc.collect()  # as only a cycle of garbage may hold it
        if any(item() is not None for item in made):
            raise Unsupported("keeps one of its tensors; return it in y instead")
        verdict[0] = True
    return first


def _on_kernels(found: Trace, layout: Layout, reverse: bool, batch_first: bool, label: str) -> Any:
    known, count = found.known, len(found.program.carried)
    inputs = [x if x.dtype == known.dtype else x.to(known.dtype) for x in known.tensors]
    inputs = [
        x if x.shape == shape else x.reshape(shape)
        for x, shape in zip(inputs, known.shapes, strict=True)
    ]
    wanted = [n for n, x in enumerate(inputs) if x.requires_grad] if torch.is_grad_enabled() else ()
    steps = known.shapes[count][0]
    options = Options(
        found.program, known.numbers, layout, steps, reverse, batch_first, frozenset(wanted), label
    )
    results = []
    for number, (x, form) in enumerate(
        zip(SCAN.run(Call(inputs, NoIndices(), options)), found.forms, strict=True)
    ):
        x = x.transpose(0, 1) if batch_first and number >= count else x
        x = x.squeeze(-1) if form.axes == 1 else x
        results.append(x if form.dtype == known.dtype else x.to(form.dtype))
    state = rebuilt(found.state, map(results.__getitem__, found.state_order))
    return state, rebuilt(found.y, iter(results[count:]))


def _kernel_dtype(states: list[Tensor], inputs: list[Tensor]) -> torch.dtype:
    """Checks that the kernels can hold these. The inputs have their steps first."""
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
    if not quiet:
        try:
            dtype = _kernel_dtype([*states.values()], inputs)
            steps, batch = inputs[0].shape[:2]
            layout = padded_layout(steps, batch, copies(lengths), False, "lengths")
            found = _checked_trace(step, partial(trace, step, state, xs, states, inputs, dtype))
        except Unsupported as error:
            reason = f"its step {error}"
        else:
            return _on_kernels(found, layout, reverse, batch_first, label)
    start = perf_counter()
    results = _loop(step, state, xs, inputs[0], lengths, reverse, batch_first)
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
    """Runs `state, y = step(state, x)` for each x of `xs`."""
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
