"""The nodes of an ONNX model, in its subgraphs and functions too, and the values that join them."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import onnx

from .onnx_file import ModelFile

T = TypeVar("T")

_STANDARD_DOMAINS = ("", "ai.onnx")
_NEVER_CONSTANT = ("Random", "Bernoulli", "Multinomial", "Dropout", "If", "Loop", "Scan")
_WORK_PER_PART = 256  # for each node, name or attribute of a function's body, in each call


@dataclass(eq=False)
class Value:
    """A tensor in a graph. A plain `Value` stands for a name that is used but not yet defined."""

    name: str
    element_type: int = 0  # if the model declares it
    is_constant: bool = False
    is_quantised: bool = False
    has_default: bool = False  # it comes from an input's default, which a caller may replace


class Input(Value):
    """One of the model's own inputs."""


@dataclass(eq=False, kw_only=True)
class Stored(Value):
    tensor: onnx.TensorProto | onnx.SparseTensorProto


@dataclass(eq=False, kw_only=True)
class Carried(Value):
    """An input of a loop's body, which begins as `initial`."""

    initial: Value | None


@dataclass(eq=False, kw_only=True, repr=False)
class Output(Value):
    node: "Node"
    index: int


@dataclass(eq=False, repr=False)
class Node:
    name: str
    operator: str  # with its domain, unless that is the standard one
    opset: int
    attributes: Mapping[str, onnx.AttributeProto]
    inputs: Sequence[Value | None]
    outputs: list[Output] = field(default_factory=list)
    inner_nodes: range = range(0)  # where those of its subgraphs are in the list of all nodes
    inner_results: list[list[Value]] = field(default_factory=list)  # for each subgraph

    @property
    def is_standard(self) -> bool:
        return "." not in self.operator

    def given(self, *positions: int) -> list[Value]:
        """The inputs that are not left out: those at `positions`, or else all."""
        return [v for i, v in enumerate(self.inputs) if v and (i in positions or not positions)]

    def attribute(self, name: str, default: Any = None) -> Any:
        found = self.attributes.get(name)
        return default if found is None else onnx.helper.get_attribute_value(found)


def fold(
    value: Value,
    known: dict[Value, T],
    needs: Callable[[Value], Iterable[Value]],
    compute: Callable[[Value], T],
) -> T:
    """Returns `compute(value)`, after computing all that it `needs`. Results are kept in `known`.

    It uses a stack of its own, because graphs can be too deep for recursion.
    """
    stack = [value]
    while stack:
        if stack[-1] in known:
            stack.pop()
        elif missing := [need for need in needs(stack[-1]) if need not in known]:
            stack += missing
        else:
            known[stack[-1]] = compute(stack[-1])
    return known[value]


class _Call(NamedTuple):
    """What the nodes of one call of a function share. The main graph counts as a call."""

    opset: int
    attributes: Mapping[str, onnx.AttributeProto]
    suffix: str  # added to the names within this call, as `onnx.inliner` would
    output_names: Mapping[str, str]  # the caller's name for each of the function's outputs

    def public_name(self, name: str) -> str:
        return name and (self.output_names.get(name) or name + self.suffix)


def _opset(imports: Iterable[onnx.OperatorSetIdProto], default: int) -> int:
    return max((o.version for o in imports if o.domain in _STANDARD_DOMAINS), default=default)


def _element_types(declared: Iterable[onnx.ValueInfoProto]) -> dict[str, int]:
    return {value.name: value.type.tensor_type.elem_type for value in declared}


class _Reader:
    """Lists a model's nodes, and writes out each call of one of the model's functions.

    It does not use `onnx.inliner`, which has no limit on its work, drops the defaults of
    attributes, and skips a function of another opset.
    """

    def __init__(self, file: ModelFile) -> None:
        self.nodes: list[Node] = []
        self._file = file
        self._functions = {
            (f.domain, f.name, getattr(f, "overload", "")): f for f in file.model.functions
        }
        self._calls = itertools.count(1)

    def graph(
        self, graph: onnx.GraphProto, inputs: Iterable[Value], outer: ChainMap, call: _Call
    ) -> list[Value]:
        """Adds the nodes of `graph` to `self.nodes`, and returns the graph's outputs."""
        scope = outer.new_child({value.name: value for value in inputs})
        stored = [(tensor, tensor) for tensor in graph.initializer]
        for numbers, tensor in stored + [(t.values, t) for t in graph.sparse_initializer]:
            name = numbers.name  # before version 4, every initialiser was listed as an input
            is_input = self._file.model.ir_version >= 4 and isinstance(scope.get(name), Input)
            scope[name] = Stored(name, numbers.data_type, True, has_default=is_input, tensor=tensor)
        types = _element_types([*graph.value_info, *graph.output])
        self._spend(call, len(scope.maps[0]) + len(graph.value_info) + len(graph.output))
        for proto in graph.node:  # in order of dependence, as the format requires
            self._node(proto, scope, types, call)
        return [scope.get(value.name) or Value(value.name) for value in graph.output]

    def _spend(self, call: _Call, parts: int) -> None:
        if call.suffix:  # all else is read once
            self._file.spend(_WORK_PER_PART * (1 + parts), "writing out its functions")

    def _node(
        self, proto: onnx.NodeProto, scope: ChainMap, types: Mapping[str, int], call: _Call
    ) -> None:
        self._spend(call, len(proto.input) + len(proto.output) + len(proto.attribute))
        inputs = [scope.get(name, Value(name)) if name else None for name in proto.input]
        attributes = {
            a.name: call.attributes[a.ref_attr_name] if a.ref_attr_name else a
            for a in proto.attribute
            if not a.ref_attr_name or a.ref_attr_name in call.attributes
        }
        names = [call.public_name(name) for name in proto.output]
        function = self._functions.get(
            (proto.domain, proto.op_type, getattr(proto, "overload", ""))
        )
        if function is not None:
            results = self._function(function, inputs, attributes, names, call)
            scope.update(zip(proto.output, results, strict=False))
            return

        prefix = "" if proto.domain in _STANDARD_DOMAINS else proto.domain + "."
        name = next(filter(None, [proto.name and proto.name + call.suffix, *names, proto.op_type]))
        node = Node(name, prefix + proto.op_type, call.opset, attributes, inputs)
        self.nodes.append(node)
        self._subgraphs(node, scope, call)
        sources = node.given(0) if node.operator == "CastLike" else node.given()
        is_constant = (
            node.is_standard
            and not node.operator.startswith(_NEVER_CONSTANT)
            and all(value.is_constant for value in sources)
        )
        is_quantised = "Dequantize" in node.operator or any(v.is_quantised for v in sources)
        has_default = any(value.has_default for value in sources)
        for index, (key, name) in enumerate(zip(proto.output, names, strict=True)):
            facts = name, types.get(key, 0), is_constant, is_quantised, has_default
            node.outputs.append(Output(*facts, node=node, index=index))
            scope[key] = node.outputs[-1]

    def _subgraphs(self, node: Node, scope: ChainMap, call: _Call) -> None:
        start = len(self.nodes)
        for attribute in node.attributes.values():
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                # The last inputs of a Loop or Scan and of its body correspond.
                initials = itertools.chain(reversed(node.inputs), itertools.repeat(None))
                carried = [
                    Carried(name, element_type, initial=next(initials))
                    for name, element_type in reversed(_element_types(graph.input).items())
                ]
                node.inner_results.append(self.graph(graph, carried, scope, call))
        node.inner_nodes = range(start, len(self.nodes))

    def _function(
        self,
        function: onnx.FunctionProto,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, onnx.AttributeProto],
        output_names: Sequence[str],
        caller: _Call,
    ) -> list[Value]:
        call = _Call(
            _opset(function.opset_import, caller.opset),
            {**{default.name: default for default in function.attribute_proto}, **attributes},
            f"__{next(self._calls)}",
            dict(zip(function.output, output_names, strict=False)),
        )
        lists = function.opset_import, function.attribute_proto, function.input, function.output
        self._spend(call, sum(map(len, lists)))
        scope = ChainMap(dict(itertools.zip_longest(function.input, inputs)))
        for proto in function.node:
            self._node(proto, scope, {}, call)
        return [scope.get(name) or Value(name) for name in function.output]


def read_nodes(file: ModelFile) -> list[Node]:
    """Every node in the order of the file, with the model's own functions written out."""
    graph, reader = file.model.graph, _Reader(file)
    inputs = itertools.starmap(Input, _element_types(graph.input).items())
    try:
        reader.graph(
            graph, inputs, ChainMap(), _Call(_opset(file.model.opset_import, 1), {}, "", {})
        )
    except RecursionError:
        raise ValueError("its functions must not call themselves, or nest hundreds deep") from None
    return reader.nodes
