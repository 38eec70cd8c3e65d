"""LSTM, GRU and RNN: their maths, forward and backward."""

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
    leaves,
    twins,
)
from support.models import (
    CONFIGS,
    both_passes,
    every_model,
    map_state,
    model,
    random_input,
    random_like,
)

import cyops

pytestmark = pytest.mark.kernels


@every_model
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("lengths", [[2, 5, 1, 5, 3], [5, 2], [0, 3, 0, 2, 0]])
def test_agrees_with_twin(rng, name, dtype, lengths):
    layer = model(name, dtype=dtype)
    x, state = random_input(rng, layer, lengths)
    got = layer(x, lengths, state)
    assert {leaf.dtype for leaf in leaves(got)} == {np.dtype(dtype)}
    assert_all_close(got, twins.layer(layer, x, lengths, state))
    assert_same_bits(layer.vjp(x, lengths, state)[:2], got)


@given(
    name=st.sampled_from(list(CONFIGS)),
    lengths=st.lists(st.integers(0, 4), max_size=20),
    sizes=st.tuples(st.integers(1, 40), st.integers(1, 140)),
    dtype=st.sampled_from([np.float32, np.float64]),
    held=st.sampled_from(list(AWKWARD)),
)
def test_agrees_with_twin_at_any_size(name, lengths, sizes, dtype, held):
    layer = model(name, *sizes, dtype)
    x, state = random_input(np.random.default_rng(0), layer, lengths)
    got = layer(AWKWARD[held](x), lengths, map_state(AWKWARD[held], state))
    assert_all_close(got, twins.layer(layer, x, lengths, state))


@every_model
def test_gradients_agree_with_finite_differences(rng, name):
    layer, lengths = model(name, 2, 3, np.float64), [2, 0, 4, 1]
    x, state = random_input(rng, layer, lengths)
    weights = layer.state_dict()
    y, final, backward = layer.vjp(x, lengths, state)
    upstream = random_like(rng, y), random_like(rng, final)

    def call():
        layer.load_state_dict(weights)
        return layer(x, lengths, state)

    gradients = backward(*upstream)
    assert list(gradients.weights) == list(weights)
    assert_gradients(call, upstream, (x, state, weights), gradients)


@pytest.mark.parametrize(
    "name", ["lstm-projected", "lstm-reverse", "gru", "gru-activations", "rnn"]
)
@pytest.mark.parametrize(("batch", "longest", "units"), [(600, 4, 21), (3, 300, 21), (9, 9, 270)])
def test_gradients_across_chunks_subbatches_and_blocks(rng, name, batch, longest, units):
    """Too large for a difference in every weight, so it takes one in a random direction."""
    layer, lengths = model(name, units + 3, units, np.float64), rng.integers(0, longest, batch)
    x, state = random_input(rng, layer, lengths)
    weights = layer.state_dict()
    *results, gradients = both_passes(layer, x, lengths, state)
    assert_all_close(results, twins.layer(layer, x, lengths, state))

    def loss():
        layer.load_state_dict(weights)
        return sum(np.sum(leaf**2) for leaf in leaves(layer(x, lengths, state))) / 2

    for array, gradient in zip(leaves((x, state, weights)), leaves(gradients), strict=True):
        step = 1e-8 * rng.normal(size=array.shape)
        array += step
        above = loss()
        array -= 2 * step
        difference = (above - loss()) / 2
        array += step
        assert_close(np.vdot(gradient, step) / 1e-8, difference / 1e-8, 1e-4)


@every_model
@pytest.mark.parametrize("batch_first", [False, True])
def test_padded_input_has_the_same_bits_and_its_padding_is_never_read(rng, name, batch_first):
    layer, lengths = model(name), [2, 5, 0, 3]
    x, state = random_input(rng, layer, lengths)
    y, final, gradients = both_passes(layer, x, lengths, state)

    def pad(array, value=0):
        return cyops.pad(array, lengths, batch_first=batch_first, value=value)

    assert_same_bits(
        layer(pad(x, np.nan), lengths, state, batch_first=batch_first), (pad(y), final)
    )
    *got, backward = layer.vjp(pad(x, np.nan), lengths, state, batch_first=batch_first)
    assert_same_bits(got, (pad(y), final))
    assert_same_bits(backward(pad(y, np.nan), final), gradients._replace(x=pad(gradients.x)))


@every_model
@pytest.mark.parametrize(
    "lengths", [[300], [30] * 11, [40, 40, 33, 14, 13], [3] * 128, [2] * 150], ids=len
)
def test_time_major_input_has_the_same_bits_across_chunks(rng, name, lengths):
    """Where a chunk's rows are consecutive, they are multiplied in place and not gathered."""
    layer = model(name, 30, 170)
    x, state = random_input(rng, layer, lengths)
    y, final = layer(x, lengths, state)
    padded = cyops.pad(x, lengths, value=np.nan)
    assert_same_bits(layer(padded, lengths, state), (cyops.pad(y, lengths), final))
    assert_same_on_any_threads(lambda: layer(padded, lengths, state))


def test_lod_is_optional(rng):
    layer = model("lstm-both-ways")
    x = rng.normal(size=(4, 3, 5))
    assert_same_bits(layer(x), layer(x, [4, 4, 4]))
    assert_same_bits(layer(x, batch_first=True), layer(x, [3] * 4, batch_first=True))
    assert_same_bits(layer(x[0].tolist()), layer(x[0], [3]))


@every_model
@pytest.mark.parametrize("lengths", [[0, 3, 0, 2, 0], [0, 0], []])
def test_an_empty_sequence_passes_its_state_and_gradient_through(rng, name, lengths):
    layer = model(name)
    x, state = random_input(rng, layer, lengths)
    empty = np.equal(lengths, 0)
    for given_state, initial in [(state, state), (None, layer.zero_state(len(lengths)))]:
        y, final, backward = layer.vjp(x, lengths, given_state)
        gradients = backward(y, state)
        assert len(y) == len(gradients.x) == sum(lengths)
        for got, want in zip(
            leaves((final, gradients.state)), leaves((initial, state)), strict=True
        ):
            assert_same_bits(got[:, empty], want[:, empty])
        assert any(map(np.any, gradients.weights.values())) == any(lengths)


@every_model
@pytest.mark.parametrize(("batch", "longest"), [(1, 150), (3, 60), (37, 20), (300, 4)])
def test_same_bits_on_any_threads(rng, name, batch, longest):
    layer, lengths = model(name, 30, 170), rng.integers(longest // 2, longest, batch)
    x, state = random_input(rng, layer, lengths)
    assert_same_on_any_threads(
        lambda: (layer(x, lengths, state), both_passes(layer, x, lengths, state))
    )


@pytest.mark.parametrize("name", ["lstm", "lstm-both-ways", "lstm-projected", "lstm-reverse"])
@pytest.mark.parametrize(("batch", "longest"), [(12, 700), (150, 60)])
def test_a_layer_that_joins_its_products_has_the_same_bits_on_any_threads(
    rng, name, batch, longest
):
    """Threads share the units of twelve sequences, and divide 150 among them."""
    layer, lengths = model(name, 16, 64), rng.integers(longest - 9, longest, batch)
    x, state = random_input(rng, layer, lengths)
    assert_same_on_any_threads(lambda: layer(x, lengths, state))


@every_model
@pytest.mark.parametrize("batch", [1, 7, 100])
def test_same_bits_in_any_batch(rng, name, batch):
    layer, lengths = model(name), rng.integers(0, 9, 100)
    x, state = random_input(rng, layer, lengths)

    def run(chosen):
        part, lod = cyops.pack([cyops.unpack(x, lengths)[n] for n in chosen])
        y, final, g = both_passes(layer, part, lod, map_state(lambda s: s[:, chosen], state))
        states = np.concatenate(leaves((final, g.state)), axis=2).swapaxes(0, 1)
        return list(zip(cyops.unpack(y, lod), cyops.unpack(g.x, lod), states, strict=True))

    want = run(np.arange(100))
    for chosen in np.array_split(rng.permutation(100), range(batch, 100, batch))[:15]:
        assert_same_bits(run(chosen), [want[n] for n in chosen])


@pytest.mark.parametrize("name", ["lstm", "lstm-projected", "gru", "gru-before", "rnn"])
def test_a_nan_stays_in_its_own_sequence(rng, name):
    layer, lengths = model(name), [4, 6, 5]
    x, state = random_input(rng, layer, lengths)
    clean_y, _, clean_gradients = both_passes(layer, x, lengths, state)
    x[6, 1] = np.nan
    y, _, gradients = both_passes(layer, x, lengths, state)
    assert np.isnan(y[6:10]).all()
    assert_same_bits([y[:6], y[10:]], [clean_y[:6], clean_y[10:]])
    others = np.r_[:4, 10:15]
    assert_same_bits(gradients.x[others], clean_gradients.x[others])


def filled(layer, **values):
    shapes = {name: array.shape for name, array in layer.state_dict().items()}
    layer.load_state_dict({n: np.broadcast_to(values.get(n, 0), s) for n, s in shapes.items()})
    return layer


@every_model
def test_a_zero_state_has_the_same_bits_beside_any_other(rng, name):
    """Alone, it skips its first recurrent product."""
    layer = model(name, 5, 19)
    x, state = random_input(rng, layer, [3, 2])
    for part in leaves(state):
        part[:, 0] = 0
    assert_same_bits(layer(x, [3, 2], state)[0][:3], layer(x[:3])[0])


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("kind", [cyops.LSTM, cyops.GRU, cyops.RNN])
def test_a_zero_state_does_not_hide_a_weight_that_is_not_finite(kind, value):
    layer = kind(3, 19, rng=0)
    weights = layer.state_dict()
    weights["weight_hh_l0"][-1, -1] = value
    layer.load_state_dict(weights)
    assert np.isnan(layer(np.ones((1, 3)))[0][0]).tolist() == [False] * 18 + [True]


def test_the_output_gate_peeps_at_the_new_cell():
    layer = filled(cyops.LSTM(1, 1, peepholes=True), weight_peephole_l0=1)
    _, (h, c) = layer([[0]], state=([[[0]]], [[[1]]]))
    assert_all_close([h.item(), c.item()], [0.421029, 0.731059], 1e-6)


@pytest.mark.parametrize(("reset_after", "want"), [(True, 0.880797), (False, 0.952574)])
def test_the_two_gru_formulas(reset_after, want):
    layer = cyops.GRU(1, 1, reset_after=reset_after)
    filled(layer, weight_hh_l0=[[0], [0], [1]], bias_hh_l0=[0, 0, 1])
    assert_close(layer([[0]], state=[[[1]]])[0].item(), want, 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("units", [3, 16, 35])
@pytest.mark.parametrize("size", [90, 470, 1e4, 1e38, np.inf])
def test_gates_saturate(dtype, units, size):
    x = [[size], [-size]]
    for kind, high, low in [(cyops.LSTM, np.tanh(1), 0), (cyops.GRU, 0, -1), (cyops.RNN, 1, -1)]:
        layer = filled(kind(1, units, dtype=dtype), weight_ih_l0=1)
        y, _, gradients = both_passes(layer, x, [1, 1], None)
        assert_close(y, np.repeat([[high], [low]], units, axis=1))
        assert_close(gradients.x, np.zeros((2, 1)))
        assert np.isfinite(leaves(gradients.state)).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["tanh", "sigmoid", "softplus", "softsign", "elu"])
def test_activations_keep_their_relative_accuracy(dtype, name):
    magnitudes = np.concatenate([np.geomspace(1e-30, 80, 2000), np.linspace(0.01, 20, 2000)])
    v = np.concatenate([magnitudes, -magnitudes]).astype(dtype)
    layer = filled(cyops.RNN(1, 1, activations=[name], dtype=dtype), weight_ih_l0=1)
    exact = v.astype(np.longdouble)
    want = 1 / (1 + np.exp(-exact)) if name == "sigmoid" else twins.ACTIVATIONS[name](exact, 1, 0)
    got = layer(v[None, :, None])[0].ravel()
    np.testing.assert_allclose(got, want.astype(float), rtol=6 * np.finfo(dtype).eps)


@pytest.mark.parametrize("name", twins.ACTIVATIONS)
@pytest.mark.parametrize("clip", [None, 1])
def test_every_activation_passes_nan_on_and_makes_none(name, clip):
    layer = filled(cyops.RNN(1, 1, activations=[name], clip=clip), weight_ih_l0=1)
    y = layer([[[np.nan], [np.inf], [-np.inf]]])[0].ravel()
    assert np.isnan(y).tolist() == [True, False, False]
