"""Small ONNX models, and running a layer as an ONNX node."""

import numpy as np
import pytest

from support import leaves

onnx = pytest.importorskip("onnx")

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


def run_as_node(layer, X, sequence_lens=None, initial_h=None, initial_c=None, layout=0):
    """Y, Y_h and, of an LSTM, Y_c."""
    h, c = (s.swapaxes(0, 1) if layout and s is not None else s for s in (initial_h, initial_c))
    state = (h, c) if type(layer).__name__ == "LSTM" else h
    y, final = layer(X, sequence_lens, state, batch_first=bool(layout))
    y = y.reshape(*y.shape[:2], -1, layer.config["hidden_size"])
    if layout:
        return [y, *(part.swapaxes(0, 1) for part in leaves(final))]
    return [y.swapaxes(1, 2), *leaves(final)]
