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
        """The gradients are those of `loss @ scales`."""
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
        """The kernels, a zero for each sequence, and the first two arguments of every pass."""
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
    """For each sequence, minus the log-probability of its `tags` among all paths: log Z - score.

    A path scores its `start`, its `emissions` (rows, tags), its `transitions` (from, to) and its
    `end`. Any score may be `-inf`, and forbidden `tags` have the loss `inf`. A score of NaN or
    `+inf` makes the loss NaN. An empty sequence has one path, which scores 0.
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
    """`crf_loss`, and the gradients of its sum.

    A sequence with an infinite loss has a zero gradient. One with a NaN loss has NaN in its own
    rows, and adds nothing to the other gradients.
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
    """Each tag's probability in each row, in the form of `emissions`, and each sequence's log Z.

    With log-probabilities as scores, they are a hidden Markov model's posteriors and
    log-likelihood. A sequence with no path has zeros, and a log Z of `-inf`.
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
    """The tags of each sequence's best path, one for each row of `emissions`, and its score.

    The lowest tag wins a tie, from the last row back. Where the score is `-inf` or NaN, the tags
    are -1.
    """
    chains = _checked_chains(emissions, lod, transitions, start, end, batch_first)
    path, score = chains.decode()
    if chains.emissions.ndim == 3:
        padded = np.zeros(chains.emissions.shape[:2], np.int64)
        path = scatter_rows(path, chains.layout.lengths, padded, batch_first)
    return path, score
