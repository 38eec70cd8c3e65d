"""The linear-chain conditional random field: its loss, gradients, marginals and best path."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._arrays import new_rows
from .._checks import Array, any_array, check_shape, clean, compute_dtype, shaped, whole_numbers
from .._kernels import kernels_for
from .._lod import Indices, Layout, LoDLike, layout_of
from .._ragged import scatter_rows, unpad
from .._threads import get_num_threads


class CRFGradients(NamedTuple):
    """The gradients that `crf_loss_and_grad` returns, each shaped like its input.

    Attributes
    ----------
    emissions : ndarray
        The gradient of the emissions. It is zero in any padding.
    transitions : ndarray
        The gradient of the transitions, `(tags, tags)`.
    start, end : ndarray or None
        The gradients of the start and end scores, `(tags,)`. Each is None if it was not given.

    Examples
    --------
    >>> _, grad = cyops.crf_loss_and_grad(np.zeros((3, 2)), None, [0, 1, 1], np.zeros((2, 2)))
    >>> grad.emissions.shape, grad.transitions.shape, grad.start
    ((3, 2), (2, 2), None)
    """

    emissions: Array
    transitions: Array
    start: Array | None
    end: Array | None


class Chains(NamedTuple):
    """A checked batch, in one dtype. Its paths are ragged, even if the emissions are padded."""

    layout: Layout
    emissions: Array
    shared: Sequence[Any]  # transitions, start and end: arrays, or the memory of tensors

    def loss(self, path: Indices) -> Array:
        kernels, loss, *batch = self._start()
        kernels.crf_loss(*batch, path, loss=loss, threads=get_num_threads())
        return loss

    def loss_and_grad(self, path: Indices, scales: Array | None = None) -> tuple[Array, Any]:
        """Returns the losses and the gradients of their sum, weighted by any `scales`."""
        kernels, loss, *batch = self._start()
        tags = self.emissions.shape[-1]
        grad = new_rows(self.emissions.shape, loss.dtype, self.layout.has_padding)
        shared = np.zeros((tags + 2, tags), loss.dtype)
        kernels.crf_loss_and_grad(
            *batch, path, scales, loss=loss, grad_emissions=grad, grad_shared=shared,
            threads=get_num_threads(),
        )  # fmt: skip
        return loss, CRFGradients(grad, shared[:tags].T.copy(), *map(np.array, shared[tags:]))

    def marginals(self) -> tuple[Array, Array]:
        kernels, log_z, *batch = self._start()
        marginals = new_rows(self.emissions.shape, log_z.dtype, self.layout.has_padding)
        kernels.crf_marginals(*batch, marginals=marginals, log_z=log_z, threads=get_num_threads())
        return marginals, log_z

    def decode(self) -> tuple[Indices, Array]:
        kernels, score, *batch = self._start()
        path = np.empty(sum(self.layout.lengths.tolist()), np.int64)
        kernels.crf_decode(*batch, path=path, score=score, threads=get_num_threads())
        return path, score

    def _start(self) -> tuple[Any, ...]:
        """Returns the kernels, a zero for each sequence, and every kernel's first two arguments."""
        kernels = kernels_for(self.emissions.dtype, self.emissions.shape[-1])
        results = np.zeros(len(self.layout.lengths), self.emissions.dtype)
        return kernels, results, kernels.Schedule(self.layout), (self.emissions, *self.shared)


def _checked_chains(
    emissions: ArrayLike,
    lod: LoDLike,
    transitions: ArrayLike,
    start: ArrayLike | None,
    end: ArrayLike | None,
    batch_first: bool,
) -> Chains:
    dtype = compute_dtype(emissions=emissions, transitions=transitions, start=start, end=end)
    emissions = clean("emissions", emissions, dtype)
    if emissions.ndim not in (2, 3) or emissions.shape[-1] == 0:
        raise ValueError(
            f"emissions must be ragged, (rows, tags), or padded, (steps, batch, tags), with at "
            f"least one tag, got shape {emissions.shape}"
        )
    layout = layout_of(emissions.shape, lod, batch_first, data="emissions")
    tags = emissions.shape[-1]
    transitions = shaped("transitions", transitions, dtype, (tags, tags), "(tags, tags)")
    edges = [
        np.zeros(tags, dtype) if edge is None else shaped(name, edge, dtype, (tags,), "(tags,)")
        for name, edge in (("start", start), ("end", end))
    ]
    return Chains(layout, emissions, (transitions, *edges))


def checked_path(chains: Chains, tags: ArrayLike, batch_first: bool = False) -> Indices:
    tags, count = any_array("tags", tags), chains.emissions.shape[-1]
    check_shape("tags", tags, chains.emissions.shape[:-1], "emissions.shape[:-1]")
    if tags.ndim == 2:
        tags = unpad(tags, chains.layout.lengths, batch_first=batch_first)
    path = whole_numbers("tags", tags)
    if path.view(np.uint64).max(initial=0) >= count:
        bad = path[path.view(np.uint64) >= count][0]
        raise ValueError(f"tags must be from 0 to {count - 1}, except in padding, got {bad}")
    return path


def crf_loss(
    emissions: ArrayLike,
    lod: LoDLike,
    tags: ArrayLike,
    transitions: ArrayLike,
    *,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
    batch_first: bool = False,
) -> Array:
    """Computes the negative log-likelihood of each sequence's tags under a linear-chain CRF.

    A path gives one tag to each row. The score of a path `y` is::

        start[y[0]] + sum(emissions[t, y[t]]) + sum(transitions[y[t - 1], y[t]]) + end[y[-1]]

    The loss is log Z minus the score of `tags`, where Z is the sum of `exp(score)` over all paths.
    A score of `-inf` forbids the paths that use it.

    Parameters
    ----------
    emissions : array_like
        The score of each tag in each row. It is ragged, `(rows, tags)`, or padded,
        `(steps, batch, tags)`.
    lod : LoD, array_like of int or None
        The length of each sequence. None means that a ragged batch is one sequence, or that a
        padded batch has no padding.
    tags : array_like of int
        The true tag of each row, of shape `emissions.shape[:-1]`. Its padding is not read.
    transitions : array_like
        The score of each move, `(tags, tags)`, indexed as `[from, to]`. flair's matrix is indexed
        as `[to, from]`, so pass its transpose.
    start, end : array_like, optional
        The scores of starting and of ending with each tag, `(tags,)`. They default to zeros.
    batch_first : bool, default False
        Whether padded arrays start with `(batch, steps)` rather than `(steps, batch)`.

    Returns
    -------
    loss : ndarray
        The loss of each sequence, `(batch,)`.

    Notes
    -----
    - An empty sequence has one path, which scores 0.
    - The loss is `inf` if `tags` is a forbidden path, or if every path is forbidden.
    - A score of NaN or `+inf` gives a NaN loss to the sequences that may use it.
    - Results stay right when scores differ by more than `exp` can span. A tag is summed in a slower
      way if the only paths that reach it score 55 below the best (620 in float64).
    - Rounding errors grow with the size of the scores, and with how far a path falls behind the
      best, because each row rounds both once more. With either in the thousands, float32 marginals
      have about three digits. Use float64 for more.

    Examples
    --------
    With equal scores, each of the 8 paths through three rows is equally likely.

    >>> loss = cyops.crf_loss(np.zeros((3, 2)), None, [0, 1, 1], np.zeros((2, 2)))
    >>> np.exp(-loss).round(3).tolist()
    [0.125]
    """
    chains = _checked_chains(emissions, lod, transitions, start, end, batch_first)
    return chains.loss(checked_path(chains, tags, batch_first))


def crf_loss_and_grad(
    emissions: ArrayLike,
    lod: LoDLike,
    tags: ArrayLike,
    transitions: ArrayLike,
    *,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
    batch_first: bool = False,
) -> tuple[Array, CRFGradients]:
    """Computes `crf_loss`, and the gradients of its sum over the sequences.

    Parameters
    ----------
    emissions, lod, tags, transitions, start, end : array_like
        As in `crf_loss`.
    batch_first : bool, default False
        As in `crf_loss`.

    Returns
    -------
    loss : ndarray
        The loss of each sequence, `(batch,)`.
    gradients : CRFGradients
        The gradients of `emissions`, `transitions`, `start` and `end`.

    Notes
    -----
    A sequence with an infinite loss has a zero gradient. A sequence with a NaN loss has NaN in its
    own rows of the emissions' gradient, and adds nothing to the other gradients.

    Examples
    --------
    >>> loss, grad = cyops.crf_loss_and_grad(np.zeros((2, 2)), None, [0, 1], np.zeros((2, 2)))
    >>> grad.emissions.round(3).tolist()
    [[-0.5, 0.5], [0.5, -0.5]]
    """
    chains = _checked_chains(emissions, lod, transitions, start, end, batch_first)
    loss, (*always, grad_start, grad_end) = chains.loss_and_grad(
        checked_path(chains, tags, batch_first)
    )
    edges = (None if start is None else grad_start, None if end is None else grad_end)
    return loss, CRFGradients._make([*always, *edges])


def crf_marginals(
    emissions: ArrayLike,
    lod: LoDLike,
    transitions: ArrayLike,
    *,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
    batch_first: bool = False,
) -> tuple[Array, Array]:
    """Computes the probability of each tag in each row under a linear-chain CRF.

    If the scores are the log-probabilities of a hidden Markov model, the marginals are its
    posteriors, and log Z is its log-likelihood.

    Parameters
    ----------
    emissions, lod, transitions, start, end : array_like
        As in `crf_loss`.
    batch_first : bool, default False
        As in `crf_loss`.

    Returns
    -------
    marginals : ndarray
        The probabilities, shaped like `emissions`. They are zero in any padding.
    log_z : ndarray
        For each sequence, the logarithm of the sum of `exp(score)` over all paths, `(batch,)`.

    Notes
    -----
    A sequence in which every path is forbidden has zero marginals and a log Z of `-inf`. A score of
    NaN or `+inf` gives NaN in the sequences that may use it. See `crf_loss` for the precision.

    Examples
    --------
    >>> marginals, log_z = cyops.crf_marginals(np.log([[1, 3], [1, 1]]), None, np.zeros((2, 2)))
    >>> marginals.round(3).tolist()
    [[0.25, 0.75], [0.5, 0.5]]
    """
    return _checked_chains(emissions, lod, transitions, start, end, batch_first).marginals()


def crf_decode(
    emissions: ArrayLike,
    lod: LoDLike,
    transitions: ArrayLike,
    *,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
    batch_first: bool = False,
) -> tuple[Indices, Array]:
    """Finds each sequence's best path under a linear-chain CRF, by the Viterbi algorithm.

    Parameters
    ----------
    emissions, lod, transitions, start, end : array_like
        As in `crf_loss`.
    batch_first : bool, default False
        As in `crf_loss`.

    Returns
    -------
    tags : ndarray of int64
        The tag of each row, of shape `emissions.shape[:-1]`. It is zero in any padding.
    score : ndarray
        The score of each sequence's best path, `(batch,)`.

    Notes
    -----
    Ties are settled from the last row back, and the lowest tag wins. The score is `-inf` if every
    path is forbidden, and NaN if the sequence may use a score of NaN or `+inf`. In both cases all
    the tags of that sequence are -1.

    Examples
    --------
    >>> stay = [[0, -np.inf], [-np.inf, 0]]  # the tag may never change
    >>> tags, score = cyops.crf_decode([[1, 0], [0, 3], [1, 0]], None, stay)
    >>> tags.tolist(), score.round(3).tolist()
    ([1, 1, 1], [3.0])
    """
    chains = _checked_chains(emissions, lod, transitions, start, end, batch_first)
    path, score = chains.decode()
    if chains.emissions.ndim == 3:
        padded = np.zeros(chains.emissions.shape[:2], np.int64)
        path = scatter_rows(path, chains.layout.lengths, padded, batch_first)
    return path, score
