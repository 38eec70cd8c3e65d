"""The linear and selective scans on tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._checks import Array, flag
from .._lod import LoD, LoDLike, layout_of, ragged_lod
from .._ops import scan
from . import _scan_standard
from ._bridge.operator import Call, Operator
from ._bridge.tensors import DTYPES, as_tensor, copies, is_dense, view
from ._bridge.tracing import needs_standard_operators, refuse_scripting, run_standard
from ._ops import fx_node


class _Options(NamedTuple):
    names: str  # of the inputs, as some are optional. The first is shaped like y; the state is last
    batch_first: bool
    switch: bool  # the operator's own flag


class _Scan(Operator):
    """With the index lod. There is no tape, as the backward pass runs the recurrence again."""

    def __init__(self, name: str, switch: str) -> None:
        super().__init__(name, _Options)
        self._switch = switch
        self._forward, self._backward = getattr(scan, name), getattr(scan, f"{name}_grad")
        self._standard: Callable[..., list[Tensor]] = getattr(_scan_standard, name)

    def _keywords(self, call: Call) -> dict[str, Any]:
        names, batch_first, switch = call.options
        arrays = dict(zip(names.split(), map(view, call.inputs), strict=True))
        return arrays | {"lod": call.indices[0], "batch_first": batch_first, self._switch: switch}

    def forward(self, call: Call, training: bool) -> list[Array]:
        y, state = self._forward(**self._keywords(call))
        return [y, state, np.empty(0, y.dtype)] if training else [y, state]

    def backward(
        self, call: Call, tape: Tensor, upstream: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Any]:
        grad_y = view(torch.zeros_like(call.inputs[0]) if upstream[0] is None else upstream[0])
        grad_state = None if upstream[1] is None else view(upstream[1])
        gradients = self._backward(grad_y, **self._keywords(call), grad_state=grad_state)
        return [getattr(gradients, name) for name in call.options.names.split()]

    def fake(self, call: Call, training: bool) -> list[Tensor]:
        x, state = call.inputs[0], call.inputs[-1]
        results = [x.new_empty(x.shape), x.new_empty(state.shape)]
        return [*results, x.new_empty(0)] if training else results

    def standard(self, call: Call) -> Sequence[Tensor]:
        names, *flags = call.options
        arrays = dict(zip(names.split(), call.inputs, strict=True))
        return self._standard(arrays, call.indices[0], *flags)

    def dispatch(
        self, tensors: dict[str, Tensor], lod: Any, batch_first: bool, switch: Any
    ) -> tuple[Tensor, Tensor]:
        """Of tensors whose shapes are checked."""
        is_double = any([x.dtype == torch.float64 for x in tensors.values()])
        inputs = [x.to(torch.float64 if is_double else torch.float32) for x in tensors.values()]
        options = _Options(" ".join(tensors), batch_first, flag(self._switch, switch))
        if not needs_standard_operators([*inputs, lod]):
            if all([is_dense(x, DTYPES) for x in inputs]):
                y, state = self.run(Call([x.contiguous() for x in inputs], [lod], options))
                return y, state
            if not torch.compiler.is_dynamo_compiling():  # for its clear errors
                layout_of(tuple(inputs[0].shape), copies(lod), batch_first)
        y, state = run_standard(self.name, self.standard, Call(inputs, [lod], options))
        return y, state


_LINEAR = _Scan("linear_scan", "reverse")
_SELECTIVE = _Scan("selective_scan", "delta_softplus")


def _given(required: dict[str, Any], optional: dict[str, Any]) -> dict[str, Tensor]:
    given = {name: value for name, value in optional.items() if value is not None}
    tensors = {**required, **given}  # PyTorch 2.7 cannot compile `|` on dicts
    for name, value in tensors.items():
        if not isinstance(value, Tensor) or not value.is_floating_point():
            got = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(f"{name} must be a tensor of real floating-point numbers, got {got}")
    return tensors


def _batch_size(name: str, x: Tensor, lod: Any, batch_first: bool) -> int:
    if x.ndim not in (2, 3):
        raise ValueError(
            f"{name} must be ragged, (rows, channels), or padded, (steps, batch, channels), "
            f"got shape {tuple(x.shape)}"
        )
    if x.ndim == 3:
        return x.shape[0 if batch_first else 1]
    if lod is None:
        return 1
    is_flat = isinstance(lod, (list, tuple)) and all([type(length) is int for length in lod])
    if is_flat or isinstance(lod, LoD):
        return len(lod)
    if torch.compiler.is_dynamo_compiling() or needs_standard_operators([lod]):
        return as_tensor(lod).numel()
    return len(ragged_lod(copies(lod), x.shape[0], data=name))


def _with_state(tensors: dict[str, Tensor], shapes: dict[str, Any]) -> dict[str, Tensor]:
    """Checks each against its shape and what that means, and adds zeros for a missing state."""
    for name, x in tensors.items():
        shape, meaning = shapes[name]
        if tuple(x.shape) != shape:
            raise ValueError(f"{name} must have shape {meaning} = {shape}, got {tuple(x.shape)}")
    if "state" in tensors:
        return tensors
    return {**tensors, "state": next(iter(tensors.values())).new_zeros(shapes["state"][0])}


def linear_scan(
    a: Tensor,
    b: Tensor,
    lod: LoDLike = None,
    state: Tensor | None = None,
    *,
    reverse: bool = False,
    batch_first: bool = False,
) -> tuple[Tensor, Tensor]:
    """`cyops.linear_scan` on tensors, differentiable in all three."""
    options = {"reverse": reverse, "batch_first": batch_first}
    node = fx_node(linear_scan, (a, b, lod, state), options)
    if node is not None:
        return node
    tensors, batch_first = (
        _given({"a": a, "b": b}, {"state": state}),
        flag("batch_first", batch_first),
    )
    shapes = dict.fromkeys(["a", "b"], (tuple(b.shape), "b.shape"))
    shapes["state"] = (_batch_size("b", b, lod, batch_first), b.shape[-1]), "(batch, channels)"
    return _LINEAR.dispatch(_with_state(tensors, shapes), lod, batch_first, reverse)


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
    """`cyops.selective_scan` on tensors, differentiable in them all."""
    optional = {"D": D, "z": z, "delta_bias": delta_bias, "state": state}
    options = {**optional, "delta_softplus": delta_softplus, "batch_first": batch_first}
    node = fx_node(selective_scan, (u, lod, delta, A, B, C), options)
    if node is not None:
        return node
    tensors = _given({"u": u, "delta": delta, "A": A, "B": B, "C": C}, optional)
    batch_first = flag("batch_first", batch_first)
    batch = _batch_size("u", u, lod, batch_first)
    tensors = _with_state(tensors, scan.selective_shapes(tuple(u.shape), tuple(A.shape), batch))
    return _SELECTIVE.dispatch(tensors, lod, batch_first, delta_softplus)


def _in_groups(name: str, x: Tensor, u: Tensor, orders: int) -> Tensor:
    """mamba_ssm's B or C as (groups, batch, steps, N)."""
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
    """In place of mamba_ssm's, where `u`, `delta`, `z` and the result are (batch, channels, steps).

    `B` and `C` are (batch, N, steps), (batch, groups, N, steps) or (channels, N). Each group is a
    call of `selective_scan`, and in the last form each channel is a group.
    """
    arguments = (u, delta, A, B, C, D, z, delta_bias, delta_softplus, return_last_state)
    node = fx_node(selective_scan_fn, arguments, {})
    if node is not None:
        return node
    optional = {"D": D, "z": z, "delta_bias": delta_bias}
    tensors = _given({"u": u, "delta": delta, "A": A, "B": B, "C": C}, optional)
    if u.ndim != 3:
        raise ValueError(f"u must have shape (batch, channels, steps), got {tuple(u.shape)}")
    shapes = scan.selective_shapes((u.shape[1],), tuple(A.shape), u.shape[0])
    B, C = [_in_groups(name, tensors.pop(name), u, A.shape[1]) for name in ("B", "C")]
    shapes["u"] = shapes["delta"] = shapes["z"] = tuple(u.shape), "u.shape"
    _with_state(tensors, shapes)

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


for _function in (linear_scan, selective_scan, selective_scan_fn):
    vars(_function)["__prepare_scriptable__"] = refuse_scripting
