"""pytorch-crf's module on the kernels."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arrays import zeros
from .._checks import Array, choice, integer
from .._kernels import host
from .._lod import Indices, layout_of
from .._ops.crf import Chains, checked_path
from . import _crf_standard
from ._bridge.operator import Call, Operator
from ._bridge.tensors import (
    DTYPES,
    as_tensor,
    borrow,
    checked,
    copies,
    copy,
    is_dense,
    suits_kernels,
)
from ._bridge.tracing import Leaf, needs_standard_operators, run_standard

_REDUCTIONS = ("none", "sum", "mean", "token_mean")
_SHARED = ("transitions", "start_transitions", "end_transitions")


class _Options(NamedTuple):
    batch_first: bool


def _ragged(inputs: Sequence[Tensor], mask: Any, batch_first: bool) -> tuple[Chains, Indices]:
    """The steps that the mask leaves on, and the row of the emissions that holds each."""
    emissions, *shared = map(borrow, inputs)
    outer, inner, tags = emissions.shape
    for name, scores, shape in zip(_SHARED, shared, [(tags, tags), (tags,), (tags,)], strict=True):
        host.check_tensor(name, scores, shape, emissions.dtype)
    places = np.arange(outer * inner).reshape(outer, inner)
    mask = np.ones(places.shape, bool) if mask is None else mask
    places, mask = (places, mask) if batch_first else (places.T, mask.T)
    rows = places[mask]
    emissions = np.frombuffer(emissions, emissions.dtype).reshape(-1, tags).take(rows, 0)
    return Chains(layout_of(emissions.shape, mask.sum(1)), emissions, *shared), rows


def _time_major(call: Call) -> tuple[list[Tensor], list[Tensor]]:
    """For the standard operators: the scores, and then the mask and any tags."""
    emissions, *shared = call.inputs
    mask, *tags = [as_tensor(item) for item in call.indices]
    mask = torch.ones_like(emissions[..., 0], dtype=torch.bool) if mask is None else mask
    tags = [torch.where(item.long() == item, item.long(), -1) for item in tags]  # an index error
    indices = [item.to(emissions.device) for item in [mask, *tags]]
    if call.options.batch_first:
        emissions, indices = emissions.transpose(0, 1), [item.t() for item in indices]
    dtype = torch.promote_types(emissions.dtype, torch.float32)
    return [part.to(dtype) for part in [emissions, *shared]], indices


class _LogLikelihood(Operator):
    """Of emissions, transitions, start and end, with the indices mask and tags.

    There is no tape: running forward again is a small part of the backward pass.
    """

    def forward(self, call: Call, training: bool) -> list[Array]:
        chains, rows = _ragged(call.inputs, call.indices[0], *call.options)
        result = -chains.loss(checked_path(chains, call.indices[1].take(rows)))
        return [result, np.empty(0, result.dtype)] if training else [result]

    def backward(
        self, call: Call, tape: Tensor, upstream: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Any]:
        chains, rows = _ragged(call.inputs, call.indices[0], *call.options)
        path = checked_path(chains, call.indices[1].take(rows))
        scales = -copy(upstream[0]).astype(chains.emissions.dtype)
        _, (ragged, *shared) = chains.loss_and_grad(path, scales)
        grad = zeros(tuple(call.inputs[0].shape), ragged.dtype)
        grad.reshape(-1, ragged.shape[1])[rows] = ragged
        return [grad, *shared]

    def fake(self, call: Call, training: bool) -> list[Tensor]:
        emissions = call.inputs[0]
        result = emissions.new_empty(emissions.shape[0 if call.options.batch_first else 1])
        return [result, emissions.new_empty(0)] if training else [result]

    def standard(self, call: Call) -> Sequence[Tensor]:
        scores, (mask, tags) = _time_major(call)
        return [_crf_standard.log_likelihood(scores, tags, mask).to(call.inputs[0].dtype)]


_LOG_LIKELIHOOD = _LogLikelihood("CRF", _Options)


def _checked_call(module: "CRF", emissions: Any, **indices: Any) -> tuple[Call, bool]:
    """The call, and whether the kernels can serve it."""
    for name, value in {"emissions": emissions, **indices}.items():
        if not isinstance(value, Tensor) and (name != "mask" or value is not None):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    scores = [emissions, *[getattr(module, name) for name in _SHARED]]
    shape, count = tuple(emissions.shape), module.num_tags
    if len(shape) != 3 or shape[2] != count:
        axes = "batch, steps" if module.batch_first else "steps, batch"
        raise ValueError(f"emissions must have shape ({axes}, {count}), got {shape}")
    for name, value in indices.items():
        if value is not None and value.shape != shape[:2]:
            raise ValueError(f"{name} must have shape {shape[:2]}, got {tuple(value.shape)}")
    is_served = not needs_standard_operators([*scores, *indices.values()])
    if emissions.dtype not in DTYPES or not all([is_dense(s, [emissions.dtype]) for s in scores]):
        is_served = is_served and all([suits_kernels(part) for part in scores])
        scores = [checked("emissions", part) for part in scores] if is_served else scores
        dtype = torch.promote_types(scores[0].dtype, scores[1].dtype)
        scores = [part.to(dtype) for part in scores]
    if indices["mask"] is not None:
        indices["mask"] = indices["mask"].bool()
    return Call(scores, [*indices.values()], _Options(bool(module.batch_first))), is_served


class CRF(Leaf):
    """In place of `torchcrf.CRF`, with its parameters and results.

    Steps whose mask is 0 are left out wherever they lie, and their tags are not read.
    """

    def __init__(self, num_tags: int, batch_first: bool = False) -> None:
        super().__init__()
        self.num_tags, self.batch_first = integer("num_tags", num_tags, minimum=1), batch_first
        self.start_transitions = torch.nn.Parameter(torch.empty(self.num_tags))
        self.end_transitions = torch.nn.Parameter(torch.empty(self.num_tags))
        self.transitions = torch.nn.Parameter(torch.empty(self.num_tags, self.num_tags))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Uniform within 0.1."""
        for scores in (self.start_transitions, self.end_transitions, self.transitions):
            torch.nn.init.uniform_(scores, -0.1, 0.1)

    def extra_repr(self) -> str:
        return f"num_tags={self.num_tags}"

    def forward(
        self, emissions: Tensor, tags: Tensor, mask: Tensor | None = None, reduction: str = "sum"
    ) -> Tensor:
        """The log-likelihood of `tags`, whose negative is the loss.

        `reduction` is "none", "sum", "mean" over the sequences or "token_mean" over their steps.
        """
        reduction = choice("reduction", reduction, _REDUCTIONS)
        call, is_served = _checked_call(self, emissions, mask=mask, tags=tags)
        if is_served:
            (result,) = _LOG_LIKELIHOOD.run(call)
        else:
            (result,) = run_standard("CRF", _LOG_LIKELIHOOD.standard, call)
        if reduction == "token_mean":
            return result.sum() / (tags.numel() if mask is None else mask.bool().sum())
        return result if reduction == "none" else getattr(result, reduction)()

    @torch.compiler.disable
    def decode(self, emissions: Tensor, mask: Tensor | None = None) -> list[list[int]]:
        """The tags of each sequence's best path, for the steps that the mask leaves on."""
        call, is_served = _checked_call(self, emissions, mask=mask)
        if not is_served:
            with torch.no_grad():
                scores, (kept,) = _time_major(call)
                return _crf_standard.best_paths(scores, kept)
        chains, _ = _ragged(call.inputs, copies(call.indices[0]), *call.options)
        tags = chains.decode()[0].tolist()
        return [tags[start:stop] for start, stop in pairwise(chains.layout.starts.tolist())]
