"""The CRF as loops of PyTorch's standard operators, for tracers and other devices.

Emissions are (steps, batch, tags). Tags and the boolean mask are (steps, batch).
"""

import torch
from torch import Tensor

_IMPOSSIBLE = -1e30  # a score; -inf would give NaN gradients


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


def log_likelihood(scores: list[Tensor], tags: Tensor, mask: Tensor) -> Tensor:
    """`scores` are the emissions, transitions, start and end."""
    emissions, transitions, start, end = [part.clamp(min=_IMPOSSIBLE) for part in scores]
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


def best_paths(scores: list[Tensor], mask: Tensor) -> list[list[int]]:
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
