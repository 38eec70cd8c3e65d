"""The CTC loss on ragged tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from .._arrays import empty
from .._checks import Array, flag
from .._lod import LoDLike, ragged_lod
from .._ops import ctc
from .._ops.ctc_arguments import checked_blank
from ._bridge.lengths import padded, up_to
from ._bridge.operator import Call, Operator
from ._bridge.tensors import as_tensor, in_one_dtype, view
from ._bridge.tracing import graph_takes_any_length, leaf_function

IMPOSSIBLE = -1e30  # a log-probability; -inf would give NaN gradients


class _Indices(NamedTuple):
    lod: Any
    labels: Any
    label_lod: Any


class CTCOptions(NamedTuple):
    blank: int
    zero_infinity: bool


def _unrolled_ctc(
    log_probs: Tensor, labels: Tensor, lengths: Tensor, label_lengths: Tensor, blank: int
) -> Tensor:
    """The loss of each padded sequence, computed by a few standard operators for each step.

    PyTorch's own CTC will not do, as it has no fake kernel and cannot be exported.
    """
    sequences, steps, _ = log_probs.shape
    pairs = torch.stack([torch.full_like(labels, blank), labels], 2).flatten(1)
    states = functional.pad(pairs, (0, 1), value=blank)  # blank, label, blank...
    may_skip = states != functional.pad(states, (2, 0), value=blank)[:, :-2]
    emitted = log_probs.gather(2, states.unsqueeze(1).expand(-1, steps, -1))
    start = log_probs.new_zeros(sequences, 1)
    alphas = [functional.pad(start, (0, pairs.shape[1]), value=IMPOSSIBLE)]
    for emission in emitted.unbind(1):
        shifted = functional.pad(alphas[-1], (2, 0), value=IMPOSSIBLE)
        skipped = torch.where(may_skip, shifted[:, :-2], IMPOSSIBLE)
        alphas.append(torch.stack([alphas[-1], shifted[:, 1:-1], skipped]).logsumexp(0) + emission)
    last = torch.stack(alphas)[lengths, torch.arange(sequences, device=labels.device)]
    ends = 2 * label_lengths.unsqueeze(1) + torch.arange(2, device=labels.device)
    return -functional.pad(last, (1, 0), value=IMPOSSIBLE).gather(1, ends).logsumexp(1)


class _RaggedCTC(Operator):
    """The CTC loss of ragged logits. Its tape is their gradient, which comes with the loss."""

    def forward(self, call: Call, training: bool) -> list[Array]:
        (logits,), options = map(view, call.inputs), call.options._asdict()
        if training:
            return [*ctc.ctc_loss_and_grad(logits, *call.indices, **options)]
        return [ctc.ctc_loss(logits, *call.indices, **options)]

    def backward(
        self, call: Call, tape: Tensor, upstream: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Any]:
        (grad_loss,) = map(view, upstream)
        scales = grad_loss.repeat(ragged_lod(call.indices.lod, len(tape)).lengths)
        grad = empty(tuple(tape.shape), scales.dtype)
        with np.errstate(all="ignore"):
            return [np.multiply(view(tape), scales[:, None], out=grad)]

    def shapes(self, call: Call) -> list[Sequence[Any]]:
        (logits,), lod = call.inputs, call.indices.lod
        return [[1 if lod is None else lod.numel()], logits.shape]

    def standard(self, call: Call) -> Sequence[Tensor]:
        (logits,), (lod, labels, label_lod), blank = call.inputs, call.indices, call.options.blank
        labels, classes = as_tensor(labels), logits.shape[1]
        labels = up_to(torch.where(labels == blank, classes, labels), classes - 1)
        labels, counts = padded(labels, label_lod, "label_lod")
        log_probs, lengths = padded(logits.log_softmax(1).clamp(min=IMPOSSIBLE), lod)
        indices = (labels, lengths, counts.reshape(lengths.shape))
        labels, lengths, counts = [item.to(logits.device) for item in indices]
        if graph_takes_any_length():

            def losses(kept: Any) -> Tensor:
                batch = (log_probs.transpose(0, 1), labels, lengths * kept, counts * kept)
                return functional.ctc_loss(*batch, blank, "none")

            impossible = losses(1) > 1e15
            loss = losses(~impossible)  # their gradients would be NaN
        else:
            loss = _unrolled_ctc(log_probs, labels, lengths, counts, blank)
            impossible = loss > 1e15
        return [torch.where(impossible, 0 if call.options.zero_infinity else torch.inf, loss)]


_RAGGED_CTC = _RaggedCTC("ctc_loss", _Indices, CTCOptions)


@leaf_function
def ctc_loss(
    logits: Tensor,
    lod: LoDLike,
    labels: ArrayLike,
    label_lod: LoDLike,
    *,
    blank: int = 0,
    zero_infinity: bool = False,
) -> Tensor:
    """Computes the CTC loss of each sequence of a ragged batch, differentiably in `logits`.

    This is `cyops.ctc_loss` on tensors, and it treats the edge cases in the same way. For padded
    input, use `CTCLoss`.

    Parameters
    ----------
    logits : Tensor
        (rows, classes), with the sequences end to end. The log-softmax is applied inside, so
        log-probabilities serve as well.
    lod : sequence of int, Tensor, LoD or None
        The number of rows of each sequence. None means a single sequence.
    labels : Tensor or array_like
        The labels of all the sequences, end to end in one dimension.
    label_lod : sequence of int, Tensor, LoD or None
        The number of labels of each sequence.
    blank : int, default 0
        The class of the blank. A negative number counts from the last class.
    zero_infinity : bool, default False
        Whether a sequence that cannot give its labels has a loss of 0 instead of `inf`. Its
        gradient is zero either way.

    Returns
    -------
    Tensor
        (batch,): the negative natural logarithm of the probability of each sequence's labels.

    Notes
    -----
    The `data` of a `PackedSequence` is not a ragged batch, as its rows are in time order. Pad it,
    and use `CTCLoss`.

    Unlike `CTCLoss`, this function supports export, fake tensors, forward-mode differentiation and
    second derivatives, by running a few standard operators for each step. An exported graph
    therefore has a fixed number of steps. That is the longest length if `lod` is a list or a `LoD`,
    and otherwise the number of rows. ONNX needs the exporter with `dynamo=True`. On PyTorch 2.7,
    `torch.export` needs `strict=False` to take a `LoD`, here and in the other functions.

    Examples
    --------
    >>> import torch
    >>> import cyops.torch
    >>> logits = torch.zeros(4, 3, requires_grad=True)
    >>> loss = cyops.torch.ctc_loss(logits, [3, 1], [1, 2, 1], [2, 1])
    >>> loss.sum().backward()
    >>> loss.shape, logits.grad.shape
    (torch.Size([2]), torch.Size([4, 3]))
    """
    inputs = in_one_dtype({"logits": logits})
    if logits.ndim != 2:
        raise ValueError(
            f"logits must be 2-D, (rows, classes), got shape {tuple(logits.shape)}; "
            f"cyops.torch.CTCLoss takes padded input"
        )
    blank = int(checked_blank(blank, logits.shape[1], "logits"))
    options = CTCOptions(blank, flag("zero_infinity", zero_infinity))
    (loss,) = _RAGGED_CTC(Call(inputs, _Indices(lod, labels, label_lod), options))
    return loss
