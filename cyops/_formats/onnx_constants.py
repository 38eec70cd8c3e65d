"""The numbers of an ONNX model's constants, computed on demand by onnx's own evaluator."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper

from .._checks import Array
from .onnx_costs import Shapes, work_to_evaluate, work_to_inspect
from .onnx_file import ModelFile
from .onnx_graph import Node, Output, Stored, Value, fold

_PLAIN_ATTRIBUTES = {
    getattr(onnx.AttributeProto, name + plural)
    for name in ("FLOAT", "INT", "STRING")
    for plural in ("", "S")
}
_MOST_NUMBERS_IN_A_SHAPE = 128


def _makes_text(name: str, attribute: onnx.AttributeProto) -> bool:
    """Returns whether an attribute makes its node give text, whose size no shape bounds."""
    is_type = name in ("to", "dtype")
    return name.startswith("value_string") or (is_type and attribute.i == onnx.TensorProto.STRING)


def _proto(node: Node, attributes: Iterable[tuple[str, onnx.AttributeProto]]) -> onnx.NodeProto:
    """Returns a copy of `node` that stands alone, with inputs named "0", "1" and so on."""
    inputs = [str(index) if value else "" for index, value in enumerate(node.inputs)]
    proto = helper.make_node(node.operator, inputs, [f"y{value.index}" for value in node.outputs])
    for name, attribute in attributes:
        proto.attribute.append(attribute)
        proto.attribute[-1].name = name  # a function's caller may know it by another
    return proto


def _inferred(
    node: Node, types: dict[str, onnx.TypeProto], data: dict[str, onnx.TensorProto]
) -> list[onnx.TypeProto.Tensor]:
    """Returns the types of the node's outputs. A type that onnx cannot infer is empty."""
    proto, found = _proto(node, node.attributes.items()), {}
    with suppress(Exception):  # onnx has several, for unknown operators and types
        schema = onnx.defs.get_schema(node.operator, node.opset)
        opsets = [helper.make_opsetid("", node.opset)]
        found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, None, opsets)
    return [found.get(name, onnx.TypeProto()).tensor_type for name in proto.output]


def _result_shapes(node: Node, inputs: list[Any]) -> Shapes:
    arrays = {str(index): x for index, x in enumerate(inputs) if isinstance(x, np.ndarray)}
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    }
    data = {
        name: onnx.numpy_helper.from_array(x)
        for name, x in arrays.items()
        if x.size <= _MOST_NUMBERS_IN_A_SHAPE
    }
    results = _inferred(node, types, data)
    is_known = all(result.HasField("shape") for result in results) and all(
        axis.HasField("dim_value") and axis.dim_value >= 0
        for result in results
        for axis in result.shape.dim
    )
    return [[axis.dim_value for axis in result.shape.dim] for result in results] if is_known else []


def _operands(value: Value) -> list[Value]:
    if not isinstance(value, Output):
        return []
    return value.node.given(0) if value.node.operator == "CastLike" else value.node.given()


def _type_sources(value: Value) -> list[Value]:
    if value.element_type or not isinstance(value, Output):
        return []
    node = value.node
    return node.inner_results[0][value.index :][:1] if node.operator == "If" else node.given()


class Constants:
    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self._results: dict[Value, Any] = {}  # an array, or a list of them for a sequence
        self._types: dict[Value, int] = {}

    def array(self, value: Value) -> Array:
        """Returns the numbers of a value that `is_constant`, and computes them on first use."""
        return np.asarray(fold(value, self._results, _operands, self._compute))

    def fill(self, node: Node) -> Array:
        """Returns the value that a ConstantOfShape node repeats."""
        tensor = node.attribute("value")
        return np.zeros(1, np.float32) if tensor is None else self.file.read(tensor)

    def _compute(self, value: Value) -> Any:
        if isinstance(value, Stored):
            return self.file.read(value.tensor)
        assert isinstance(value, Output)
        node = value.node
        if node.operator == "Constant" and node.attributes.keys() & {"value", "sparse_value"}:
            return self.file.read(node.attribute("value", node.attribute("sparse_value")))
        self._results.update(zip(node.outputs, self._evaluate(node), strict=True))
        return self._results[value]

    def _evaluate(self, node: Node) -> list[Any]:
        from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

        has_axis = node.attribute("broadcast") and "axis" in node.attributes
        if node.opset < 7 and (has_axis or node.operator == "PRelu"):
            raise ValueError(f"node {node.name!r} must broadcast as opset 7 does: convert it")
        inputs: list[Any] = [self._results.get(v) if v else None for v in node.inputs]
        if node.operator == "CastLike":
            inputs[1] = np.zeros(0, self._dtype(node.given()[1]))
        work = work_to_evaluate(node, inputs, lambda: _result_shapes(node, inputs))
        self.file.spend(work, f"the {node.operator} node {node.name!r}")
        attributes = dict(node.attributes)
        for name, attribute in attributes.items():
            if attribute.type == attribute.TENSOR:  # it would look for external data by itself
                tensor = onnx.numpy_helper.from_array(self.file.read(attribute.t))
                attributes[name] = helper.make_attribute(name, tensor)
            elif attribute.type not in _PLAIN_ATTRIBUTES or _makes_text(name, attribute):
                raise ValueError(f"node {node.name!r} must compute numbers, but has this {name}")
        shape = None  # onnx's evaluator gives a softmax its newest meaning in any opset
        if node.operator in ("Hardmax", "LogSoftmax", "Softmax") and node.opset < 13:
            shape, attributes = inputs[0].shape, {"axis": helper.make_attribute("axis", -1)}
            inputs[0] = inputs[0].reshape(*shape[: node.attribute("axis", 1)], -1)
        proto = _proto(node, attributes.items())
        feeds = {name: x for name, x in zip(proto.input, inputs, strict=True) if name}
        ends = [list(map(helper.make_empty_tensor_value_info, n)) for n in (feeds, proto.output)]
        graph = helper.make_graph([proto], "constant", ends[0], ends[1])
        results = ReferenceEvaluator(graph, opsets={"": node.opset}).run(None, feeds)
        results = [result if isinstance(result, list) else np.asarray(result) for result in results]
        return results if shape is None else [results[0].reshape(shape)]

    def _dtype(self, value: Value) -> np.dtype:
        element_type = fold(value, self._types, _type_sources, self._element_type)
        if element_type in (0, onnx.TensorProto.STRING):
            raise ValueError(f"CastLike needs a numeric type declared for {value.name!r}")
        return helper.tensor_dtype_to_np_dtype(element_type)

    def _element_type(self, value: Value) -> int:
        """Returns a value's ONNX type, or 0 if neither the model nor the schema tells it."""
        if value.element_type or not isinstance(value, Output):
            return value.element_type
        node = value.node
        if node.operator == "If":
            return self._types[_type_sources(value)[0]]
        types = {
            str(index): helper.make_tensor_type_proto(self._types[source], None)
            for index, source in enumerate(node.inputs)
            if source
        }
        self.file.spend(work_to_inspect(node), "finding a type")
        return _inferred(node, types, {})[value.index].elem_type
