"""Giving a model's recurrent layers our loop, and taking it away."""

from functools import partial
from typing import Any, TypeVar

import keras

from .._checks import warn
from .._process.switch import setting
from .._recurrent.precision import permits_rounding
from ._layer import BACKEND, InnerLoop, bridge, is_converted, obstacle, partial_obstacle
from ._signals import run_whole_step

Model = TypeVar("Model")


def _layers_of(model: Any) -> list[Any]:
    if any(base.__module__.startswith("tf_keras.") for base in type(model).__mro__):
        raise TypeError(
            f"model must be a Keras 3 model or layer, got a {type(model).__name__} of tf_keras, "
            "which is Keras 2: build it with the keras package, or see cyops.LSTM.from_keras"
        )
    if not isinstance(model, keras.Layer):
        raise TypeError(f"model must be a Keras 3 model or layer, got {type(model).__name__}")
    return model._flatten_layers()


def forget_traces(layers: list[Any]) -> None:
    """So that the next `fit`, `evaluate` or `predict` sees the change."""
    for layer in layers:
        if isinstance(layer, keras.Model):
            layer.train_function = layer.test_function = layer.predict_function = None


def _make_function(model: Any, *arguments: Any, **options: Any) -> Any:
    """What JAX's trainer runs for each step: Keras's own, unless a layer runs on cyops."""
    step = super(keras.Model, model)._make_function(*arguments, **options)
    layers = [layer for layer in model._flatten_layers() if isinstance(layer, keras.layers.RNN)]
    has_callbacks = any(setting.is_on or is_converted(layer) for layer in layers)
    return partial(run_whole_step, model, step) if has_callbacks else step


def guard_steps() -> None:
    """On the class, as the model that is fitted may be built round the one that was converted."""
    if BACKEND == "jax":
        keras.Model._make_function = _make_function


def unguard_steps() -> None:
    if vars(keras.Model).get("_make_function") is _make_function:
        del keras.Model._make_function


def convert(model: Model, *, precision: Any = None) -> Model:
    """Makes each LSTM, GRU and SimpleRNN of `model` run on cyops, in place, and returns it.

    Weights, configs and saved files stay plain Keras. One warning names each layer that is left to
    Keras's own loop, for all calls or for some, and why.

    With `precision="int16"`, large calls round the factors of their products to 16 bits. "float32"
    takes that back, and None leaves each layer as it is.
    """
    may_round = permits_rounding(precision)
    layers, left = _layers_of(model), []
    has_accelerator = bridge is not None and bridge.has_accelerator()
    for layer in [layer for layer in layers if isinstance(layer, keras.layers.RNN)]:
        reason = "a GPU or other accelerator" if has_accelerator else obstacle(layer)
        if reason is None:
            earlier = layer.inner_loop.may_round if is_converted(layer) else None
            vars(layer)["inner_loop"] = InnerLoop(
                layer, earlier if precision is None else may_round
            )
            reason = partial_obstacle(layer, training=True, masked=True)
        if reason is not None:
            left.append(f"{layer.name} ({reason})")
    guard_steps()
    forget_traces(layers)
    if left:
        warn(f"cyops.keras.convert leaves these layers to Keras's own loop: {'; '.join(left)}")
    return model


def revert(model: Model) -> Model:
    """Gives each layer of `model` Keras's own loop again, in place, and returns it."""
    layers = _layers_of(model)
    for layer in layers:
        if is_converted(layer):
            del vars(layer)["inner_loop"]
    forget_traces(layers)
    return model
