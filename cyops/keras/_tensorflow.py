"""The bridge to TensorFlow, whose graphs call back into Python."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any
from uuid import uuid4

import tensorflow as tf

from .._arrays import empty
from .._checks import Array, warn
from ._arrays import Loop, refuse_second_derivative

MASKED_OUTPUT = "last"
_UNSAVEABLE = (
    "it was traced with cyops's kernels, which a saved model cannot hold; use model.export, or "
    "call cyops.keras.revert and trace a new tf.function"
)


def has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.get_visible_devices())


def needs_own_loop(tensors: Sequence[Any]) -> bool:
    if tf.executing_eagerly() or tf.__internal__.get_enclosing_xla_context() is None:
        return False
    warn("cyops.keras leaves its layers to Keras under XLA; use jit_compile=False, or revert")
    return True


def _forward(loop: Loop, keeps_tape: bool, *inputs: Array) -> list[Array]:
    return loop.new_outputs(inputs, keeps_tape)


def _backward(loop: Loop, count: int, tape: Array, *arrays: Array) -> list[Array]:
    inputs, upstream = arrays[:count], arrays[count:]
    tape = tape if tape.size else loop.new_outputs(inputs, True)[-1]
    gradients = [empty(part.shape, tape.dtype) for part in (inputs[0], *inputs[2:])]
    loop.backward(gradients, tape, inputs, upstream)
    return gradients


def _on_host(function: Any, inputs: Sequence[Any], shapes: Any, gradient: str) -> list[Any]:
    """Calls a function of NumPy arrays from a graph, with outputs of the first input's dtype.

    `gradient` is the name under which the function's gradient is registered.
    """
    inputs = [*map(tf.convert_to_tensor, inputs)]  # from variables and sparse gradients
    dtypes = [inputs[0].dtype] * len(shapes)
    graph = tf.compat.v1.get_default_graph()
    # A graph finds the gradient through the operator, and a GradientTape through its own record.
    with graph.gradient_override_map({"PyFuncStateless": gradient}):
        outputs = tf.numpy_function(function, inputs, dtypes, stateful=False)
    tf.__internal__.record_gradient(gradient, inputs, (), outputs)
    while hasattr(graph, "outer_graph"):  # the body of a loop or branch does not tell its function
        graph.mark_as_unsaveable(_UNSAVEABLE)
        graph = graph.outer_graph
    return [*map(tf.ensure_shape, outputs, shapes)]


def _registered(gradient: Any) -> str:
    """Registers a gradient function, and returns its new name.

    TensorFlow keeps the function for good, so it must hold no tensor, graph or layer. That rules
    out `tf.custom_gradient`, which registers a closure in each trace.
    """
    name = f"Cyops{uuid4().hex}"
    tf.RegisterGradient(name)(gradient)
    return name


def _refuse(op: Any, *upstream: Any) -> list[Any]:
    """The gradient of a backward pass, which raises an error only when it runs.

    TensorFlow may build this gradient without needing it.
    """
    shapes = [tensor.shape for tensor in op.inputs]
    errors = _on_host(refuse_second_derivative, upstream, shapes, "PyFuncStateless")
    return [None, errors[1], None, *errors[3:]]  # the tape and the mask have none


_REFUSAL = _registered(_refuse)


@cache
def _gradient_name(loop: Loop) -> str:
    def gradient(op: Any, *upstream: Any) -> list[Any]:
        x, mask, *others = op.inputs
        function = partial(_backward, loop, len(op.inputs))
        arguments = [op.outputs[-1], x, mask, *others, *upstream[:-1]]
        shapes = [tensor.shape for tensor in (x, *others)]
        grad_x, *grad_others = _on_host(function, arguments, shapes, _REFUSAL)
        return [grad_x, None, *grad_others]

    return _registered(gradient)


def run(loop: Loop, inputs: list[Any], training: bool) -> Sequence[Any]:
    """Runs the loop, and returns its results.

    A graph does not say whether it will be differentiated, so a tape is kept only if `training`.
    Without a tape, the backward pass runs forward again.
    """
    shapes = [*loop.result_shapes(*inputs[0].shape[:2]), [None]]
    return _on_host(partial(_forward, loop, training), inputs, shapes, _gradient_name(loop))[:-1]
