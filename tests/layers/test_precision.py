"""`vjp` with products in 16 bits: its error, its bits, and which calls round."""

import numpy as np
import pytest
from support import assert_same_bits, assert_same_on_any_threads, leaves
from support.models import CONFIGS, every_model, map_state, random_input, random_like

import cyops
from cyops._kernels import FLOAT32

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.integers,
    pytest.mark.skipif(not FLOAT32.shorts_are_faster, reason="this CPU never rounds"),
]
LENGTHS = [33, 0, 7, 1, 40, 40, 25, 39, 18, 31, 45]  # two chunks, of which one has an odd depth


def large(name, inputs=67, units=101, dtype=np.float32):
    kind, config = CONFIGS[name]
    config = config | {"dtype": dtype, "rng": 0}
    if name == "lstm-projected":
        config["proj_size"] = 71
    return kind(inputs, units, **config)


def both_passes(layer, x, lod, state, upstream, precision="int16"):
    y, final, backward = layer.vjp(x, lod, state, precision=precision)
    return y, final, backward(*upstream)


def problem(rng, layer, lengths=LENGTHS):
    x, state = random_input(rng, layer, lengths)
    return x, lengths, state, tuple(random_like(rng, part) for part in layer(x, lengths))


def errors(got, want):
    pairs = [[np.float64(a), np.float64(b)] for a, b in zip(leaves(got), leaves(want), strict=True)]
    return [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]


@every_model
@pytest.mark.parametrize("inputs", [5, 67])
def test_every_option_is_near_float32(rng, name, inputs):
    layer = large(name, inputs)
    arguments = problem(rng, layer)
    found = errors(both_passes(layer, *arguments), both_passes(layer, *arguments, None))
    # At a kink or a jump, the least error can change a slope or a value altogether.
    is_smooth = not CONFIGS[name][1].keys() & {"activations", "clip", "nonlinearity"}
    assert min(found) > 0
    assert max(found) < (1e-3 if is_smooth else 0.05)


def test_products_deeper_than_a_run_are_near_float32(rng):
    layer = cyops.LSTM(1031, 263, rng=0)
    arguments = problem(rng, layer)
    assert max(errors(both_passes(layer, *arguments), both_passes(layer, *arguments, None))) < 2e-3


@pytest.mark.parametrize("name", ["lstm-projected", "gru", "rnn"])
@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_gradients_of_any_size_keep_their_error(rng, name, size):
    layer = large(name)
    *arguments, upstream = problem(rng, layer)
    scaled = [map_state(lambda part: part * np.float32(size), part) for part in upstream]
    got, want = (both_passes(layer, *arguments, scaled, p) for p in ("int16", None))
    assert max(errors(got, want)) < 1e-3


def test_rows_that_point_the_same_way_do_not_overflow():
    layer = cyops.RNN(128, 128, nonlinearity="identity", bias=False)
    layer.load_state_dict({name: w * 0 + 1 / 256 for name, w in layer.state_dict().items()})
    ones = np.ones((1, 256, 128))
    got, want = (both_passes(layer, ones, None, None, [ones], p) for p in ("int16", None))
    for a, b in zip(leaves(got), leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-3)


def test_large_weights_may_make_up_for_small_features(rng):
    layer, sizes = cyops.GRU(100, 100, rng=0), np.logspace(-3, 3, 100, dtype=np.float32)
    weights = layer.state_dict()
    layer.load_state_dict(weights | {"weight_ih_l0": weights["weight_ih_l0"] / sizes})
    x, *rest = problem(rng, layer)
    got, want = (both_passes(layer, x * sizes, *rest, p) for p in ("int16", None))
    assert max(errors(got, want)) < 1e-3


@pytest.mark.parametrize("name", ["lstm-both-ways", "lstm-projected", "gru", "gru-before", "rnn"])
@pytest.mark.parametrize("lengths", [LENGTHS * 2, [150, 151]])
def test_threads_change_no_bit(rng, name, lengths):
    layer = large(name, units=150)
    arguments = problem(rng, layer, lengths)
    assert_same_on_any_threads(lambda: both_passes(layer, *arguments))


@pytest.mark.parametrize("name", ["lstm-projected", "gru-before", "rnn-relu"])
@pytest.mark.parametrize("mate", [0, 1e6, np.nan, np.inf])
def test_batch_mates_change_no_bit(rng, name, mate):
    layer = large(name)
    x, grad_y = (
        np.float32(rng.normal(size=(200, 3, n))) for n in (67, layer(np.ones((1, 67)))[0].size)
    )
    x[:, 0] *= np.float32(mate)
    grad_y[:, 2] *= np.float32(mate)

    def of_middle(sequences):
        y, _, g = both_passes(layer, x[:, sequences], None, None, [grad_y[:, sequences]])
        return [part[:, sequences.index(1)] for part in leaves([y, g.x, g.state])]

    assert_same_bits(of_middle([0, 1, 2]), of_middle([1]))


def test_chunks_and_padding_change_no_bit(rng):
    layer, x = large("lstm-stacked"), rng.normal(size=(400, 67))
    first, state, _ = layer.vjp(x[:199], precision="int16")
    second, state, _ = layer.vjp(
        x[199:, None].repeat(2, 1),
        [201, 0],
        map_state(lambda part: part.repeat(2, 1), state),
        precision="int16",
    )
    assert_same_bits(np.concatenate([first, second[:, 0]]), layer.vjp(x, precision="int16")[0])


@pytest.mark.parametrize(
    ("units", "rows", "dtype", "rounds"),
    [(96, 192, "f4", True), (95, 192, "f4", False), (96, 191, "f4", False), (96, 192, "f8", False)],
)
def test_the_rule_of_the_manual(rng, units, rows, dtype, rounds):
    layer = cyops.GRU(8, units, dtype=dtype, rng=0)
    x = rng.normal(size=(rows, 2, 8))  # padding does not count
    got, want = (layer.vjp(x, [rows - 1, 1], precision=p)[0] for p in ("int16", "float32"))
    assert_same_bits(want, layer(x, [rows - 1, 1])[0])
    assert np.array_equal(got, want) != rounds


def test_the_precision_may_have_any_spelling_but_no_other_value():
    layer, x = cyops.RNN(8, 96, rng=0), np.ones((192, 8))
    for spelling in ("INT16", np.int16):
        assert_same_bits(layer.vjp(x, precision=spelling)[0], layer.vjp(x, precision="int16")[0])
    for wrong in ("int8", "bfloat16", True):
        with pytest.raises(
            (TypeError, ValueError), match="precision must be one of int16, float32"
        ):
            layer.vjp(x[:1], precision=wrong)
