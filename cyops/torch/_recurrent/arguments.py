"""A recurrent module's arguments as a `Call`, with torch.nn's types of error, and back again."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._bridge.tensors import checked


def options_of(module: torch.nn.RNNBase, hx: Any) -> tuple[Any, ...]:
    """The fields of `Options`."""
    return (
        module.mode, int(module.input_size), int(module.hidden_size), int(module.proj_size),
        bool(module.bias), bool(module.bidirectional), bool(module.batch_first), hx is not None,
        int(module.num_layers),
    )  # fmt: skip


def drops_out(module: torch.nn.RNNBase) -> bool:
    return module.training and module.dropout > 0 and module.num_layers > 1


def given_lengths(extra: Any, lengths: Any, positional: str = "input and hx") -> Any:
    """The tracing exporter of `torch.onnx` passes even a keyword-only argument by position."""
    if type(extra) is not tuple:  # but a proxy: this is torch.fx's root, which torch.nn refuses
        return None
    if not extra:
        return lengths
    if len(extra) > 1 or not torch.jit.is_tracing():
        raise TypeError(f"forward takes only {positional} by position; pass lengths by its name")
    return extra[0]


def _checked_input(x: Any, dtype: torch.dtype) -> Tensor:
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
    """x and the parts of the state."""
    x = sequences.data if isinstance(sequences, PackedSequence) else sequences
    x, names = _checked_input(x, dtype), ["hx[0]", "hx[1]"] if mode == "LSTM" else ["hx"]
    return [x, *map(checked, names, state_parts(mode, hx))]


def indices_of(sequences: Any, lengths: Any) -> list[Any]:
    is_packed = isinstance(sequences, PackedSequence)
    if lengths is None:
        return [sequences.batch_sizes, sequences.unsorted_indices] if is_packed else []
    if is_packed or (isinstance(sequences, Tensor) and sequences.ndim != 3):
        got = "a PackedSequence" if is_packed else f"shape {tuple(sequences.shape)}"
        raise ValueError(f"lengths goes with padded, 3-D input, got {got}")
    return [lengths]


def module_results(sequences: Any, results: Sequence[Tensor]) -> tuple[Any, Any]:
    y: Any
    y, *final = results
    if isinstance(sequences, PackedSequence):
        y = PackedSequence(y, *sequences[1:])
    return y, final[0] if len(final) == 1 else tuple(final)
