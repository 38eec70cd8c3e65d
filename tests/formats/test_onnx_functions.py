"""A model's own functions mean what they mean to ONNX Runtime."""

import numpy as np
import pytest
from support import assert_close
from support.onnx_models import (
    gru,
    load_model,
    make_model,
    make_node,
    onnx,
    random_weights,
    run_in_onnx_runtime,
)

helper = onnx.helper
RNG = np.random.default_rng(0)
WEIGHTS, X = random_weights(RNG, "GRU"), {"X": RNG.normal(size=(5, 3, 4)).astype("f")}
NAMES = ["X", "W", "R", "B"]


def call(name, output="Y", **attributes):
    return make_node(name, NAMES, [output], domain="own", **attributes)


def function(name, nodes, opset=17, inputs=NAMES, **defaults):
    """An attribute whose default is None has none."""
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("own", 1)]
    plain = [key for key, value in defaults.items() if value is None]
    protos = [helper.make_attribute(key, defaults[key]) for key in defaults.keys() - plain]
    return helper.make_function("own", name, inputs, ["Y"], nodes, opsets, plain, protos)


def referring(node, name, outer):
    node.attribute.add(name=name, ref_attr_name=outer, type=onnx.AttributeProto.STRING)
    return node


def model_of(nodes, *functions):
    model = make_model(nodes, WEIGHTS, X)
    model.ir_version = 9
    model.functions.extend(functions)
    model.opset_import.append(helper.make_opsetid("own", 1))
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return model


def assert_agrees(model, folder):
    (layer,) = load_model(model, folder).values()
    assert_close(layer(X["X"])[1], *run_in_onnx_runtime(model, X))
    return layer


def test_a_function_of_another_opset(tmp_path):
    assert_agrees(model_of([call("F")], function("F", [gru()], 14)), tmp_path)


def test_a_functions_constants_follow_its_own_opset(tmp_path):
    nodes = [make_node("Squeeze", ["V"], ["flat"], axes=[0])]
    nodes += [make_node("Unsqueeze", ["flat"], ["W"], axes=[0]), gru()]
    model = model_of([call("F")], function("F", nodes, 11, ["X", "V", "R", "B"]))
    (layer,) = load_model(model, tmp_path).values()
    assert_close(layer(X["X"])[1], *run_in_onnx_runtime(make_model([gru()], WEIGHTS, X), X))


@pytest.mark.parametrize(
    ("default", "given", "reverse"),
    [("reverse", None, True), ("reverse", "forward", False), (None, "reverse", True), (None,) * 3],
)
def test_attributes_and_their_defaults(tmp_path, default, given, reverse):
    inner = function("F", [referring(gru(), "direction", "way")], way=default)
    layer = assert_agrees(model_of([call("F", way=given)], inner), tmp_path)
    assert layer.config["reverse"] == bool(reverse)


@pytest.mark.parametrize(("default", "reverse"), [(None, True), ("forward", False)])
def test_defaults_through_two_calls(tmp_path, default, reverse):
    inner = function("F", [referring(gru(), "direction", "way")], way="reverse")
    outer = function("G", [referring(call("F"), "way", "course")], course=default)
    layer = assert_agrees(model_of([call("G")], inner, outer), tmp_path)
    assert layer.config["reverse"] == reverse


def test_names_are_those_that_onnx_gives_when_it_writes_functions_out(tmp_path):
    from onnx.inliner import inline_local_functions

    inner = function("F", [gru("named", "a"), gru("", "b"), gru("", "Y")])
    outer = function("G", [call("F", "c"), gru("between", "d"), call("F")])
    model = model_of([call("F", "first"), call("G", "second"), call("G")], inner, outer)
    want = [node.name or node.output[1] for node in inline_local_functions(model).graph.node]
    assert list(load_model(model, tmp_path)) == want


def test_a_function_that_calls_itself(tmp_path):
    with pytest.raises(ValueError, match="must not call themselves"):
        load_model(model_of([call("F")], function("F", [call("F")])), tmp_path)


def test_calls_that_double_at_each_level_are_refused(tmp_path):
    levels = [function(f"F{n}", [call(f"F{n + 1}", "a"), call(f"F{n + 1}")]) for n in range(60)]
    with pytest.raises(ValueError, match=r"limit of [\d,]+ .* writing out its functions"):
        load_model(model_of([call("F0")], *levels), tmp_path)
