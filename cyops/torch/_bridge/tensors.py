"""Tensors on their way to the kernels."""

from collections.abc import Container
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._kernels import host
from ..._lod import LoD
from .private import is_exporting

DTYPES = (torch.float32, torch.float64)
_HALF_DTYPES = (torch.bfloat16, torch.float16)
_REAL_TYPES = ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
_NUMPY_DTYPES = {getattr(torch, dtype.name): dtype for dtype in map(np.dtype, _REAL_TYPES)}

# `Tensor.numpy`, and so `numpy.asarray`, would forbid resizing the tensor for good.
view = partial(host.view_tensor, _NUMPY_DTYPES)
copy = partial(host.copy_tensor, _NUMPY_DTYPES)
borrow = partial(host.borrow_tensor, _NUMPY_DTYPES)
borrow_cells = partial(host.borrow_cells, _NUMPY_DTYPES)


def is_dense(value: Any, dtypes: Container[torch.dtype]) -> bool:
    """Whether it is an ordinary tensor on the CPU, of one of the dtypes."""
    if not (isinstance(value, Tensor) and value.dtype in dtypes):
        return False
    return value.is_cpu and value.layout is torch.strided and not value.is_nested


def suits_kernels(value: Any) -> bool:
    """Whether `checked` takes it."""
    return is_dense(value, DTYPES) or (
        is_dense(value, _HALF_DTYPES) and torch.is_autocast_enabled("cpu")
    )


def checked(name: str, value: Any) -> Tensor:
    """A CPU tensor of float32 or float64. Under autocast, half precision is widened to float32."""
    if is_dense(value, DTYPES):
        return value
    if suits_kernels(value):
        return value.float()
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if not value.is_cpu:
        raise RuntimeError(f"{name} must be on the CPU for cyops.torch, got device {value.device}")
    if not is_dense(value, [value.dtype]):
        got = "a nested one" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor for cyops.torch, got {got}")
    raise TypeError(f"{name} must be float32 or float64 for cyops.torch, got {value.dtype}")


def copies(numbers: Any) -> Any:
    """Lengths or labels, copied and with no tensors left for NumPy to convert: see `view`."""
    if isinstance(numbers, Tensor):
        return copy(numbers.cpu())
    if isinstance(numbers, (list, tuple)):
        return [item if type(item) is int else copies(item) for item in numbers]
    return numbers if numbers is None or isinstance(numbers, LoD) else np.array(numbers)


@torch.compiler.assume_constant_result
def constant_lengths(lod: LoD) -> tuple[int, ...]:
    """Dynamo sets no guard on the result, so it suits export and not `torch.compile`."""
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
