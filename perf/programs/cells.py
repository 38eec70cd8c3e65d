"""Cells that cyops does not have, by PyTorch's plain loop, `cyops.torch.scan` and `jax.lax.scan`.

Every contender gets the input's product already made. A work is a cell, a pass, and its batch,
steps and units. Each cell is written once, with the functions of either framework.
"""

import os
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from perf.contenders import Entry

VERSION = f"PyTorch {version('torch')}"


def lstm(f: Any, w: Any, state: Any, x: Any, normalise: Any = lambda x: x) -> Any:
    h, c = state
    i, forget, g, o = f.split(x + normalise(h @ w[0]), 4)
    c = f.sigmoid(forget) * c + f.sigmoid(i) * f.tanh(g)
    h = f.sigmoid(o) * f.tanh(normalise(c))
    return (h, c), h


def ligru(f: Any, w: Any, state: Any, x: Any) -> Any:
    a, z = f.split(x + state[0] @ w[0], 2)
    z = f.sigmoid(z)
    h = z * state[0] + (1 - z) * f.relu(a) * w[1]
    return (h,), h


def cfc(f: Any, w: Any, state: Any, x: Any) -> Any:
    inner = f.tanh(x + state[0] @ w[0])
    first, second, rate, offset = f.split(inner @ w[1] + w[2], 4)
    share = f.sigmoid(rate + offset)
    h = f.tanh(first) * (1 - share) + share * f.tanh(second)
    return (h,), h


def rainfall(f: Any, w: Any, state: Any, x: Any) -> Any:
    """Snow, soil and a reservoir, which drain into each other."""
    (snow, soil, store), (melting, capacity, drying, draining) = state, w
    rain, warmth = f.relu(x), x * 2 + 0.3
    frozen = f.sigmoid(-4 * warmth)
    melt = f.minimum(snow, f.relu(warmth) * melting)
    water, wetness = rain * (1 - frozen) + melt, f.tanh(soil * capacity)
    runoff, vapour = water * wetness * wetness, drying * wetness * f.relu(warmth)
    flow = store * draining
    return (
        snow + rain * frozen - melt,
        soil + water - runoff - vapour,
        store + runoff - flow,
    ), flow


def leaky(f: Any, w: Any, state: Any, x: Any) -> Any:
    """Only five operations."""
    h = f.tanh(x + state[0] * w[0]) * w[0] + x
    return (h,), h


class Cell(NamedTuple):
    step: Callable[..., Any]
    states: int
    sizes: Callable[[int, int], tuple[int, list[tuple[int, ...]]]]  # of x, and the weights' shapes


CELLS = {
    "LSTM": Cell(lstm, 2, lambda batch, n: (4 * n, [(n, 4 * n)])),
    "LSTM-norm": Cell(
        lambda f, *rest: lstm(f, *rest, f.normalise), 2, lambda batch, n: (4 * n, [(n, 4 * n)])
    ),
    "LiGRU": Cell(ligru, 1, lambda batch, n: (2 * n, [(n, 2 * n), (batch, n)])),
    "CfC": Cell(cfc, 1, lambda batch, n: (128, [(n, 128), (128, 4 * n), (4 * n,)])),
    "rainfall": Cell(rainfall, 3, lambda batch, n: (n, [(batch, n)] * 4)),
    "leaky": Cell(leaky, 1, lambda batch, n: (n, [(n,)])),
}


def torch_call(cell: Cell, arrays: list[Any], trains: bool, variant: str) -> Callable[[], Any]:
    import torch

    import cyops.torch

    f = SimpleNamespace(
        sigmoid=torch.sigmoid, tanh=torch.tanh, relu=torch.relu, minimum=torch.minimum
    )
    f.split = lambda x, parts: x.chunk(parts, 1)
    f.normalise = lambda x: torch.nn.functional.layer_norm(x, x.shape[1:])
    zeros, upstream, xs, *weights = map(torch.from_numpy, arrays)
    leaves = [leaf.requires_grad_(trains) for leaf in (xs, *weights)]

    def loop(step: Any, state: Any, xs: Any) -> Any:
        ys = []
        for x in xs.unbind(0):
            state, y = step(state, x)
            ys.append(y)
        return state, torch.stack(ys)

    scan = loop if variant == "stock" else cyops.torch.scan

    def call() -> Any:
        _, ys = scan(partial(cell.step, f, weights), (zeros,) * cell.states, xs)
        return torch.autograd.grad(ys, leaves, upstream) if trains else [ys]

    return call if trains else torch.inference_mode()(call)


def jax_call(cell: Cell, arrays: list[Any], trains: bool, unroll: int) -> Callable[[], Any]:
    import jax
    import jax.numpy as jnp

    f = SimpleNamespace(
        sigmoid=jax.nn.sigmoid, tanh=jnp.tanh, relu=jax.nn.relu, minimum=jnp.minimum
    )
    f.split = lambda x, parts: jnp.split(x, parts, 1)
    f.normalise = partial(jax.nn.standardize, epsilon=1e-5)
    zeros, upstream, *leaves = map(jnp.asarray, arrays)

    def outputs(xs: Any, *weights: Any) -> Any:
        step = partial(cell.step, f, weights)
        return jax.lax.scan(step, (zeros,) * cell.states, xs, unroll=unroll)[1]

    @jax.jit
    def compiled(upstream: Any, *leaves: Any) -> Any:
        return jax.vjp(outputs, *leaves)[1](upstream) if trains else [outputs(*leaves)]

    return lambda: jax.block_until_ready(compiled(upstream, *leaves))


def entries(case: tuple[str, str], threads: int) -> Iterator[Entry]:
    work, variant = case
    name, task, sizes = work.replace(",", "").split()
    (batch, steps, units), cell = map(int, sizes.split("x")), CELLS[name]
    width, shapes = cell.sizes(batch, units)
    rng, trains = np.random.default_rng(0), task == "training"
    arrays = [
        np.zeros((batch, units)),
        *[rng.normal(size=(steps, batch, n)) for n in (units, width)],
    ]
    for shape in shapes:  # a matrix keeps its input's size, and anything else is a rate or a mask
        is_matrix = len(shape) == 2 and shape != (batch, units)
        arrays.append(
            rng.normal(0, 0.5 / shape[0] ** 0.5, shape)
            if is_matrix
            else rng.uniform(0.1, 0.5, shape)
        )
    arrays[2] *= 3 if "norm" in name else 1  # or it is chaotic, and no two contenders agree
    arrays = [array.astype("f") for array in arrays]
    if variant.startswith("JAX"):
        os.environ["JAX_PLATFORMS"] = "cpu"
        call = jax_call(cell, arrays, trains, 4 if "unrolled" in variant else 1)
    else:
        call = torch_call(cell, arrays, trains, variant)

    def read(results: Any) -> dict[str, np.ndarray]:
        return {f"result {number}": np.asarray(part) for number, part in enumerate(results)}

    yield Entry(variant, call, read)
