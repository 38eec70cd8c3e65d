"""ONNX Runtime's DynamicQuantizeLSTM as an int8 layer."""

from itertools import product

import numpy as np
import pytest
from support import assert_same_bits
from support.onnx_models import (
    load_model,
    make_model,
    make_node,
    onnx,
    random_weights,
    run_as_node,
    run_in_onnx_runtime,
)

import cyops

ROLES = [
    *["X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"],
    *["W_scale", "W_zero_point", "R_scale", "R_zero_point"],
]
OUTPUTS = ["Y", "Y_h", "Y_c"]
INPUTS, HIDDEN = 21, 18
BOUND = 0.04  # each side rounds its own inputs, and differs from float32 by about 0.01


def feeds(rng, directions):
    h, c = rng.uniform(-1, 1, (2, directions, 3, HIDDEN)).astype("f")
    x = rng.normal(size=(7, 3, INPUTS)).astype("f")
    return {"X": x, "sequence_lens": np.int32([7, 2, 5]), "initial_h": h, "initial_c": c}


def assert_near_onnx_runtime(layer, model, inputs):
    assert (layer.config["weight_dtype"], layer.config["input_dtype"]) == ("int8", "int16")
    for got, want in zip(
        run_as_node(layer, **inputs), run_in_onnx_runtime(model, inputs), strict=True
    ):
        assert got.shape == want.shape
        assert np.linalg.norm(got - want) < BOUND * np.linalg.norm(want)


def uneven_weights(rng, directions, names):
    """Each direction and each row has a size of its own, so that a misplaced scale shows."""
    weights = random_weights(rng, "LSTM", directions, names, INPUTS, HIDDEN)
    for name in "WR":
        weights[name] *= rng.uniform(0.2, 1, (directions, 4 * HIDDEN, 1))
        weights[name][1:] *= 0.5
    return weights


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("names", "attributes"),
    [
        ("WR", {}),
        ("WRB", {"direction": "reverse", "clip": 0.5}),
        ("WRBP", {"direction": "bidirectional"}),
        ("WRB", {"direction": "bidirectional", "input_forget": 1}),
        (
            "WRB",
            {
                "activations": ["HardSigmoid", "Softsign", "Tanh"],
                "activation_alpha": [0.3],
                "activation_beta": [0.4],
            },
        ),
    ],
)
def test_what_quantize_dynamic_makes(rng, tmp_path, per_channel, names, attributes):
    quantization = pytest.importorskip("onnxruntime.quantization")
    directions = 1 + (attributes.get("direction") == "bidirectional")
    weights, inputs = uneven_weights(rng, directions, names), feeds(rng, directions)
    roles = [role if role in weights | inputs else "" for role in ROLES[:8]]
    node = make_node("LSTM", roles, OUTPUTS, "lstm", hidden_size=HIDDEN, **attributes)
    model = make_model([node], weights, inputs)
    for output in model.graph.output:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    source, target = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    onnx.save(model, source)
    # Without reduce_range, ONNX Runtime's own sums saturate on some CPUs.
    quantization.quantize_dynamic(source, target, per_channel=per_channel, reduce_range=True)
    model = onnx.load(target)
    assert [node.op_type for node in model.graph.node] == ["DynamicQuantizeLSTM"]
    assert_near_onnx_runtime(load_model(model, tmp_path)["lstm_quant"], model, inputs)


def quantized_model(constants, inputs, **attributes):
    roles = [role if role in constants | inputs else "" for role in ROLES]
    attributes = {"hidden_size": HIDDEN, "direction": "bidirectional"} | attributes
    node = make_node(
        "DynamicQuantizeLSTM", roles, OUTPUTS, "lstm", "", "com.microsoft", **attributes
    )
    model = make_model([node], constants, inputs)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def random_bytes(rng, dtype, per_channel, zero_point, largest=30):
    """A node's constants. `largest` is in steps from the zero point."""
    shape, constants = (2, 4 * HIDDEN)[: 1 + per_channel], {}
    for role, size in (("W", INPUTS), ("R", HIDDEN)):
        zeros = np.broadcast_to(zero_point, shape[::-1]).T
        steps = rng.integers(-largest, largest + 1, (2, size, 4 * HIDDEN))
        constants[role] = (steps + zeros.reshape(2, 1, -1)).astype(dtype)
        constants[f"{role}_zero_point"] = zeros.astype(dtype)
        constants[f"{role}_scale"] = (rng.uniform(0.1, 0.5, shape) / largest).astype("f")
    return constants


def dequantised(constants):
    """The weights that ONNX's LSTM would have."""
    W, R = (
        (constants[role].astype("f") - constants[f"{role}_zero_point"].reshape(2, 1, -1))
        * constants[f"{role}_scale"].reshape(2, 1, -1)
        for role in "WR"
    )
    layer = cyops.LSTM.from_onnx(W.swapaxes(1, 2), R.swapaxes(1, 2), direction="bidirectional")
    return layer.state_dict()


@pytest.mark.parametrize(
    ("dtype", "per_channel", "zero_point"),
    [
        *product([np.int8], [False, True], [0]),
        *product([np.uint8], [False, True], [128]),
        (np.uint8, False, [40, 200]),
        (np.int8, False, [-20, 9]),
    ],
)
def test_zero_points_and_either_type_of_byte(rng, tmp_path, dtype, per_channel, zero_point):
    constants, inputs = random_bytes(rng, dtype, per_channel, zero_point), feeds(rng, 2)
    model = quantized_model(constants, inputs)
    layer = load_model(model, tmp_path)["lstm"]
    assert_near_onnx_runtime(layer, model, inputs)
    assert_same_bits(layer.state_dict(), dequantised(constants))


def test_each_channel_may_have_its_own_zero_point_and_any_finite_scale(rng, tmp_path):
    constants = random_bytes(rng, np.uint8, True, rng.integers(30, 220, (4 * HIDDEN, 2)))
    constants["R_scale"][0, :2] = 0, -0.01
    got = load_model(quantized_model(constants, feeds(rng, 2)), tmp_path)["lstm"].state_dict()
    for name, array in dequantised(constants).items():
        assert np.array_equal(got[name], array)


@pytest.mark.parametrize("zero_point", [128, 0])
def test_rows_too_large_for_the_kernels_are_rounded_again(rng, tmp_path, zero_point):
    constants = random_bytes(rng, np.uint8, False, 128, largest=127)
    constants["R_zero_point"][:] = constants["W_zero_point"][:] = zero_point
    constants["R"][:, :, 0] = zero_point
    constants["R"][:, 0, 0] = 255  # light enough, but perhaps no int8
    got = load_model(quantized_model(constants, feeds(rng, 2)), tmp_path)["lstm"].state_dict()
    for name, array in dequantised(constants).items():
        error = np.abs(got[name] - array).max()
        assert error == 0 if "_ih_" in name else 0 < error < np.abs(array).max() / 60


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"W": np.zeros((2, INPUTS, 72), "f")}, "W must be int8 or uint8 .* got float32"),
        ({"R": np.zeros((HIDDEN, 72), np.int8)}, r"R must be int8 or uint8 .* \(18, 72\)"),
        ({"R": np.zeros((2, 72, HIDDEN), np.int8)}, "R must have shape"),
        ({"R_zero_point": np.zeros(2, np.uint8)}, "R_zero_point must be int8"),
        ({"W_zero_point": np.zeros(1, np.int8)}, r"W_zero_point must have shape \(2,\) or"),
        ({"W_scale": np.ones((2, INPUTS), "f")}, r"W_scale must have shape \(2,\) or \(2, 72\)"),
        ({"W_scale": np.float32([1, np.nan])}, "W_scale must be finite"),
        ({"W_scale": np.float32([1, 1e38])}, "weight_ih_l0_reverse must be finite"),
        ({"R_scale": None}, "got no R_scale"),
        ({"B": np.zeros((2, 72), "f")}, "B must have shape"),
        ({"initial_c": np.ones((2, 3, HIDDEN), "f")}, "initial_c must be zero"),
    ],
)
def test_a_bad_input_is_named(rng, tmp_path, changes, message):
    constants = random_bytes(rng, np.int8, False, 0) | changes
    constants = {role: array for role, array in constants.items() if array is not None}
    with pytest.raises(ValueError, match=f"cannot load node 'lstm'.*{message}"):
        load_model(quantized_model(constants, {"X": feeds(rng, 2)["X"]}), tmp_path)


@pytest.mark.parametrize("role", ["W", *ROLES[8:]])
def test_what_is_known_only_at_run_time_is_refused(rng, tmp_path, role):
    constants = random_bytes(rng, np.int8, False, 0)
    inputs = feeds(rng, 2) | {role: constants.pop(role)}
    with pytest.raises(ValueError, match=f"{role} must be a constant"):
        load_model(quantized_model(constants, inputs), tmp_path)


@pytest.mark.parametrize("attribute", ["layout", "linear_before_reset"])
def test_an_attribute_of_another_operator_is_refused(rng, tmp_path, attribute):
    model = quantized_model(random_bytes(rng, np.int8, False, 0), feeds(rng, 2), **{attribute: 1})
    with pytest.raises(ValueError, match=f"attributes must be those of .*{attribute}"):
        load_model(model, tmp_path)
