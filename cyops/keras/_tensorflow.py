"""The bridge to TensorFlow, whose graphs call back into Python."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from .._arrays import empty
from .._checks import Array, warn
from ._arrays import Loop, refuse_second_derivative

MASKED_OUTPUT = "last"


def has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.get_visible_devices())


def needs_own_loop(tensors: Sequence[Any]) -> bool:
    if tf.executing_eagerly() or tf.__internal__.get_enclosing_xla_context() is None:
        return False
    warn("cyops.keras leaves its layers to Keras under XLA; use jit_compile=False, or revert")
    return True


def _backward(loop: Loop, count: int, tape: Array, *arrays: Array) -> list[Array]:
    inputs, upstream = arrays[:count], arrays[count:]
    tape = tape if tape.size else loop.new_outputs(inputs, True)[-1]
    gradients = [empty(part.shape, tape.dtype) for part in (inputs[0], *inputs[2:])]
    loop.backward(gradients, tape, inputs, upstream)
    return gradients


def _on_host(function: Any, inputs: Sequence[Any], shapes: Sequence[Any], dtype: Any) -> list[Any]:
    outputs = tf.numpy_function(function, inputs, [dtype] * len(shapes), stateful=False)
    return [*map(tf.ensure_shape, outputs, shapes)]


def run(loop: Loop, inputs: list[Any], training: bool) -> Sequence[Any]:
    """A graph does not say whether it will be differentiated, so `training` decides on the tape.
    Without one, the backward pass runs forward again.
    """
    x, mask, *others = map(tf.convert_to_tensor, inputs)  # the weights are variables

    @tf.custom_gradient
    def forward(x: Any, *others: Any) -> Any:
        shapes = [*loop.result_shapes(*x.shape[:2]), [None]]
        *results, tape = _on_host(
            lambda *arrays: loop.new_outputs(arrays, training), [x, mask, *others], shapes, x.dtype
        )

        # TensorFlow would take the gradient of a callback for zero. It may build this one without
        # needing it, so the error waits until it runs.
        @tf.custom_gradient
        def backward(*tensors: Any) -> Any:
            def refuse(*upstream: Any) -> list[Any]:
                shapes = [tensor.shape for tensor in tensors]
                return _on_host(refuse_second_derivative, upstream, shapes, x.dtype)

            function = partial(_backward, loop, len(inputs))
            shapes = [tensor.shape for tensor in (x, *others)]
            arguments = [tape, tensors[0], mask, *tensors[1:]]
            return _on_host(function, arguments, shapes, x.dtype), refuse

        return results, lambda *upstream: backward(x, *others, *map(tf.convert_to_tensor, upstream))

    return forward(x, *others)
