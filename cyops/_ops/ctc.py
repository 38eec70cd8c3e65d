"""Connectionist temporal classification: the loss, its gradient, alignment, greedy decoding."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._arrays import empty, zeros
from .._checks import Array, clean, flag
from .._kernels import FLOAT64, KERNELS, kernels_for
from .._lod import Indices, LoD, LoDLike
from .._ragged import scatter_rows
from .._threads import get_num_threads
from .ctc_arguments import checked_blank, checked_labels, ragged_logits

# Beyond these a float32 sequence is done again in float64: its lattice's exponents would not be
# exact, or the rounding at each step, some 4e-8, would show in its loss.
_FLOAT32_LOSS = 1e6
_FLOAT32_STEPS_PER_LOSS = 500


class CTCAlignment(NamedTuple):
    """What `ctc_align` finds. Rows are counted from the start of their own sequence."""

    start: Indices  # each label's first row
    stop: Indices  # the row after its last
    confidence: Array  # its mean probability over those rows
    log_prob: Array  # of each sequence's path


def row_normalisers(logits: Array) -> Array:
    """(rows, 2): each row's peak, and the rest of its log-sum-exp, which is NaN for a bad row."""
    normalisers = empty((len(logits), 2), np.dtype(np.float64))
    KERNELS[logits.dtype].ctc_normalisers(logits, normalisers, threads=get_num_threads())
    return normalisers


def _checked(
    logits: ArrayLike,
    lod: LoDLike,
    labels: ArrayLike,
    label_lod: LoDLike,
    blank: int,
    batch_first: bool | None,
) -> tuple[Array, LoD, Indices, LoD, int]:
    logits, lod = ragged_logits(logits, lod, batch_first)
    blank = checked_blank(blank, logits.shape[1], "logits")
    return logits, lod, *checked_labels(labels, label_lod, len(lod), logits.shape[1], blank), blank


def _ctc(
    logits: Array,
    lod: LoD,
    labels: Indices,
    label_lod: LoD,
    blank: int,
    zero_infinity: bool,
    with_grad: bool,
) -> tuple[Array, Any]:
    zero_infinity = flag("zero_infinity", zero_infinity)
    loss = np.empty(len(lod), logits.dtype)
    grad = empty(logits.shape, logits.dtype) if with_grad else None
    KERNELS[logits.dtype].ctc_loss(
        logits,
        offsets=lod.offsets,
        labels=labels,
        label_offsets=label_lod.offsets,
        blank=blank,
        loss=loss,
        grad=grad,
        threads=get_num_threads(),
    )
    again = (loss > _FLOAT32_LOSS) | (lod.lengths / _FLOAT32_STEPS_PER_LOSS > np.maximum(loss, 1))
    if logits.dtype == np.float32 and again.any():
        rows = again.repeat(lod.lengths)
        wide_loss, wide_grad = _ctc(
            logits[rows].astype(np.float64),
            LoD(lod.lengths[again]),
            labels[again.repeat(label_lod.lengths)],
            LoD(label_lod.lengths[again]),
            blank,
            False,
            with_grad,
        )
        with np.errstate(over="ignore", under="ignore"):
            loss[again] = wide_loss
            if grad is not None:
                grad[rows] = wide_grad
                grad[(loss == np.inf).repeat(lod.lengths)] = 0
    if zero_infinity:
        loss[loss == np.inf] = 0
    return loss, grad


def ctc_loss(
    logits: ArrayLike,
    lod: LoDLike,
    labels: ArrayLike,
    label_lod: LoDLike,
    *,
    blank: int = 0,
    zero_infinity: bool = False,
    batch_first: bool | None = None,
) -> Array:
    """Minus the log-probability of each sequence's labels, summed over all their alignments.

    `logits` is `(rows, classes)`, divided into sequences by `lod`; or padded, if `batch_first` says
    in which order. The log-softmax is applied here, so log-probabilities serve as well, and `-inf`
    rules a class out. `labels` is 1-D, divided by `label_lod`, and never holds `blank`. A negative
    `blank` counts from the last class.

    Labels that no alignment can give have the loss `inf`, or 0 with `zero_infinity`. So do those
    with a loss above 1e15, as when a class that they need is masked by -1e30. A row with NaN,
    `+inf` or only `-inf` makes its sequence's loss NaN. Sequences never affect each other.

    A float32 sequence whose loss float32 cannot resolve (above 1e6, or long and all but certain) is
    computed again from a float64 copy.
    """
    batch = _checked(logits, lod, labels, label_lod, blank, batch_first)
    return _ctc(*batch, zero_infinity, with_grad=False)[0]


def ctc_loss_and_grad(
    logits: ArrayLike,
    lod: LoDLike,
    labels: ArrayLike,
    label_lod: LoDLike,
    *,
    blank: int = 0,
    zero_infinity: bool = False,
    batch_first: bool | None = None,
) -> tuple[Array, Array]:
    """`ctc_loss`, and the gradient of its sum with respect to `logits`, in their form.

    A sequence with an infinite loss has a zero gradient, and one with a NaN loss a NaN gradient.
    Working memory grows with a sequence's labels times the square root of its rows.
    """
    batch = _checked(logits, lod, labels, label_lod, blank, batch_first)
    loss, grad = _ctc(*batch, zero_infinity, with_grad=True)
    if batch_first is None or np.ndim(logits) == 2:
        return loss, grad
    padded = zeros(np.shape(logits), grad.dtype)
    return loss, scatter_rows(grad, batch[1].lengths, padded, batch_first)


def ctc_align(
    logits: ArrayLike,
    lod: LoDLike,
    labels: ArrayLike,
    label_lod: LoDLike,
    *,
    blank: int = 0,
    batch_first: bool | None = None,
) -> CTCAlignment:
    """The rows of each label on its sequence's likeliest path. Arguments are as in `ctc_loss`.

    Where the loss is infinite there is no path: `log_prob` is `-inf`, `start` and `stop` are -1 and
    `confidence` is 0. Where it is NaN, so are `log_prob` and `confidence`. The labels of
    `ctc_greedy_decode` get the rows that it took them from.
    """
    batch = _checked(logits, lod, labels, label_lod, blank, batch_first)
    start, stop, confidence, log_prob = aligned(*batch, row_normalisers(batch[0]))
    dtype = batch[0].dtype
    return CTCAlignment(
        start, stop, clean("confidence", confidence, dtype), clean("log_prob", log_prob, dtype)
    )


def aligned(
    logits: Array, lod: LoD, labels: Indices, label_lod: LoD, blank: int, normalisers: Array
) -> CTCAlignment:
    """Of checked arguments, in float64."""
    start, stop = np.empty_like(labels), np.empty_like(labels)
    confidence, log_prob = np.empty(len(labels)), np.empty(len(lod))
    FLOAT64.ctc_align(
        logits,
        normalisers,
        offsets=lod.offsets,
        labels=labels,
        label_offsets=label_lod.offsets,
        blank=blank,
        start=start,
        stop=stop,
        confidence=confidence,
        log_prob=log_prob,
        threads=get_num_threads(),
    )
    return CTCAlignment(start, stop, confidence, log_prob)


def ctc_greedy_decode(
    logits: ArrayLike, lod: LoDLike = None, *, blank: int = 0, batch_first: bool | None = None
) -> tuple[Indices, LoD]:
    """The likeliest class of each row, with repeats merged and then blanks dropped.

    Returns `labels` and `label_lod`, as `ctc_loss` takes them. Of equal logits the first wins, and
    NaN counts as `+inf`.
    """
    logits, lod = ragged_logits(logits, lod, batch_first)
    blank = checked_blank(blank, logits.shape[1], "logits")
    labels, lengths = np.empty(len(logits), np.int64), np.empty(len(lod), np.int64)
    count = kernels_for(logits.dtype, logits.shape[1]).ctc_greedy_decode(
        logits, lod.offsets, blank, labels=labels, lengths=lengths, threads=get_num_threads()
    )
    return labels[:count].copy(), LoD(lengths)
