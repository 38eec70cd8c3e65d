"""The three public layers. Weights start uniform within 1 / sqrt(hidden_size), drawn from `rng`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .layer import Layer
from .spec import make_spec


class LSTM(Layer):
    """Long short-term memory, with gates in the order input, forget, candidate, output.

    `activations` are those of the gates, the candidate and the cell state. `clip` bounds the inputs
    of the gates and the candidate. `proj_size` projects h to that size. The state is (h, c).
    """

    __module__ = "cyops"  # pickles then name only what is public
    _kind = "LSTM"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        bidirectional: bool = False,
        reverse: bool = False,
        bias: bool = True,
        activations: Sequence[Any] | None = None,
        clip: float | None = None,
        dtype: DTypeLike = np.float32,
        rng: Any = None,
        proj_size: int = 0,
        peepholes: bool = False,
    ) -> None:
        spec = make_spec(
            self._kind, input_size, hidden_size, num_layers, bidirectional=bidirectional,
            reverse=reverse, bias=bias, activations=activations, clip=clip, dtype=dtype,
            proj_size=proj_size, peepholes=peepholes,
        )  # fmt: skip
        self._start(spec, None, rng)


class GRU(Layer):
    """Gated recurrent unit, with gates in the order reset, update, candidate.

    `activations` are those of the gates and the candidate. The reset gate acts after the recurrent
    product, as in PyTorch, or with `reset_after=False` before it, as in ONNX by default.
    """

    __module__ = "cyops"  # pickles then name only what is public
    _kind = "GRU"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        bidirectional: bool = False,
        reverse: bool = False,
        bias: bool = True,
        activations: Sequence[Any] | None = None,
        clip: float | None = None,
        dtype: DTypeLike = np.float32,
        rng: Any = None,
        reset_after: bool = True,
    ) -> None:
        spec = make_spec(
            self._kind, input_size, hidden_size, num_layers, bidirectional=bidirectional,
            reverse=reverse, bias=bias, activations=activations, clip=clip, dtype=dtype,
            reset_after=reset_after,
        )  # fmt: skip
        self._start(spec, None, rng)


class RNN(Layer):
    """Elman network.

    `nonlinearity` is "tanh", "relu" or "identity"; `activations` can name any other.
    """

    __module__ = "cyops"  # pickles then name only what is public
    _kind = "RNN"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        bidirectional: bool = False,
        reverse: bool = False,
        bias: bool = True,
        activations: Sequence[Any] | None = None,
        clip: float | None = None,
        dtype: DTypeLike = np.float32,
        rng: Any = None,
        nonlinearity: str = "tanh",
    ) -> None:
        spec = make_spec(
            self._kind, input_size, hidden_size, num_layers, bidirectional=bidirectional,
            reverse=reverse, bias=bias, activations=activations, clip=clip, dtype=dtype,
            nonlinearity=nonlinearity,
        )  # fmt: skip
        self._start(spec, None, rng)
