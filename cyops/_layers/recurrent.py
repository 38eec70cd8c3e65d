"""The three public recurrent layers, and the methods that import their weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._recurrent.spec import make_spec
from .base import LayerT
from .layer import RecurrentLayer


class PortableLayer(RecurrentLayer):
    """A recurrent layer that can be built from the weights of PyTorch, ONNX or Keras.

    An importer raises an error for any option that changes the results and cannot be honoured. Each
    importer is imported on first use, to keep `import cyops` quick.
    """

    @classmethod
    def from_torch(cls: type[LayerT], state_dict: Mapping[str, Any], *, prefix: str = "") -> LayerT:
        """Builds a layer from the weights of the PyTorch module or cell of the same kind.

        The sizes, the number of layers, the directions, the bias and the projection are all read
        from the weights.

        Parameters
        ----------
        state_dict : mapping of str to array_like
            Arrays or tensors under PyTorch's names. Quantised weights are refused, and so are
            unknown entries under `prefix`.
        prefix : str, default ""
            The module's name within a larger model, such as "encoder.". The dot may be left out.

        Returns
        -------
        layer : LSTM or GRU
            A float64 layer if any weight is float64, and otherwise a float32 layer.
        """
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
        """Builds a layer from the arrays and attributes of one ONNX node of the same kind.

        Unlike `cyops.load_onnx`, this method does not need the onnx package.

        Parameters
        ----------
        W : array_like, shape (directions, gates * hidden_size, input_size)
            The weights for the input, in ONNX's order of gates.
        R : array_like, shape (directions, gates * hidden_size, hidden_size)
            The weights for the state.
        B : array_like, shape (directions, 2 * gates * hidden_size), optional
            The biases for the input, followed by those for the state.
        P : array_like, shape (directions, 3 * hidden_size), optional
            The peephole weights of an LSTM.
        **node_attributes : object
            Any of the node's attributes, such as `direction="bidirectional"`. A layer does not keep
            `layout=1`, so that gives a warning: call the layer with `batch_first=True`.

        Returns
        -------
        layer : LSTM, GRU or RNN
            A float64 layer if any weight is float64, and otherwise a float32 layer.

        Notes
        -----
        `clip` bounds the inputs of the gates and the candidate, but not the cell state, as in ONNX
        Runtime.

        `input_forget=1` makes the forget gate one minus the input gate, as in ONNX Runtime. The
        forget gate's weights become the input gate's weights negated, and training does not keep
        the two tied. The gates must be Sigmoid, or HardSigmoid with a beta of 0.5.

        The values of `activation_alpha` and `activation_beta` go in turn to those activations that
        take them. A missing value is the default of the ONNX operator of the same name. Affine and
        ScaledTanh have no such operator, so they need both values. ThresholdedRelu without an alpha
        gets its operator's default of 1, whereas ONNX Runtime uses 0.
        """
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
        """Builds a layer from the weights and the config of a Keras layer of the same kind.

        The source may be a layer, a cell, a `keras.layers.RNN` round a cell, or a `Bidirectional`
        wrapper. Keras puts the batch first, so call the result with `batch_first=True`.

        Parameters
        ----------
        weights : list of ndarray
            What the source's `get_weights()` returns.
        keras_version : int or str, optional
            The major version of Keras, 2 or 3. It is needed for "hard_sigmoid", whose slope is 0.2
            in Keras 2 and 1/6 in Keras 3.
        **layer_config : object
            What the source's `get_config()` returns. An option that is left out takes the default
            of Keras 3, except that a GRU's `reset_after` is then read from the shape of its bias.

        Returns
        -------
        layer : LSTM, GRU or RNN
            A float64 layer if any weight is float64. Other floating types and mixed precision give
            a float32 layer.

        Notes
        -----
        The guide "From Keras" lists the supported activations.

        A subclass of a Keras layer could compute anything, so one inside `Bidirectional` or `RNN`
        is refused. If it computes what its base class does, copy its weights into Keras's own
        class. A subclass cannot be noticed at the top level, or in older configs of Keras 2.

        Keras 2 lists trainable weights before frozen ones. If only the forward layer of a
        `Bidirectional` is frozen, `get_weights()` therefore swaps the directions, and the arrays do
        not show it. In that case, pass
        `source.forward_layer.get_weights() + source.backward_layer.get_weights()`.

        Keras 2's `time_major=True` gives a warning. Call such a layer without `batch_first`.
        """
        from .._formats.keras_layout import convert

        parts = convert(cls._kind, weights, keras_version, layer_config)
        return cls._from_weights(*parts)


class LSTM(PortableLayer):
    """A stack of long short-term memory layers, like `torch.nn.LSTM`, for NumPy arrays.

    The layer holds its weights but no state of any sequence, so any number of threads can share it.
    The caller keeps the state, which is a pair `(h, c)`.

    Parameters
    ----------
    input_size : int
        The number of features in each row of the input.
    hidden_size : int
        The number of units in each layer and direction.
    num_layers : int, default 1
        The number of layers. Each reads the output of the one before, with both directions joined.
    bidirectional : bool, default False
        Adds a second direction, which starts at each sequence's own last row.
    reverse : bool, default False
        Runs only that second direction. The results stay in time order.
    bias : bool, default True
        Whether the layer has biases.
    activations : list, optional
        The functions F, G and H of the formulas below, which by default are sigmoid, tanh and tanh.
        A bidirectional layer may list them twice, once for each direction. An entry is a name in
        any letter case, or `(name, alpha, beta)`. A parameter that the function does not take is
        ignored. The guide "Layers" lists the functions.
    clip : float, optional
        Limits the inputs of the gates and the candidate to `±clip`. It does not limit c.
    dtype : dtype, default np.float32
        The type of the weights and the results: float32 or float64.
    rng : int or numpy.random.Generator, optional
        The seed or generator for the weights, which start uniform within
        `±1 / sqrt(hidden_size)`.
    weight_dtype, input_dtype : str, optional
        Make a quantised layer, as the `dtype` and `input_dtype` of `quantize` do. To quantise
        trained weights, call that method instead.
    proj_size : int, default 0
        If it is above 0, a matrix projects h, and so the output, to this size.
    peepholes : bool, default False
        Whether the gates also see the cell state c.

    Notes
    -----
    Let `a = weight_ih @ x[t] + bias_ih` and `b = weight_hh @ h + bias_hh`. Each has four equal
    parts, for the input gate (i), the forget gate (f), the candidate (g) and the output gate (o),
    in that order. The peephole weights p are zero without `peepholes`. One step computes::

        i = F(a_i + b_i + p_i * c)
        f = F(a_f + b_f + p_f * c)
        c = f * c + i * G(a_g + b_g)
        h = F(a_o + b_o + p_o * c) * H(c)
        h = weight_hr @ h  # only with proj_size

    The weights have PyTorch's names and shapes. Here `{k}` is the layer's number, from 0, and
    `gates` is 4. The names of a bidirectional layer's second direction end in `_reverse`.

    - `weight_ih_l{k}` is `(gates * hidden_size, the layer's inputs)`.
    - `weight_hh_l{k}` is `(gates * hidden_size, proj_size or hidden_size)`.
    - `bias_ih_l{k}` and `bias_hh_l{k}` are `(gates * hidden_size,)`.
    - `weight_hr_l{k}` is `(proj_size, hidden_size)`.
    - `weight_peephole_l{k}` is `(3 * hidden_size,)`, for the input, forget and output gates.

    Examples
    --------
    >>> layer = cyops.LSTM(8, 16, num_layers=2, rng=0)
    >>> y, (h, c) = layer(np.ones((9, 8)), [5, 4])  # two sequences, of 5 and 4 steps
    >>> y.shape, h.shape, c.shape
    ((9, 16), (2, 2, 16), (2, 2, 16))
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
    """A stack of gated recurrent units, like `torch.nn.GRU`, for NumPy arrays.

    It is used in the same way as `LSTM`, but its state is one array, h.

    Parameters
    ----------
    input_size, hidden_size, num_layers : int
        As in `LSTM`.
    bidirectional, reverse, bias : bool
        As in `LSTM`.
    activations : list, optional
        The functions F and G of the formulas below, which by default are sigmoid and tanh. They are
        given as in `LSTM`.
    clip, dtype, rng, weight_dtype, input_dtype : optional
        As in `LSTM`.
    reset_after : bool, default True
        Whether the reset gate acts after the product with h, as in PyTorch. If it is False, the
        gate acts before that product, as in ONNX by default.

    Notes
    -----
    Let `a = weight_ih @ x[t] + bias_ih` and `b = weight_hh @ h + bias_hh`. Each has three equal
    parts, for the reset gate (r), the update gate (u) and the candidate (g), in that order. One
    step computes::

        r = F(a_r + b_r)
        u = F(a_u + b_u)
        g = G(a_g + r * b_g)
        h = u * h + (1 - u) * g

    With `reset_after=False`, the candidate is `G(a_g + b_g)`, where `b_g` is computed from `r * h`
    instead of h. The weights are named and shaped as in `LSTM`, with 3 for `gates`.

    Examples
    --------
    >>> layer = cyops.GRU(8, 16, bidirectional=True, rng=0)
    >>> y, h = layer(np.ones((20, 3, 8)))  # (steps, batch, features)
    >>> y.shape, h.shape
    ((20, 3, 32), (2, 3, 16))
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
    """A stack of plain (Elman) recurrent layers, like `torch.nn.RNN`, for NumPy arrays.

    It is used in the same way as `LSTM`, but its state is one array, h.

    Parameters
    ----------
    input_size, hidden_size, num_layers : int
        As in `LSTM`.
    bidirectional, reverse, bias : bool
        As in `LSTM`.
    activations : list, optional
        The function F of the formula below, for when `nonlinearity` does not offer it. It is given
        as in `LSTM`.
    clip, dtype, rng, weight_dtype, input_dtype : optional
        As in `LSTM`.
    nonlinearity : {"tanh", "relu", "identity"}, default "tanh"
        The function F.

    Notes
    -----
    One step computes `h = F(weight_ih @ x[t] + bias_ih + weight_hh @ h + bias_hh)`. The weights are
    named and shaped as in `LSTM`, with 1 for `gates`.

    Examples
    --------
    This layer keeps a running sum.

    >>> layer = cyops.RNN(1, 1, bias=False, nonlinearity="identity")
    >>> layer.load_state_dict({"weight_ih_l0": [[1.0]], "weight_hh_l0": [[1.0]]})
    >>> y, h = layer([[1.0], [2.0], [3.0]])
    >>> y.tolist()
    [[1.0], [3.0], [6.0]]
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
        """Builds a layer from the weights of a `torch.nn.RNN` or `torch.nn.RNNCell`.

        Parameters
        ----------
        state_dict : mapping of str to array_like
            As in `LSTM.from_torch`.
        nonlinearity : {"tanh", "relu"}
            The module's nonlinearity, which its weights do not show.
        prefix : str, default ""
            As in `LSTM.from_torch`.

        Returns
        -------
        layer : RNN
            A float64 layer if any weight is float64, and otherwise a float32 layer.
        """
        from .._formats.torch_layout import convert

        parts = convert(cls._kind, state_dict, prefix, nonlinearity=nonlinearity)
        return cls._from_weights(*parts)
