"""Keras models under `cyops.enable` and `cyops.profile`."""

import pickle

import pytest

pytest.importorskip("keras")

import keras
import numpy as np
from keras import layers
from support import assert_all_close, assert_close
from support.kernel_calls import kernel_calls
from support.switch import enabled, on_cyops, places

import cyops.keras

X = np.random.default_rng(0).normal(size=(8, 6, 3)).astype("f")


def make_model(*recurrent):
    keras.utils.set_random_seed(0)
    recurrent = recurrent or [
        layers.Bidirectional(layers.LSTM(4, return_sequences=True)),
        layers.SimpleRNN(4, return_sequences=True),
        layers.GRU(3),
    ]
    model = keras.Sequential([keras.Input([6, 3]), *recurrent])
    model.compile("sgd", "mse")
    return model


def test_fit():
    def fit():
        model = make_model()
        model.fit(X, X[:, 0], batch_size=4, shuffle=False, verbose=0)
        return model.get_weights()

    assert_all_close(on_cyops(fit), fit())


def test_a_model_that_has_run_sees_each_turn_of_the_switch():
    def methods():
        return [kind.inner_loop for kind in (layers.RNN, layers.LSTM, layers.GRU)]

    model = make_model()
    want, before = model.predict(X, verbose=0), methods()
    with enabled() as report:
        assert_close(model.predict(X, verbose=0), want)
        assert b"cyops" not in pickle.dumps(model)
    calls = {row.recurrence: row.calls for row in report.rows if row.on_cyops}
    assert calls == {"Keras LSTM(4)": 2, "Keras SimpleRNN(4)": 1, "Keras GRU(3)": 1}
    with kernel_calls() as kernels:
        np.testing.assert_array_equal(model.predict(X, verbose=0), want)
    assert not kernels and methods() == before


def test_the_profile_says_why_a_layer_stays():
    model = make_model(layers.LSTM(4, return_sequences=True), layers.GRU(3, activation="gelu"))
    with cyops.profile() as report:
        want = model.predict(X, verbose=0)
    assert {note.split(";")[0] for note in places(report)} == {
        "cyops is not enabled",
        "its activation",
    }
    with enabled() as report:
        assert_close(model.predict(X, verbose=0), want)
    assert {note.split(";")[0] for note in places(report)} == {"float32", "its activation"}
