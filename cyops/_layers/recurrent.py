"""The three public layers. Weights start uniform within 1 / sqrt(hidden_size), drawn from `rng`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._recurrent.spec import make_spec
from .base import LayerT
from .layer import RecurrentLayer


class PortableLayer(RecurrentLayer):
    """The ways in and out. An importer raises on whatever changes the maths and cannot be honoured.

    The layer is float64 if any weight is, and otherwise float32. Importers load on first use, to
    keep `import cyops` quick.
    """

    @classmethod
    def from_torch(cls: type[LayerT], state_dict: Mapping[str, Any], *, prefix: str = "") -> LayerT:
        """From the entries under `prefix` of a PyTorch module's or cell's state dict."""
        from .._formats.torch_layout import convert

        return cls._from_weights(*convert(cls._kind, state_dict, prefix))

    @classmethod
    def from_onnx(
        cls: type[LayerT],
        W: ArrayLike,
        R: ArrayLike,
        B: ArrayLike | None = None,
        P: ArrayLike | None = None,
        **node_attributes: Any,
    ) -> LayerT:
        """From the weights and attributes of an ONNX node. `layout` is left to the call."""
        from .._formats.onnx_layout import convert

        return cls._from_weights(*convert(cls._kind, W, R, B, P, node_attributes))

    @classmethod
    def from_keras(
        cls: type[LayerT],
        weights: Sequence[Any],
        *,
        keras_version: int | str | None = None,
        **layer_config: Any,
    ) -> LayerT:
        """From `get_weights()` and `**get_config()` of a Keras layer, cell or Bidirectional.

        Hard sigmoid needs `keras_version`, 2 or 3. `go_backwards` becomes `reverse`, whose results
        stay in time order.
        """
        from .._formats.keras_layout import convert

        parts = convert(cls._kind, weights, keras_version, layer_config)
        return cls._from_weights(*parts)


class LSTM(PortableLayer):
    """Long short-term memory, with gates in the order input, forget, candidate, output.

    `activations` are those of the gates, the candidate and the cell state. `clip` bounds the inputs
    of the gates and the candidate. `proj_size` projects h to that size. The state is (h, c).
    """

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
        weight_dtype: DTypeLike | None = None,
        input_dtype: DTypeLike | None = None,
        proj_size: int = 0,
        peepholes: bool = False,
    ) -> None:
        spec = make_spec(
            self._kind, input_size, hidden_size, num_layers, bidirectional=bidirectional,
            reverse=reverse, bias=bias, activations=activations, clip=clip, dtype=dtype,
            weight_dtype=weight_dtype, input_dtype=input_dtype,
            proj_size=proj_size, peepholes=peepholes,
        )  # fmt: skip
        self._start(spec, None, rng)


class GRU(PortableLayer):
    """Gated recurrent unit, with gates in the order reset, update, candidate.

    `activations` are those of the gates and the candidate. The reset gate acts after the recurrent
    product, as in PyTorch, or with `reset_after=False` before it, as in ONNX by default.
    """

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
        weight_dtype: DTypeLike | None = None,
        input_dtype: DTypeLike | None = None,
        reset_after: bool = True,
    ) -> None:
        spec = make_spec(
            self._kind, input_size, hidden_size, num_layers, bidirectional=bidirectional,
            reverse=reverse, bias=bias, activations=activations, clip=clip, dtype=dtype,
            weight_dtype=weight_dtype, input_dtype=input_dtype,
            reset_after=reset_after,
        )  # fmt: skip
        self._start(spec, None, rng)


class RNN(PortableLayer):
    """Elman network.

    `nonlinearity` is "tanh", "relu" or "identity"; `activations` can name any other.
    """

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
        weight_dtype: DTypeLike | None = None,
        input_dtype: DTypeLike | None = None,
        nonlinearity: str = "tanh",
    ) -> None:
        spec = make_spec(
            self._kind, input_size, hidden_size, num_layers, bidirectional=bidirectional,
            reverse=reverse, bias=bias, activations=activations, clip=clip, dtype=dtype,
            weight_dtype=weight_dtype, input_dtype=input_dtype,
            nonlinearity=nonlinearity,
        )  # fmt: skip
        self._start(spec, None, rng)

    @classmethod
    def from_torch(  # type: ignore[override]
        cls: type[LayerT], state_dict: Mapping[str, Any], *, nonlinearity: str, prefix: str = ""
    ) -> LayerT:
        """From a PyTorch RNN's or RNNCell's state dict, which does not tell the `nonlinearity`."""
        from .._formats.torch_layout import convert

        parts = convert(cls._kind, state_dict, prefix, nonlinearity=nonlinearity)
        return cls._from_weights(*parts)
