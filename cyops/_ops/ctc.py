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

# A float32 sequence beyond either limit is computed again in float64. Beyond the first, its
# lattice's exponents would not be exact. Beyond the second, the rounding at each step, about 4e-8,
# would show in its loss.
_FLOAT32_LOSS = 1e6
_FLOAT32_STEPS_PER_LOSS = 500


class CTCAlignment(NamedTuple):
    """The rows that `ctc_align` finds for each label.

    Rows are counted from the start of their own sequence. The first three fields have one entry for
    each label, in the order of the labels.

    Attributes
    ----------
    start : ndarray of int64
        The first row of each label.
    stop : ndarray of int64
        The row after the last row of each label.
    confidence : ndarray
        The mean probability of each label over its rows.
    log_prob : ndarray
        The log-probability of each sequence's path, `(batch,)`.

    Examples
    --------
    >>> found = cyops.ctc_align(np.log([[0.9, 0.1], [0.2, 0.8]]), None, [1], None)
    >>> found.start.tolist(), found.confidence.round(3).tolist()
    ([1], [0.8])
    """

    start: Indices
    stop: Indices
    confidence: Array
    log_prob: Array


def row_normalisers(logits: Array) -> Array:
    """Returns each row's log-sum-exp as two terms, (rows, 2): the largest logit, and the rest.

    The second term is NaN for a row with NaN, `+inf` or only `-inf`.
    """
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
    """Computes the CTC loss of each sequence.

    The loss is minus the natural logarithm of the probability of the sequence's labels, which is
    summed over all the ways of aligning them with its rows.

    Parameters
    ----------
    logits : array_like
        The score of each class in each row. It is ragged, `(rows, classes)`, or padded and 3-D. The
        log-softmax is applied here, so log-probabilities serve as well.
    lod : LoD, array_like of int or None
        The length of each sequence. None means that a ragged batch is one sequence, or that a
        padded batch has no padding.
    labels : array_like of int
        The labels of all the sequences, one sequence after another, as `pack` gives them. The array
        is 1-D, and never holds the blank.
    label_lod : LoD, array_like of int or None
        The number of labels of each sequence. None means one sequence.
    blank : int, default 0
        The class that stands for no label. A negative number counts from the last class.
    zero_infinity : bool, default False
        Whether to return 0 in place of an infinite loss.
    batch_first : bool, optional
        Required for padded logits: True for `(batch, steps, classes)`, and False for
        `(steps, batch, classes)`.

    Returns
    -------
    loss : ndarray
        The loss of each sequence, `(batch,)`.

    Notes
    -----
    Sequences never affect each other, so each of these cases concerns only its own sequence.

    - With no labels, the loss is that of a blank in every row.
    - With too few rows for the labels, the loss is `inf`. Each label needs a row, and two equal
      labels in succession need a blank row between them.
    - A loss above 1e15 also counts as `inf`. That happens when a class that the labels need is
      masked by -1e30.
    - A logit of `-inf` rules out its class in its row.
    - A row with NaN, `+inf` or only `-inf` makes the loss NaN.

    A float32 sequence is computed again in float64 if float32 cannot resolve its loss. That is so
    if the loss is above 1e6, or if the sequence is long and its labels are all but certain.

    Examples
    --------
    >>> logits = np.log([[0.5, 0.5], [0.5, 0.5]])
    >>> loss = cyops.ctc_loss(logits, [2], [1], [1])
    >>> np.exp(-loss).round(3).tolist()  # three of the four paths give the label
    [0.75]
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
    """Computes `ctc_loss`, and the gradient of its sum over the sequences.

    Parameters
    ----------
    logits, lod, labels, label_lod : array_like
        As in `ctc_loss`.
    blank : int, default 0
        As in `ctc_loss`.
    zero_infinity, batch_first : bool, optional
        As in `ctc_loss`.

    Returns
    -------
    loss : ndarray
        The loss of each sequence, `(batch,)`.
    grad_logits : ndarray
        The gradient, shaped like `logits`. It is zero in any padding.

    Notes
    -----
    A sequence with an infinite loss has a zero gradient, and one with a NaN loss has a NaN
    gradient. Working memory grows with a sequence's labels times the square root of its rows.

    Examples
    --------
    >>> loss, grad = cyops.ctc_loss_and_grad(np.log([[0.25, 0.75]]), [1], [1], [1])
    >>> grad.round(3).tolist()
    [[0.25, -0.25]]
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
    """Finds the rows of each label on the likeliest path that gives a sequence's labels.

    This is also called forced alignment. The search is exact. To align words rather than labels,
    use `CTCDecoder.align`.

    Parameters
    ----------
    logits, lod, labels, label_lod : array_like
        As in `ctc_loss`.
    blank : int, default 0
        As in `ctc_loss`.
    batch_first : bool, optional
        As in `ctc_loss`.

    Returns
    -------
    CTCAlignment
        The `start`, `stop` and `confidence` of each label, and the `log_prob` of each path.

    Notes
    -----
    - Where `ctc_loss` is infinite, there is no path. Then `start` and `stop` are -1, `confidence`
      is 0, and `log_prob` is `-inf`.
    - Where `ctc_loss` is NaN, `start` and `stop` are -1, and the other two fields are NaN.
    - The labels that `ctc_greedy_decode` gives are aligned with the rows that it took them from.
    - Time grows with a sequence's rows times its labels. The memory of each thread grows with that
      product to the power 2/3.

    Examples
    --------
    >>> logits = 9.0 * np.eye(3)[[0, 1, 1, 0, 2]]
    >>> found = cyops.ctc_align(logits, [5], [1, 2], [2])
    >>> found.start.tolist(), found.stop.tolist()
    ([1, 4], [3, 5])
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
    """Does the work of `ctc_align` on checked arguments. The floating results are float64."""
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
    """Takes the likeliest class of each row, merges repeats, and then drops the blanks.

    Parameters
    ----------
    logits, lod : array_like
        As in `ctc_loss`.
    blank : int, default 0
        As in `ctc_loss`.
    batch_first : bool, optional
        As in `ctc_loss`.

    Returns
    -------
    labels : ndarray of int64
        The labels of all the sequences, one sequence after another.
    label_lod : LoD
        The number of labels of each sequence.

    Notes
    -----
    If logits are equal, the first class wins. NaN counts as `+inf`.

    Examples
    --------
    >>> labels, label_lod = cyops.ctc_greedy_decode(9.0 * np.eye(3)[[1, 1, 0, 1, 2]])
    >>> labels.tolist(), label_lod.lengths.tolist()
    ([1, 1, 2], [3])
    """
    logits, lod = ragged_logits(logits, lod, batch_first)
    blank = checked_blank(blank, logits.shape[1], "logits")
    labels, lengths = np.empty(len(logits), np.int64), np.empty(len(lod), np.int64)
    count = kernels_for(logits.dtype, logits.shape[1]).ctc_greedy_decode(
        logits, lod.offsets, blank, labels=labels, lengths=lengths, threads=get_num_threads()
    )
    return labels[:count].copy(), LoD(lengths)
