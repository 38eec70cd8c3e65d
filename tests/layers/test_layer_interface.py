"""Layers as objects: options, weights, copies and refusals."""

import copy
import json
import pickle

import numpy as np
import pytest
from support import AWKWARD, assert_same_bits
from support.models import both_passes, every_model, model, random_input

import cyops


@every_model
def test_copies_have_the_same_maths(rng, name):
    layer = model(name)
    rebuilt = type(layer)(**json.loads(json.dumps(layer.config)))
    rebuilt.load_state_dict(layer.state_dict())
    x, state = random_input(rng, layer, [3, 2])
    for other in (rebuilt, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert (other.config, repr(other)) == (layer.config, repr(layer))
        assert_same_bits(other(x, [3, 2], state), layer(x, [3, 2], state))


def test_names_shapes_and_seeds():
    options = {"bidirectional": True, "proj_size": 2, "peepholes": True}
    weights = cyops.LSTM(5, 4, 2, **options, rng=1).state_dict()
    assert {name: w.shape for name, w in weights.items() if name.endswith("l1_reverse")} == {
        "weight_ih_l1_reverse": (16, 4),
        "weight_hh_l1_reverse": (16, 2),
        "bias_ih_l1_reverse": (16,),
        "bias_hh_l1_reverse": (16,),
        "weight_hr_l1_reverse": (2, 4),
        "weight_peephole_l1_reverse": (12,),
    }
    assert 0.45 < max(np.abs(w).max() for w in weights.values()) <= 0.5
    again = cyops.LSTM(5, 4, 2, **options, rng=np.random.default_rng(1))
    assert_same_bits(again.state_dict(), weights)
    assert repr(cyops.GRU(5, 4, 2, bias=False)) == "GRU(5, 4, num_layers=2, bias=False)"


@pytest.mark.parametrize("held", AWKWARD)
def test_weights_are_a_private_snapshot(rng, held):
    layer, other = model("gru"), model("gru")
    x, state = random_input(rng, layer, [4])
    weights = {name: w.astype(np.float64) for name, w in layer.state_dict().items()}
    other.load_state_dict({name: AWKWARD[held](w) for name, w in weights.items()})
    for array in [*weights.values(), *other.state_dict().values()]:
        array[...] = 0
    assert_same_bits(both_passes(other, x, None, state), both_passes(layer, x, None, state))


def test_backward_keeps_what_it_was_made_with(rng):
    layer = model("lstm-stacked")
    x, state = random_input(rng, layer, [4, 2])
    y, final, backward = layer.vjp(x, [4, 2], state)
    grad_y = y.copy()
    want = copy.deepcopy(backward(grad_y))
    layer.load_state_dict({name: 0 * w for name, w in layer.state_dict().items()})
    for array in (x, y, *state, *final, *backward(grad_y).weights.values()):
        array[...] = np.nan
    assert_same_bits(backward(grad_y), want)
    assert_same_bits(backward(grad_y, (None, np.zeros(final[1].shape))), want)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bias_hh_l1": ...}, ValueError, r"missing \['bias_hh_l1'\]"),
        ({"weight_ih_l2": [0]}, ValueError, r"surplus \['weight_ih_l2'\]"),
        ({"weight_hh_l1": np.zeros((19, 57))}, ValueError, r"weight_hh_l1.*\(57, 19\), got"),
        ({"bias_hh_l1": None}, TypeError, "bias_hh_l1"),
    ],
)
def test_bad_weights_change_nothing(change, error, message):
    layer = model("gru")
    before = layer.state_dict()
    weights = {name: 2 * w for name, w in before.items()} | change
    with pytest.raises(error, match=message):
        layer.load_state_dict({name: w for name, w in weights.items() if w is not ...})
    assert_same_bits(layer.state_dict(), before)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"hidden_size": 0}, ValueError, "hidden_size must be at least 1, got 0"),
        ({"input_size": 2.5}, TypeError, "input_size must be an integer"),
        ({"num_layers": True}, TypeError, "num_layers must be an integer"),
        ({"bidirectional": True, "reverse": True}, ValueError, "reverse"),
        ({"bias": "False"}, TypeError, "bias must be True or False"),
        ({"clip": 0}, ValueError, "clip must be positive"),
        ({"clip": np.nan}, ValueError, "clip must be positive"),
        ({"clip": 10**400}, ValueError, "clip must fit a float"),
        ({"dtype": np.float16}, ValueError, "dtype must be float32 or float64"),
        ({"activations": ["Tanh"]}, ValueError, "activations must list 3"),
        ({"activations": ["Gelu", "Tanh", "Tanh"]}, ValueError, r"activations\[0\].*Gelu"),
        ({"activations": [("Elu", "1"), "Tanh", "Tanh"]}, TypeError, "must be a number"),
        ({"proj_size": -1}, ValueError, "proj_size"),
        ({"rng": "seed"}, TypeError, "rng"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        cyops.LSTM(**{"input_size": 2, "hidden_size": 3} | options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.zeros((5, 4))}, ValueError, r"x must have 5 features, got shape \(5, 4\)"),
        ({"x": np.zeros(5)}, ValueError, r"x must be ragged.*\(5,\)"),
        ({"x": np.zeros((2, 2, 5))}, ValueError, "lod must not exceed the 2 padded steps"),
        ({"x": [np.zeros((3, 5)), np.zeros((2, 5))]}, ValueError, "x must be a rectangular"),
        ({"state": [np.zeros((2, 2, 19))] * 2}, ValueError, r"state\[0\].*\(1, 2, 19\), got \(2"),
        ({"state": [np.zeros((1, 3, 19))] * 2}, ValueError, r"state\[0\].*got \(1, 3, 19\)"),
        ({"state": [np.zeros((1, 2, 19)), np.zeros((1, 2, 9))]}, ValueError, r"state\[1\]"),
        ({"state": np.zeros((1, 2, 19))}, TypeError, "state must be a pair"),
        ({"batch_first": "yes"}, TypeError, "batch_first"),
    ],
)
@pytest.mark.parametrize("method", ["__call__", "vjp"])
def test_bad_calls(method, change, error, message):
    with pytest.raises(error, match=message):
        getattr(model("lstm"), method)(**{"x": np.zeros((5, 5)), "lod": [3, 2]} | change)


def test_bad_gradients():
    y, state, backward = model("gru").vjp(np.zeros((5, 5)), [3, 2])
    with pytest.raises(ValueError, match=r"grad_y.*\(5, 19\), got \(4, 19\)"):
        backward(y[1:])
    with pytest.raises(ValueError, match=r"grad_state.*\(2, 2, 19\), got \(1, 2, 19\)"):
        backward(y, state[1:])


def test_a_copy_keeps_the_attributes_that_a_program_added():
    layer = cyops.GRU(2, 3)
    layer.labels = ["a", "b"]
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert vars(other) == {"labels": ["a", "b"]}


@pytest.mark.parametrize("kind", [cyops.LSTM, cyops.GRU])
@pytest.mark.parametrize("batch", [1, 2])
def test_a_state_in_the_place_of_lod_is_pointed_out(kind, batch):
    layer = kind(2, 3)
    with pytest.raises(ValueError, match="pass a state by its name"):
        layer(np.ones((4, batch, 2)), layer.zero_state(batch))


def test_errors_that_numpy_raises_first_name_the_argument():
    with pytest.raises(ValueError, match="lod"):
        cyops.GRU(2, 3)(np.ones((6, 2)), [[2, [3]], 1])
    with pytest.raises(TypeError, match="dtype"):
        cyops.GRU(2, 3, dtype="bogus,,(")


def test_padding_that_overflows_in_a_cast_is_no_error():
    layer, x = cyops.GRU(2, 3), np.ones((3, 2, 2))
    want, _ = layer(x, [3, 2])
    x[2, 1] = 1e300
    with np.errstate(all="raise"):
        np.testing.assert_array_equal(layer(x, [3, 2])[0], want)


def test_a_cast_that_underflows_is_no_error():
    layer = cyops.RNN(2, 3)
    tiny = {name: np.full(array.shape, 1e-60) for name, array in layer.state_dict().items()}
    with np.errstate(all="raise"):
        layer.load_state_dict(tiny)
        assert not layer(np.full((1, 2), 1e-60))[0].any()
