"""Tensors on their way to the kernels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from .._checks import Array
from .._lod import LoD
from ._tracing import is_exporting

DTYPES: dict[torch.dtype, np.dtype] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}
HALF_DTYPES = (torch.bfloat16, torch.float16)


def checked(name: str, value: Any) -> Tensor:
    """A CPU tensor of float32 or float64. Under autocast, half precision is widened to float32."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if not value.is_cpu:
        raise RuntimeError(
            f"{name} must be on the CPU for cyops.torch, got device {value.device}; "
            f"cyops.torch.revert gives back PyTorch's modules"
        )
    if value.layout is not torch.strided or value.is_nested:
        got = "a nested one" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor for cyops.torch, got {got}")
    if value.dtype in DTYPES:
        return value
    if value.dtype in HALF_DTYPES and torch.is_autocast_enabled("cpu"):
        return value.float()
    raise TypeError(f"{name} must be float32 or float64 for cyops.torch, got {value.dtype}")


class _Loan:
    """A tensor for `numpy.from_dlpack`, at a third of the cost of the tensor's own method."""

    __slots__ = ("tensor",)
    tensor: Tensor

    def __dlpack__(self, **options: Any) -> Any:
        return to_dlpack(self.tensor)


def view(tensor: Tensor) -> Array:
    """The tensor's memory, to be read within this call: its owner may resize or free it later.

    `Tensor.numpy`, and so `numpy.asarray`, would forbid that for good.
    """
    if not tensor.data_ptr():  # empty, or zeros that autograd has not stored
        tensor = tensor.clone()
    loan: Any = _Loan()
    loan.tensor = tensor.resolve_neg() if tensor.is_neg() else tensor
    return np.from_dlpack(loan)


def as_array(tensor: Tensor) -> Array:
    """`view` if the kernels can read that, or else a copy."""
    array = view(tensor)
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def copies(numbers: Any) -> Any:
    """Lengths or labels, copied and with no tensors left for NumPy to convert: see `view`."""
    if isinstance(numbers, Tensor):
        return view(numbers.cpu()).copy()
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
