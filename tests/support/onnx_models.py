"""Small ONNX models, and running a layer as an ONNX node."""

import warnings

import numpy as np
import pytest

import cyops
from support import leaves

onnx = pytest.importorskip("onnx")

make_node = onnx.helper.make_node

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def random_weights(rng, kind, directions=1, names="WRB", inputs=4, hidden=6):
    rows = GATES[kind] * hidden
    shapes = {"W": (rows, inputs), "R": (rows, hidden), "B": (2 * rows,), "P": (3 * hidden,)}
    return {n: rng.uniform(-0.5, 0.5, (directions, *shapes[n])).astype(np.float32) for n in names}


def make_graph(nodes, constants, inputs=None):
    """`inputs` are examples, by name. The outputs are those of the last node."""
    helper = onnx.helper
    return helper.make_graph(
        nodes,
        "graph",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in (inputs or {}).items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in nodes[-1].output if name],
        [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()],
    )


def make_model(nodes, constants, inputs=None, opset=17):
    opsets = [onnx.helper.make_opsetid("", opset)]
    graph = make_graph(nodes, constants, inputs)
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)


def gru(name="gru", output="Y", state="", lengths="", **attributes):
    """Its one output is the final state."""
    inputs = ["X", "W", "R", "B", lengths, state]
    return make_node("GRU", inputs, ["", output], name, hidden_size=6, **attributes)


def constant(name, array):
    return make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(array))


def nodes_of(text):
    """From "c = Add(a, b); ..." in ONNX's own syntax."""
    return list(onnx.parser.parse_graph(f"g () => () {{ {text.replace(';', ' ')} }}").node)


def load_model(model, folder):
    """Its layers. A warning is raised as an error."""
    onnx.save(model, folder / "model.onnx")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return cyops.load_onnx(folder / "model.onnx")


def run_in_onnx_runtime(model, inputs):
    """`model` is one, or its path."""
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return runtime.InferenceSession(source, options).run(None, inputs)


def run_as_node(layer, X, sequence_lens=None, initial_h=None, initial_c=None, layout=0):
    """Y, Y_h and, of an LSTM, Y_c."""
    h, c = (s.swapaxes(0, 1) if layout and s is not None else s for s in (initial_h, initial_c))
    state = (h, c) if type(layer).__name__ == "LSTM" else h
    y, final = layer(X, sequence_lens, state, batch_first=bool(layout))
    y = y.reshape(*y.shape[:2], -1, layer.config["hidden_size"])
    if layout:
        return [y, *(part.swapaxes(0, 1) for part in leaves(final))]
    return [y.swapaxes(1, 2), *leaves(final)]
