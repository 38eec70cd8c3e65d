import importlib

import numpy as np
import pytest
from support import assert_all_close, assert_close, assert_same_bits
from support.onnx_models import GATES, make_model, onnx, random_weights, run_as_node

import cyops

onnxruntime = pytest.importorskip("onnxruntime")

INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
every_kind = pytest.mark.parametrize("kind", GATES)


def backend_cases():
    """Importing an operator's module makes its cases. Collecting every operator's is slow."""
    for kind in GATES:
        importlib.import_module(f"onnx.backend.test.case.node.{kind.lower()}")
    cases = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    assert {case.model.graph.node[0].op_type for case in cases} >= set(GATES)
    return [case for case in cases if case.model.graph.node[0].op_type in GATES]


@pytest.mark.parametrize("case", backend_cases(), ids=lambda case: case.name)
def test_onnx_backend_case(case):
    (node,) = case.model.graph.node
    ((inputs, outputs),) = case.data_sets
    roles = [role for role, name in zip(INPUTS, node.input, strict=False) if name]
    given = dict(zip(roles, inputs, strict=True))
    weights = {role: given.pop(role, None) for role in "WRBP"}
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    layout = attributes.pop("layout", 0)
    layer = getattr(cyops, node.op_type).from_onnx(**weights, **attributes)
    results = run_as_node(layer, **given, layout=layout)
    results = [result for result, name in zip(results, node.output, strict=False) if name]
    for got, want in zip(results, outputs, strict=True):
        assert_close(got, want)
        np.testing.assert_allclose(got, want, rtol=case.rtol, atol=case.atol)


def assert_agrees_with_runtime(rng, kind, names="WRB", **attributes):
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    weights = random_weights(rng, kind, directions, names)
    states = ["initial_h", "initial_c"][: 1 + (kind == "LSTM")]
    feeds = {name: rng.normal(size=(directions, 3, 6)).astype(np.float32) for name in states}
    feeds["X"] = rng.normal(size=(5, 3, 4)).astype(np.float32)
    feeds["sequence_lens"] = np.array([2, 5, 3], np.int32)
    inputs = [name * (name in feeds | weights) for name in INPUTS[: 8 if kind == "LSTM" else 6]]
    outputs = ["Y", "Y_h", "Y_c"][: 1 + len(states)]
    node = onnx.helper.make_node(kind, inputs, outputs, hidden_size=6, **attributes)
    session = onnxruntime.InferenceSession(make_model([node], weights, feeds).SerializeToString())
    layer = getattr(cyops, kind).from_onnx(**weights, **attributes)
    assert_all_close(run_as_node(layer, **feeds), session.run(None, feeds))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("clip", [None, 0.4])
@pytest.mark.parametrize(
    ("kind", "names", "own"),
    [
        ("LSTM", "WR", {}),
        ("LSTM", "WRB", {}),
        ("LSTM", "WRBP", {}),
        ("LSTM", "WRBP", {"input_forget": 1}),
        ("GRU", "WR", {}),
        ("GRU", "WRB", {}),
        ("GRU", "WR", {"linear_before_reset": 1}),
        ("GRU", "WRB", {"linear_before_reset": 1}),
        ("RNN", "WR", {}),
        ("RNN", "WRB", {}),
    ],
)
def test_options_agree_with_onnx_runtime(rng, kind, names, own, direction, clip):
    assert_agrees_with_runtime(rng, kind, names, direction=direction, clip=clip, **own)


@every_kind
@pytest.mark.parametrize(
    ("name", "alpha", "beta"),
    [
        *[(name, None, None) for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")],
        *[(name, [0.3], None) for name in ("LeakyRelu", "ThresholdedRelu", "Elu")],
        *[(name, [0.3], [0.6]) for name in ("Affine", "ScaledTanh", "HardSigmoid")],
    ],
)
def test_activations_agree_with_onnx_runtime(rng, kind, name, alpha, beta):
    usual = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}[kind]
    for place in range(len(usual)):
        activations = [*usual[:place], name, *usual[place + 1 :]]
        assert_agrees_with_runtime(
            rng, kind, activations=activations, activation_alpha=alpha, activation_beta=beta
        )


def test_parameters_go_in_turn_to_the_activations_that_take_them(rng):
    assert_agrees_with_runtime(
        rng,
        "LSTM",
        direction="bidirectional",
        activations=["Sigmoid", "LeakyRelu", "ScaledTanh", "HardSigmoid", "Elu", "LeakyRelu"],
        activation_alpha=[0.1, 0.9, 0.3],
        activation_beta=[0.7],
    )
    assert_agrees_with_runtime(
        rng, "LSTM", activations=["HardSigmoid", "Tanh", "Tanh"], input_forget=1
    )
    assert_agrees_with_runtime(
        rng, "GRU", activations=["HardSigmoid", "Tanh"], activation_alpha=[0.3, 0.0]
    )
    assert_agrees_with_runtime(rng, "RNN", activations=["Tanh", "Tanh"])


def test_half_precision_and_bytes_give_the_same_layer(rng):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    for dtype in (np.float16, bfloat16):
        narrow = {name: a.astype(dtype) for name, a in random_weights(rng, "RNN").items()}
        wide = {name: a.astype(np.float32) for name, a in narrow.items()}
        got = cyops.RNN.from_onnx(**narrow, direction=b"reverse", activations=[b"Relu"], layout=0)
        assert repr(got) == "RNN(4, 6, reverse=True, nonlinearity='relu')"
        assert_same_bits(got.state_dict(), cyops.RNN.from_onnx(**wide).state_dict())


def test_coupling_the_gates_leaves_the_callers_weights(rng):
    weights = random_weights(rng, "LSTM", names="WRBP")
    before = {name: array.copy() for name, array in weights.items()}
    cyops.LSTM.from_onnx(**weights, input_forget=1)
    assert_same_bits(weights, before)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("GRU", {"input_forget": 1}, "ONNX's GRU, got .*input_forget"),
        ("GRU", {"P": np.zeros((1, 18))}, "P must be None"),
        ("GRU", {"hidden_size": 5}, r"R must have shape .*\(1, 15, 5\)"),
        ("GRU", {"direction": "bidirectional"}, "W must have shape .*'bidirectional'"),
        ("GRU", {"B": np.zeros((1, 18))}, r"B must have shape \(directions, 6 \* hidden_size\)"),
        ("GRU", {"W": np.zeros((1, 18, 4), np.int8)}, "W .*quantised"),
        ("GRU", {"activations": ["Sigmoid", "Gelu"]}, "got 'Gelu'"),
        ("GRU", {"activations": ["Sigmoid"]}, "activations must list 2"),
        ("GRU", {"activations": ["Sigmoid", "ScaledTanh"]}, "activation_alpha .*scaledtanh"),
        ("GRU", {"activations": ["Tanh", "Elu"], "activation_alpha": [0, 2]}, "activation_alpha"),
        ("LSTM", {"input_forget": 1, "activations": ["Relu"] * 3}, "input_forget needs Sigmoid"),
        ("RNN", {"clip": 0.0}, "clip must be positive"),
    ],
)
def test_what_cannot_be_honoured_is_named(rng, kind, change, message):
    with pytest.raises(ValueError, match=message):
        getattr(cyops, kind).from_onnx(**random_weights(rng, kind) | change)


def test_a_layout_that_the_layer_cannot_keep_gets_a_warning():
    with pytest.warns(UserWarning, match="layout=1.*batch_first=True") as caught:
        cyops.RNN.from_onnx(np.ones((1, 2, 3)), np.ones((1, 2, 2)), layout=1)
    assert [warning.filename for warning in caught] == [__file__]
