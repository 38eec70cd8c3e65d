"""The nodes of an ONNX model, subgraphs included, and which of their inputs are constants."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from .._checks import Array

_STANDARD_DOMAINS = ("", "ai.onnx")
_NEVER_CONSTANT = ("Random", "Bernoulli", "Multinomial", "Dropout", "If", "Loop", "Scan")
# These only pick, repeat or rearrange the numbers of their first input.
_REARRANGING = {
    "Cast", "CastLike", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split",
    "Squeeze", "Tile", "Transpose", "Unsqueeze",
}  # fmt: skip


class Value:
    """A tensor in a graph. This one is known only when the model runs."""

    is_constant = False
    is_quantised = False

    def array(self) -> Array:
        """Its numbers, if it is constant."""
        raise NotImplementedError

    def fixed_numbers(self) -> list[Array] | None:
        """The constants that it is made of, even if its shape is left to run time, or None."""
        return [self.array()] if self.is_constant else None


@dataclass
class _Initializer(Value):
    tensor: onnx.TensorProto
    folder: str  # of external data, which is read only if it is needed
    is_constant = True

    def array(self) -> Array:
        return onnx.numpy_helper.to_array(self.tensor, self.folder)


class Node:
    def __init__(
        self, proto: onnx.NodeProto, inputs: Sequence[Value | None], opset: int, folder: str
    ) -> None:
        self.proto, self.inputs, self._opset, self._folder = proto, inputs, opset, folder
        given = [value for value in inputs if value is not None]
        self.is_standard = proto.domain in _STANDARD_DOMAINS
        self.is_constant = (
            self.is_standard
            and not proto.op_type.startswith(_NEVER_CONSTANT)
            and all(value.is_constant for value in given)
        )
        self.is_quantised = "Dequantize" in proto.op_type or any(v.is_quantised for v in given)

    def attributes(self) -> dict[str, Any]:
        return {a.name: onnx.helper.get_attribute_value(a) for a in self.proto.attribute}

    @cached_property
    def results(self) -> Sequence[Any]:
        """Of a constant node."""
        if self.proto.op_type == "Constant" and "value" in self.attributes():
            return [_Initializer(self.attributes()["value"], self._folder).array()]
        from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

        feeds = {
            name: value.array()
            for name, value in zip(self.proto.input, self.inputs, strict=True)
            if value is not None
        }
        inputs, outputs = (
            [onnx.helper.make_empty_tensor_value_info(name) for name in names]
            for names in (feeds, self.proto.output)
        )
        graph = onnx.helper.make_graph([self.proto], "constant", inputs, outputs)
        return list(ReferenceEvaluator(graph, opsets={"": self._opset}).run(None, feeds))


class _Output(Value):
    def __init__(self, node: Node, index: int) -> None:
        self._node, self._index = node, index
        self.is_constant, self.is_quantised = node.is_constant, node.is_quantised

    def array(self) -> Array:
        return np.asarray(self._node.results[self._index])

    def fixed_numbers(self) -> list[Array] | None:
        node, operator = self._node, self._node.proto.op_type
        if self.is_constant:
            return [self.array()]
        if operator == "ConstantOfShape":
            fill = node.attributes().get("value")
            return [np.zeros(1) if fill is None else onnx.numpy_helper.to_array(fill)]
        if operator != "Concat" and operator not in _REARRANGING:
            return None
        numbers = []
        for source in node.inputs if operator == "Concat" else node.inputs[:1]:
            part = source.fixed_numbers() if source else None
            if part is None:
                return None
            numbers += part
        return numbers


def _walk(
    graph: onnx.GraphProto, outer: Mapping[str, Value], opset: int, folder: str
) -> Iterator[Node]:
    scope = {**outer, **{value.name: Value() for value in graph.input}}
    scope |= {tensor.name: _Initializer(tensor, folder) for tensor in graph.initializer}
    for proto in graph.node:  # in order of dependence, as the format requires
        inputs = [scope.get(name, Value()) if name else None for name in proto.input]
        node = Node(proto, inputs, opset, folder)
        yield node
        for attribute in proto.attribute:
            for subgraph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _walk(subgraph, scope, opset, folder)
        scope |= {name: _Output(node, index) for index, name in enumerate(proto.output)}


def read_nodes(path: str) -> Iterator[Node]:
    """Every node in the order of the file, with the model's own functions written out."""
    try:
        model = onnx.load(path, load_external_data=False)
    except OSError:
        raise
    except Exception as error:  # each of its formats has its own errors
        raise ValueError(f"{path} must be an ONNX model, but: {error}") from error
    if not (model.HasField("graph") and model.opset_import):
        raise ValueError(f"{path} must be an ONNX model, but it lacks a graph or an opset")
    if model.functions:
        from onnx.inliner import inline_local_functions

        model = inline_local_functions(model)
    opset = max((o.version for o in model.opset_import if o.domain in _STANDARD_DOMAINS), default=1)
    return _walk(model.graph, {}, opset, os.path.dirname(os.path.abspath(path)))
