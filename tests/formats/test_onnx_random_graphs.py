"""Graphs that compute a node's state and weights in random ways never load silently wrong."""

from collections import Counter

import numpy as np
import pytest
from support import assert_all_close
from support.onnx_models import (
    constant,
    load_model,
    make_graph,
    make_model,
    make_node,
    onnx,
    random_weights,
    run_as_node,
    run_in_onnx_runtime,
)

import cyops

FLOAT = onnx.TensorProto.FLOAT
# An older evaluator refuses negative pads.
PADS = [0, 0, 1, 0, 0, -1] if np.lib.NumpyVersion(onnx.__version__) >= "1.24.0" else [0] * 6


class RandomGraph:
    """Each method adds nodes and returns a name. Values have three axes."""

    def __init__(self, rng):
        self.rng, self.nodes, self.constants = rng, [], {}
        self.inputs = {"X": self.numbers((5, 3, 4))}

    def numbers(self, shape):
        return self.rng.uniform(-1, 1, shape).astype("f")

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def add(self, operator, *inputs, **attributes):
        """An input is a name, an array, or a list of integers."""
        names = [x if isinstance(x, str) else self.stored(np.asarray(x)) for x in inputs]
        self.nodes.append(make_node(operator, names, [f"n{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def stored(self, array):
        name = f"c{len(self.constants)}_{len(self.nodes)}"
        if self.pick(False, True):
            self.nodes.append(constant(name, array))
        else:
            self.constants[name] = array
        return name

    def given(self, array):
        self.inputs[name := f"i{len(self.inputs)}"] = array
        return name

    def late(self, integers):
        """These integers, but computed from the shape of X."""
        return self.add("Add", self.add("Shape", "X"), np.subtract(integers, (5, 3, 4)))

    def leaf(self, shape, is_weight):
        row = self.numbers((1, 1, shape[2])) * self.pick(0, 1)
        size = (
            (lambda: list(shape)) if is_weight else self.pick(lambda: self.late(shape), shape.copy)
        )
        ways = [
            lambda: self.stored(self.numbers(shape) * self.pick(is_weight, 1 * is_weight, 1)),
            lambda: self.add("Expand", row, size()),
            lambda: self.add("ConstantOfShape", size()),
            lambda: self.add(
                "ConstantOfShape", size(), value=onnx.numpy_helper.from_array(row[0, 0, :1])
            ),
        ]
        if self.rng.random() < (0.02 if is_weight else 0.3):
            ids = self.rng.integers(4, size=shape[:2])
            ways = [
                lambda: self.given(self.numbers(shape)),
                lambda: self.add("Gather", self.numbers((4, shape[2])), self.given(ids)),
            ]
        return self.pick(*ways)()

    def branch(self, name):
        graph = make_graph([make_node("Identity", [name], [f"{name}_inner"])], {})
        graph.output[0].type.tensor_type.elem_type = FLOAT
        return graph

    def value(self, shape, depth, is_weight):
        if depth == 0:
            return self.leaf(shape, is_weight)

        def part(shape=shape):
            return self.value(list(shape), self.rng.integers(depth), is_weight)

        def condition():
            size = self.add("Size", self.stored(self.numbers(3)) if is_weight else "X")
            return self.add("Greater", size, self.pick(0, 1000))

        a, b, c = shape
        ways = [
            lambda: self.add(self.pick("Neg", "Tanh", "Relu", "Sigmoid", "Cos", "Softmax"), part()),
            lambda: self.add(self.pick("Add", "Sub", "Mul", "Max", "Min"), part(), part()),
            lambda: self.add("MatMul", part((a, b, 2)), part((a, 2, c))),
            lambda: self.add("Transpose", part((c, a, b)), perm=[1, 2, 0]),
            lambda: self.add("Reshape", part((b, c, a)), shape),
            lambda: self.add("CastLike", self.add("Cast", part(), to=11), "X"),
            lambda: self.add(
                "Slice",
                self.add("Concat", part(), part(), axis=0),
                *self.pick(([0], [a]), ([a], [99])),
            ),
            lambda: self.add("Gather", part(), self.rng.permutation(b), axis=1),
            lambda: self.add("ReduceSum", part((a, b, c)), [0], keepdims=1) if a == 1 else part(),
            lambda: self.add("Tile", part((a, 1, c)), [1, b, 1]),
            lambda: self.add("Pad", part(), PADS, self.pick(np.float32(0), np.float32(1))),
            lambda: self.add("Where", condition(), part(), part()),
        ]
        if not is_weight:
            ways.append(
                lambda: self.add(
                    "If",
                    condition(),
                    then_branch=self.branch(part()),
                    else_branch=self.branch(part()),
                )
            )
        return self.pick(*ways)()


def outcome(seed, folder):
    rng = np.random.default_rng(seed)
    graph = RandomGraph(rng)
    kind, direction = graph.pick("LSTM", "GRU", "RNN"), graph.pick("forward", "reverse")
    W, R = (
        graph.value(list(w.shape), 2, True) for w in random_weights(rng, kind, 1, "WR").values()
    )
    states = [graph.value([1, 3, 6], rng.integers(4), False) for _ in range(1 + (kind == "LSTM"))]
    outputs = ["Y", "Y_h", "Y_c"][: 1 + len(states)]
    node = make_node(
        kind, ["X", W, R, "", "", *states], outputs, hidden_size=6, direction=direction
    )
    model = make_model([*graph.nodes, node], graph.constants, graph.inputs)
    copies = [make_node("Identity", [name], [f"state{n}"]) for n, name in enumerate(states)]
    model.graph.node.extend(copies)
    model.graph.output.extend(onnx.helper.make_empty_tensor_value_info(n.output[0]) for n in copies)
    results = run_in_onnx_runtime(model, graph.inputs)
    want, states = results[: len(outputs)], results[len(outputs) :]
    try:
        (layer,) = load_model(model, folder).values()
    except UserWarning:
        with pytest.warns(UserWarning, match=r"call layer\(x, state="):
            (layer,) = cyops.load_onnx(folder / "model.onnx").values()
        assert_all_close(run_as_node(layer, graph.inputs["X"], None, *states), want, 1e-4)
        return "warned"
    except ValueError as error:
        is_rightly_nonzero = "must be zero" in str(error) and any(map(np.any, states))
        assert is_rightly_nonzero or "must be a constant" in str(error)
        return "refused"

    # A caller knows to pass a state only if the graph leads to it from an input's values.
    reached = set(graph.inputs) - {"X"}
    for each in [*graph.nodes, *copies]:
        inner = [a.g.node[0].input[0] for a in each.attribute if a.HasField("g")]
        if reached & {*each.input, *inner}:
            reached.update(each.output)
    passed = [state if f"state{n}" in reached else None for n, state in enumerate(states)]
    assert_all_close(run_as_node(layer, graph.inputs["X"], None, *passed), want, 1e-4)
    return "from zero" if all(state is None for state in passed) else "from a given state"


def test_each_agrees_with_onnx_runtime_or_says_why_not(tmp_path):
    outcomes = Counter(outcome(seed, tmp_path) for seed in range(250))
    assert min(outcomes[key] for key in ("from zero", "from a given state", "refused")) >= 25
    assert outcomes["warned"]
