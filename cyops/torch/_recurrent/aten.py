"""ATen's recurrent operators on the kernels, with the dtypes and strides of PyTorch's results."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends import mkldnn

from ..._process.report import NOT_ENABLED
from ..._process.switch import setting
from ..._recurrent.kinds import KINDS
from .._bridge.overrides import Override
from .._bridge.private import run_composite
from .._bridge.tensors import DTYPES
from .._bridge.tracing import obstacle
from .arguments import checked_data
from .batch import Indices, Options, label
from .frame import run_frame
from .modules import run_on_kernels

_GATES = {
    mode: KINDS[mode.partition("_")[0]].gates for mode in ("LSTM", "GRU", "RNN_TANH", "RNN_RELU")
}


def _sizes(mode: str, weights: Sequence[Tensor]) -> tuple[int, int, int]:
    """The inputs, the units and the projected size, which is 0 without a projection."""
    (rows, inputs), outputs = weights[0].shape, weights[1].shape[1]
    units = rows // _GATES[mode]
    return inputs, units, 0 if outputs == units else outputs


class _AutocastForm(NamedTuple):
    """All that the dtypes of PyTorch's results depend on."""

    mode: str
    dtypes: tuple[torch.dtype, ...]  # of the weights, x and the parts of the state
    is_projected: bool
    is_packed: bool
    is_ragged: bool
    settings: tuple[Any, ...]


@lru_cache(maxsize=256)
def _autocast_dtypes(form: _AutocastForm) -> list[torch.dtype]:
    """The dtypes of PyTorch's own results under autocast.

    They differ between versions and CPUs, so a tiny call finds them out.
    """
    weight_dtype, x_dtype, *state_dtypes = form.dtypes
    zeros, rows = partial(torch.zeros, device="cpu"), 2 * _GATES[form.mode]
    outputs = 1 if form.is_projected else 2
    shapes = [(rows, 1), (rows, outputs), *[(1, 2)] * form.is_projected]
    weights = [zeros(shape, dtype=weight_dtype) for shape in shapes]
    sizes = zip([outputs, 2], state_dtypes, strict=False)
    state = [zeros(1, 2, size, dtype=dtype) for size, dtype in sizes]
    shared = (state if form.mode == "LSTM" else state[0], weights, False, 1, 0.0, False, False)
    operator = getattr(torch.ops.aten, form.mode.lower())
    if form.is_packed:
        counts = [2, 1 if form.is_ragged else 2]
        x, batch_sizes = zeros(sum(counts), 1, dtype=x_dtype), torch.tensor(counts, device="cpu")
        results = run_composite(operator.data, (x, batch_sizes, *shared))
    else:
        results = run_composite(operator.input, (zeros(2, 2, 1, dtype=x_dtype), *shared, False))
    return [result.dtype for result in results]


def _as_under_autocast(
    results: Sequence[Tensor], options: Options, dtypes: tuple[Any, ...], batch_sizes: Any
) -> list[Tensor]:
    is_packed = batch_sizes is not None
    is_ragged = is_packed and bool(batch_sizes[0] != batch_sizes[-1])
    settings = torch.get_autocast_dtype("cpu"), torch.is_grad_enabled(), mkldnn.enabled
    form = _AutocastForm(
        options.mode, dtypes, options.proj_size > 0, is_packed, is_ragged, settings
    )
    return [*map(Tensor.to, results, _autocast_dtypes(form))]


def _fields(mode: str, weights: list[Tensor], rest: Sequence[Any], batch_first: bool) -> Any:
    """The fields of `Options` for a call of ATen's. `rest` has its arguments after the weights."""
    bias, layers, _, _, both_ways = rest[:5]
    may_round = setting.may_round or torch.is_autocast_enabled("cpu")
    return mode, *_sizes(mode, weights), bias, both_ways, batch_first, True, may_round, layers


def _serve(
    mode: str, x: Tensor, batch_sizes: Tensor | None, hx: Any, weights: list[Tensor], *rest: Any
) -> Any:
    """The results for a packed or time-first x, or the reason why PyTorch must compute them."""
    state, (_, _, dropout, training, *_) = hx if mode == "LSTM" else [hx], rest
    if len(weights) < 2 or weights[0].ndim != 2 or weights[1].ndim != 2:
        return "unusual arguments"
    if reason := obstacle(weights[0], (x, *state, *weights)):
        return reason
    if not setting.is_on:
        return NOT_ENABLED
    if x.ndim != (3 if batch_sizes is None else 2) or x.numel() == 0:
        return "unusual arguments"
    dtypes = (weights[0].dtype, x.dtype, *[part.dtype for part in state])
    if {*dtypes} >= {*DTYPES}:
        return "mixed dtypes"
    options, indices = Options(*_fields(mode, weights, rest, False)), Indices(None, batch_sizes)
    try:
        data = checked_data(mode, x, hx, weights[0].dtype)
        results = run_on_kernels(data, weights, indices, options, dropout if training else 0)
    except (RuntimeError, TypeError, ValueError):  # PyTorch may take them, or words the error
        return "unusual arguments"
    if torch.is_autocast_enabled("cpu"):
        results = _as_under_autocast(results, options, dtypes, batch_sizes)
    return tuple(results)


def _serve_padded(mode: str, x: Tensor, hx: Any, weights: list[Tensor], *rest: Any) -> Any:
    """The results for a padded x, or the reason why PyTorch must compute them.

    y lies time first in memory, as PyTorch's does, because `view` and the masks of dropout depend
    on that.
    """
    _, _, dropout, training, _, batch_first = rest
    shape = x.shape
    if setting.is_on and len(shape) == 3 and 0 not in shape and not (dropout and training):
        lies_alike = not batch_first or 1 in shape[:2]
        if lies_alike and not torch.is_autocast_enabled("cpu"):
            try:
                fields = _fields(mode, weights, rest, batch_first)
            except (IndexError, ValueError):
                return "unusual arguments"
            if results := run_frame(fields, x, hx if mode == "LSTM" else [hx], weights):
                return tuple(results)
    if not (batch_first and len(shape) == 3):
        return _serve(mode, x, None, hx, weights, *rest)
    results = _serve(mode, x.transpose(0, 1), None, hx, weights, *rest)
    return results if type(results) is str else (results[0].transpose(0, 1), *results[1:])


def _describe(mode: str, hx: Any, weights: Any, bias: bool, layers: int, *rest: Any) -> str:
    return label(mode, *_sizes(mode, weights), layers, rest[2])


def _overrides(mode: str) -> list[Override]:
    operator = getattr(torch.ops.aten, mode.lower())
    return [
        Override(
            operator.input,
            partial(_serve_padded, mode),
            lambda x, *rest: _describe(mode, *rest),
        ),
        Override(
            operator.data,
            partial(_serve, mode),
            lambda x, batch_sizes, *rest: _describe(mode, *rest),
        ),
    ]


def _cell(mode: str) -> Override:
    """An override that leaves a cell's calls to PyTorch, and only counts them for a profile."""
    return Override(
        getattr(torch.ops.aten, f"{mode.lower()}_cell").default,
        lambda x, *_: obstacle(x, ()) or "a cell; cyops.torch.scan can run its whole loop",
        lambda x, hx, weight_ih, weight_hh, *_: (
            f"{mode.partition('_')[0]}Cell({weight_ih.shape[1]}, {weight_hh.shape[1]})"
        ),
    )


LAYERS = tuple(override for mode in _GATES for override in _overrides(mode))
CELLS = tuple(map(_cell, _GATES))
