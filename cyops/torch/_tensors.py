"""Tensors on their way to the kernels and back."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from .._checks import Array, clean

DTYPES: dict[torch.dtype, np.dtype] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}


def checked(name: str, value: Any) -> Tensor:
    """A CPU tensor of float32 or float64. Under autocast, half precision is widened to float32."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if not value.is_cpu:
        raise RuntimeError(f"{name} must be on the CPU for cyops.torch, got device {value.device}")
    if value.layout is not torch.strided or value.is_nested:
        got = "a nested one" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor for cyops.torch, got {got}")
    if value.dtype in DTYPES:
        return value
    if value.dtype in (torch.bfloat16, torch.float16) and torch.is_autocast_enabled("cpu"):
        return value.float()
    raise TypeError(f"{name} must be float32 or float64 for cyops.torch, got {value.dtype}")


def as_array(tensor: Tensor) -> Array:
    """The tensor's own memory if it is contiguous, or else a copy."""
    return clean("tensor", tensor.numpy(force=True), DTYPES[tensor.dtype])


def as_tensors(arrays: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple([None if array is None else torch.from_numpy(array) for array in arrays])


class _LastDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arrays: Sequence[Array | None], *sources: Tensor | None) -> Any:
        return as_tensors(arrays)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> NoReturn:
        raise RuntimeError("cyops.torch has no second derivatives; use torch.nn for them")


def as_gradients(arrays: Sequence[Array | None], *sources: Tensor | None) -> tuple[Any, ...]:
    """Tensors that raise if differentiated with respect to the `sources` that they depend on.

    PyTorch's `once_differentiable` looks only at the upstream gradient, and so would let a
    gradient penalty count as a constant.
    """
    if torch.is_grad_enabled():  # in a backward pass, that means create_graph=True
        return _LastDerivative.apply(arrays, *sources)
    return as_tensors(arrays)
