"""Row convolution and ragged CTC in PyTorch's standard operators, for tracers and transforms.

Lengths and labels may be inputs of the graph, so nothing here branches on their values. They are
checked by indexing with them, which every runtime can do.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._lod import LoD
from .private import has_dispatch_modes, is_exporting
from .tensors import as_tensor, constant_lengths

_IMPOSSIBLE = -1e30  # a log-probability; -inf would give NaN gradients


def up_to(numbers: Tensor, most: int) -> Tensor:
    """The numbers as 1-D int64; an index error unless they are whole and from 0 to `most`."""
    numbers = numbers.reshape(-1)
    whole = numbers.long()
    if numbers.is_floating_point():
        whole = torch.where(whole == numbers, whole, most + 1)
    return torch.arange(most + 1).index_select(0, whole)


def _ragged_lengths(lod: Any, rows: int) -> Tensor:
    if lod is None:
        return torch.ones(rows, dtype=torch.int64).sum(0, keepdim=True)
    lengths = up_to(as_tensor(lod).cpu(), rows)
    return lengths + up_to((lengths.sum() - rows).abs(), 0)


def step_mask(lengths: Any, x: Tensor) -> Tensor:
    """(batch, steps, 1): which steps of x, (batch, steps, features), are not padding."""
    batch, steps, _ = x.shape
    if lengths is None:
        return x.new_ones(batch, steps, 1, dtype=torch.bool)
    lengths = up_to(as_tensor(lengths).cpu(), steps).reshape(batch, 1, 1)
    return (torch.arange(steps).unsqueeze(1) < lengths).to(x.device)


def sequence_of_rows(ends: Tensor, rows: int) -> Tensor:
    """For each row of a ragged batch, given where its sequences end."""
    ended = torch.zeros(rows + 1, dtype=torch.int64).scatter_add(0, ends, torch.ones_like(ends))
    return ended.cumsum(0)[:-1]


def _convolve(x: Tensor, weight: Tensor, past: int) -> Tensor:
    """Of (batch, steps, features)."""
    if torch.is_autocast_enabled("cpu"):  # which would narrow a convolution
        with torch.autocast("cpu", enabled=False):
            return _convolve(x, weight, past)
    signal = functional.pad(x.transpose(1, 2), (past, weight.shape[0] - past))
    y = functional.conv1d(signal, weight.t().unsqueeze(1), groups=weight.shape[1])
    return y[:, :, :-1].transpose(1, 2)  # the extra step lets there be none


def row_conv(x: Tensor, lod: Any, weight: Tensor, past: int, batch_first: bool) -> Tensor:
    if x.ndim == 3:
        x = x if batch_first else x.transpose(0, 1)
        if lod is None:
            y = _convolve(x, weight, past)
        else:
            mask = step_mask(lod, x)
            y = torch.where(mask, _convolve(torch.where(mask, x, 0), weight, past), 0)
        return (y if batch_first else y.transpose(0, 1)).contiguous()
    if lod is None:
        return _convolve(x.unsqueeze(0), weight, past)[0].contiguous()
    # As one sequence, with a context of zeros after each of the real ones.
    rows, context = x.shape[0], weight.shape[0]
    ends = _ragged_lengths(lod, rows).cumsum(0)
    places = torch.arange(rows) + context * sequence_of_rows(ends, rows)
    spaced = x.new_zeros(rows + context * ends.shape[0], x.shape[1]).index_put((places,), x)
    return _convolve(spaced.unsqueeze(0), weight, past)[0].index_select(0, places)


def _longest(lod: Any, lengths: Tensor, rows: int) -> Any:
    """The greatest length, or all the rows if the graph's shapes may not depend on it."""
    compiling = torch.compiler.is_dynamo_compiling()
    if not compiling and not has_dispatch_modes() and type(lengths) is Tensor:
        return functional.pad(lengths, (0, 1)).max()
    if isinstance(lod, LoD) and (is_exporting() or not compiling):
        return max([0, *constant_lengths(lod)])
    if isinstance(lod, (list, tuple)) and all([type(length) is int for length in lod]):
        return max([0, *lod])
    return rows


def padded(data: Tensor, lod: Any) -> tuple[Tensor, Tensor]:
    """Ragged data as (sequences, steps, ...) with zeros for padding, and the lengths."""
    rows = data.shape[0]
    lengths = _ragged_lengths(lod, rows)
    steps = _longest(lod, lengths, rows)
    step, starts = torch.arange(steps), lengths.cumsum(0) - lengths
    places = torch.where(step < lengths.unsqueeze(1), starts.unsqueeze(1) + step, rows)
    return torch.cat([data, data.new_zeros(1, *data.shape[1:])])[places], lengths


def _unrolled_ctc(
    log_probs: Tensor, labels: Tensor, lengths: Tensor, label_lengths: Tensor, blank: int
) -> Tensor:
    """A few operators for each step, as PyTorch's CTC has no fake kernel and cannot be exported."""
    sequences, steps, _ = log_probs.shape
    pairs = torch.stack([torch.full_like(labels, blank), labels], 2).flatten(1)
    states = functional.pad(pairs, (0, 1), value=blank)  # blank, label, blank...
    may_skip = states != functional.pad(states, (2, 0), value=blank)[:, :-2]
    emitted = log_probs.gather(2, states.unsqueeze(1).expand(-1, steps, -1))
    start = log_probs.new_zeros(sequences, 1)
    alphas = [functional.pad(start, (0, pairs.shape[1]), value=_IMPOSSIBLE)]
    for emission in emitted.unbind(1):
        shifted = functional.pad(alphas[-1], (2, 0), value=_IMPOSSIBLE)
        skipped = torch.where(may_skip, shifted[:, :-2], _IMPOSSIBLE)
        alphas.append(torch.stack([alphas[-1], shifted[:, 1:-1], skipped]).logsumexp(0) + emission)
    last = torch.stack(alphas)[lengths, torch.arange(sequences)]
    ends = 2 * label_lengths.unsqueeze(1) + torch.arange(2)
    return -functional.pad(last, (1, 0), value=_IMPOSSIBLE).gather(1, ends).logsumexp(1)


def ctc_loss(
    logits: Tensor, lod: Any, labels: Any, label_lod: Any, blank: int, zero_infinity: bool
) -> Tensor:
    classes = logits.shape[1]
    blank = blank + int(classes) if blank < 0 else blank
    labels = as_tensor(labels)
    labels = up_to(torch.where(labels == blank, classes, labels), classes - 1)
    labels, label_lengths = padded(labels, label_lod)
    log_probs, lengths = padded(logits.log_softmax(1).clamp(min=_IMPOSSIBLE), lod)
    label_lengths = label_lengths.reshape(lengths.shape)
    if torch.jit.is_tracing():  # a trace must also take longer sequences than its example's

        def losses(kept: Any) -> Tensor:
            batch = (log_probs.transpose(0, 1), labels, lengths * kept, label_lengths * kept)
            return functional.ctc_loss(*batch, blank, "none")

        impossible = losses(1) > 1e15
        loss = losses(~impossible)  # their gradients would be NaN
    else:
        loss = _unrolled_ctc(log_probs, labels, lengths, label_lengths, blank)
        impossible = loss > 1e15
    return torch.where(impossible, 0 if zero_infinity else torch.inf, loss)
