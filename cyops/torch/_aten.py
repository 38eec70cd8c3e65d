"""PyTorch's hooks for `cyops.enable` and `cyops.profile`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._process.report import NOT_ENABLED
from .._process.switch import setting
from ._bridge.overrides import CPU_KEYS, DEVICE_KEYS, Override, overridden
from ._bridge.tracing import obstacle
from ._ctc_module import has_usual_form, loss_on_kernels
from ._recurrent.aten import CELLS, LAYERS

_REDUCTIONS = {0: "none", 1: "mean", 2: "sum"}  # ATen's numbers


def _serve_ctc(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Any:
    batch = (log_probs, targets, input_lengths, target_lengths)
    if reason := obstacle(log_probs, batch):
        return reason
    if not setting.is_on:
        return NOT_ENABLED
    if not (reduction in _REDUCTIONS and has_usual_form(*batch)):
        return "unusual arguments"
    try:
        return loss_on_kernels(*batch, blank, _REDUCTIONS[reduction], zero_infinity)
    except RuntimeError:  # PyTorch may take them, or words the error
        return "unusual arguments"


def _describe_ctc(log_probs: Tensor, *_: Any) -> str:
    return f"CTCLoss({log_probs.shape[-1]})"


_CTC_FORMS = (torch.ops.aten.ctc_loss.IntList, torch.ops.aten.ctc_loss.Tensor)
_SERVED = (*LAYERS, *[Override(form, _serve_ctc, _describe_ctc) for form in _CTC_FORMS])


def serving(_: str) -> Any:
    """The hook that takes over PyTorch's recurrent and CTC operators on the CPU."""
    return overridden(_SERVED, CPU_KEYS)


@contextmanager
def watching(_: str) -> Iterator[None]:
    """The hook for what only a profile needs to see: cells, and calls on other devices."""
    with overridden(CELLS, CPU_KEYS), overridden(_SERVED + CELLS, DEVICE_KEYS):
        yield
