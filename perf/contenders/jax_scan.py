"""JAX: one compiled function, with the input product hoisted out of an unmasked scan."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from perf.cases import WEIGHT_KINDS, Arrays, Case, Recurrent
from perf.contenders import Entry

# XLA has no thread count, but takes a thread for each core that the process may use.
if hasattr(os, "sched_setaffinity") and "OMP_NUM_THREADS" in os.environ:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-int(os.environ["OMP_NUM_THREADS"]) :])

import jax
from jax import numpy as jnp

VERSION = f"JAX {jax.__version__}"
jax.config.update("jax_cpu_enable_async_dispatch", False)  # a hand-over would only add to a call

State = tuple[Any, ...]


def lstm(z: Any, product: Any, state: State) -> State:
    i, f, g, o = jnp.split(z + product, 4, axis=1)
    c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def gru(z: Any, product: Any, state: State) -> State:
    size = state[0].shape[1]
    r, u = jnp.split(jax.nn.sigmoid(z[:, :-size] + product[:, :-size]), 2, axis=1)
    n = jnp.tanh(z[:, -size:] + r * product[:, -size:])
    return (n + u * (state[0] - n),)


def elman(z: Any, product: Any, state: State) -> State:
    return (jnp.tanh(z + product),)


CELLS: dict[str, Callable[[Any, Any, State], State]] = {"LSTM": lstm, "GRU": gru, "RNN": elman}


def direction(case: Recurrent, unroll: int, x: Any, weights: Any, suffix: str) -> Any:
    w_ih, w_hh, b_ih, b_hh = (weights[kind + suffix] for kind in WEIGHT_KINDS)
    is_gru = case.cell == "GRU"  # whose reset gate also acts on the recurrent bias

    def step(state: State, z: Any) -> tuple[State, Any]:
        product = state[0] @ w_hh
        state = CELLS[case.cell](z, product + b_hh if is_gru else product, state)
        return state, state[0]

    start = (jnp.zeros((x.shape[1], case.hidden)),) * (2 if case.cell == "LSTM" else 1)
    z = x @ w_ih + (b_ih if is_gru else b_ih + b_hh)
    return jax.lax.scan(step, start, z, reverse=suffix.endswith("reverse"), unroll=unroll)[1]


def network(case: Recurrent, unroll: int, x: Any, weights: Any) -> Any:
    for layer in range(case.layers):
        halves = [direction(case, unroll, x, weights, suffix) for suffix in case.suffixes(layer)]
        x = jnp.concatenate(halves, axis=2)
    return x


def entry(name: str, case: Recurrent, unroll: int) -> Entry:
    weights = {key: jnp.asarray(weight.T) for key, weight in case.weights().items()}
    x, grad_y = jnp.asarray(case.pad(case.x())), jnp.asarray(case.pad(case.grad_y()))

    def run(x: Any, weights: Any, grad_y: Any) -> dict[str, Any]:
        if not case.gradient:
            return {"y": network(case, unroll, x, weights)}
        y, backward = jax.vjp(partial(network, case, unroll), x, weights)
        grad_x, grad_weights = backward(grad_y)
        return {"y": y, "x": grad_x, **grad_weights}

    compiled = jax.jit(run)

    def call() -> dict[str, Any]:
        results = compiled(x, weights, grad_y)
        results["y"].block_until_ready()
        return results

    def read(results: dict[str, Any]) -> Arrays:
        arrays = {key: np.asarray(result) for key, result in results.items()}
        by_row: Arrays = {key: arrays[key][case.positions()] for key in ("x", "y") if key in arrays}
        return by_row if case.spoiled_by_padding else {k: a.T for k, a in arrays.items()} | by_row

    return Entry(name, call, read, case.rows_despite_padding())


def entries(case: Case, threads: int) -> Iterator[Entry]:
    assert isinstance(case, Recurrent)
    yield entry("JAX", case, 1)
    yield entry("JAX unrolled", case, 4)
