"""The linear and selective scans on tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .._checks import Array, check_shape, flag
from .._lod import LoDLike, check_sequences
from .._ops import scan
from ._bridge.lengths import (
    Lengths,
    count_to,
    padded,
    padded_lengths,
    sequence_count,
    sequence_of_rows,
    step_mask,
)
from ._bridge.operator import Call, Operator
from ._bridge.tensors import in_one_dtype, view
from ._bridge.tracing import leaf_function

# It takes a mask of the sequences that have this step, the state, and the step's inputs.
# It returns y and the next state.
_Step = Callable[..., tuple[Tensor, Tensor]]


def _loop(
    step: _Step, state: Tensor, inputs: Sequence[Tensor], lengths: Any, reverse: bool
) -> list[Tensor]:
    """Runs `step` over inputs of (batch, steps, ...), and returns y and the last state.

    In a sequence's padding, `step` gets zeros for the inputs and the state. Infinity there would
    meet a zero gradient, and give NaN.
    """
    mask = step_mask(lengths, inputs[0])
    columns = [part.unbind(1) for part in [mask, *[torch.where(mask, x, 0) for x in inputs]]]
    steps, outputs = list(zip(*columns, strict=True)), []
    for is_on, *values in steps[::-1] if reverse else steps:
        is_live = is_on if state.ndim == 2 else is_on.unsqueeze(2)
        y, advanced = step(is_live, torch.where(is_live, state, 0), *values)
        state = torch.where(is_live, advanced, state)
        outputs.append(torch.where(is_on, y, 0))
    if not outputs:
        return [inputs[0].clone(), state.clone()]
    return [torch.stack(outputs[::-1] if reverse else outputs, 1), state]


def _standard_scan(
    step: _Step, state: Tensor, inputs: Sequence[Tensor], call: Call, reverse: bool
) -> list[Tensor]:
    """y, which is shaped like the first of the inputs, and the last state."""
    lod, batch_first = call.indices.lod, call.options.batch_first
    if inputs[0].ndim == 3:
        lengths = padded_lengths(lod, inputs[0], batch_first)
        inputs = inputs if batch_first else [x.transpose(0, 1) for x in inputs]
        y, state = _loop(step, state, inputs, lengths, reverse)
        return [y if batch_first else y.transpose(0, 1).contiguous(), state]
    if lod is None:
        y, state = _loop(step, state, [x.unsqueeze(0) for x in inputs], None, reverse)
        return [y[0], state]
    parts, rows = [padded(x, lod) for x in inputs], inputs[0].shape[0]
    lengths = parts[0][1]
    y, state = _loop(step, state, [x for x, _ in parts], lengths, reverse)
    ends = lengths.cumsum(0)
    sequences = sequence_of_rows(ends, rows)
    return [y[sequences, count_to(rows) - (ends - lengths)[sequences]], state]


class _LinearOptions(NamedTuple):
    names: str  # the inputs' names. The first is shaped like y, and the last is the state
    batch_first: bool
    reverse: bool


class _SelectiveOptions(NamedTuple):
    names: str  # as in `_LinearOptions`, without the optional inputs that were not given
    batch_first: bool
    delta_softplus: bool


def _named(call: Call) -> dict[str, Tensor]:
    return dict(zip(call.options.names.split(), call.inputs, strict=True))


def _keywords(call: Call) -> dict[str, Any]:
    """The arguments of the scan on arrays."""
    keywords = {name: view(x) for name, x in _named(call).items()}
    keywords |= call.options._asdict() | call.indices._asdict()
    del keywords["names"]
    return keywords


class _Scan(Operator):
    """The base of both scans. They need no tape, as the backward pass runs the recurrence again."""

    def forward(self, call: Call, training: bool) -> list[Array]:
        y, state = getattr(scan, self.name)(**_keywords(call))
        return [y, state, np.empty(0, y.dtype)] if training else [y, state]

    def backward(
        self, call: Call, tape: Tensor, upstream: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Any]:
        grad_y, grad_state = [None if part is None else view(part) for part in upstream]
        grad_y = view(torch.zeros_like(call.inputs[0])) if grad_y is None else grad_y
        backward = getattr(scan, f"{self.name}_grad")
        gradients = backward(grad_y, **_keywords(call), grad_state=grad_state)
        return [getattr(gradients, name) for name in _named(call)]

    def shapes(self, call: Call) -> list[Sequence[Any]]:
        like_y, *_, state = call.inputs
        return [like_y.shape, state.shape, [0]]


class _LinearScan(_Scan):
    def standard(self, call: Call) -> Sequence[Tensor]:
        def step(_: Tensor, h: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
            h = a * h + b
            return h, h

        a, b, state = call.inputs
        return _standard_scan(step, state, [a, b], call, call.options.reverse)


class _SelectiveScan(_Scan):
    def standard(self, call: Call) -> Sequence[Tensor]:
        given = _named(call)
        A, D, bias = given["A"], given.get("D"), given.get("delta_bias")

        def step(
            is_on: Tensor, h: Tensor, u: Tensor, delta: Tensor, B: Tensor, C: Tensor, z: Any = None
        ) -> tuple[Tensor, Tensor]:
            d = delta if bias is None else delta + bias
            if call.options.delta_softplus:
                d = functional.softplus(d, threshold=40)  # 20 is too low for float64
            decay = (d.unsqueeze(2) * torch.where(is_on, A, 0)).exp()
            h = decay * h + (d * u).unsqueeze(2) * B.unsqueeze(1)
            y = (h * C.unsqueeze(1)).sum(2)
            y = y if D is None else y + D * u
            return y if z is None else y * functional.silu(z), h

        inputs = [given[name] for name in ("u", "delta", "B", "C", "z") if name in given]
        return _standard_scan(step, given["state"], inputs, call, False)


_LINEAR = _LinearScan("linear_scan", Lengths, _LinearOptions)
_SELECTIVE = _SelectiveScan("selective_scan", Lengths, _SelectiveOptions)


def _given(required: dict[str, Any], optional: dict[str, Any]) -> dict[str, Tensor]:
    given = {name: value for name, value in optional.items() if value is not None}
    tensors = {**required, **given}  # PyTorch 2.7 cannot compile `|` on dicts
    return dict(zip(tensors, in_one_dtype(tensors), strict=True))


def _with_state(tensors: dict[str, Tensor], shapes: scan.Shapes) -> dict[str, Tensor]:
    """Checks their shapes, and adds zeros for a missing state."""
    for name, x in tensors.items():
        check_shape(name, x, *shapes[name])
    if "state" in tensors:
        return tensors
    return {**tensors, "state": next(iter(tensors.values())).new_zeros(shapes["state"][0])}


def _run(operator: _Scan, tensors: dict[str, Tensor], lod: Any, options: Any) -> Any:
    y, state = operator(Call([x.contiguous() for x in tensors.values()], Lengths(lod), options))
    return y, state


@leaf_function
def linear_scan(
    a: Tensor,
    b: Tensor,
    lod: LoDLike = None,
    state: Tensor | None = None,
    *,
    reverse: bool = False,
    batch_first: bool = False,
) -> tuple[Tensor, Tensor]:
    """Runs the recurrence `h = a[t] * h + b[t]`, differentiably in `a`, `b` and `state`.

    This is `cyops.linear_scan` on tensors.

    Parameters
    ----------
    a, b : Tensor
        Ragged batches of (rows, channels), or padded ones of (steps, batch, channels).
    lod : sequence of int, Tensor or LoD, optional
        The length of each sequence. By default a ragged batch is one sequence, and a padded batch
        has no padding.
    state : Tensor, optional
        The initial `h`, (batch, channels). It is zeros by default.
    reverse : bool, default False
        Whether to run each sequence from its last step to its first.
    batch_first : bool, default False
        Whether a padded batch is (batch, steps, channels).

    Returns
    -------
    y : Tensor
        `h` after each step, in the shape of `b`.
    state : Tensor
        The last `h`, (batch, channels). Pass it to the next call to go on with the sequences.

    Notes
    -----
    Half precision is computed and returned as float32. Other devices and tracers get a loop of
    standard operators, so an exported graph has a fixed number of steps.

    Examples
    --------
    >>> import torch
    >>> import cyops.torch
    >>> y, state = cyops.torch.linear_scan(torch.full((3, 1), 0.5), torch.ones(3, 1))
    >>> y.ravel().tolist()
    [1.0, 1.5, 1.75]
    """
    tensors = _given({"a": a, "b": b}, {"state": state})
    check_sequences("b", tuple(b.shape))
    batch_first = flag("batch_first", batch_first)
    batch = sequence_count("b", b, lod, batch_first)
    tensors = _with_state(tensors, scan.linear_shapes(tuple(b.shape), batch))
    options = _LinearOptions(" ".join(tensors), batch_first, flag("reverse", reverse))
    return _run(_LINEAR, tensors, lod, options)


@leaf_function
def selective_scan(
    u: Tensor,
    lod: LoDLike,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    state: Tensor | None = None,
    batch_first: bool = False,
) -> tuple[Tensor, Tensor]:
    """Runs the recurrence at the heart of Mamba, differentiably in all its float tensors.

    This is `cyops.selective_scan` on tensors, which gives the formula. The shapes below are those
    of a ragged batch. A padded batch has (steps, batch) in place of the rows.

    Parameters
    ----------
    u : Tensor
        The input, (rows, channels).
    lod : sequence of int, Tensor, LoD or None
        The length of each sequence. None means that a ragged batch is one sequence, or that a
        padded batch has no padding.
    delta : Tensor
        The step sizes, (rows, channels).
    A : Tensor
        The real rates of decay, (channels, N), where each channel has N states.
    B, C : Tensor
        The weights with which each step writes to the states and reads from them, (rows, N).
    D : Tensor, optional
        (channels,). It adds `D * u` to the output.
    z : Tensor, optional
        A gate, (rows, channels). The output is multiplied by `silu(z)`.
    delta_bias : Tensor, optional
        (channels,). It is added to `delta`.
    delta_softplus : bool, default False
        Whether the step sizes pass through softplus, after the bias.
    state : Tensor, optional
        The initial state, (batch, channels, N). It is zeros by default.
    batch_first : bool, default False
        Whether a padded batch has (batch, steps) in place of the rows.

    Returns
    -------
    y : Tensor
        The output, in the shape of `u`.
    state : Tensor
        The last state, (batch, channels, N). Pass it to the next call to go on with the sequences.

    Notes
    -----
    Half precision, other devices and tracers are treated as in `linear_scan`.

    Examples
    --------
    >>> import torch
    >>> import cyops.torch
    >>> u, delta, A = torch.randn(7, 4), torch.rand(7, 4), -torch.rand(4, 16)
    >>> B, C = torch.randn(2, 7, 16)
    >>> y, state = cyops.torch.selective_scan(u, [5, 2], delta, A, B, C)
    >>> y.shape, state.shape
    (torch.Size([7, 4]), torch.Size([2, 4, 16]))
    """
    optional = {"D": D, "z": z, "delta_bias": delta_bias, "state": state}
    tensors = _given({"u": u, "delta": delta, "A": A, "B": B, "C": C}, optional)
    check_sequences("u", tuple(u.shape))
    batch_first, softplus = flag("batch_first", batch_first), flag("delta_softplus", delta_softplus)
    batch = sequence_count("u", u, lod, batch_first)
    tensors = _with_state(tensors, scan.selective_shapes(tuple(u.shape), tuple(A.shape), batch))
    options = _SelectiveOptions(" ".join(tensors), batch_first, softplus)
    return _run(_SELECTIVE, tensors, lod, options)


def _in_groups(name: str, x: Tensor, u: Tensor, orders: int) -> Tensor:
    """Checks mamba_ssm's B or C, and returns it as (groups, batch, steps, N)."""
    batch, channels, steps = u.shape
    if x.shape == (channels, orders):
        return x[:, None, None].expand(-1, batch, steps, -1)
    grouped = x.unsqueeze(1) if x.ndim == 3 else x
    fits = grouped.ndim == 4 and (grouped.shape[0], *grouped.shape[2:]) == (batch, orders, steps)
    if not fits or grouped.shape[1] == 0 or channels % grouped.shape[1]:
        raise ValueError(
            f"{name} must be (batch, N, steps), (channels, N), or (batch, groups, N, steps) with "
            f"groups that divide the channels, got {tuple(x.shape)} for u of {tuple(u.shape)} "
            f"and N = {orders}"
        )
    return grouped.permute(1, 0, 3, 2)


@leaf_function
def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """Replaces mamba_ssm's function of this name, which needs CUDA.

    It is `selective_scan` with mamba_ssm's arguments, in which the steps are the last axis.

    Parameters
    ----------
    u, delta : Tensor
        The input and the step sizes, (batch, channels, steps).
    A : Tensor
        The real rates of decay, (channels, N).
    B, C : Tensor
        Each is (batch, N, steps), (batch, groups, N, steps) or, if it is the same at every step,
        (channels, N). The number of groups must divide the channels.
    D, delta_bias : Tensor, optional
        (channels,), as in `selective_scan`.
    z : Tensor, optional
        The gate, (batch, channels, steps).
    delta_softplus : bool, default False
        As in `selective_scan`.
    return_last_state : bool, default False
        Whether to return the last state too.

    Returns
    -------
    y : Tensor
        The output, with the shape and dtype of `u`.
    state : Tensor
        The last state, (batch, channels, N). It is returned only with `return_last_state`.

    Notes
    -----
    Each group of `B` and `C` costs one call of `selective_scan`. In the form (channels, N) each
    channel is a group, so that form is slow.

    Examples
    --------
    >>> import torch
    >>> from cyops.torch import selective_scan_fn
    >>> u, delta, A = torch.randn(2, 4, 9), torch.rand(2, 4, 9), -torch.rand(4, 16)
    >>> selective_scan_fn(u, delta, A, torch.randn(2, 16, 9), torch.randn(2, 16, 9)).shape
    torch.Size([2, 4, 9])
    """
    optional = {"D": D, "z": z, "delta_bias": delta_bias}
    tensors = _given({"u": u, "delta": delta, "A": A, "B": B, "C": C}, optional)
    if u.ndim != 3:
        raise ValueError(f"u must have shape (batch, channels, steps), got {tuple(u.shape)}")
    shapes = scan.selective_shapes((u.shape[1],), tuple(A.shape), u.shape[0])
    B, C = [_in_groups(name, tensors.pop(name), u, A.shape[1]) for name in ("B", "C")]
    shapes["u"] = shapes["delta"] = shapes["z"] = tuple(u.shape), "u.shape"
    for name, x in tensors.items():
        check_shape(name, x, *shapes[name])

    groups = math.lcm(int(B.shape[0]), int(C.shape[0]))
    parts: dict[str, Any] = {  # by group
        name: x.transpose(1, 2).chunk(groups, 2) if x.ndim == 3 else x.chunk(groups)
        for name, x in tensors.items()
    }
    for name, x in (("B", B), ("C", C)):
        parts[name] = tuple([part for part in x.unbind(0) for _ in range(groups // x.shape[0])])
    options: dict[str, Any] = {"lod": None, "delta_softplus": delta_softplus, "batch_first": True}
    results = [
        selective_scan(**{name: part[group] for name, part in parts.items()}, **options)
        for group in range(groups)
    ]
    y = torch.cat([y.transpose(1, 2) for y, _ in results], 1).to(u.dtype).contiguous()
    return (y, torch.cat([state for _, state in results], 1)) if return_last_state else y
