"""Tensors on their way to the kernels."""

from collections.abc import Container
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..._kernels import host
from ..._lod import LoD
from .private import constant_in_graphs, is_exporting

DTYPES = (torch.float32, torch.float64)
DTYPE_NAMES = dict(zip(DTYPES, ("float32", "float64"), strict=True))
_HALF_DTYPES = (torch.bfloat16, torch.float16)
_REAL_TYPES = ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
_NUMPY_DTYPES = {getattr(torch, dtype.name): dtype for dtype in map(np.dtype, _REAL_TYPES)}

# `Tensor.numpy`, and so `numpy.asarray`, would forbid resizing the tensor for good.
view = partial(host.view_tensor, _NUMPY_DTYPES)
copy = partial(host.copy_tensor, _NUMPY_DTYPES)
borrow = partial(host.borrow_tensor, _NUMPY_DTYPES)
borrow_cells = partial(host.borrow_cells, _NUMPY_DTYPES)

# PyTorch hands its thread count to OpenMP in each thread only when it first works there, or is
# asked this. So this comes before the kernels.
adopt_thread_limit = torch.get_num_threads


def is_dense(value: Any, dtypes: Container[torch.dtype]) -> bool:
    """Whether it is an ordinary tensor on the CPU, of one of the dtypes."""
    if not (isinstance(value, Tensor) and value.dtype in dtypes):
        return False
    return value.is_cpu and value.layout is torch.strided and not value.is_nested


def suits_kernels(value: Any) -> bool:
    """Whether it is a dense CPU tensor of float32 or float64, or of half under autocast."""
    return is_dense(value, DTYPES) or (
        is_dense(value, _HALF_DTYPES) and torch.is_autocast_enabled("cpu")
    )


def _check_dense(name: str, x: Tensor) -> None:
    if x.is_nested or x.layout is not torch.strided:
        got = "a nested one" if x.is_nested else x.layout
        raise TypeError(f"{name} must be a dense tensor for cyops.torch, got {got}")


def checked(name: str, value: Any) -> Tensor:
    """Returns a tensor that `suits_kernels`, with half as float32. Anything else is an error."""
    if is_dense(value, DTYPES):
        return value
    if suits_kernels(value):
        return value.float()
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if not value.is_cpu:
        raise RuntimeError(f"{name} must be on the CPU for cyops.torch, got device {value.device}")
    _check_dense(name, value)
    raise TypeError(f"{name} must be float32 or float64 for cyops.torch, got {value.dtype}")


def widened(x: Tensor) -> Tensor:
    """Half precision as float32."""
    return x if x.dtype in DTYPES else x.to(torch.promote_types(x.dtype, torch.float32))


def _check_floating(name: str, x: Any) -> None:
    if isinstance(x, PackedSequence):
        raise TypeError(
            f"{name} must be a tensor, got a PackedSequence, whose data is in time order and not "
            f"ragged; use pad_packed_sequence, and for a loss cyops.torch.CTCLoss"
        )
    if not isinstance(x, Tensor) or not x.is_floating_point():
        got = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name} must be a tensor of real floating-point numbers, got {got}")
    _check_dense(name, x)


def in_one_dtype(tensors: dict[str, Any]) -> list[Tensor]:
    """An operator's inputs, checked, as float64 if any of them is, and otherwise as float32."""
    first, is_double = next(iter(tensors)), False
    for name, x in tensors.items():
        if not is_dense(x, DTYPES):
            _check_floating(name, x)
        if not (x.is_cpu and tensors[first].is_cpu) and x.device != tensors[first].device:
            devices = f"{tensors[first].device}, got {x.device}"
            raise RuntimeError(f"{name} must be on the device of {first}, {devices}")
        is_double = is_double or x.dtype == torch.float64
    dtype = torch.float64 if is_double else torch.float32
    return [x if x.dtype == dtype else x.to(dtype) for x in tensors.values()]


def copies(numbers: Any) -> Any:
    """Lengths or labels, copied and with no tensors left for NumPy to convert: see `view`."""
    if numbers is None or isinstance(numbers, LoD):
        return numbers
    if isinstance(numbers, Tensor):
        return copy(numbers.cpu())
    if isinstance(numbers, (list, tuple)):
        return [item if type(item) is int else copies(item) for item in numbers]
    return np.array(numbers)


@constant_in_graphs
def constant_lengths(lod: LoD) -> tuple[int, ...]:
    """The lengths as constants of a graph. They have no guard, so they suit only an export."""
    return tuple(lod.lengths.tolist())


def as_tensor(numbers: Any) -> Any:
    """Lengths or labels as a tensor, in a way that tracers follow. None stays None."""
    if numbers is None or isinstance(numbers, Tensor):
        return numbers
    if isinstance(numbers, LoD):
        numbers = constant_lengths(numbers) if is_exporting() else numbers._layout.lengths
    if isinstance(numbers, np.ndarray):
        return torch.from_numpy(numbers.copy())  # it may be read-only or reversed
    nested = (Tensor, np.ndarray, list, tuple)
    if isinstance(numbers, (list, tuple)) and any([isinstance(item, nested) for item in numbers]):
        return torch.stack([as_tensor(item) for item in numbers])
    return torch.tensor(numbers, device="cpu")
