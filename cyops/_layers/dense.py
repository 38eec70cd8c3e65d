"""What Linear and Conv1d have in common: one packed product, and its gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._arrays import copy_of
from .._checks import Array, shaped
from .._dense.convolution import Convolution, Windows
from .._dense.spec import DENSE_KINDS, DenseSpec
from .._quantized import Matrix
from .base import BaseLayer


class DenseGradients(NamedTuple):
    """The gradients that the `backward` function of a `Linear` or a `Conv1d` returns.

    Attributes
    ----------
    x : ndarray
        The gradient of the input, in the shape of `x`. For a `Conv1d` it is zero in the padding of
        a padded batch.
    weights : dict of str to ndarray
        The gradients of the weights, summed over all rows, with the keys and shapes of
        `state_dict()`.

    Examples
    --------
    >>> y, backward = cyops.Linear(4, 2).vjp(np.ones((3, 4)))
    >>> gradients = backward(np.ones_like(y))
    >>> gradients.x.shape
    (3, 4)
    >>> gradients.weights["bias"].tolist()
    [3.0, 3.0]
    """

    x: Array
    weights: dict[str, Array]


Backward = Callable[[ArrayLike | None], DenseGradients]


class DenseLayer(BaseLayer):
    """The base of Linear and Conv1d, which both run on a `Convolution`."""

    __slots__ = ("_convolution",)
    _spec: DenseSpec

    @classmethod
    def _make_spec(cls, config: Mapping[str, Any]) -> DenseSpec:
        return DENSE_KINDS[cls._kind](**config)

    def _pack(self, weights: dict[str, Matrix]) -> None:
        self._convolution = Convolution(self._spec, weights)

    def _weights(self) -> dict[str, Matrix]:
        return self._convolution.weights

    def _vjp(
        self, x: Array, windows: Windows | None, shape: tuple[int, ...]
    ) -> tuple[Array, Backward]:
        self._check_trainable()
        convolution = self._convolution
        x = copy_of(x, x.dtype)
        slopes = convolution.new_slopes(shape)

        def backward(grad_y: ArrayLike | None) -> DenseGradients:
            if grad_y is None:
                grad_y = np.zeros(shape, convolution.dtype)
            grad_y = shaped("grad_y", grad_y, convolution.dtype, shape, "y.shape")
            return DenseGradients(*convolution.backward(x, windows, slopes, grad_y))

        return convolution.forward(x, windows, shape, slopes), backward
