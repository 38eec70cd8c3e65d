"""Results and gradients of Keras layers, on whichever backend is in use."""

from contextlib import contextmanager
from unittest import mock

import keras
import numpy as np
from keras import ops

from cyops._recurrent.stack import Stack

BACKEND = keras.config.backend()


def to_numpy(tensors):
    return [ops.convert_to_numpy(tensor) for tensor in keras.tree.flatten(tensors)]


def gradients(function, tensors):
    """The results of `function(*tensors)`, whose first is a loss, and that loss's gradients."""
    if BACKEND == "jax":
        import jax

        def with_results(tensors):
            results = function(*tensors)
            return results[0], results

        # Eagerly, JAX would compile each operator on its own.
        grads, results = jax.jit(jax.grad(with_results, has_aux=True))(tensors)
        return results, grads
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(tensors)
            results = function(*tensors)
        return results, tape.gradient(results[0], tensors, unconnected_gradients="zero")
    import torch

    results = function(*[tensor.requires_grad_() for tensor in tensors])
    return results, torch.autograd.grad(results[0], tensors, materialize_grads=True)


def both_passes(layer, x, state=(), **options):
    """The outputs and new variables; then the gradients of x, the state and the weights."""

    def function(x, *rest):
        given = {"initial_state": [*rest[: len(state)]]} if len(state) else {}
        outputs, changed = layer.stateless_call(
            rest[len(state) :], layer.non_trainable_variables, x, **given, **options
        )
        outputs = keras.tree.flatten(outputs)
        loss = sum(ops.sum(ops.sin(3 * output + 1)) for output in outputs)
        return [loss, *outputs, *[part for part in changed if "float" in str(part.dtype)]]

    inputs = [x, *state, *[weight.numpy() for weight in layer.trainable_variables]]
    results, grads = gradients(function, [ops.convert_to_tensor(np.array(a)) for a in inputs])
    return to_numpy([results[1:], grads])


@contextmanager
def kernel_calls():
    """A list that gets the rows of each forward pass of the kernels."""
    rows, forward = [], Stack._forward

    def counted(stack, x, *arguments, **keywords):
        rows.append(len(x))
        return forward(stack, x, *arguments, **keywords)

    with mock.patch.object(Stack, "_forward", counted):
        yield rows
