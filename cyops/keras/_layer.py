"""What takes the place of a Keras layer's `inner_loop`, and which layers and calls it can serve."""

import sys
from dataclasses import dataclass, field
from importlib import import_module
from types import FrameType
from typing import Any

import keras
from keras import ops

from .._checks import warn
from .._formats import keras_layout
from .._process.switch import setting
from .._recurrent.kinds import Formula
from ._arrays import Loop

BACKEND = keras.config.backend()
bridge: Any = None
if BACKEND in ("jax", "tensorflow", "torch"):
    bridge = import_module(f"._{BACKEND}", __package__)

_LAYERS = (keras.layers.LSTM, keras.layers.GRU, keras.layers.SimpleRNN, keras.layers.RNN)
_KINDS = {keras.layers.LSTMCell: "LSTM", keras.layers.GRUCell: "GRU"}
_KINDS[keras.layers.SimpleRNNCell] = "RNN"
_ACTIVATIONS = {
    getattr(keras.activations, name): name
    for name in keras_layout.ACTIVATION_NAMES
    if hasattr(keras.activations, name)
}
_UNUSUAL_FORM = "its input's, mask's or state's form"
# What is traced within these is saved for use without Python.
_EXPORTERS = ("keras.src.export.", "jax._src.export.", "tensorflow.python.saved_model.")


def _activation_names(cell: Any) -> dict[str, str | None]:
    """The name of each of the cell's activations, or None for one that cyops lacks."""
    options = ["activation", "recurrent_activation"][: 1 if _KINDS[type(cell)] == "RNN" else 2]
    return {
        option: next((n for f, n in _ACTIVATIONS.items() if f is getattr(cell, option)), None)
        for option in options
    }


def obstacle(layer: Any) -> str | None:
    """Why no call of a recurrent layer can be served, or None."""
    cell = layer.cell
    if bridge is None:
        return f"the {BACKEND} backend"
    if type(layer) not in _LAYERS:
        return f"the subclass {type(layer).__name__}"
    if type(cell) not in _KINDS or cell.activity_regularizer is not None:
        return f"the custom cell {type(cell).__name__}"
    for option, name in _activation_names(cell).items():
        if name is None:
            return f"its {option}"
        if name == "leaky_relu" and BACKEND == "jax":  # and zeros in front of a sequence land on 0
            return "leaky_relu, which in JAX has another slope at 0"
    dtypes = {part.dtype_policy.name for part in (layer, cell)}
    if dtypes not in ({"float32"}, {"float64"}):
        return f"the precision {' and '.join(sorted(dtypes))}"
    return None


def partial_obstacle(layer: Any, *, training: bool, masked: bool) -> str | None:
    """Why the layer's calls of this kind cannot be served, though others can, or None."""
    cell = layer.cell
    if training and cell.recurrent_dropout:
        return "recurrent_dropout, in training"
    if training and cell.dropout and (cell.dropout >= 1 or getattr(cell, "implementation", 2) == 1):
        return "dropout of 1 or with implementation=1, in training"
    if masked and layer.unroll:
        return "unroll, when it has a mask"
    return None


def _is_exporting() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(_EXPORTERS):
        frame = frame.f_back
    return frame is not None


def _may_have_shape(tensor: Any, *shape: Any) -> bool:
    """Whether the tensor has this shape. A size that is not known yet matches any."""
    pairs = zip(tensor.shape, shape, strict=False)
    differs = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
    return len(tensor.shape) == len(shape) and not differs


def _has_usual_form(cell: Any, x: Any, state: list[Any], mask: Any) -> bool:
    if len(x.shape) != 3 or len(state) != (2 if _KINDS[type(cell)] == "LSTM" else 1):
        return False
    fits = all(_may_have_shape(part, x.shape[0], cell.units) for part in state)
    return fits and (mask is None or _may_have_shape(mask, *x.shape[:2]))


def label(layer: Any) -> str:
    """A kind and size of layer, for a profile."""
    name = type(layer.cell).__name__.removesuffix("Cell")
    return f"Keras {name}({getattr(layer.cell, 'units', '')})"


def _loop_of(layer: Any, may_round: bool) -> Loop:
    cell = layer.cell
    options = _activation_names(cell) | {"reset_after": getattr(cell, "reset_after", True)}
    formula: Formula = keras_layout.formula(_KINDS[type(cell)], options)
    masked_output: Any = "zeros" if layer.zero_output_for_mask else bridge.MASKED_OUTPUT
    flags = bool(layer.go_backwards), bool(layer.return_sequences)
    return Loop(formula, int(cell.units), *flags, masked_output, may_round, label(layer))


def _weights(cell: Any) -> list[Any]:
    """The two kernels, and the biases of their products."""
    kernel, recurrent = map(ops.convert_to_tensor, (cell.kernel, cell.recurrent_kernel))
    biases = [ops.zeros_like(kernel[0])] * 2
    if cell.use_bias:
        bias = ops.convert_to_tensor(cell.bias)
        biases = [bias[0], bias[1]] if len(bias.shape) == 2 else [bias, biases[1]]
    return [kernel, recurrent, *biases]


def _last_output(loop: Loop, h: Any, mask: Any) -> Any:
    if mask is None or loop.masked_output == "state":
        return h
    if loop.masked_output == "zeros":
        return ops.where(mask[:, :1] if loop.go_backwards else mask[:, -1:], h, 0)
    return ops.where(ops.any(mask, axis=1, keepdims=True), h, 0)


@dataclass(eq=False, repr=False)
class InnerLoop:
    """Our `inner_loop`. It is set on the layer itself, whose class, config and weights stay."""

    layer: Any
    may_round: bool | None = field(metadata={"static": True})  # None follows `cyops.enable`

    def __call__(self, sequences: Any, initial_state: Any, mask: Any, training: Any = False) -> Any:
        layer, arguments = self.layer, (sequences, initial_state, mask, training)
        if reason := obstacle(layer):
            warn(f"cyops.keras leaves {layer.name} to Keras, as it now has {reason}")
        outcome = reason or self.serve(*arguments)
        if outcome is _UNUSUAL_FORM:
            warn(f"cyops.keras leaves {layer.name} to Keras, for {outcome}")
        return type(layer).inner_loop(layer, *arguments) if type(outcome) is str else outcome

    def serve(self, x: Any, initial_state: Any, mask: Any, training: Any) -> Any:
        """The results, or the reason to leave the call to Keras. The layer has no `obstacle`."""
        layer, cell, training = self.layer, self.layer.cell, bool(training)
        state, mask = keras.tree.flatten(initial_state), keras.tree.flatten(mask)[0]
        if reason := partial_obstacle(layer, training=training, masked=mask is not None):
            return reason
        if _is_exporting():
            return "an export"
        if not _has_usual_form(cell, x, state, mask):
            return _UNUSUAL_FORM
        weights = _weights(cell)
        x, *state = [ops.cast(part, weights[0].dtype) for part in (x, *state)]
        if training and cell.dropout:
            x = x * ops.expand_dims(cell.get_dropout_mask(x[:, 0, :]), 1)
        mask = None if mask is None else ops.cast(mask, "bool")
        inputs = [x, ops.ones((1, 1), "bool") if mask is None else mask, *weights, *state]
        if bridge.needs_own_loop(inputs):
            return "a tracer, autocast or another device"
        loop = _loop_of(layer, setting.may_round if self.may_round is None else self.may_round)
        results = bridge.run(loop, inputs, training)
        last = _last_output(loop, results[0], mask)
        return (
            last,
            results[-1] if loop.return_sequences else last[:, None],
            [*results[: len(state)]],
        )


def is_converted(layer: Any) -> bool:
    return isinstance(vars(layer).get("inner_loop"), InnerLoop)


if BACKEND == "jax":
    # NNX copies a layer in each transform. It follows pytrees, so the copy's loop gets the copy.
    bridge.jax.tree_util.register_dataclass(InnerLoop)
