"""Row convolution and the CTC loss on ragged tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._arrays import empty
from .._checks import Array, flag, integer
from .._lod import LoD, LoDLike, ragged_lod
from .._ops import ctc
from .._ops import row_conv as convolution
from ._bridge import lengths as _standard
from ._bridge.operator import Call, Operator
from ._bridge.tensors import checked, view
from ._bridge.tracing import fx_tracer, needs_standard_operators, refuse_scripting, run_standard


def fx_node(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The call as one node of a `torch.fx` graph, or None if that is not tracing it."""
    if torch.compiler.is_dynamo_compiling():
        return None
    tracer = fx_tracer((*arguments, *options.values()))
    if tracer is None:
        return None
    arrays = [item.lengths if isinstance(item, LoD) else item for item in arguments]
    plain = tuple(item.tolist() if isinstance(item, np.ndarray) else item for item in arrays)
    return tracer.create_proxy("call_function", function, plain, options)


class _ConvOptions(NamedTuple):
    past: int
    batch_first: bool


class _RowConv(Operator):
    """Of x and weight, with the index lod."""

    def forward(self, call: Call, training: bool) -> list[Array]:
        x, weight = map(view, call.inputs)
        y = convolution.row_conv(x, call.indices[0], weight, **call.options._asdict())
        return [y, np.empty(0, x.dtype)] if training else [y]

    def backward(
        self, call: Call, tape: Tensor, upstream: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Any]:
        x, weight = map(view, call.inputs)
        grad_y, options = view(upstream[0]), call.options._asdict()
        return convolution.row_conv_grad(grad_y, x, call.indices[0], weight, **options)

    def fake(self, call: Call, training: bool) -> list[Tensor]:
        x = call.inputs[0]
        return [x.new_empty(x.shape), x.new_empty(0)] if training else [x.new_empty(x.shape)]

    def standard(self, call: Call) -> Sequence[Tensor]:
        x, weight = call.inputs
        return [_standard.row_conv(x, call.indices[0], weight, *call.options)]


_ROW_CONV = _RowConv("row_conv", _ConvOptions)


def row_conv(
    x: Tensor, lod: LoDLike, weight: Tensor, *, past: int = 0, batch_first: bool = False
) -> Tensor:
    """`cyops.row_conv` on tensors, differentiable in `x` and `weight`."""
    node = fx_node(row_conv, (x, lod, weight), {"past": past, "batch_first": batch_first})
    if node is not None:
        return node
    if isinstance(x, PackedSequence):
        raise TypeError(
            "x must be a tensor, got a PackedSequence, whose data is in time order and not "
            "ragged; use pad_packed_sequence"
        )
    x, weight = checked("x", x), checked("weight", weight)
    if x.dtype != weight.dtype:
        x, weight = x.double(), weight.double()
    if x.ndim not in (2, 3) or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"x must be (rows, features) or (steps, batch, features), and weight must have shape "
            f"(context, features), got {tuple(x.shape)} and {tuple(weight.shape)}"
        )
    past = convolution.checked_past(past, weight.shape[0])
    call = Call([x, weight], [lod], _ConvOptions(past, flag("batch_first", batch_first)))
    if needs_standard_operators((x, weight, lod)):
        return run_standard("row_conv", _ROW_CONV.standard, call)[0]
    return _ROW_CONV.run(call)[0]


class CTCOptions(NamedTuple):
    blank: int
    zero_infinity: bool


class _RaggedCTC(Operator):
    """Of logits, with the indices lod, labels and label_lod. The tape is the gradient."""

    def forward(self, call: Call, training: bool) -> list[Array]:
        logits, options = view(call.inputs[0]), call.options._asdict()
        if training:
            return [*ctc.ctc_loss_and_grad(logits, *call.indices, **options)]
        return [ctc.ctc_loss(logits, *call.indices, **options)]

    def backward(
        self, call: Call, tape: Tensor, upstream: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Any]:
        scales = view(upstream[0]).repeat(ragged_lod(call.indices[0], len(tape)).lengths)
        grad = empty(tuple(tape.shape), scales.dtype)
        with np.errstate(all="ignore"):
            return [np.multiply(view(tape), scales[:, None], out=grad)]

    def fake(self, call: Call, training: bool) -> list[Tensor]:
        logits, lod = call.inputs[0], call.indices[0]
        loss = logits.new_empty(1 if lod is None else lod.numel())
        return [loss, logits.new_empty(logits.shape)] if training else [loss]

    def standard(self, call: Call) -> Sequence[Tensor]:
        lod, labels, label_lod = call.indices
        return [_standard.ctc_loss(call.inputs[0], lod, labels, label_lod, *call.options)]


_RAGGED_CTC = _RaggedCTC("ctc_loss", CTCOptions)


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
    indices = [lod, labels, label_lod]
    node = fx_node(ctc_loss, (logits, *indices), {"blank": blank, "zero_infinity": zero_infinity})
    if node is not None:
        return node
    if isinstance(logits, PackedSequence):
        raise TypeError(
            "logits must be a tensor, got a PackedSequence, whose data is in time order and not "
            "ragged; use pad_packed_sequence and cyops.torch.CTCLoss"
        )
    logits = checked("logits", logits)
    if logits.ndim != 2:
        raise ValueError(
            f"logits must be 2-D, (rows, classes), got shape {tuple(logits.shape)}; "
            f"cyops.torch.CTCLoss takes padded input"
        )
    blank, classes = integer("blank", blank), logits.shape[1]
    if not -classes <= blank < classes:
        raise ValueError(f"blank must be one of the {classes} classes of logits, got {blank}")
    call = Call([logits], indices, CTCOptions(blank, flag("zero_infinity", zero_infinity)))
    if needs_standard_operators((logits, indices)):
        return run_standard("ctc_loss", _RAGGED_CTC.standard, call)[0]
    return _RAGGED_CTC.run(call)[0]


for _function in (row_conv, ctc_loss):
    vars(_function)["__prepare_scriptable__"] = refuse_scripting
