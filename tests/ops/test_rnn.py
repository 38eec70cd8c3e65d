import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    AWKWARD,
    assert_all_close,
    assert_close,
    assert_gradients,
    assert_same_bits,
    assert_same_on_any_threads,
    recorded,
    twins,
)

import cyops

pytestmark = pytest.mark.kernels


def arguments(rng, steps, batch, inputs, options, dtype=np.float64):
    units, layers = options["hidden_size"], options["num_layers"]
    width = (1 + options["bidirectional"]) * units
    size = width * (inputs + (layers - 1) * width + layers * (units + 2 * options["bias"]))
    x = rng.normal(size=(steps, batch, inputs))
    hx = rng.normal(size=(layers * width // units, batch, units))
    return [a.astype(dtype) for a in (x, hx, rng.normal(0, (inputs + width) ** -0.5, size))]


def options_of(units, layers, bidirectional, bias=True, nonlinearity="tanh"):
    return {
        "hidden_size": units,
        "num_layers": layers,
        "bidirectional": bidirectional,
        "bias": bias,
        "nonlinearity": nonlinearity,
    }


@recorded("rnn")
def test_recorded(case, attrs):
    inputs = case["x"], case["hx"], case["flatten_weights"]
    outputs = cyops.rnn(*inputs, **attrs)
    assert_all_close(outputs, [case["out"], case["hy"], case["reserve_space"]])
    gradients = cyops.rnn_grad(case["grad_out"], case["grad_hy"], *inputs, outputs[2], **attrs)
    assert_all_close(gradients, [case["grad_" + name] for name in gradients._fields])


def test_megengine_worked_example():
    x = [-0.66536, 0.08049, 0.12008, 0.63423, 1.37801, 0.02591]
    x += [0.09153, 0.82866, -1.70429, -1.26624, -0.06421, 0.35816]
    x = np.reshape(x, (2, 2, 3)).astype(np.float32)
    hx = np.array([[-3.19544, -1.24232], [1.99512, -0.25692]], np.float32)
    first = np.reshape([0, 0, 1.3351, 1.3351, 0, 0, 0.6003, 0.6003], (2, 2, 2))
    second = np.reshape([0, 0, 1.5586, 1.5586, 0, 0, 1.5266, 1.5266], (2, 2, 2))
    got = cyops.rnn(x, hx, np.full((2, 5), 0.35355), **options_of(2, 1, False, False, "RELU"))
    assert_all_close(got, [first, first[-1], first[None]], 1e-4)
    got = cyops.rnn(x, [hx, hx], np.full((2, 9), 0.35355), **options_of(2, 2, False, False, "relu"))
    both = np.stack([first, second])
    assert_all_close(got, [second, both[:, -1], both], 1e-4)


@given(
    shape=st.tuples(st.integers(1, 5), st.integers(1, 11), st.integers(1, 40)),
    options=st.builds(
        options_of, st.integers(1, 70), st.integers(1, 3), st.booleans(), st.booleans(),
        st.sampled_from(["tanh", "relu", "identity"]),
    ),
    dtype=st.sampled_from([np.float32, np.float64]),
    held=st.sampled_from(list(AWKWARD)),
)  # fmt: skip
def test_agrees_with_twin(shape, options, dtype, held):
    arrays = arguments(np.random.default_rng(0), *shape, options, dtype)
    got = cyops.rnn(*map(AWKWARD[held], arrays), **options)
    assert got[0].dtype == dtype
    assert_all_close(got, twins.rnn(*arrays, **options))


@pytest.mark.parametrize("nonlinearity", ["tanh", "relu", "identity"])
@pytest.mark.parametrize(("layers", "bidirectional"), [(1, False), (3, False), (4, True)])
def test_gradients(rng, nonlinearity, layers, bidirectional):
    options = options_of(3, layers, bidirectional, True, nonlinearity)
    arrays = arguments(rng, 4, 2, 5, options)
    out, hy, reserve_space = cyops.rnn(*arrays, **options)
    upstream = [rng.normal(size=out.shape), rng.normal(size=hy.shape)]
    gradients = cyops.rnn_grad(*upstream, *arrays, reserve_space, **options)
    assert_gradients(lambda: cyops.rnn(*arrays, **options)[:2], upstream, arrays, gradients)


def test_batch_first_transposes_x_and_out_only(rng):
    options = options_of(5, 3, True)
    x, hx, weights = arguments(rng, 4, 3, 2, options)
    out, hy, reserve_space = cyops.rnn(x, hx, weights, **options)
    want = cyops.rnn_grad(out, hy, x, hx, weights, reserve_space, **options)
    x, out, options = x.swapaxes(0, 1), out.swapaxes(0, 1), options | {"batch_first": True}
    assert_same_bits(cyops.rnn(x, hx, weights, **options), [out, hy, reserve_space])
    got = cyops.rnn_grad(out, hy, x, hx, weights, reserve_space, **options)
    assert_same_bits(got, want._replace(x=want.x.swapaxes(0, 1)))


def test_missing_states_are_zero(rng):
    options = options_of(5, 2, False)
    x, hx, weights = arguments(rng, 4, 3, 2, options)
    out, hy, reserve_space = cyops.rnn(x, None, weights, **options)
    assert_same_bits([out, hy, reserve_space], cyops.rnn(x, 0 * hx, weights, **options))
    got = cyops.rnn_grad(out, None, x, None, weights, reserve_space, **options)
    want = cyops.rnn_grad(out, 0 * hy, x, 0 * hx, weights, reserve_space, **options)
    assert got.hx is None
    assert_all_close(got, want._replace(hx=None))


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (3, 0)])
def test_empty_input_passes_the_state_through(rng, steps, batch):
    options = options_of(5, 2, True)
    x, hx, weights = arguments(rng, steps, batch, 2, options)
    out, hy, reserve_space = cyops.rnn(x, hx, weights, **options)
    assert out.shape == (steps, batch, 10)
    assert_close(hy, hx)
    gradients = cyops.rnn_grad(out, hx, x, hx, weights, reserve_space, **options)
    assert_all_close(gradients, [x, hx, 0 * weights])


def test_same_bits_on_any_threads_and_in_any_batch(rng):
    options = options_of(200, 2, True)
    x, hx, weights = arguments(rng, 30, 19, 50, options, np.float32)

    def both_passes():
        out, hy, reserve_space = cyops.rnn(x, hx, weights, **options)
        return out, hy, cyops.rnn_grad(out, hy, x, hx, weights, reserve_space, **options)

    assert_same_on_any_threads(both_passes)
    alone = cyops.rnn(x[:, 7:8], hx[:, 7:8], weights, **options)
    assert_same_bits(alone, [a[..., 7:8, :] for a in cyops.rnn(x, hx, weights, **options)])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.zeros((4, 2))}, ValueError, r"x must be 3-D.*\(4, 2\)"),
        ({"hx": np.zeros((3, 5))}, ValueError, r"hx.*\(2, 3, 5\), got \(3, 5\)"),
        ({"bias": False}, ValueError, "flatten_weights must have 85 elements.*got 105"),
        ({"hidden_size": 0}, ValueError, "hidden_size must be at least 1, got 0"),
        ({"num_layers": 2.0}, TypeError, "num_layers must be an integer"),
        ({"num_layers": 10**15}, ValueError, "flatten_weights must have"),
        ({"nonlinearity": "sigmoid"}, ValueError, "nonlinearity must be one of"),
        ({"reserve_space": np.zeros(120)}, ValueError, r"reserve_space.*\(2, 4, 3, 5\)"),
        ({"grad_out": np.zeros((3, 4, 5))}, ValueError, r"grad_out.*\(4, 3, 5\)"),
    ],
)
def test_bad_input(rng, change, error, message):
    options = options_of(5, 2, False)
    x, hx, weights = arguments(rng, 4, 3, 2, options)
    out, hy, reserve_space = cyops.rnn(x, hx, weights, **options)
    options |= {"grad_out": out, "grad_hy": hy, "x": x, "hx": hx, "reserve_space": reserve_space}
    with pytest.raises(error, match=message):
        cyops.rnn_grad(flatten_weights=weights, **options | change)
