"""Quantised layers in files of format versions 2 and 3, and in pickles."""

import copy
import json
import pickle

import numpy as np
import pytest
from support import SAVED, assert_same_bits
from support.models import every_model, model, random_input
from support.pickles import stored_pickle

import cyops

pytestmark = [pytest.mark.kernels, pytest.mark.integers]

# The first file of version 2. Users hold such files, so it and its pickle are never written again.
STORED = SAVED / "lstm_int8.npz"
STORED_WITH_FACTORS = SAVED / "linear_factors.npz"  # likewise, of version 3
STORED_CONFIG = cyops.LSTM(3, 5, 2, proj_size=2, peepholes=True, weight_dtype="int8").config


def entries_of(path):
    with np.load(path, allow_pickle=False) as file:
        return dict(file)


def assert_same_layer(got, want):
    assert (type(got), got.config) == (type(want), want.config)
    assert_same_bits(got.state_dict(), want.state_dict())
    x, state = random_input(np.random.default_rng(0), want, [3, 1])
    assert_same_bits(got(x, [3, 1], state), want(x, [3, 1], state))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "layer.npz"


@every_model
@pytest.mark.parametrize(
    ("dtype", "input_dtype"), [("int8", "int8"), ("int8", None), ("int16", None), ("int16", "int8")]
)
def test_files_pickles_and_copies_keep_every_bit(path, name, dtype, input_dtype):
    layer = model(name).quantize(dtype, input_dtype=input_dtype)
    layer.save(path)
    for got in cyops.load(path), pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer):
        assert_same_layer(got, layer)


def test_only_a_quantised_layer_needs_version_2(path):
    layer = model("gru")
    layer.quantize("int16").save(path)
    assert entries_of(path)["format_version"] == 2
    layer.save(path)
    assert entries_of(path)["format_version"] == 1


@pytest.mark.parametrize(("dtype", "share"), [("int8", 0.29), ("int16", 0.54)])
def test_no_float_copy_is_stored(path, dtype, share):
    def sizes(layer):
        layer.save(path)
        return np.array([path.stat().st_size, len(pickle.dumps(layer))])

    layer = cyops.LSTM(256, 256, rng=0)
    assert (sizes(layer.quantize(dtype, input_dtype=dtype)) < share * sizes(layer)).all()


def test_the_first_file_and_pickle_load():
    layer, entries = cyops.load(STORED), entries_of(STORED)
    assert layer.config == STORED_CONFIG
    assert (entries["weight_ih_l0"].dtype, entries["weight_ih_l1"].dtype) == (np.int16, np.int8)
    for name, array in layer.state_dict().items():
        scales = entries[f"{name}_scale"][:, None] if array.ndim == 2 else 1
        assert_same_bits(array, entries[name] * scales)
    assert_same_layer(pickle.loads(STORED.with_suffix(".pickle").read_bytes()), layer)

    floats = cyops.LSTM(**layer.config | {"weight_dtype": None, "input_dtype": None})
    floats.load_state_dict(layer.state_dict())
    x = np.random.default_rng(0).normal(size=(9, 3))
    np.testing.assert_allclose(layer(x)[0], floats(x)[0], atol=0.002)


def test_the_first_file_and_pickle_with_factors_load():
    layer, entries = cyops.load(STORED_WITH_FACTORS), entries_of(STORED_WITH_FACTORS)
    weight = entries["weight"] * entries["weight_scale"][:, None] * entries["weight_factor"]
    assert_same_bits(layer.state_dict()["weight"], weight)
    x = np.random.default_rng(0).uniform(-1, 1, (9, 5)) / entries["weight_factor"]
    want = x @ weight.T + entries["bias"]
    assert np.linalg.norm(layer(x) - want) < 0.02 * np.linalg.norm(want)
    pickled = stored_pickle(STORED_WITH_FACTORS.stem)
    assert_same_bits(pickled(x), layer(x))


def test_only_a_layer_with_factors_needs_version_3(path):
    layer = model("gru-both-ways")
    weights = layer.state_dict()
    weights["weight_ih_l0_reverse"][:, 2] *= 1000
    layer.load_state_dict(weights)
    small = layer.quantize("int8")
    small.save(path)
    assert entries_of(path)["format_version"] == 3
    assert [name for name in entries_of(path) if "factor" in name] == [
        "weight_ih_l0_reverse_factor"
    ]
    for got in cyops.load(path), pickle.loads(pickle.dumps(small)), copy.deepcopy(small):
        assert_same_layer(got, small)
    cyops.save(path, {"small": small})
    assert entries_of(path)["format_version"] == 3
    assert_same_layer(cyops.load(path)["small"], small)
    cyops.save(path, {"weight_factor": [1.0], "float input": layer.quantize("int16")})
    assert entries_of(path)["format_version"] == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "format_version must be 3"),
        ({"weight_factor": np.ones(4, "f")}, r"weight_factor must be float32 \(5,\)"),
        ({"weight_factor": np.full(5, np.nan, "f")}, "weight_factor must be above 0"),
        ({"weight_factor": np.full(5, 2, "f")}, "weight_factor must be above 0 and at most 1"),
        ({"bias_factor": np.ones(5, "f")}, r"surplus \['bias_factor'\]"),
    ],
)
def test_wrong_factors_are_named(path, changes, message):
    np.savez(path, **entries_of(STORED_WITH_FACTORS) | changes)
    with pytest.raises(ValueError, match=message):
        cyops.load(path)


@pytest.mark.parametrize(
    "hold", [np.asfortranarray, lambda array: array.astype(array.dtype.newbyteorder())]
)
def test_either_order_of_elements_or_bytes(path, hold):
    np.savez(path, **{name: hold(a) if a.ndim else a for name, a in entries_of(STORED).items()})
    assert_same_layer(cyops.load(path), cyops.load(STORED))


def test_damage_anywhere_is_refused_or_harmless(path):
    whole, layer = STORED.read_bytes(), cyops.load(STORED)
    for place in range(0, len(whole), 101):
        path.write_bytes(whole[:place])
        with pytest.raises(ValueError, match="cannot load"):
            cyops.load(path)
        damaged = bytearray(whole)
        damaged[place] ^= 1 << place % 8
        path.write_bytes(damaged)
        try:
            loaded = cyops.load(path)
        except ValueError as error:
            assert "cannot load" in str(error)
        else:
            assert_same_layer(loaded, layer)  # a date, say


def config(**changes):
    return {"config": json.dumps(STORED_CONFIG | changes)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 1}, "format_version must be 2"),
        (config(weight_dtype="int16"), "weight_hh_l0 must be int16"),
        (config(weight_dtype="int4"), "weight_dtype must be one of"),
        (config(weight_dtype=None, input_dtype=None), r"surplus \['weight_.._l._scale'"),
        (config(input_dtype="float32"), r"surplus \['weight_ih_l0_scale'\]"),
        (config(dtype="float64"), "dtype must be float32"),
        (config(hidden_size=10**9), "its config needs"),
        ({"weight_hh_l0_scale": None}, r"missing \['weight_hh_l0_scale'\]"),
        ({"bias_hh_l0_scale": np.ones(20, "f")}, r"surplus \['bias_hh_l0_scale'\]"),
        ({"weight_hh_l0_scale": np.ones(19, "f")}, r"weight_hh_l0_scale must be float32 \(20,\)"),
        ({"weight_hh_l0_scale": np.full(20, np.nan, "f")}, "weight_hh_l0_scale must be finite"),
        ({"weight_hh_l0_scale": np.full(20, 1e38, "f")}, "weight_hh_l0 must be finite"),
        ({"bias_hh_l0": np.full(20, np.inf, "f")}, "bias_hh_l0 must be finite"),
        ({"weight_hh_l0": np.ones((20, 2), "f")}, "weight_hh_l0 must be int8"),
        ({"weight_hh_l0": np.ones((20, 2), np.uint8)}, "weight_hh_l0 must be int8"),
        ({"weight_hr_l1": np.full((2, 5), -128, np.int8)}, "weight_hr_l1.*could overflow"),
        ({"weight_ih_l0": np.full((20, 3), 30000, np.int16)}, "weight_ih_l0.*could overflow"),
    ],
)
def test_an_edited_file_is_refused_with_the_cause(path, changes, message):
    entries = entries_of(STORED) | changes
    np.savez(path, **{name: value for name, value in entries.items() if value is not None})
    with pytest.raises(ValueError, match=message):
        cyops.load(path)
