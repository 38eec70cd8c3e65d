"""fusion_lstm and fusion_gru."""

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
    recorded,
    twins,
)

import cyops

pytestmark = pytest.mark.kernels

NAMES = ("sigmoid", "tanh", "relu", "identity")
OPERATORS = ["fusion_lstm", "fusion_gru"]


def arguments(operator, rng, lengths, inputs, units, dtype=np.float64, peepholes=True):
    gates = 4 if operator == "fusion_lstm" else 3
    shapes = {
        "x": (sum(lengths), inputs),
        "weight_x": (inputs, gates * units),
        "weight_h": (units, gates * units),
        "bias": (1, (7 if gates == 4 and peepholes else gates) * units),
        "h0": (len(lengths), units),
    }
    if gates == 4:
        shapes["c0"] = shapes["h0"]
    scale = (inputs + units) ** -0.5
    return {name: rng.normal(0, scale, shape).astype(dtype) for name, shape in shapes.items()}


def check_recorded(operator, case, attrs):
    names = [name for name in ("x", "weight_x", "weight_h", "bias", "h0", "c0") if name in case]
    inputs = {name: case[name] for name in names} | {"lod": [case["lengths"].tolist()]}
    outputs = leaves(getattr(cyops, operator)(**inputs, **attrs))
    assert_all_close(outputs, [case[name] for name in ("hidden", "cell") if name in case])
    if "hidden_onednn" in case:
        assert_close(outputs[0], case["hidden_onednn"])
    if "grad_hidden" in case:
        gradients = getattr(cyops, operator + "_grad")(case["grad_hidden"], **inputs, **attrs)
        for name, gradient in gradients._asdict().items():
            if name in names:
                assert_close(gradient, case["grad_" + name])
            else:
                assert gradient is None


@recorded("fusion_lstm")
def test_lstm_recorded(case, attrs):
    check_recorded("fusion_lstm", case, attrs)


@recorded("fusion_gru")
def test_gru_recorded(case, attrs):
    check_recorded("fusion_gru", case, attrs)


@pytest.mark.parametrize("operator", OPERATORS)
@given(
    lengths=st.lists(st.integers(0, 5), max_size=11),
    inputs=st.integers(0, 40),
    units=st.integers(1, 70),
    dtype=st.sampled_from([np.float32, np.float64]),
    held=st.sampled_from(list(AWKWARD)),
    flags=st.tuples(st.booleans(), st.booleans()),
    names=st.tuples(*[st.sampled_from(NAMES)] * 3),
)
def test_agrees_with_twin(operator, lengths, inputs, units, dtype, held, flags, names):
    rng = np.random.default_rng(0)
    arrays = arguments(operator, rng, lengths, inputs, units, dtype, peepholes=flags[0])
    options = {"is_reverse": flags[1], "gate_activation": names[0]}
    if operator == "fusion_lstm":
        options |= {"cell_activation": names[1], "candidate_activation": names[2]}
    else:
        options |= {"activation": names[1], "origin_mode": flags[0]}
    awkward = {name: AWKWARD[held](array) for name, array in arrays.items()}
    got = getattr(cyops, operator)(lod=lengths, **awkward, **options)
    assert leaves(got)[0].dtype == dtype
    assert_all_close(got, getattr(twins, operator)(lengths=lengths, **arrays, **options))
    assert_same_bits([a.astype(dtype) for a in awkward.values()], arrays)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("is_reverse", [False, True])
@pytest.mark.parametrize("peepholes", [False, True])
def test_lstm_gradients(rng, name, is_reverse, peepholes):
    lengths = [2, 0, 4, 1]
    arrays = arguments("fusion_lstm", rng, lengths, 2, 3, peepholes=peepholes)
    options = {"lod": lengths, "is_reverse": is_reverse, "gate_activation": name}
    options |= {"cell_activation": name, "candidate_activation": name.replace("relu", "tanh")}
    upstream = list(rng.normal(size=(2, 7, 3)))
    gradients = cyops.fusion_lstm_grad(upstream[0], grad_cell=upstream[1], **arrays, **options)
    assert_gradients(lambda: cyops.fusion_lstm(**arrays, **options), upstream, arrays, gradients)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("is_reverse", [False, True])
@pytest.mark.parametrize("origin_mode", [False, True])
def test_gru_gradients(rng, name, is_reverse, origin_mode):
    lengths = [2, 0, 4, 1]
    arrays = arguments("fusion_gru", rng, lengths, 2, 3)
    options = {"lod": lengths, "is_reverse": is_reverse, "origin_mode": origin_mode}
    options |= {"gate_activation": name, "activation": name}
    upstream = rng.normal(size=(7, 3))
    gradients = cyops.fusion_gru_grad(upstream, **arrays, **options)
    assert_gradients(lambda: cyops.fusion_gru(**arrays, **options), upstream, arrays, gradients)


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("batch", [2, 37])
def test_same_bits_on_any_threads(rng, operator, batch):
    lengths = rng.integers(20, 50, batch).tolist()
    arrays = arguments(operator, rng, lengths, 70, 150, np.float32) | {"lod": lengths}
    upstream = rng.normal(size=(sum(lengths), 150)).astype(np.float32)
    forward, backward = getattr(cyops, operator), getattr(cyops, operator + "_grad")
    assert_same_on_any_threads(lambda: (forward(**arrays), backward(upstream, **arrays)))


@pytest.mark.parametrize("operator", OPERATORS)
def test_same_bits_alone_as_in_a_batch(rng, operator):
    lengths = rng.integers(0, 12, 23).tolist()
    arrays = arguments(operator, rng, lengths, 19, 35, np.float32)
    x, h0, c0 = arrays.pop("x"), arrays.pop("h0"), arrays.pop("c0", None)
    states = {"h0": h0} if c0 is None else {"h0": h0, "c0": c0}
    together = leaves(getattr(cyops, operator)(x, lengths, **arrays, **states))
    for n, sequence in enumerate(cyops.unpack(x, lengths)):
        own = {name: state[n : n + 1] for name, state in states.items()}
        alone = getattr(cyops, operator)(sequence, None, **arrays, **own)
        assert_same_bits(alone, [cyops.unpack(output, lengths)[n] for output in together])


def test_lists_follow_arrays_and_hints_change_nothing(rng):
    arrays = arguments("fusion_lstm", rng, [3, 2], 4, 5, np.float32)
    want = cyops.fusion_lstm(lod=[3, 2], **arrays)
    options = {"use_seq": False, "use_mkldnn": True, "gate_activation": "SIGMOID"}
    lists = {name: array.tolist() for name, array in arrays.items()}
    assert_same_bits(cyops.fusion_lstm(lod=[3, 2], **lists | {"x": arrays["x"]}, **options), want)
    assert cyops.fusion_lstm(lod=[3, 2], **lists)[0].dtype == np.float64
    mixed = arrays | {"bias": arrays["bias"][0].astype(np.float64)}
    assert cyops.fusion_lstm(lod=[3, 2], **mixed)[0].dtype == np.float64


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.zeros((5, 1, 4))}, ValueError, r"x must be 2-D.*\(5, 1, 4\)"),
        ({"x": np.zeros((5, 4), complex)}, TypeError, "x must be an array of real.*complex"),
        ({"x": [[1.0], [1.0, 2.0]]}, ValueError, "x must be a rectangular"),
        ({"lod": [3, 3]}, ValueError, "lod must sum to the 5 rows of x, got a sum of 6"),
        ({"lod": [0, 3, 5]}, ValueError, "LoD.from_offsets"),
        ({"weight_x": np.zeros((3, 20))}, ValueError, r"weight_x.*\(4, 20\), got \(3, 20\)"),
        ({"weight_h": np.zeros((20, 5))}, ValueError, r"weight_h.*got \(20, 5\)"),
        ({"bias": np.zeros((1, 21))}, ValueError, r"bias.*\(1, 20\) or \(1, 35\).*\(1, 21\)"),
        ({"bias": None}, TypeError, "bias.*None"),
        ({"use_peepholes": False}, ValueError, r"bias.*\(1, 20\).*use_peepholes=False"),
        ({"c0": None}, ValueError, "both or neither, got only h0"),
        ({"h0": np.zeros((3, 5))}, ValueError, r"h0.*\(2, 5\), got \(3, 5\)"),
        ({"gate_activation": "gelu"}, ValueError, "gate_activation must be one of.*gelu"),
        ({"is_reverse": "no"}, TypeError, "is_reverse must be True or False"),
        ({"use_seq": "no"}, TypeError, "use_seq"),
    ],
)
def test_bad_input(rng, change, error, message):
    arrays = arguments("fusion_lstm", rng, [3, 2], 4, 5) | {"lod": [3, 2]} | change
    with pytest.raises(error, match=message):
        cyops.fusion_lstm(**arrays)
    with pytest.raises(error, match=message):
        cyops.fusion_lstm_grad(np.zeros((5, 5)), **arrays)


@pytest.mark.parametrize("operator", OPERATORS)
def test_bad_upstream_gradient(rng, operator):
    arrays = arguments(operator, rng, [3, 2], 4, 5)
    with pytest.raises(ValueError, match=r"grad_hidden.*\(5, 5\), got \(4, 5\)"):
        getattr(cyops, operator + "_grad")(np.zeros((4, 5)), lod=[3, 2], **arrays)


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("lengths", [[0, 3, 0, 2, 0], [0, 0], []])
def test_an_empty_sequence_has_no_rows_and_a_zero_state_gradient(rng, operator, lengths):
    arrays = arguments(operator, rng, lengths, 4, 5)
    hidden = leaves(getattr(cyops, operator)(lod=lengths, **arrays))[0]
    assert hidden.shape == (sum(lengths), 5)
    gradients = getattr(cyops, operator + "_grad")(hidden, lod=lengths, **arrays)
    for state in gradients[4:]:
        assert state.any(axis=1).tolist() == [length > 0 for length in lengths]
    assert [weight.any() for weight in gradients[1:4]] == [any(lengths)] * 3


def test_the_output_gate_peeps_at_the_new_cell():
    zeros, bias = [[0] * 4], [[0, 0, 0, 0, 1, 1, 1]]
    got = cyops.fusion_lstm([[0]], None, zeros, zeros, bias, [[0]], [[1]])
    assert_close(np.ravel(got), [0.421029, 0.731059], 1e-6)


def test_the_reset_gate_acts_before_the_product():
    got = cyops.fusion_gru([[0]], None, [[0, 0, 0]], [[0, 0, 1]], [[0, 0, 1]], [[1]])
    assert_close(got, [[0.952574]], 1e-6)


@pytest.mark.parametrize("units", [3, 16, 35])
@pytest.mark.parametrize("size", [90, 1e4, 1e38, np.inf])
@pytest.mark.parametrize(
    ("operator", "gates", "high"), [("fusion_lstm", 4, np.tanh(1)), ("fusion_gru", 3, 1)]
)
def test_gates_saturate(operator, gates, high, units, size):
    ones = np.ones((1, gates * units), np.float32)
    inputs = np.float32([[size], [-size]]), [1, 1], ones, ones.repeat(units, 0), ones
    hidden = leaves(getattr(cyops, operator)(*inputs))[0]
    assert_close(hidden, np.repeat([[high], [0]], units, axis=1))
    assert_close(getattr(cyops, operator + "_grad")(hidden, *inputs).x, np.zeros((2, 1)))
