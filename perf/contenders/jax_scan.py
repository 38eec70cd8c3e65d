"""JAX: one compiled function, with any input product hoisted out of an unmasked scan."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from perf.cases import WEIGHT_KINDS, Arrays, Recurrent, SelectiveScan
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


def selective_scan(unroll: int, recomputes: bool, inputs: dict[str, Any]) -> Any:
    """Time-major, with the channels last, which XLA vectorises best."""
    u, delta, A, B, C, D, z = map(inputs.get, ["u", "delta", "A", "B", "C", "D", "z"])

    def step(h: Any, row: State) -> tuple[Any, Any]:
        d, drive, b, c = row
        h = jnp.exp(d[:, None] * A) * h + drive[:, None] * b[..., None]
        return h, (h * c[..., None]).sum(1)

    d, start = jax.nn.softplus(delta), jnp.zeros((inputs["u"].shape[1], *inputs["A"].shape))
    body = jax.checkpoint(step, prevent_cse=False) if recomputes else step
    readouts = jax.lax.scan(body, start, (d, d * u, B, C), unroll=unroll)[1]
    return (readouts + D * u) * jax.nn.silu(z)


def scan_entry(name: str, case: SelectiveScan, unroll: int, recomputes: bool = False) -> Entry:
    def swapped(array: Any) -> Any:
        return array.swapaxes(0, 1) if array.ndim > 1 else array

    inputs = {key: jnp.asarray(swapped(array)) for key, array in case.inputs().items()}
    grad_y, scan = jnp.asarray(swapped(case.grad_y())), partial(selective_scan, unroll, recomputes)

    @jax.jit
    def run(inputs: dict[str, Any], grad_y: Any) -> dict[str, Any]:
        y, backward = jax.vjp(scan, inputs)
        return {"y": y, **backward(grad_y)[0]} if case.gradient else {"y": y}

    def read(results: dict[str, Any]) -> Arrays:
        return {key: swapped(np.asarray(result)) for key, result in results.items()}

    return Entry(name, lambda: jax.block_until_ready(run(inputs, grad_y)), read)


def entries(case: Any, threads: int) -> Iterator[Entry]:
    make = scan_entry if isinstance(case, SelectiveScan) else entry
    yield make("JAX", case, 1)
    yield make("JAX unrolled", case, 4)
    if isinstance(case, SelectiveScan) and case.gradient:
        yield scan_entry("JAX checkpointed", case, 1, recomputes=True)
