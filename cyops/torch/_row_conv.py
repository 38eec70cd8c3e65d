"""Row convolution on tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .._checks import Array, flag
from .._lod import LoDLike
from .._ops import row_conv as on_arrays
from ._bridge.lengths import (
    Lengths,
    count_to,
    padded_lengths,
    ragged_lengths,
    sequence_of_rows,
    step_mask,
)
from ._bridge.operator import Call, Operator
from ._bridge.tensors import in_one_dtype, view
from ._bridge.tracing import leaf_function


class _Options(NamedTuple):
    past: int
    batch_first: bool


def _convolve(x: Tensor, weight: Tensor, past: int) -> Tensor:
    """Row convolution in standard operators, for an x of (batch, steps, features)."""
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):  # which would narrow it
        with torch.autocast(x.device.type, enabled=False):
            return _convolve(x, weight, past)
    signal = functional.pad(x.transpose(1, 2), (past, weight.shape[0] - past))
    y = functional.conv1d(signal, weight.t().unsqueeze(1), groups=weight.shape[1])
    return y[:, :, :-1].transpose(1, 2)  # the extra step lets there be none


def _convolve_padded(x: Tensor, lod: Any, weight: Tensor, past: int, batch_first: bool) -> Tensor:
    lengths = padded_lengths(lod, x, batch_first)
    x = x if batch_first else x.transpose(0, 1)
    if lengths is None:
        y = _convolve(x, weight, past)
    else:
        mask = step_mask(lengths, x)
        y = torch.where(mask, _convolve(torch.where(mask, x, 0), weight, past), 0)
    return (y if batch_first else y.transpose(0, 1)).contiguous()


def _convolve_ragged(x: Tensor, lod: Any, weight: Tensor, past: int) -> Tensor:
    """Convolves a ragged batch as one long sequence, in which zeros keep the real ones apart."""
    if lod is None:
        return _convolve(x.unsqueeze(0), weight, past)[0].contiguous()
    rows, context = x.shape[0], weight.shape[0]
    ends = ragged_lengths(lod, rows).cumsum(0)
    places = (count_to(rows) + context * sequence_of_rows(ends, rows)).to(x.device)
    spaced = x.new_zeros(rows + context * ends.shape[0], x.shape[1]).index_put((places,), x)
    return _convolve(spaced.unsqueeze(0), weight, past)[0].index_select(0, places)


class _RowConv(Operator):
    """The row convolution of x by a weight. It needs no tape."""

    def forward(self, call: Call, training: bool) -> list[Array]:
        x, weight = map(view, call.inputs)
        y = on_arrays.row_conv(x, call.indices.lod, weight, **call.options._asdict())
        return [y, np.empty(0, x.dtype)] if training else [y]

    def backward(
        self, call: Call, tape: Tensor, upstream: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Any]:
        x, weight, grad_y = map(view, [*call.inputs, *upstream])
        options = call.options._asdict()
        return on_arrays.row_conv_grad(grad_y, x, call.indices.lod, weight, **options)

    def shapes(self, call: Call) -> list[Sequence[Any]]:
        x, _ = call.inputs
        return [x.shape, [0]]

    def standard(self, call: Call) -> Sequence[Tensor]:
        (x, weight), lod, past = call.inputs, call.indices.lod, call.options.past
        if x.ndim == 2:
            return [_convolve_ragged(x, lod, weight, past)]
        return [_convolve_padded(x, lod, weight, past, call.options.batch_first)]


_ROW_CONV = _RowConv("row_conv", Lengths, _Options)


@leaf_function
def row_conv(
    x: Tensor, lod: LoDLike, weight: Tensor, *, past: int = 0, batch_first: bool = False
) -> Tensor:
    """Mixes each feature with its own neighbouring steps, differentiably in `x` and `weight`.

    This is `cyops.row_conv` on tensors. `y[t]` is the sum of `weight[k] * x[t + k - past]` over
    the steps of the same sequence.

    Parameters
    ----------
    x : Tensor
        A ragged batch of (rows, features), or a padded one of (steps, batch, features). The `data`
        of a `PackedSequence` is not a ragged batch, as its rows are in time order.
    lod : sequence of int, Tensor, LoD or None
        The length of each sequence. None means that a ragged batch is one sequence, or that a
        padded batch has no padding.
    weight : Tensor
        (context, features). The context counts the current step.
    past : int, default 0
        How many steps of the context lie before the current one. `context - 1` makes the
        convolution causal.
    batch_first : bool, default False
        Whether a padded batch is (batch, steps, features).

    Returns
    -------
    Tensor
        It has the shape of `x`, with zeros in any padding.

    Examples
    --------
    >>> import torch
    >>> import cyops.torch
    >>> x, weight = torch.tensor([[1.0], [2], [3], [4]]), torch.tensor([[1.0], [10]])
    >>> cyops.torch.row_conv(x, [3, 1], weight).ravel().tolist()
    [21.0, 32.0, 3.0, 4.0]
    """
    inputs = in_one_dtype({"x": x, "weight": weight})
    on_arrays.check_shapes(tuple(x.shape), tuple(weight.shape))
    past = on_arrays.checked_past(past, weight.shape[0])
    (y,) = _ROW_CONV(Call(inputs, Lengths(lod), _Options(past, flag("batch_first", batch_first))))
    return y
