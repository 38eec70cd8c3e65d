"""The bridge to JAX. Its callbacks work in XLA's own buffers, so the tape is never copied."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from ._arrays import Loop, refuse_second_derivative

MASKED_OUTPUT = "state"


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def needs_own_loop(tensors: Sequence[Any]) -> bool:
    """Shapes are symbolic in an export, and while Keras works out a model's shapes."""
    return not all(isinstance(size, int) for size in tensors[0].shape)


def _on_host(function: Callable[..., None], shapes: Any, dtype: Any, *arguments: Any) -> Any:
    def callback(_: Any, *buffers: Any) -> None:
        function(*[[*map(np.asarray, group)] for group in buffers])

    outputs = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    call = jax.custom_jvp(buffer_callback(callback, outputs, vmap_method="sequential"))
    call.defjvp(refuse_second_derivative)
    return call(*arguments)


def _infer(loop: Loop, inputs: list[Any]) -> list[Any]:
    x = inputs[0]
    shapes = loop.result_shapes(*x.shape[:2])
    return _on_host(lambda out, given: loop.forward(out, None, given), shapes, x.dtype, inputs)


def _forward(loop: Loop, inputs: list[Any]) -> tuple[list[Any], Any]:
    """The mask is traced, so the tape has room for every step."""
    x = inputs[0]
    shapes = [*loop.result_shapes(*x.shape[:2]), (loop.tape_size(x.shape[0] * x.shape[1]),)]
    *results, tape = _on_host(
        lambda out, given: loop.forward(out[:-1], out[-1], given), shapes, x.dtype, inputs
    )
    return results, (tape, inputs)


def _backward(loop: Loop, saved: Any, upstream: list[Any]) -> tuple[list[Any]]:
    tape, inputs = saved
    shapes = [part.shape for part in (inputs[0], *inputs[2:])]
    grad_x, *others = _on_host(
        lambda out, tapes, *rest: loop.backward(out, tapes[0], *rest),
        shapes, tape.dtype, [tape], inputs, upstream,
    )  # fmt: skip
    return ([grad_x, None, *others],)


@lru_cache(maxsize=256)  # or each eager call would compile its callbacks anew
def _differentiable(loop: Loop) -> Any:
    function = jax.custom_vjp(partial(_infer, loop))
    function.defvjp(partial(_forward, loop), partial(_backward, loop))
    return jax.jit(function)


def run(loop: Loop, inputs: list[Any], training: bool) -> Sequence[Any]:
    return _differentiable(loop)(inputs)
