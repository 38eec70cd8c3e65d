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
    """Drops the models' traced functions, so that `fit`, `evaluate` and `predict` trace anew."""
    for layer in layers:
        if isinstance(layer, keras.Model):
            layer.train_function = layer.test_function = layer.predict_function = None


def _make_function(model: Any, *arguments: Any, **options: Any) -> Any:
    """The step that JAX's trainer runs. If a layer runs on cyops, signals wait for its end."""
    step = super(keras.Model, model)._make_function(*arguments, **options)
    layers = [layer for layer in model._flatten_layers() if isinstance(layer, keras.layers.RNN)]
    has_callbacks = any(setting.is_on or is_converted(layer) for layer in layers)
    return partial(run_whole_step, model, step) if has_callbacks else step


def guard_steps() -> None:
    """Makes signals wait for the end of each step of a model on JAX.

    This changes Keras's class, as the model that is fitted may be built round the one that was
    converted.
    """
    if BACKEND == "jax":
        keras.Model._make_function = _make_function


def unguard_steps() -> None:
    if vars(keras.Model).get("_make_function") is _make_function:
        del keras.Model._make_function


def convert(model: Model, *, precision: Any = None) -> Model:
    """Makes each LSTM, GRU and SimpleRNN of a Keras 3 model run and train on cyops, in place.

    Weights, configs and saved files stay plain Keras. One warning names each layer that is left to
    Keras's own loop, for all calls or for some, and says why.

    Parameters
    ----------
    model : keras.Model or keras.Layer
        It may be compiled or trained already. If it makes its layers in `build`, build it first.
    precision : {"int16", "float32"}, optional
        "int16" lets large layers round the factors of their matrix products to 16 bits, which is
        faster. "float32" takes that permission back. By default each layer keeps its precision.

    Returns
    -------
    keras.Model or keras.Layer
        The same `model`.

    Notes
    -----
    **Masks.** Masked steps are not computed. As in Keras, those in front of a sequence show its
    initial state on JAX, and zeros on the other backends.

    **Copies.** A loaded, cloned, copied or unpickled model must be converted again. Only the copies
    that Flax's NNX makes stay converted.

    **Transforms and tracers.**

    - `vmap` and `vectorized_map` give the right results, one item at a time. On PyTorch they get
      Keras's loop, as does a call under autocast.
    - Under `jax.shard_map` and `jax.pmap`, cyops runs on each device's share of the data.
    - Second derivatives raise an error that names `revert`. On PyTorch, so do `create_graph` and a
      vectorised backward pass.
    - Forward-mode differentiation raises the backend's error. On PyTorch it gets Keras's loop.
    - A function that you have traced yourself holds calls of cyops. Giving it to
      `tf.saved_model.save`, another exporter, TFLite or XLA is an error. Call `revert`, and trace
      the function again.

    **Ctrl-C on JAX.** During `fit`, `evaluate`, `predict` and their `_on_batch` forms, Ctrl-C waits
    for the end of the current step, and then raises `KeyboardInterrupt`. The model keeps its
    weights and its optimiser's state. A Python handler of `SIGTERM` waits in the same way. A second
    Ctrl-C within the same step does not wait, and may lose the weights.

    Within a function that you compile or differentiate with JAX yourself, XLA may report Ctrl-C as
    an error of its own that quotes the `KeyboardInterrupt`. Arrays that you donated to that call
    are lost.

    Examples
    --------
    >>> import keras
    >>> import cyops.keras
    >>> model = keras.Sequential([keras.Input((5, 4)), keras.layers.GRU(8)])
    >>> cyops.keras.convert(model).predict(np.ones((2, 5, 4)), verbose=0).shape
    (2, 8)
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
    """Undoes `convert`: gives each layer of a model Keras's own loop again, in place.

    While `cyops.enable` is in force, the layers still run on cyops.

    Parameters
    ----------
    model : keras.Model or keras.Layer
        Its weights stay as they are.

    Returns
    -------
    keras.Model or keras.Layer
        The same `model`.

    Examples
    --------
    >>> import keras
    >>> import cyops.keras
    >>> layer = cyops.keras.convert(keras.layers.LSTM(8))
    >>> cyops.keras.revert(layer) is layer
    True
    """
    layers = _layers_of(model)
    for layer in layers:
        if is_converted(layer):
            del vars(layer)["inner_loop"]
    forget_traces(layers)
    return model
