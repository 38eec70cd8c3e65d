"""Row convolution and the CTC loss as nodes of PyTorch's graph."""

from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._lod import LoDLike, as_lod, ragged_lod
from .._ops import ctc
from .._ops import row_conv as convolution
from ._tensors import as_array, as_gradients, checked


class _RowConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, lod: LoDLike, batch_first: bool) -> Tensor:
        ctx.lod = None if lod is None else as_lod(lod)  # the caller may reuse its lengths
        ctx.batch_first = batch_first
        ctx.save_for_backward(x, weight)
        y = convolution.row_conv(as_array(x), ctx.lod, as_array(weight), batch_first=batch_first)
        return torch.from_numpy(y)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        gradients = convolution.row_conv_grad(
            as_array(grad_y), as_array(x), ctx.lod, as_array(weight), batch_first=ctx.batch_first
        )
        return *as_gradients(gradients, grad_y, x, weight), None, None


@torch.compiler.disable
def row_conv(x: Tensor, lod: LoDLike, weight: Tensor, *, batch_first: bool = False) -> Tensor:
    """`cyops.row_conv` on tensors, differentiable in `x` and `weight`."""
    return _RowConv.apply(checked("x", x), checked("weight", weight), lod, batch_first)


class _CTCLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, batch: tuple[Any, ...], options: dict[str, Any], training: bool
    ) -> Tensor:
        rows = as_array(logits)
        if not training:
            return torch.from_numpy(ctc.ctc_loss(rows, *batch, **options))
        loss, gradient = ctc.ctc_loss_and_grad(rows, *batch, **options)
        ctx.lengths = ragged_lod(batch[0], len(rows)).lengths
        ctx.save_for_backward(logits, torch.from_numpy(gradient))
        return torch.from_numpy(loss)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        logits, gradient = ctx.saved_tensors
        scales = torch.from_numpy(as_array(grad_loss).repeat(ctx.lengths))
        scaled = as_array(gradient * scales[:, None])
        return *as_gradients([scaled], grad_loss, logits), None, None, None


@torch.compiler.disable
def ctc_loss(
    logits: Tensor,
    lod: LoDLike,
    labels: ArrayLike,
    label_lod: LoDLike,
    *,
    blank: int = 0,
    zero_infinity: bool = False,
) -> Tensor:
    """`cyops.ctc_loss` on tensors: a loss for each sequence, differentiable in `logits`."""
    logits = checked("logits", logits)
    options = {"blank": blank, "zero_infinity": zero_infinity}
    training = torch.is_grad_enabled() and logits.requires_grad
    return _CTCLoss.apply(logits, (lod, labels, label_lod), options, training)
