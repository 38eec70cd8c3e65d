"""The bridge to JAX. Its callbacks work in XLA's own buffers, so the tape is never copied."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from ._arrays import Loop, refuse_second_derivative
from ._signals import signals_held

MASKED_OUTPUT = "state"


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def needs_own_loop(tensors: Sequence[Any]) -> bool:
    """Whether the shapes are symbolic, as in an export or while Keras works out shapes."""
    return not all(isinstance(size, int) for size in tensors[0].shape)


def _varying_like(others: Any, tensors: list[Any]) -> list[Any]:
    """Within `shard_map`, types `tensors` as varying over each axis that any of `others` does.

    JAX then sums the gradient of a shared weight over the devices. The values do not change.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tensors
    # An empty slice has its tensor's axes, which `zeros_like` drops in JAX 0.6.
    never = sum(other.ravel()[:0].any() for other in jax.tree.leaves(others)) > 0
    return [jnp.where(never, tensor, tensor) for tensor in tensors]


def _on_host(function: Callable[..., None], outputs: list[Any], *arguments: Any) -> Any:
    def callback(_: Any, *buffers: Any) -> None:
        function(*[[*map(np.asarray, group)] for group in buffers])

    call = jax.custom_jvp(buffer_callback(callback, outputs, vmap_method="sequential"))
    call.defjvp(refuse_second_derivative)
    return _varying_like(arguments, call(*arguments))


def _result_types(loop: Loop, x: Any) -> list[Any]:
    return [jax.ShapeDtypeStruct(shape, x.dtype) for shape in loop.result_shapes(*x.shape[:2])]


def _infer(loop: Loop, inputs: list[Any]) -> list[Any]:
    outputs = _result_types(loop, inputs[0])
    return _on_host(lambda out, given: loop.forward(out, None, given), outputs, inputs)


def _forward(loop: Loop, inputs: list[Any]) -> tuple[list[Any], Any]:
    """Returns the results, and the tape and inputs that the backward pass needs.

    The mask is traced, so the tape has room for every step. JAX sees the tape as bytes, so
    `jax.debug_nans` does not read the part that stays unwritten.
    """
    x = inputs[0]
    tape_bytes = loop.tape_size(x.shape[0] * x.shape[1]) * x.dtype.itemsize
    outputs = [*_result_types(loop, x), jax.ShapeDtypeStruct((tape_bytes,), np.uint8)]
    *results, tape = _on_host(
        lambda out, given: loop.forward(out[:-1], out[-1].view(given[0].dtype), given),
        outputs,
        inputs,
    )
    return results, (tape, inputs)


def _backward(loop: Loop, saved: Any, upstream: list[Any]) -> tuple[list[Any]]:
    tape, inputs = saved
    sources = [inputs[0], *inputs[2:]]
    outputs = [jax.ShapeDtypeStruct(part.shape, part.dtype) for part in sources]
    gradients = _on_host(
        lambda out, tapes, *rest: loop.backward(out, tapes[0].view(out[0].dtype), *rest),
        outputs, [tape], inputs, upstream,
    )  # fmt: skip
    # A gradient's type must be sharded as its source's is. XLA drops the sums with zero.
    grad_x, *others = map(jnp.add, gradients, map(jnp.zeros_like, sources))
    return ([grad_x, None, *others],)


@lru_cache(maxsize=256)  # or each eager call would compile its callbacks anew
def _differentiable(loop: Loop) -> Any:
    function = jax.custom_vjp(partial(_infer, loop))
    function.defvjp(partial(_forward, loop), partial(_backward, loop))
    return jax.jit(function)


def run(loop: Loop, inputs: list[Any], training: bool) -> Sequence[Any]:
    with signals_held():
        return _differentiable(loop)(_varying_like(inputs, inputs))
