"""`torch.nn.CTCLoss` on the kernels. What they cannot vouch for goes to PyTorch's own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .._arrays import empty, zeros
from .._checks import Array, clean
from .._kernels import KERNELS
from .._lod import Indices
from .._ops.ctc_arguments import warn_of_probabilities
from .._threads import get_num_threads
from ._bridge.operator import Call, Operator
from ._bridge.private import ctc_backward, ctc_forward
from ._bridge.tensors import as_tensor, checked, copy, is_dense, view
from ._bridge.tracing import Leaf, refuse_export, run_standard
from ._ctc import CTCOptions

_INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class _Indices(NamedTuple):
    targets: Any
    input_lengths: Any
    target_lengths: Any


class _Targets(NamedTuple):
    """The indices, checked and ragged, as the kernels take them."""

    lengths: Indices
    labels: Indices
    offsets: Indices  # of each sequence's labels
    blank: int


def _lengths(name: str, given: Any, sequences: int, most: int) -> Indices:
    lengths = np.array(given, np.int64).ravel()
    if len(lengths) != sequences:
        raise RuntimeError(f"{name} must be of size batch_size, {sequences}, got {len(lengths)}")
    if lengths.view(np.uint64).max() > most:
        raise RuntimeError(f"{name} must be from 0 to {most}, got {lengths}")
    return lengths


def _checked(call: Call) -> tuple[Array, _Targets]:
    """The scores, (steps, sequences, classes), and the batch. Errors have PyTorch's type."""
    scores, blank = view(call.inputs[0]), call.options.blank
    if scores.strides[2] != scores.itemsize or not scores.flags.aligned:
        scores = scores.copy()
    steps, sequences, classes = scores.shape
    if not 0 <= blank < classes:
        raise RuntimeError(f"blank must be in label range, 0 to {classes - 1}, got {blank}")
    targets, input_lengths, target_lengths = call.indices
    lengths = _lengths("input_lengths", input_lengths, sequences, steps)
    counts = _lengths("target_lengths", target_lengths, sequences, targets.shape[-1])
    offsets = np.zeros(sequences + 1, np.int64)
    counts.cumsum(out=offsets[1:])
    expected = sequences if targets.ndim == 2 else offsets[-1]
    if len(targets) != expected:
        raise RuntimeError(f"targets must have size {expected} at dimension 0, got {len(targets)}")
    if targets.ndim == 2:
        targets = targets[np.arange(targets.shape[1]) < counts[:, None]]
    if targets.size and targets.view(np.uint64).max() >= classes:
        got = targets[targets.view(np.uint64).argmax()]
        raise RuntimeError(f"targets must be classes from 0 to {classes - 1}, got {got}")
    return scores, _Targets(lengths, targets, offsets, blank)


def _alone(log_probs: Tensor, batch: _Targets, n: int) -> tuple[Tensor, Tensor, list, list]:
    """The arguments of PyTorch's kernel for sequence `n` alone, so that no other can affect it."""
    lengths, labels, offsets, _ = batch
    own = torch.from_numpy(labels[offsets[n] : offsets[n + 1]])
    return log_probs.detach()[:, n : n + 1], own, [int(lengths[n])], [len(own)]


def _tape_size(call: Call) -> int:
    steps, sequences, _ = call.inputs[0].shape
    shape = call.indices.targets.shape
    return sequences + steps * (sequences + shape[0] * (shape[1] if len(shape) == 2 else 1))


class _PaddedCTC(Operator):
    """The CTC loss of padded log-probabilities.

    The tape has the kernel's losses, with NaN for the sequences that are left to PyTorch, and then
    the kernel's posteriors.
    """

    has_second_derivative = False

    def forward(self, call: Call, training: bool) -> list[Array]:
        scores, batch = _checked(call)
        warn_of_probabilities("log_probs", scores[0])
        sequences, dtype = scores.shape[1], scores.dtype
        tape = zeros((_tape_size(call) if training else sequences,), dtype)
        KERNELS[dtype].padded_ctc_loss(
            scores,
            batch,
            loss=tape[:sequences],
            posteriors=tape[sequences:] if training else None,
            threads=get_num_threads(),
        )
        loss = tape[:sequences].copy()
        for n in np.isnan(loss).nonzero()[0].tolist():
            loss[n] = ctc_forward(*_alone(call.inputs[0], batch, n), call.options.blank)[0].item()
        if call.options.zero_infinity:
            loss[loss == np.inf] = 0
        return [loss, tape] if training else [loss]

    def backward(
        self, call: Call, tape: Tensor, upstream: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Any]:
        scores, batch = _checked(call)
        sequences, saved = scores.shape[1], clean("tape", view(tape), scores.dtype)
        grad = empty(scores.shape, scores.dtype)
        KERNELS[scores.dtype].padded_ctc_grad(
            scores,
            batch,
            posteriors=saved[sequences:],
            scales=copy(upstream[0]),
            grad=grad,
            threads=get_num_threads(),
        )
        for n in np.isnan(saved[:sequences]).nonzero()[0].tolist():
            alone = _alone(call.inputs[0], batch, n)
            forward = ctc_forward(*alone, call.options.blank)
            own = ctc_backward(upstream[0][n : n + 1], *alone, *forward, *call.options)
            grad[:, n : n + 1] = view(own)
        return [grad]

    def shapes(self, call: Call) -> list[Sequence[Any]]:
        (log_probs,) = call.inputs
        return [[log_probs.shape[1]], [_tape_size(call)]]

    def standard(self, call: Call) -> Sequence[Tensor]:
        targets, input_lengths, target_lengths = (as_tensor(item) for item in call.indices)
        batch, (blank, zero_infinity) = (targets, input_lengths, target_lengths), call.options
        return [functional.ctc_loss(call.inputs[0], *batch, blank, "none", zero_infinity)]


_PADDED_CTC = _PaddedCTC("CTCLoss", _Indices, CTCOptions)


def _are_lengths(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return all([type(length) is int for length in value])
    return is_dense(value, _INTEGER_DTYPES)


def has_usual_form(log_probs: Any, targets: Any, *lengths: Any) -> bool:
    return (
        isinstance(targets, Tensor)
        and is_dense(targets, [targets.dtype])
        and log_probs.ndim in (2, 3)
        and log_probs.numel() > 0
        and targets.ndim in (1, 2)
        and _are_lengths(lengths[0])
        and _are_lengths(lengths[1])
    )


def loss_on_kernels(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int,
    reduction: str,
    zero_infinity: bool,
) -> Tensor:
    scores = checked("log_probs", log_probs)
    if scores.ndim == 2:
        scores = scores.unsqueeze(1)
    indices = _Indices(targets.long(), input_lengths, target_lengths)
    (loss,) = _PADDED_CTC.run(Call([scores], indices, CTCOptions(blank, zero_infinity)))
    if reduction == "mean":
        return (loss / as_tensor(target_lengths).reshape(-1).clamp(min=1)).mean()
    if reduction == "sum":
        return loss.sum()
    return loss if log_probs.ndim == 3 else loss.squeeze(0)


class CTCLoss(Leaf, torch.nn.CTCLoss):
    """A `torch.nn.CTCLoss` that runs on cyops, with the same arguments, loss and gradient.

    Parameters
    ----------
    blank : int, default 0
        The class of the blank.
    reduction : {"mean", "sum", "none"}, default "mean"
        "mean" divides each loss by the length of its target, and then averages over the batch.
    zero_infinity : bool, default False
        Whether an infinite loss and its gradient become zero.

    Notes
    -----
    The loss is PyTorch's even for input that is not normalised. The gradient is PyTorch's too:
    `exp(log_probs)` minus the posterior. That is not the true derivative, but it becomes the true
    one on passing back through `log_softmax`. At an input of `-inf` it is 0, where PyTorch's is
    NaN. A target that is not a class raises `RuntimeError`, whereas PyTorch does not check it.

    PyTorch's own kernel computes the calls on other devices or in half precision. It also computes
    any sequence whose loss is not finite, whose targets hold the blank, or whose log-probabilities
    exceed 1e6 in size (1e15 in float64).

    Like PyTorch's own, the module raises `RuntimeError` for export, fake tensors, forward-mode
    differentiation and second derivatives. `ctc_loss` supports all four.

    Examples
    --------
    >>> import torch
    >>> import cyops.torch
    >>> log_probs = torch.tensor([[[0.2, 0.7, 0.1]]]).log()  # one step of one sequence
    >>> loss = cyops.torch.CTCLoss()(log_probs, torch.tensor([[1]]), [1], [1])
    >>> round(float(torch.exp(-loss)), 3)
    0.7
    """

    def forward(
        self, log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any
    ) -> Tensor:
        """Computes the loss of a padded batch.

        Parameters
        ----------
        log_probs : Tensor
            (steps, batch, classes), or (steps, classes) for a single sequence.
        targets : Tensor
            The labels, either padded to (batch, longest) or joined end to end in one dimension.
        input_lengths, target_lengths : Tensor or sequence of int
            The number of steps and the number of labels of each sequence.

        Returns
        -------
        Tensor
            A scalar, or (batch,) if `reduction` is "none".
        """
        arguments = (log_probs, targets, input_lengths, target_lengths)
        refuse_export(
            "cyops.torch.CTCLoss cannot be exported, nor can PyTorch's own, which "
            "cyops.torch.revert gives back; cyops.torch.ctc_loss can"
        )
        is_usual = type(self.blank) is int and self.reduction in ("none", "mean", "sum")
        if not (
            _PADDED_CTC.takes(log_probs, arguments) and is_usual and has_usual_form(*arguments)
        ):
            return run_standard("CTCLoss", super().forward, *arguments)
        return loss_on_kernels(*arguments, self.blank, self.reduction, bool(self.zero_infinity))

    def extra_repr(self) -> str:
        return "cyops=float"
