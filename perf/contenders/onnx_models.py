"""The cases as ONNX models of static shape, for ONNX Runtime and OpenVINO."""

from collections.abc import Callable, Iterator
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from perf.cases import (
    WEIGHT_KINDS,
    Arrays,
    Case,
    Conv1d,
    Linear,
    LogSoftmax,
    Recurrent,
    Reshape,
    RowConv,
    Silero,
    reorder_gates,
)

GATE_ORDER = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN": [0]}


class Model(NamedTuple):
    variant: str  # goes after the runtime's name
    serialised: bytes
    feeds: Arrays
    read: Callable[[np.ndarray], np.ndarray] = np.asarray  # from the first output to "y"


class Graph:
    """A chain of nodes that starts at the input "x"."""

    def __init__(self, x: np.ndarray) -> None:
        self.feeds = {"x": x}
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.outputs = ["x"]

    def constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.array(value), f"k{len(self.constants)}"))
        return self.constants[-1].name

    def feed(self, name: str, value: np.ndarray) -> str:
        self.feeds[name] = value
        return name

    def then(self, operator: str, *inputs: str, outputs: int = 1, **attributes: Any) -> None:
        names = [f"v{len(self.nodes)}_{index}" for index in range(outputs)]
        node = helper.make_node(operator, [self.outputs[0], *inputs], names, **attributes)
        self.nodes.append(node)
        self.outputs = names

    def model(self, variant: str = "", read: Callable[..., np.ndarray] = np.asarray) -> Model:
        describe, code = helper.make_tensor_value_info, helper.np_dtype_to_tensor_dtype
        inputs = [describe(name, code(a.dtype), a.shape) for name, a in self.feeds.items()]
        outputs = [describe(name, code(self.feeds["x"].dtype), None) for name in self.outputs]
        graph = helper.make_graph(self.nodes, "case", inputs, outputs, self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return Model(variant, model.SerializeToString(), self.feeds, read)


@singledispatch
def models(case: Case) -> Iterator[Model]:
    raise NotImplementedError(case)


@models.register
def recurrent(case: Recurrent) -> Iterator[Model]:
    yield recurrent_model(case, with_lengths=case.ragged)
    if case.ragged and case.directions == 1:  # trailing padding leaves the real rows right
        yield recurrent_model(case, with_lengths=False)._replace(variant=" padded")


def recurrent_model(case: Recurrent, *, with_lengths: bool) -> Model:
    graph = Graph(case.pad(case.x()))
    weights = {k: reorder_gates(w, GATE_ORDER[case.cell]) for k, w in case.weights().items()}
    extras = [graph.feed("lengths", np.array(case.lengths, np.int32)) if with_lengths else ""]
    attributes: dict[str, Any] = {
        "hidden_size": case.hidden,
        "direction": "bidirectional" if case.directions == 2 else "forward",
    }
    if case.cell == "GRU":
        attributes["linear_before_reset"] = int(not case.reset_before)
    if case.call == "step":
        extras += map(graph.feed, "hc", case.state())
        attributes["outputs"] = 3
    for layer in range(case.layers):
        if layer and case.directions == 2:
            graph.then("Transpose", perm=[0, 2, 1, 3])
            graph.then("Reshape", graph.constant([0, 0, -1]))
        elif layer:
            graph.then("Squeeze", graph.constant([1]))
        w, r, *biases = (
            np.stack([weights[kind + suffix] for suffix in case.suffixes(layer)])
            for kind in WEIGHT_KINDS
        )
        constants = map(graph.constant, [w, r, np.hstack(biases)])
        graph.then(case.cell, *constants, *extras, **attributes)
    steps, sequences = case.positions()
    return graph.model(read=lambda y: y[steps, :, sequences].reshape(len(steps), -1))


@models.register
def row_conv(case: RowConv) -> Iterator[Model]:
    first = Graph(case.image().transpose(0, 3, 1, 2).copy())
    first.then("Conv", first.constant(case.kernel()), group=case.width)
    yield first.model(" channels-first", lambda y: y[0, :, 0].T)
    last = Graph(case.image())
    last.then("Transpose", perm=[0, 3, 1, 2])
    last.then("Conv", last.constant(case.kernel()), group=case.width)
    last.then("Transpose", perm=[0, 2, 3, 1])
    yield last.model(" channels-last", lambda y: y[0, 0])


@models.register
def log_softmax(case: LogSoftmax) -> Iterator[Model]:
    graph = Graph(case.x())
    graph.then("LogSoftmax", axis=case.axis)
    yield graph.model()


@models.register
def reshape(case: Reshape) -> Iterator[Model]:
    graph = Graph(case.x())
    graph.then("Reshape", graph.constant(case.target))
    yield graph.model()


@models.register
def linear(case: Linear) -> Iterator[Model]:
    graph = Graph(case.x())
    graph.then("Gemm", *map(graph.constant, case.weights().values()), transB=1)
    yield graph.model()


@models.register
def conv1d(case: Conv1d) -> Iterator[Model]:
    """A 1-D graph and a 2-D one, as ONNX Runtime uses its blocked layout only for the second."""
    x, (weight, bias) = case.padded().transpose(0, 2, 1).copy(), case.weights().values()
    plain = Graph(x)
    constants = map(plain.constant, (weight, bias))
    plain.then("Conv", *constants, strides=[case.stride], pads=[case.taps // 2] * 2)
    yield plain.model(" 1-D", lambda y: case.unpad(y.transpose(0, 2, 1)))
    image = Graph(x[:, :, None])
    constants = map(image.constant, (weight[:, :, None], bias))
    image.then("Conv", *constants, strides=[1, case.stride], pads=[0, case.taps // 2] * 2)
    yield image.model(" 2-D", lambda y: case.unpad(y[:, :, 0].transpose(0, 2, 1)))


@models.register
def silero(case: Silero) -> Iterator[Model]:
    feeds = {"input": case.frames(), "state": case.state(), "sr": np.array(16000, np.int64)}
    yield Model("", case.published("silero_vad.onnx"), feeds, np.ravel)
