import subprocess
import sys

import numpy as np
import pytest
from support import assert_close, assert_same_bits
from support.onnx_models import (
    constant,
    gru,
    make_graph,
    make_model,
    make_node,
    onnx,
    random_weights,
)

import cyops

X = {"X": np.zeros((5, 3, 4), np.float32)}


@pytest.fixture
def load(tmp_path):
    def save_and_load(model, **options):
        onnx.save(model, tmp_path / "model.onnx", **options)
        return cyops.load_onnx(tmp_path / "model.onnx")

    return save_and_load


@pytest.fixture
def weights(rng):
    return random_weights(rng, "GRU")


def assert_holds(layer, weights):
    assert_same_bits(layer.state_dict(), cyops.GRU.from_onnx(**weights).state_dict())


def test_attributes_and_peepholes_reach_the_layer(rng, load):
    weights = random_weights(rng, "LSTM", 2, "WRP")
    options = {"direction": "bidirectional", "clip": 0.5, "activations": ["Relu"] * 6}
    node = make_node("LSTM", ["X", "W", "R", "", "", "", "", "P"], ["Y"], "lstm", **options)
    got, want = (
        load(make_model([node], weights, X))["lstm"],
        cyops.LSTM.from_onnx(**weights, **options),
    )
    assert got.config == want.config
    assert_same_bits(got.state_dict(), want.state_dict())


def test_unnamed_and_repeated_names_lose_no_node(load, weights):
    nodes = [gru("a", "y1"), gru("", "y2"), gru("a", "y3"), gru("a", "y4")]
    assert list(load(make_model(nodes, weights, X))) == ["a", "y2", "a#2", "a#3"]
    assert load(make_model([make_node("Relu", ["X"], ["Y"])], {}, X)) == {}


def test_each_subgraph_sees_its_own_constants_and_the_outer_ones(rng, load, weights):
    other = random_weights(rng, "GRU", names="W")
    first = make_graph([constant("W", other["W"]), gru("first")], {})
    second = make_graph([gru("second")], {"W": weights["W"]})
    choose = make_node("If", ["flag"], ["chosen"], then_branch=first, else_branch=second)
    loop = make_node("Loop", ["count", ""], ["out"], body=make_graph([choose], {}))
    layers = load(make_model([constant("R", weights["R"]), loop], {"B": weights["B"]}, X))
    assert_holds(layers["first"], weights | other)
    assert_holds(layers["second"], weights)

    body = make_graph([gru()], {}, {"W": weights["W"]})
    with pytest.raises(ValueError, match="W must be a constant"):
        load(make_model([make_node("Loop", ["count", ""], ["out"], body=body)], weights, X))


def test_nodes_inside_functions(load, weights):
    names = ["X", "W", "R", "B"]
    model = make_model([make_node("MyGRU", names, ["Y"], domain="own")], weights, X)
    function = onnx.helper.make_function("own", "MyGRU", names, ["Y"], [gru()], model.opset_import)
    model.functions.append(function)
    model.opset_import.append(onnx.helper.make_opsetid("own", 1))
    (layer,) = load(model).values()
    assert_holds(layer, weights)


def test_external_data(load, weights, tmp_path):
    model = make_model([constant("W", weights["W"]), gru()], {n: weights[n] for n in "RB"}, X)
    options = {"location": "data.bin", "size_threshold": 0, "convert_attribute": True}
    assert_holds(load(model, save_as_external_data=True, **options)["gru"], weights)
    (tmp_path / "data.bin").unlink()
    with pytest.raises(ValueError, match=r"node 'gru' .*data\.bin"):
        cyops.load_onnx(tmp_path / "model.onnx")


def test_constant_operators_follow_the_models_opset(load, weights):
    narrow = weights["W"][0].T.astype(np.float16)
    nodes = [
        make_node("Cast", ["narrow"], ["wide"], to=onnx.TensorProto.FLOAT),
        make_node("Transpose", ["wide"], ["matrix"]),
        make_node("Unsqueeze", ["matrix"], ["W"], axes=[0]),  # an input from opset 13 on
        gru(),
    ]
    model = make_model(nodes, {"narrow": narrow, "R": weights["R"], "B": weights["B"]}, X, opset=11)
    assert_holds(load(model)["gru"], weights | {"W": narrow.T[None]})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("folded", [False, True])
def test_models_exported_by_pytorch(tmp_path, kind, folded):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module, x = getattr(torch.nn, kind)(4, 6, 2, bidirectional=True), torch.randn(5, 3, 4)
    torch.onnx.export(
        module, (x,), tmp_path / "model.onnx", dynamo=False, do_constant_folding=folded,
        input_names=["x"], dynamic_axes={"x": [0, 1]},
    )  # fmt: skip
    first, second = cyops.load_onnx(tmp_path / "model.onnx").values()
    assert_close(second(first(x)[0])[0], module(x)[0].detach())


@pytest.mark.parametrize("form", ["whole", "expanded", "filled"])
def test_a_constant_initial_state_must_be_zero(load, weights, form):
    def model(value):
        fill = onnx.numpy_helper.from_array(np.float32([value]))
        state = {
            "whole": constant("all", np.full((1, 3, 6), value, np.float32)),
            "expanded": make_node("Expand", ["one", "shape"], ["all"]),
            "filled": make_node("ConstantOfShape", ["shape"], ["all"], value=fill),
        }[form]
        nodes = [state, make_node("Concat", ["all"], ["h0"], axis=0), gru(state="h0")]
        inputs = X | {"shape": np.int64([1, 3, 6])}
        return make_model(nodes, weights | {"one": np.float32([value])}, inputs)

    assert_holds(load(model(0))["gru"], weights)
    with pytest.raises(ValueError, match=r"node 'gru' .* initial_h must be zero .* 'h0'"):
        load(model(0.5))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (make_node("DequantizeLinear", ["bytes", "scale"], ["W"]), "W .* quantised"),
        (make_node("Identity", ["X"], ["W"]), "W must be a constant"),
        (make_node("RandomNormal", [], ["W"], shape=[1, 18, 4]), "W must be a constant"),
        (make_node("DynamicQuantizeLSTM", ["X"], ["W"], domain="com.microsoft"), "got no W"),
        (make_node("GRU", ["X"], ["W"], domain="other"), "other.GRU: not a standard"),
    ],
)
def test_what_cannot_be_honoured_is_named(load, weights, node, message):
    constants = {"bytes": weights.pop("W").astype(np.int8), "scale": np.array(1, np.float32)}
    with pytest.raises(ValueError, match=message):
        load(make_model([node, gru()], weights | constants, X))


def test_files_that_are_no_model(tmp_path, weights):
    path, whole = tmp_path / "model.onnx", make_model([gru()], weights, X).SerializeToString()
    with pytest.raises(FileNotFoundError):
        cyops.load_onnx(path)
    for content in (b"", b"not a model", whole[: len(whole) // 2]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"model\.onnx must be an ONNX model"):
            cyops.load_onnx(path)


def test_a_models_contents_in_place_of_its_path_get_a_short_error(weights):
    for model in (make_model([gru()], weights, X), onnx.ModelProto(ir_version=8)):
        for contents in (model.SerializeToString(), model):
            with pytest.raises(TypeError, match=r"^path must be a file's name, got .{,40}$"):
                cyops.load_onnx(contents)


def test_a_missing_onnx_package_is_explained():
    code = "import sys; sys.modules['onnx'] = None; import cyops; cyops.load_onnx('model.onnx')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'cyops[onnx]'" in result.stderr
