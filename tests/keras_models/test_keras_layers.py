"""Converted layers against Keras's own. `make test` repeats this folder on each backend."""

import warnings

import pytest

pytest.importorskip("keras")

import keras
import numpy as np
from keras import layers, ops
from support import assert_all_close, assert_same_bits, threads
from support.keras_calls import BACKEND, both_passes, kernel_calls, to_numpy

import cyops
from cyops._kernels import FLOAT32
from cyops.keras import convert, revert

pytestmark = pytest.mark.filterwarnings("ignore")

# In front, behind, with holes, all off and all on.
MASK = np.array([[0, 0, 1, 1, 1], [1, 1, 0, 0, 0], [0, 1, 0, 1, 0], [0] * 5, [1] * 5], bool)
KINDS = [layers.LSTM, layers.GRU, layers.SimpleRNN]
every_kind = pytest.mark.parametrize("kind", KINDS)


def draw(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 0.5, shape).astype(np.float32)


def built(layer, x):
    layer.build(x.shape)
    for seed, weight in enumerate(layer.trainable_variables):
        weight.assign(draw(*weight.shape, seed=seed))
    return layer


def states_for(layer):
    cells = [part.cell for part in layer._flatten_layers() if isinstance(part, layers.RNN)]
    count = sum(2 if isinstance(cell, layers.LSTMCell) else 1 for cell in cells)
    return list(draw(count, 5, cells[0].units, seed=9))


def assert_same_as_keras(layer, mask=MASK, with_state=True, is_served=True, **options):
    x = draw(5, 5, 3)
    built(layer, x)
    state = states_for(layer) if with_state else []
    options["mask"] = None if mask is None else ops.convert_to_tensor(mask)
    want = both_passes(layer, x, state, **options)
    with kernel_calls() as rows, warnings.catch_warnings():
        warnings.filterwarnings("error" if is_served else "ignore", "cyops")
        got = both_passes(convert(layer), x, state, **options)
    assert_all_close(got, want)
    assert set(rows) == ({25 if mask is None else mask.sum()} if is_served else set())


@pytest.mark.parametrize("return_sequences", [False, True])
@pytest.mark.parametrize("go_backwards", [False, True])
@pytest.mark.parametrize("zero_output_for_mask", [False, True])
def test_masks(return_sequences, go_backwards, zero_output_for_mask):
    kind = KINDS[(return_sequences + go_backwards + zero_output_for_mask) % 3]
    options = {"go_backwards": go_backwards, "zero_output_for_mask": zero_output_for_mask}
    assert_same_as_keras(kind(4, return_sequences=return_sequences, return_state=True, **options))


@every_kind
@pytest.mark.parametrize("mask", [None, 0 * MASK], ids=["none", "all off"])
def test_no_mask_and_no_steps(kind, mask):
    layer = kind(4, return_sequences=True, go_backwards=kind is layers.GRU)
    assert_same_as_keras(layer, mask, with_state=mask is not None)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.LSTM(19, use_bias=False),
        lambda: layers.GRU(19, reset_after=False),
        lambda: layers.GRU(4, reset_after=False, use_bias=False, implementation=1),
        lambda: layers.LSTM(4, activation="softsign", recurrent_activation="hard_sigmoid"),
        lambda: layers.GRU(4, activation="elu", recurrent_activation="sparse_sigmoid"),
        lambda: layers.LSTM(4, activation="softplus"),
        lambda: layers.SimpleRNN(4, activation="relu"),
        lambda: layers.SimpleRNN(4, activation=None),
        lambda: layers.RNN(layers.LSTMCell(4), return_sequences=True),
    ],
)
def test_options(make):
    assert_same_as_keras(make())


def test_leaky_relu_has_the_backends_own_slope_at_zero():
    assert_same_as_keras(layers.SimpleRNN(4, activation="leaky_relu"), is_served=BACKEND != "jax")
    layer, x = layers.SimpleRNN(4, activation="leaky_relu"), np.zeros((2, 3, 3), np.float32)
    layer.build(x.shape)
    want = both_passes(layer, x)
    assert_all_close(both_passes(convert(layer), x), want)


@pytest.mark.parametrize("name", ["mask", "initial_state"])
def test_a_misshapen_mask_or_state_is_left_to_keras_to_refuse(name):
    layer, x = convert(layers.GRU(3)), draw(3, 5, 4)
    with pytest.raises(Exception, match="GRU"), pytest.warns(UserWarning, match="state's form"):
        layer(x, **{name: ops.ones((3, 1), "bool" if name == "mask" else "float32")})


@pytest.mark.parametrize("merge_mode", ["concat", "sum", "mul", "ave", None])
def test_bidirectional(merge_mode):
    inner = layers.GRU(4, return_sequences=merge_mode != "ave", return_state=True)
    assert_same_as_keras(layers.Bidirectional(inner, merge_mode))


@every_kind
def test_input_dropout_has_kerass_own_masks(kind):
    assert_same_as_keras(kind(4, dropout=0.4, seed=1, return_sequences=True), training=True)


@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({"recurrent_dropout": 0.4, "dropout": 0.2}, {"training": True}),
        ({"unroll": True, "return_sequences": True}, {}),
    ],
)
def test_some_calls_are_left_to_keras(options, call):
    assert_same_as_keras(layers.GRU(4, seed=1, **options), is_served=False, **call)
    with pytest.warns(UserWarning, match=next(iter(options))):
        layer = convert(layers.GRU(4, **options))
    with kernel_calls() as rows:
        to_numpy(layer(draw(2, 5, 3)))
    assert rows == [10]


def test_stateful():
    theirs, ours = (built(layers.LSTM(4, stateful=True), draw(5, 5, 3)) for _ in range(2))
    convert(ours)
    for seed in range(3):
        got, want = (
            to_numpy([m(draw(5, 5, 3, seed=seed), mask=MASK), m.states]) for m in (ours, theirs)
        )
        assert_all_close(got, want)
    ours.reset_state()
    assert not any(part.any() for part in to_numpy(ours.states))


@pytest.mark.skipif(BACKEND == "jax", reason="JAX has no float64 unless the process asks for it")
def test_float64():
    layer, x = layers.LSTM(4, dtype="float64"), draw(2, 5, 3).astype(np.float64)
    convert(built(layer, x))
    twin = cyops.LSTM.from_keras(layer.get_weights(), **layer.get_config())
    assert_same_bits(to_numpy(layer(x)), twin(x, batch_first=True)[0][:, -1])


def test_padding_batch_mates_and_threads_change_no_bit():
    x = draw(32, 40, 30)
    layer = convert(built(layers.GRU(64, return_sequences=True), x))
    mask = draw(32, 40) > 0
    with threads(1):
        (alone,) = to_numpy(layer(x[3:4, mask[3]]))
    with threads(3):
        (y,) = to_numpy(layer(np.where(mask[..., None], x, np.nan), mask=mask))
    assert_same_bits(y[3:4, mask[3]], alone)


def test_one_warning_names_each_layer_that_is_left_and_why():
    class Mine(layers.LSTM):
        pass

    class MyCell(layers.GRUCell):
        pass

    parts = [
        Mine(2, name="a"),
        layers.RNN(MyCell(2), name="b"),
        layers.RNN([layers.GRUCell(2)], name="c"),
        layers.GRU(2, activation="gelu", name="d"),
        layers.LSTM(2, recurrent_activation=lambda x: x, name="e"),
        layers.LSTM(2, dtype="mixed_bfloat16", name="f"),
        layers.LSTM(2, recurrent_dropout=0.1, name="g"),
        layers.LSTM(2, dropout=0.1, implementation=1, name="h"),
        layers.LSTM(2, name="served"),
    ]
    with pytest.warns(UserWarning, match="cyops.keras.convert") as caught:
        convert(keras.Sequential(parts))
    (message,) = [str(warning.message) for warning in caught]
    assert sorted(message.partition(": ")[2].split("; ")) == [
        "a (the subclass Mine)",
        "b (the custom cell MyCell)",
        "c (the custom cell StackedRNNCells)",
        "d (its activation)",
        "e (its recurrent_activation)",
        "f (the precision mixed_bfloat16)",
        "g (recurrent_dropout, in training)",
        "h (dropout of 1 or with implementation=1, in training)",
    ]


def test_an_accelerator_is_left_to_keras(monkeypatch):
    monkeypatch.setattr("cyops.keras._layer.bridge.has_accelerator", lambda: True)
    with pytest.warns(UserWarning, match="a GPU"):
        assert "inner_loop" not in vars(convert(layers.GRU(2)))


def test_a_later_change_is_noticed():
    x = draw(2, 5, 3)
    layer = convert(built(layers.GRU(4), x))
    layer.cell.activation = keras.activations.gelu
    with pytest.warns(UserWarning, match="now has its activation"):
        got = to_numpy(layer(x))
    assert_same_bits(got, to_numpy(revert(layer)(x)))


def test_bad_input():
    with pytest.raises(TypeError, match="model must be a Keras 3 model or layer, got list"):
        convert([layers.GRU(2)])
    layer = convert(built(layers.GRU(4), draw(2, 5, 3)))
    with pytest.raises(Exception, match=r"kernel must have shape \(6, 12\), got \(3, 12\)"):
        to_numpy(layer(draw(2, 5, 6)))
    with pytest.raises(Exception, match=r"broadcast|shape"):
        to_numpy(layer(draw(2, 5, 3), mask=np.ones((2, 4), bool)))


@every_kind
@pytest.mark.skipif(not FLOAT32.shorts_are_faster, reason="this CPU never rounds")
def test_products_in_16_bits_last_until_they_are_taken_back(kind):
    x, mask = draw(8, 30, 70), ops.convert_to_tensor(draw(8, 30) > -0.6)
    keras.utils.set_random_seed(0)
    layer = kind(100, return_sequences=True)
    layer.build(x.shape)
    exact = both_passes(convert(layer), x, mask=mask)
    rounded = both_passes(convert(layer, precision="int16"), x, mask=mask)
    for got, want in zip(rounded, exact, strict=True):
        assert 0 < np.linalg.norm(got - want) < 3e-3 * np.linalg.norm(want)
    assert_same_bits(both_passes(convert(layer), x, mask=mask), rounded)
    assert_same_bits(both_passes(convert(layer, precision="float32"), x, mask=mask), exact)
    with pytest.raises(ValueError, match="precision must be one of int16, float32"):
        convert(layer, precision="int8")
