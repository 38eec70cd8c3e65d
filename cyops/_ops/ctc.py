"""Connectionist temporal classification: the loss, its gradient, alignment, greedy decoding."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._arrays import empty
from .._checks import Array, check_matrix, clean, compute_dtype, flag, integer, whole_numbers
from .._kernels import FLOAT64, KERNELS
from .._lod import Indices, LoD, LoDLike, ragged_lod
from .._threads import get_num_threads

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


def checked_blank(blank: int, classes: int, of: str) -> int:
    """The blank's class. A negative one counts from the last."""
    blank = integer("blank", blank)
    if blank >= classes:
        raise ValueError(f"blank must be below the {classes} classes of {of}, got {blank}")
    if blank < -classes:
        raise ValueError(
            f"blank must be at least {-classes}, for the {classes} classes of {of}, got {blank}"
        )
    return blank % classes


def row_normalisers(logits: Array) -> Array:
    """(rows, 2): each row's peak, and the rest of its log-sum-exp, which is NaN for a bad row."""
    normalisers = empty((len(logits), 2), np.dtype(np.float64))
    KERNELS[logits.dtype].ctc_normalisers(logits, normalisers, threads=get_num_threads())
    return normalisers


def _checked_logits(logits: ArrayLike, lod: LoDLike, blank: int) -> tuple[Array, LoD, int]:
    array = clean("logits", logits, compute_dtype(logits=logits))
    check_matrix("logits", array, "(rows, classes)")
    rows, classes = array.shape
    blank = checked_blank(blank, classes, "logits")
    return array, ragged_lod(lod, rows, data="logits"), blank


def _checked_labels(
    labels: ArrayLike, label_lod: LoDLike, sequences: int, classes: int, blank: int
) -> tuple[Indices, LoD]:
    array = whole_numbers("labels", labels)
    if array.ndim != 1:
        raise ValueError(
            f"labels must be 1-D, one sequence's after another, got shape {array.shape}"
        )
    bad = (array.view(np.uint64) >= classes) | (array == blank)
    if bad.any():
        index = bad.argmax()
        raise ValueError(
            f"labels must be classes from 0 to {classes - 1} other than the blank, {blank}, "
            f"got {array[index]} at index {index}"
        )
    label_lod = ragged_lod(label_lod, len(array), "label_lod", "labels")
    if len(label_lod) != sequences:
        raise ValueError(
            f"label_lod must have a length for each of the {sequences} sequences of lod, "
            f"got {len(label_lod)}"
        )
    return array, label_lod


def _ctc(
    logits: ArrayLike,
    lod: LoDLike,
    labels: ArrayLike,
    label_lod: LoDLike,
    blank: int,
    zero_infinity: bool,
    with_grad: bool,
) -> tuple[Array, Any]:
    logits, lod, blank = _checked_logits(logits, lod, blank)
    labels, label_lod = _checked_labels(labels, label_lod, len(lod), logits.shape[1], blank)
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
            lod.lengths[again],
            labels[again.repeat(label_lod.lengths)],
            label_lod.lengths[again],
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
) -> Array:
    """Minus the log-probability of each sequence's labels, summed over all their alignments.

    `logits` is `(rows, classes)`, divided into sequences by `lod`. The log-softmax is applied here,
    so log-probabilities serve as well, and `-inf` rules a class out. `labels` is 1-D, divided by
    `label_lod`, and never holds `blank`. A negative `blank` counts from the last class.

    Labels that no alignment can give have the loss `inf`, or 0 with `zero_infinity`. So do those
    with a loss above 1e15, as when a class that they need is masked by -1e30. A row with NaN,
    `+inf` or only `-inf` makes its sequence's loss NaN. Sequences never affect each other.

    A float32 sequence whose loss float32 cannot resolve (above 1e6, or long and all but certain) is
    computed again from a float64 copy.
    """
    return _ctc(logits, lod, labels, label_lod, blank, zero_infinity, False)[0]


def ctc_loss_and_grad(
    logits: ArrayLike,
    lod: LoDLike,
    labels: ArrayLike,
    label_lod: LoDLike,
    *,
    blank: int = 0,
    zero_infinity: bool = False,
) -> tuple[Array, Array]:
    """`ctc_loss`, and the gradient of its sum with respect to `logits`.

    A sequence with an infinite loss has a zero gradient, and one with a NaN loss a NaN gradient.
    Working memory grows with a sequence's labels times the square root of its rows.
    """
    return _ctc(logits, lod, labels, label_lod, blank, zero_infinity, True)


def ctc_align(
    logits: ArrayLike, lod: LoDLike, labels: ArrayLike, label_lod: LoDLike, *, blank: int = 0
) -> CTCAlignment:
    """The rows of each label on its sequence's likeliest path. Arguments are as in `ctc_loss`.

    Where the loss is infinite there is no path: `log_prob` is `-inf`, `start` and `stop` are -1 and
    `confidence` is 0. Where it is NaN, so are `log_prob` and `confidence`. The labels of
    `ctc_greedy_decode` get the rows that it took them from.
    """
    logits, lod, blank = _checked_logits(logits, lod, blank)
    labels, label_lod = _checked_labels(labels, label_lod, len(lod), logits.shape[1], blank)
    start, stop = np.empty_like(labels), np.empty_like(labels)
    confidence, log_prob = np.empty(len(labels)), np.empty(len(lod))
    FLOAT64.ctc_align(
        logits,
        row_normalisers(logits),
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
    dtype = logits.dtype
    return CTCAlignment(
        start, stop, clean("confidence", confidence, dtype), clean("log_prob", log_prob, dtype)
    )


def ctc_greedy_decode(
    logits: ArrayLike, lod: LoDLike = None, *, blank: int = 0
) -> tuple[Indices, LoD]:
    """The likeliest class of each row, with repeats merged and then blanks dropped.

    Returns `labels` and `label_lod`, as `ctc_loss` takes them. Of equal logits the first wins, and
    NaN counts as `+inf`.
    """
    logits, lod, blank = _checked_logits(logits, lod, blank)
    best = np.empty(len(logits), np.int64)
    KERNELS[logits.dtype].ctc_best_classes(logits, best, threads=get_num_threads())
    changes = np.ones(len(best) + 1, bool)
    changes[1:-1] = best[1:] != best[:-1]
    changes[lod.offsets] = True
    (kept,) = (changes[:-1] & (best != blank)).nonzero()
    return best[kept], LoD(np.diff(kept.searchsorted(lod.offsets)))
