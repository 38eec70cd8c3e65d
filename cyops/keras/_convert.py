"""Giving a model's recurrent layers our loop, and taking it away."""

from typing import Any, TypeVar

import keras

from .._checks import warn
from ._layer import InnerLoop, bridge, obstacle, partial_obstacle

Model = TypeVar("Model")


def _layers_of(model: Any) -> list[Any]:
    if not isinstance(model, keras.Layer):
        raise TypeError(f"model must be a Keras 3 model or layer, got {type(model).__name__}")
    return model._flatten_layers()


def _forget_traces(layers: list[Any]) -> None:
    """So that the next `fit`, `evaluate` or `predict` sees the change."""
    for layer in layers:
        if isinstance(layer, keras.Model):
            layer.train_function = layer.test_function = layer.predict_function = None


def convert(model: Model) -> Model:
    """Makes each LSTM, GRU and SimpleRNN of `model` run on cyops, in place, and returns it.

    Weights, configs and saved files stay plain Keras. One warning names each layer that is left to
    Keras's own loop, for all calls or for some, and why.
    """
    layers, left = _layers_of(model), []
    has_accelerator = bridge is not None and bridge.has_accelerator()
    for layer in [layer for layer in layers if isinstance(layer, keras.layers.RNN)]:
        reason = "a GPU or other accelerator" if has_accelerator else obstacle(layer)
        if reason is None:
            vars(layer)["inner_loop"] = InnerLoop(layer)
            reason = partial_obstacle(layer, training=True, masked=True)
        if reason is not None:
            left.append(f"{layer.name} ({reason})")
    _forget_traces(layers)
    if left:
        warn(f"cyops.keras.convert leaves these layers to Keras's own loop: {'; '.join(left)}")
    return model


def revert(model: Model) -> Model:
    """Gives each layer of `model` Keras's own loop again, in place, and returns it."""
    layers = _layers_of(model)
    for layer in layers:
        if isinstance(vars(layer).get("inner_loop"), InnerLoop):
            del vars(layer)["inner_loop"]
    _forget_traces(layers)
    return model
