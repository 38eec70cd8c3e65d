"""pytorch-crf's module on the kernels.

The standard operators here take emissions of (steps, batch, tags), and tags and a boolean mask of
(steps, batch). Their `scores` are the emissions, transitions, start and end.
"""

from collections.abc import Sequence
from itertools import pairwise
from time import perf_counter
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from .._arrays import zeros
from .._checks import Array, check_shape, choice, integer
from .._kernels import host
from .._lod import Indices, layout_of
from .._ops.crf import Chains, checked_path
from .._process.report import open_reports
from .._ragged import rows_of_mask
from ._bridge.operator import Call, Operator
from ._bridge.private import outside_graphs
from ._bridge.tensors import adopt_thread_limit, as_tensor, borrow, copies, copy, in_one_dtype
from ._bridge.tracing import Leaf, refuse_recording
from ._ctc import IMPOSSIBLE

REDUCTIONS = ("none", "sum", "mean", "token_mean")
_SHARED = ("transitions", "start_transitions", "end_transitions")
# The private methods that each public one of pytorch-crf's calls, and ours does not.
_HELPERS = {
    "forward": ("_validate", "_compute_score", "_compute_normalizer"),
    "decode": ("_validate", "_viterbi_decode"),
}


class _Indices(NamedTuple):
    mask: Any
    tags: Any


class _Options(NamedTuple):
    batch_first: bool


def _path_score(scores: list[Tensor], tags: Tensor, mask: Tensor) -> Tensor:
    emissions, transitions, start, end = scores
    tags, count = torch.where(mask, tags, 0), start.shape[0]
    score = torch.where(mask, emissions.gather(2, tags.unsqueeze(2)).squeeze(2), 0).sum(0)
    # One more tag stands for the time before the first step.
    moves = torch.cat([transitions, start.unsqueeze(0)]).flatten()
    last = torch.full_like(score, count, dtype=tags.dtype)
    for tag, is_on in zip(tags.unbind(0), mask.unbind(0), strict=True):
        score = score + torch.where(is_on, moves.gather(0, last * count + tag), 0)
        last = torch.where(is_on, tag, last)
    return score + torch.cat([end, end.new_zeros(1)]).gather(0, last)


def _log_likelihood(scores: list[Tensor], tags: Tensor, mask: Tensor) -> Tensor:
    emissions, transitions, start, end = [part.clamp(min=IMPOSSIBLE) for part in scores]
    is_bad = mask.unsqueeze(2) & ~(emissions < torch.inf)  # kept from the shared gradients
    spoilt = torch.where(is_bad.any(2).any(0), torch.nan, 0).unsqueeze(1).to(emissions.dtype)
    nan_or_zero = (torch.where(mask.unsqueeze(2), emissions, 0) * spoilt).sum((0, 2))
    emissions = torch.where(mask.unsqueeze(2) & ~is_bad, emissions, 0)
    logs = emissions.new_zeros(emissions.shape[1:])
    has_begun = mask.new_zeros(mask.shape[1], 1)
    for emission, is_on in zip(emissions.unbind(0), mask.unsqueeze(2).unbind(0), strict=True):
        reached = torch.where(has_begun, (logs.unsqueeze(2) + transitions).logsumexp(1), start)
        logs, has_begun = torch.where(is_on, reached + emission, logs), has_begun | is_on
    log_z = torch.where(has_begun.squeeze(1), (logs + end).logsumexp(1), 0)
    score = _path_score(scores, tags, mask)
    is_settled = (score == -torch.inf) | nan_or_zero.isnan()
    return torch.where(is_settled, -torch.inf, score - log_z) + nan_or_zero


def _standard_paths(scores: list[Tensor], mask: Tensor) -> list[list[int]]:
    emissions, transitions, start, end = scores
    logs = emissions.new_zeros(emissions.shape[1:])
    has_begun, choices = mask.new_zeros(mask.shape[1], 1), []
    for emission, is_on in zip(emissions, mask.unsqueeze(2), strict=True):
        reached, choice = (logs.unsqueeze(2) + transitions).max(1)
        logs = torch.where(is_on, torch.where(has_begun, reached, start) + emission, logs)
        has_begun = has_begun | is_on
        choices.append(choice)
    score, tag = (logs + end).max(1)
    tags = torch.empty_like(mask, dtype=tag.dtype)
    for step in reversed(range(len(choices))):
        tags[step] = tag
        tag = torch.where(mask[step], choices[step].gather(1, tag.unsqueeze(1)).squeeze(1), tag)
    tags = torch.where(score.isfinite(), tags, -1).cpu()
    return [path[kept].tolist() for path, kept in zip(tags.t(), mask.cpu().t(), strict=True)]


def _time_major(call: Call) -> tuple[list[Tensor], Tensor, Any]:
    """The scores, the mask and any tags, for the standard operators."""
    emissions, *shared = call.inputs
    mask, tags = as_tensor(call.indices.mask), as_tensor(call.indices.tags)

    def ordered(x: Tensor) -> Tensor:
        return (x.transpose(0, 1) if call.options.batch_first else x).to(emissions.device)

    if mask is None:
        mask = torch.ones_like(emissions[..., 0], dtype=torch.bool)
    if tags is not None:
        tags = ordered(torch.where(tags.long() == tags, tags.long(), -1))  # -1 is an index error
    return [ordered(emissions), *shared], ordered(mask), tags


def _ragged(call: Call, mask: Any) -> tuple[Chains, Indices]:
    """The steps that the mask leaves on, and the row of the emissions that holds each."""
    emissions, *shared = map(borrow, call.inputs)
    batch_first, tags = call.options.batch_first, emissions.shape[2]
    for name, scores, shape in zip(_SHARED, shared, [(tags, tags), (tags,), (tags,)], strict=True):
        host.check_tensor(name, scores, shape, emissions.dtype)
    mask = np.ones(emissions.shape[:2], bool) if mask is None else mask
    rows = rows_of_mask(mask, batch_first)
    emissions = np.frombuffer(emissions, emissions.dtype).reshape(-1, tags).take(rows, 0)
    return Chains(layout_of(emissions.shape, mask.sum(int(batch_first))), emissions, shared), rows


class _LogLikelihood(Operator):
    """Each sequence's log-likelihood. It keeps no tape, as running forward again costs little."""

    def forward(self, call: Call, training: bool) -> list[Array]:
        chains, rows = _ragged(call, call.indices.mask)
        result = -chains.loss(checked_path(chains, call.indices.tags.take(rows)))
        return [result, np.empty(0, result.dtype)] if training else [result]

    def backward(
        self, call: Call, tape: Tensor, upstream: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Any]:
        chains, rows = _ragged(call, call.indices.mask)
        path = checked_path(chains, call.indices.tags.take(rows))
        scales = -copy(upstream[0]).astype(chains.emissions.dtype)
        _, (ragged, *shared) = chains.loss_and_grad(path, scales)
        grad = zeros(tuple(call.inputs[0].shape), ragged.dtype)
        grad.reshape(-1, ragged.shape[1])[rows] = ragged
        return [grad, *shared]

    def shapes(self, call: Call) -> list[Sequence[Any]]:
        emissions, *_ = call.inputs
        return [[emissions.shape[0 if call.options.batch_first else 1]], [0]]

    def standard(self, call: Call) -> Sequence[Tensor]:
        scores, mask, tags = _time_major(call)
        return [_log_likelihood(scores, tags, mask)]


_LOG_LIKELIHOOD = _LogLikelihood("CRF", _Indices, _Options)


def checked_call(module: Any, emissions: Any, mask: Any, tags: Any) -> Call:
    """Checks the arguments of our CRF or pytorch-crf's, as a `Call`. Mask and tags may be None."""
    scores = in_one_dtype({"emissions": emissions, **{n: getattr(module, n) for n in _SHARED}})
    shape, count = tuple(emissions.shape), module.num_tags
    if len(shape) != 3 or shape[2] != count:
        axes = "batch, steps" if module.batch_first else "steps, batch"
        raise ValueError(f"emissions must have shape ({axes}, {count}), got {shape}")
    for name, value in [("mask", mask), ("tags", tags)]:
        if isinstance(value, Tensor):
            check_shape(name, value, shape[:2])
        elif value is not None:
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    indices = _Indices(None if mask is None else mask.bool(), tags)
    return Call(scores, indices, _Options(bool(module.batch_first)))


def log_likelihood(call: Call, reduction: str) -> Tensor:
    (result,), (mask, tags) = _LOG_LIKELIHOOD(call), call.indices
    if reduction == "token_mean":
        return result.sum() / (tags.numel() if mask is None else mask.sum())
    return result if reduction == "none" else getattr(result, reduction)()


def best_paths(call: Call) -> list[list[int]]:
    if not _LOG_LIKELIHOOD.takes(call.inputs[0], [*call.inputs, call.indices.mask]):
        with torch.no_grad():
            return _standard_paths(*_time_major(call)[:2])
    adopt_thread_limit()
    began = perf_counter()
    chains, _ = _ragged(call, copies(call.indices.mask))
    tags = chains.decode()[0].tolist()
    if open_reports:
        _LOG_LIKELIHOOD.report(call, began, 1)
    return [tags[start:stop] for start, stop in pairwise(chains.layout.starts.tolist())]


def _check_helpers(module: "CRF", method: str) -> None:
    for name in _HELPERS[method]:
        if getattr(type(module), name) is not _refuse_helper or name in module.__dict__:
            raise TypeError(
                f"cyops.torch.CRF.{method} would not call your {name}, as pytorch-crf's does; "
                f"override {method} instead"
            )


def _refuse_helper(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "cyops.torch.CRF lacks pytorch-crf's private methods. For the best paths use decode; for "
        "a path's score less log Z, forward(reduction='none'); for log Z, cyops.crf_marginals"
    )


class CRF(Leaf):
    """A linear-chain conditional random field, in place of pytorch-crf's `torchcrf.CRF`.

    It has the same parameters and results, and loads that module's `state_dict`.

    Parameters
    ----------
    num_tags : int
        The number of tags.
    batch_first : bool, default False
        Whether the inputs begin with (batch, steps) instead of (steps, batch).

    Attributes
    ----------
    transitions : Parameter
        (num_tags, num_tags): the score of going from the row's tag to the column's.
    start_transitions, end_transitions : Parameter
        (num_tags,): the scores of a sequence's first tag and of its last.

    Notes
    -----
    Masked steps are left out wherever they lie, and their tags are not read. Empty sequences and
    scores that are not finite are treated as in `cyops.crf_loss` and `cyops.crf_decode`.

    Half precision gives a float32 result. Other devices and tracers get a loop of standard
    operators, so an exported graph has a fixed number of steps.

    The module lacks pytorch-crf's private methods, such as `_viterbi_decode`. Calling or overriding
    one is an error that says what to use instead.

    Examples
    --------
    >>> import torch
    >>> import cyops.torch
    >>> crf = cyops.torch.CRF(3, batch_first=True)
    >>> tags = torch.tensor([[2, 0, 1], [1, 1, 0]])
    >>> emissions, mask = 5 * torch.eye(3)[tags], torch.tensor([[1, 1, 1], [1, 1, 0]])
    >>> loss = -crf(emissions, tags, mask)
    >>> loss.backward()
    >>> crf.decode(emissions, mask)
    [[2, 0, 1], [1, 1]]
    """

    _validate = _compute_score = _compute_normalizer = _viterbi_decode = _refuse_helper

    def __init__(self, num_tags: int, batch_first: bool = False) -> None:
        super().__init__()
        self.num_tags, self.batch_first = integer("num_tags", num_tags, minimum=1), batch_first
        self.start_transitions = torch.nn.Parameter(torch.empty(self.num_tags))
        self.end_transitions = torch.nn.Parameter(torch.empty(self.num_tags))
        self.transitions = torch.nn.Parameter(torch.empty(self.num_tags, self.num_tags))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws all the scores anew, uniformly between -0.1 and 0.1."""
        for scores in (self.start_transitions, self.end_transitions, self.transitions):
            torch.nn.init.uniform_(scores, -0.1, 0.1)

    def extra_repr(self) -> str:
        return f"num_tags={self.num_tags}, cyops=float"

    def forward(
        self, emissions: Tensor, tags: Tensor, mask: Tensor | None = None, reduction: str = "sum"
    ) -> Tensor:
        """Computes the log-likelihood of the given tags. Its negative is the loss.

        Parameters
        ----------
        emissions : Tensor
            The score of each tag at each step, (steps, batch, num_tags).
        tags : Tensor
            The true tags, (steps, batch).
        mask : Tensor, optional
            (steps, batch). Steps where it is 0 are left out. By default all steps count.
        reduction : {"sum", "none", "mean", "token_mean"}, default "sum"
            "mean" divides the sum by the number of sequences, and "token_mean" by the number of
            steps that count.

        Returns
        -------
        Tensor
            A scalar, or (batch,) if `reduction` is "none".
        """
        reduction = choice("reduction", reduction, REDUCTIONS)
        _check_helpers(self, "forward")
        if tags is None:
            raise TypeError("tags must be a tensor, got NoneType")
        return log_likelihood(checked_call(self, emissions, mask, tags), reduction)

    @outside_graphs
    def decode(self, emissions: Tensor, mask: Tensor | None = None) -> list[list[int]]:
        """Finds the best path of tags for each sequence.

        Parameters
        ----------
        emissions, mask : Tensor
            As in `forward`. The mask is optional.

        Returns
        -------
        list of lists of int
            For each sequence, the tags of the steps that the mask leaves on.

        Notes
        -----
        No graph can hold lists, so this method refuses to be traced. Trace the model as far as its
        emissions, and call `decode` on the graph's results.
        """
        refuse_recording(
            "cyops.torch.CRF.decode gives lists, which a graph would keep as constants; trace the "
            "model as far as its emissions, and call decode on the graph's results",
            [emissions],
        )
        _check_helpers(self, "decode")
        return best_paths(checked_call(self, emissions, mask, None))
