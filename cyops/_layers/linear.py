"""The fully connected layer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._checks import Array, clean
from .._dense.spec import linear_spec
from .base import LayerT
from .dense import Backward, DenseLayer


class Linear(DenseLayer):
    """`activation(x @ weight.T + bias)`. A row has the same bits whatever the other rows.

    `activation` is any that the recurrent layers take: a name, or (name, alpha, beta).
    """

    _kind = "Linear"
    _sizes = ("in_features", "out_features")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        activation: Any = None,
        dtype: DTypeLike = np.float32,
        rng: Any = None,
        weight_dtype: DTypeLike | None = None,
    ) -> None:
        spec = linear_spec(
            in_features, out_features, bias=bias, activation=activation, dtype=dtype,
            weight_dtype=weight_dtype,
        )  # fmt: skip
        self._start(spec, None, rng)

    @classmethod
    def from_torch(
        cls: type[LayerT],
        state_dict: Mapping[str, Any],
        *,
        prefix: str = "",
        activation: Any = None,
    ) -> LayerT:
        """From the entries under `prefix` of a PyTorch state dict; float64 if any of them is."""
        from .._formats.torch_dense import convert

        config, weights = convert(state_dict, prefix, ("out_features", "in_features"))
        return cls._from_weights(config | {"activation": activation}, weights)

    def quantize(self: LayerT, dtype: DTypeLike) -> LayerT:
        """A copy for inference whose product is in "int8" or "int16". All else is float32."""
        return self._quantized(dtype)

    def __call__(self, x: ArrayLike) -> Array:
        """(..., in_features) to (..., out_features)."""
        x, shape = self._checked(x)
        return self._convolution.forward(x, None, shape)

    def vjp(self, x: ArrayLike) -> tuple[Array, Backward]:
        """As a call, and also `backward(grad_y)`, which gives the gradients.

        `backward` holds its own copy of all that it needs, and may be called more than once.
        """
        x, shape = self._checked(x)
        return self._vjp(x, None, shape)

    def _checked(self, x: ArrayLike) -> tuple[Array, tuple[int, ...]]:
        """x for the kernels, and the result's shape."""
        spec = self._spec
        x = clean("x", x, spec.dtype)
        shape = x.shape
        if not shape or shape[-1] != spec.inputs:
            raise ValueError(f"x must have {spec.inputs} features, got shape {shape}")
        return x, (*shape[:-1], spec.outputs)
