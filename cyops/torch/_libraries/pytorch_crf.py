"""pytorch-crf's methods, for the calls in which it means what `cyops.torch.CRF` does."""

from typing import Any

from torch import Tensor

from .._bridge.operator import is_training
from .._bridge.tensors import DTYPES, suits_kernels
from .._bridge.tracing import FOLLOWED, is_compiling, obstacle
from .._crf import REDUCTIONS, best_paths, checked_call, log_likelihood

_NOT_FINITE = "scores that are not finite"


def _obstacle(module: Any, emissions: Any, tags: Any, mask: Any) -> str | None:
    """Why the library must run this call, or None. Bad arguments raise the library's own errors."""
    if reason := obstacle(module.transitions, (emissions, tags, mask, *module.parameters())):
        return reason
    if is_compiling():
        return FOLLOWED
    if not (suits_kernels(emissions) and emissions.numel() and module.transitions.dtype in DTYPES):
        return "unusual arguments"
    module._validate(emissions, tags=tags, mask=mask)
    if mask is None:
        return None
    steps = mask if module.batch_first else mask.t()
    # The library ends a sequence at the count of its mask, and scales its scores by the mask.
    is_plain = steps[:, 1:].le(steps[:, :-1]).all() and steps.eq(steps.bool()).all()
    return None if is_plain else "a mask with gaps or weights"


def forward(
    module: Any, emissions: Tensor, tags: Tensor, mask: Any = None, reduction: str = "sum"
) -> Any:
    if reason := _obstacle(module, emissions, tags, mask):
        return reason
    live = tags if mask is None else tags[mask.bool()]
    least, most = live.aminmax()
    if (
        reduction not in REDUCTIONS
        or tags.is_floating_point()
        or least < 0
        or most >= module.num_tags
    ):
        return "unusual arguments"
    call = checked_call(module, emissions, mask, tags)
    if is_training(call.inputs):  # the library keeps none of them, so they may change meanwhile
        call = call._replace(inputs=[scores.clone() for scores in call.inputs])
    result = log_likelihood(call, reduction)
    return result if result.isfinite().all() else _NOT_FINITE


def decode(module: Any, emissions: Tensor, mask: Any = None) -> Any:
    if reason := _obstacle(module, emissions, None, mask):
        return reason
    paths = best_paths(checked_call(module, emissions, mask, None))
    return _NOT_FINITE if any([path[0] < 0 for path in paths]) else paths
