"""A recurrent module's arguments as a `Call`, with torch.nn's types of error, and back again."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..._process.switch import setting
from .._bridge.tensors import checked
from .batch import Indices

_NO_INDICES = Indices()


def may_round(module: torch.nn.RNNBase) -> bool:
    """Whether the module may round its products, as set by `convert` or else by `cyops.enable`."""
    own = getattr(module, "_cyops_may_round", None)  # `quantize` asks of torch.nn's too
    return setting.may_round if own is None else own


def options_of(module: torch.nn.RNNBase, hx: Any) -> tuple[Any, ...]:
    """The fields of `Options` for a call of the module, as a plain tuple."""
    return (
        module.mode, int(module.input_size), int(module.hidden_size), int(module.proj_size),
        bool(module.bias), bool(module.bidirectional), bool(module.batch_first), hx is not None,
        may_round(module) or torch.is_autocast_enabled("cpu"), int(module.num_layers),
    )  # fmt: skip


def dropout_of(module: torch.nn.RNNBase) -> float:
    """The rate of dropout between the module's layers, which is 0 outside training."""
    return module.dropout if module.training and module.num_layers > 1 else 0


def checked_input(x: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(x, Tensor) and x.dtype != dtype:
        if not (x.is_floating_point() and torch.is_autocast_enabled("cpu")):
            raise ValueError(f"input must have the weights' dtype, {dtype}, got {x.dtype}")
        if x.dtype == torch.float64:
            message = f"cyops.torch narrows float64 input to the weights' {dtype} under autocast"
            warnings.warn(message, stacklevel=2)
        x = x.to(dtype)
    return checked("input", x)


def state_parts(mode: str, hx: Any) -> list[Any]:
    if hx is None or mode != "LSTM":
        return [] if hx is None else [hx]
    if not isinstance(hx, (tuple, Sequence, Tensor)):
        raise TypeError(f"hx must be a pair (h, c), got {type(hx).__name__}")
    if len(hx) != 2:
        raise RuntimeError(f"hx must be a pair (h, c), got {len(hx)} items")
    return [hx[0], hx[1]]


def checked_data(mode: str, sequences: Any, hx: Any, dtype: torch.dtype) -> list[Tensor]:
    """Checks x and the parts of the initial state, and returns them as one list."""
    x = sequences.data if isinstance(sequences, PackedSequence) else sequences
    x, names = checked_input(x, dtype), ["hx[0]", "hx[1]"] if mode == "LSTM" else ["hx"]
    return [x, *map(checked, names, state_parts(mode, hx))]


def indices_of(sequences: Any, lengths: Any) -> Indices:
    is_packed = isinstance(sequences, PackedSequence)
    if lengths is None and is_packed:
        return Indices(None, sequences.batch_sizes, sequences.unsorted_indices)
    if lengths is None:
        return _NO_INDICES
    if is_packed or (isinstance(sequences, Tensor) and sequences.ndim != 3):
        got = "a PackedSequence" if is_packed else f"shape {tuple(sequences.shape)}"
        raise ValueError(f"lengths goes with padded, 3-D input, got {got}")
    return Indices(lengths)


def module_results(sequences: Any, results: Sequence[Tensor]) -> tuple[Any, Any]:
    y: Any
    y, *final = results
    if isinstance(sequences, PackedSequence):
        y = PackedSequence(y, *sequences[1:])
    return y, final[0] if len(final) == 1 else tuple(final)
