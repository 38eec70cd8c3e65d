"""Lengths and ragged batches in PyTorch's standard operators.

Lengths and labels may be inputs of a graph, so nothing here branches on their values. They are
checked by indexing with them, which every runtime can do. They are worked on on the CPU.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..._lod import LoD, layout_of, ragged_lod
from .private import has_dispatch_modes, is_exporting
from .tensors import as_tensor, constant_lengths, copies
from .tracing import are_readable


class Lengths(NamedTuple):
    """The indices of an operator that has no others."""

    lod: Any


def count_to(stop: Any) -> Tensor:
    return torch.arange(stop, device="cpu")


def up_to(numbers: Tensor, most: int) -> Tensor:
    """The numbers as 1-D int64; an index error unless they are whole and from 0 to `most`."""
    numbers = numbers.cpu().reshape(-1)
    whole = numbers.long()
    if numbers.is_floating_point():
        whole = torch.where(whole == numbers, whole, most + 1)
    return count_to(most + 1).index_select(0, whole)


def _is_plain_list(lod: Any) -> bool:
    return isinstance(lod, (list, tuple)) and all([type(length) is int for length in lod])


def sequence_count(name: str, x: Tensor, lod: Any, batch_first: bool) -> int:
    """The number of sequences in a ragged or padded x."""
    if x.ndim == 3:
        return x.shape[0 if batch_first else 1]
    if lod is None:
        return 1
    if _is_plain_list(lod) or isinstance(lod, LoD):
        return len(lod)
    if are_readable([lod]):
        return len(ragged_lod(copies(lod), x.shape[0], data=name))
    return as_tensor(lod).numel()


def ragged_lengths(lod: Any, rows: int, name: str = "lod") -> Tensor:
    """A ragged batch's checked lengths. Errors have the kernels' messages if `lod` can be read."""
    if lod is None:
        return torch.ones(rows, dtype=torch.int64, device="cpu").sum(0, keepdim=True)
    if are_readable([lod]):
        return as_tensor(ragged_lod(copies(lod), rows, name).lengths)
    lengths = up_to(as_tensor(lod), rows)
    return lengths + up_to((lengths.sum() - rows).abs(), 0)


def padded_lengths(lod: Any, x: Tensor, batch_first: bool, name: str = "lod") -> Any:
    """A padded x's lengths, checked as in `ragged_lengths`, or None if `lod` is None."""
    if lod is None:
        return None
    if are_readable([lod]):
        return as_tensor(layout_of(tuple(x.shape), copies(lod), batch_first, name).lengths)
    batch, steps = x.shape[:2] if batch_first else (x.shape[1], x.shape[0])
    return up_to(as_tensor(lod), steps).reshape(batch)


def step_mask(lengths: Tensor | None, x: Tensor) -> Tensor:
    """(batch, steps, 1): which steps of x, (batch, steps, features), are not padding."""
    batch, steps, _ = x.shape
    if lengths is None:
        return x.new_ones(batch, steps, 1, dtype=torch.bool)
    return (count_to(steps) < lengths.unsqueeze(1)).unsqueeze(2).to(x.device)


def sequence_of_rows(ends: Tensor, rows: int) -> Tensor:
    """The index of the sequence that each row of a ragged batch is in, given where they end."""
    return ends.new_zeros(rows + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:-1]


def _longest(lod: Any, lengths: Tensor, rows: int) -> Any:
    """The greatest length, or all the rows if the graph's shapes may not depend on it."""
    compiling = torch.compiler.is_dynamo_compiling()
    if not compiling and not has_dispatch_modes() and type(lengths) is Tensor:
        return functional.pad(lengths, (0, 1)).max()
    if isinstance(lod, LoD) and (is_exporting() or not compiling):
        return max([0, *constant_lengths(lod)])
    return max([0, *lod]) if _is_plain_list(lod) else rows


def padded(data: Tensor, lod: Any, name: str = "lod") -> tuple[Tensor, Tensor]:
    """Ragged data as (sequences, steps, ...) with zeros for padding, and the lengths."""
    rows = data.shape[0]
    lengths = ragged_lengths(lod, rows, name)
    step, starts = count_to(_longest(lod, lengths, rows)), lengths.cumsum(0) - lengths
    places = torch.where(step < lengths.unsqueeze(1), starts.unsqueeze(1) + step, rows)
    return torch.cat([data, data.new_zeros(1, *data.shape[1:])])[places], lengths
