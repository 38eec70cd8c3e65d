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
    """A fully connected layer, which computes `activation(x @ weight.T + bias)`.

    Unlike a product in NumPy, it gives each row the same bits whatever the other rows and the
    number of threads. Any number of threads can share one layer.

    Parameters
    ----------
    in_features, out_features : int
        The sizes of the last axis of the input and of the output.
    bias : bool, default True
        Whether the layer adds a bias.
    activation : str or tuple, optional
        A function to apply to the output. It is a name such as "relu", or a tuple
        `(name, alpha, beta)`, like one entry of the `activations` of `LSTM`.
    dtype : dtype, default np.float32
        The type of the weights and the results: float32 or float64.
    rng : int or numpy.random.Generator, optional
        The seed or generator for the weights, which start uniform within
        `±1 / sqrt(in_features)`.
    weight_dtype : {"int8", "int16"}, optional
        Makes a quantised layer. To quantise trained weights, call `quantize` instead.

    Notes
    -----
    The weights are `weight`, of shape `(out_features, in_features)`, and `bias`, of shape
    `(out_features,)`.

    Examples
    --------
    >>> layer = cyops.Linear(2, 1, activation="relu")
    >>> layer.load_state_dict({"weight": [[1.0, -1.0]], "bias": [0.5]})
    >>> layer([[3.0, 1.0], [1.0, 3.0]]).tolist()
    [[2.5], [0.0]]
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
        """Builds a layer from the weights of a `torch.nn.Linear`.

        Parameters
        ----------
        state_dict : mapping of str to array_like
            Arrays or tensors. Under `prefix` it must have `weight`, may have `bias`, and must have
            nothing else, so remove a weight norm first.
        prefix : str, default ""
            The module's name within a larger model, such as "head.". The dot may be left out.
        activation : str or tuple, optional
            As in `Linear`.

        Returns
        -------
        layer : Linear
            A float64 layer if any weight is float64, and otherwise a float32 layer.
        """
        from .._formats.torch_dense import convert

        config, weights = convert(state_dict, prefix, ("out_features", "in_features"))
        return cls._from_weights(config | {"activation": activation}, weights)

    def quantize(self: LayerT, dtype: DTypeLike) -> LayerT:
        """Returns a copy for inference, whose matrix product runs in integers.

        Parameters
        ----------
        dtype : {"int8", "int16"}
            The type of the product. Choose "int16" if the input's features differ hugely in size.

        Returns
        -------
        layer : Linear
            The quantised copy. Its bias and results are float32, and its `vjp` raises an error.
        """
        return self._quantized(dtype)

    def __call__(self, x: ArrayLike) -> Array:
        """Applies the layer to each row of `x`, including any rows of padding.

        Parameters
        ----------
        x : array_like, shape (..., in_features)
            The input, which may be 1-D. It is cast to the layer's dtype.

        Returns
        -------
        y : ndarray, shape (..., out_features)
            The output.
        """
        x, shape = self._checked(x)
        return self._convolution.forward(x, None, shape)

    def vjp(self, x: ArrayLike) -> tuple[Array, Backward]:
        """Runs the layer, and also returns a function that computes its gradients.

        Parameters
        ----------
        x : array_like, shape (..., in_features)
            The input.

        Returns
        -------
        y : ndarray, shape (..., out_features)
            The output.
        backward : callable
            `backward(grad_y)` takes the loss's gradient for `y`, or None for zeros, and returns
            `DenseGradients`. It keeps a copy of `x` and the weights of this call, and may be called
            more than once.
        """
        x, shape = self._checked(x)
        return self._vjp(x, None, shape)

    def _checked(self, x: ArrayLike) -> tuple[Array, tuple[int, ...]]:
        """Returns `x` in the form that the kernels need, and the shape of the result."""
        spec = self._spec
        x = clean("x", x, spec.dtype)
        shape = x.shape
        if not shape or shape[-1] != spec.inputs:
            raise ValueError(f"x must have {spec.inputs} features, got shape {shape}")
        return x, (*shape[:-1], spec.outputs)
