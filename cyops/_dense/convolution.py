"""A packed product over windows of rows, and its gradients. Arrays come checked and contiguous."""

from typing import Any, NamedTuple

import numpy as np

from .._activations import IDENTITY
from .._arrays import empty, new_rows, zeros
from .._checks import Array
from .._kernels import KERNELS
from .._lod import Layout
from .._quantized import Matrix
from .._threads import get_num_threads
from .spec import DenseSpec


class Windows(NamedTuple):
    """Step t of `target` sees steps `t * stride + k * dilation - before` of `source`, or zeros."""

    source: Layout
    target: Layout
    taps: int
    stride: int
    dilation: int
    before: int


def _by_taps(weight: Any) -> Matrix:
    """Reorders (outputs, channels, taps) to (outputs, taps * channels), the order of a window."""
    if len(weight.shape) == 2:
        return weight
    return np.ascontiguousarray(weight.transpose(0, 2, 1)).reshape(len(weight), -1)


class Convolution:
    """The packed, immutable weights of a Conv1d or a Linear, and the passes that use them.

    A Linear passes None for `windows`, so that each row of x gives one row of the result.
    """

    def __init__(self, spec: DenseSpec, weights: dict[str, Any]) -> None:
        self.spec, self.weights = spec, weights
        self.dtype = spec.dtype
        self._kernels = KERNELS[spec.dtype]
        self._activation = spec.activation or IDENTITY
        self._packed = self._kernels.PackedDense(
            _by_taps(weights["weight"]),
            weights.get("bias"),
            self._activation,
            threads=get_num_threads(),
        )

    def forward(
        self, x: Array, windows: Windows | None, shape: tuple[int, ...], slopes: Array | None = None
    ) -> Array:
        """Returns the output, which has this `shape` and is zero in its padding."""
        y = new_rows(shape, self.dtype, windows is not None and windows.target.has_padding)
        self._kernels.run_dense(self._packed, x, windows, y, slopes, get_num_threads())
        return y

    def new_slopes(self, shape: tuple[int, ...]) -> Array | None:
        """Returns an array for the activation's derivatives, or None if there is no activation.

        `forward` fills it and `backward` reads it.
        """
        return None if self._activation == IDENTITY else zeros(shape, self.dtype)

    def backward(
        self, x: Array, windows: Windows | None, slopes: Array | None, grad_y: Array
    ) -> tuple[Array, dict[str, Array]]:
        """Returns the gradients of x and of the weights."""
        deltas = grad_y
        if slopes is not None:
            deltas = empty(grad_y.shape, self.dtype)
            self._kernels.dense_deltas(grad_y, slopes, deltas=deltas, threads=get_num_threads())
        return self._input_gradient(x, windows, deltas), self._weight_gradients(x, windows, deltas)

    def _input_gradient(self, x: Array, windows: Windows | None, deltas: Array) -> Array:
        weight: Any = _by_taps(self.weights["weight"])
        kernels, threads = self._kernels, get_num_threads()
        transposed = kernels.PackedDense(weight.T, None, IDENTITY, threads=threads)
        if windows is None:
            grad_x = empty(x.shape, self.dtype)
            kernels.run_dense(transposed, deltas, None, grad_x, None, threads)
        else:
            grad_x = zeros(x.shape, self.dtype)
            kernels.add_input_gradient(transposed, deltas, windows, grad_x=grad_x, threads=threads)
        return grad_x

    def _weight_gradients(
        self, x: Array, windows: Windows | None, deltas: Array
    ) -> dict[str, Array]:
        spec = self.spec
        padded = zeros((spec.outputs, self._kernels.padded_width(spec.fan_in)), self.dtype)
        biases = {"bias": np.zeros(spec.outputs, self.dtype)} if spec.bias else {}
        self._kernels.add_dense_gradients(
            x,
            windows,
            deltas,
            grad_weight=padded,
            grad_bias=biases.get("bias"),
            threads=get_num_threads(),
        )
        by_taps = padded[:, : spec.fan_in].reshape(spec.outputs, spec.taps, spec.inputs)
        weight = np.ascontiguousarray(by_taps.transpose(0, 2, 1))
        return {"weight": weight.reshape(self.weights["weight"].shape), **biases}
