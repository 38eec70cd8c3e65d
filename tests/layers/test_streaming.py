import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
from support import assert_all_close, assert_same_bits, leaves
from support.interrupts import traced
from support.models import (
    assert_same_in_chunks_and_frames,
    both_passes,
    map_state,
    model,
    one_way_models,
    random_input,
)

import cyops

pytestmark = pytest.mark.kernels


@one_way_models
@pytest.mark.parametrize("units", [19, 300])
def test_chunks_and_frames_have_the_bits_of_one_call(rng, name, units):
    assert_same_in_chunks_and_frames(rng, model(name, units=units))


@one_way_models
def test_streams_do_not_disturb_each_other(rng, name):
    layer, lengths = model(name), [9, 0, 4, 12, 7]
    x, state = random_input(rng, layer, lengths)
    y, final = layer(x, lengths, state)
    got = np.zeros_like(y)
    offsets = cyops.LoD(lengths).offsets
    next_rows = offsets[:-1].copy()
    while (waiting := np.flatnonzero(next_rows < offsets[1:])).size:
        streams = rng.permutation(waiting)[: rng.integers(0, 5)]
        got[next_rows[streams]] = layer.step(x[next_rows[streams]], state, streams=streams)
        next_rows[streams] += 1
    assert_same_bits((got, state), (y, final))


@one_way_models
def test_threads_step_their_own_streams_of_one_state(rng, name):
    layer, lengths = model(name), [50] * 4
    x, state = random_input(rng, layer, lengths)
    want = layer(x, lengths, state)

    def run(stream, frames):
        return [layer.step(frame[None], state, streams=[stream]) for frame in frames]

    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(run, range(4), cyops.unpack(x, lengths)))
    assert_same_bits((np.concatenate(leaves(outputs)), state), want)


@one_way_models
def test_gradients_flow_back_through_chunks(rng, name):
    layer = model(name, dtype=np.float64)
    x, state = random_input(rng, layer, [9])
    y, final, want = both_passes(layer, x, None, state)
    _, middle, first_backward = layer.vjp(x[:4], None, state)
    second = layer.vjp(x[4:], None, middle)[2](y[4:], final)
    first = first_backward(y[:4], second.state)
    weights = [first.weights[key] + second.weights[key] for key in want.weights]
    assert_all_close([np.concatenate([first.x, second.x]), first.state, weights], want)


def test_a_call_leaves_its_state_alone(rng):
    layer = model("lstm")
    x, state = random_input(rng, layer, [3])
    before = map_state(np.copy, state)
    layer(x, None, state)
    layer.vjp(x, None, state)[2](None, state)
    assert_same_bits(state, before)


def read_only(array):
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda h, c: {"streams": [0, 0, 1]}, ValueError, "streams must not repeat"),
        (lambda h, c: {"streams": [0, 1, 3]}, ValueError, "streams must index the state's 3"),
        (lambda h, c: {"streams": [0, 1, -1]}, ValueError, "streams must index"),
        (lambda h, c: {"streams": [0, 1]}, ValueError, "streams.*each of x's 3 rows"),
        (lambda h, c: {"streams": [True] * 3}, TypeError, "streams must hold integers"),
        (lambda h, c: {"x": np.ones((2, 4))}, ValueError, r"state\[0\].*\(3, 2, 4\), got"),
        (lambda h, c: {"x": np.ones(4)}, ValueError, r"x must have shape \(streams, 4\)"),
        (lambda h, c: {"x": h[2]}, ValueError, "overlap"),
        (lambda h, c: {"x": c[0]}, ValueError, "overlap"),
        (lambda h, c: {"state": (h, h)}, ValueError, "overlap"),
        (lambda h, c: {"state": None}, TypeError, "state must be a pair"),
        (lambda h, c: {"state": h}, TypeError, "state must be a pair"),
        (lambda h, c: {"state": (h, None)}, TypeError, r"state\[1\] must be a NumPy array"),
        (lambda h, c: {"state": (h, c.tolist())}, TypeError, r"state\[1\] must be a NumPy array"),
        (lambda h, c: {"state": (h, c.astype(float))}, TypeError, "dtype float32, got float64"),
        (lambda h, c: {"state": (h, c[:2])}, ValueError, r"state\[1\] must have shape"),
        (lambda h, c: {"state": (h, c[::-1])}, ValueError, "C-contiguous"),
        (lambda h, c: {"state": (h, read_only(c))}, ValueError, "writable"),
    ],
)
def test_a_bad_step_writes_nothing(rng, spoil, error, message):
    layer = model("lstm-stacked", 4, 4)
    x, state = random_input(rng, layer, [1, 1, 1])
    before = [part.copy() for part in leaves(state)]
    with pytest.raises(error, match=message):
        layer.step(**{"x": x, "state": state} | spoil(*state))
    assert_same_bits(state, before)


@pytest.mark.parametrize("option", ["bidirectional", "reverse"])
def test_step_needs_a_forward_layer(option):
    layer = cyops.GRU(2, 3, **{option: True})
    with pytest.raises(ValueError, match=option):
        layer.step(np.zeros((1, 2)), layer.zero_state(1))


def test_a_state_that_was_indexed_by_a_list_is_told_of_take():
    layer, x = cyops.GRU(4, 4, 2), np.ones((3, 4))
    with pytest.raises(ValueError, match=r"C-contiguous.*state\.take\(indices, axis=1\)"):
        layer.step(x, layer.zero_state(3)[:, [2, 2, 0]])
    assert layer.step(x, layer.zero_state(3).take([2, 2, 0], axis=1)).shape == (3, 4)


def test_an_interrupt_at_any_moment_advances_every_layer_or_none():
    layer, x = cyops.LSTM(4, 4, 3, rng=0), np.ones((2, 4))
    advanced = layer(x[None])[1]
    outcomes = set()
    for moment in range(1000):
        state, events = layer.zero_state(2), itertools.count()

        def interrupt(*_, events=events, moment=moment):
            if next(events) == moment:
                raise KeyboardInterrupt
            return interrupt

        with suppress(KeyboardInterrupt):
            traced(partial(layer.step, x, state), interrupt)
            break
        outcomes.add(moved := bool(np.any(state)))
        assert_same_bits(state, advanced if moved else layer.zero_state(2))
    assert outcomes == {False, True}
