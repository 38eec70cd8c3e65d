"""The recurrent nodes of an ONNX model as layers' parts.

Each input and attribute is honoured, proved harmless, warned of or refused.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from .._checks import Array, warn
from .foreign import Parts
from .onnx_constants import Constants
from .onnx_file import ModelFile
from .onnx_graph import Node, Value, read_nodes
from .onnx_layout import convert
from .onnx_origins import Origin, Origins
from .onnx_quantized import SCALING_ROLES, convert_quantized

LayerT = TypeVar("LayerT")

_COMMON_ROLES = ("X", "W", "R", "B", "sequence_lens", "initial_h")
_LSTM_ROLES = (*_COMMON_ROLES, "initial_c", "P")
_CONSTANT_ROLES = ("W", "R", "B", "P", *SCALING_ROLES)
_QUANTIZED_LSTM = "com.microsoft.DynamicQuantizeLSTM"
# For each operator that becomes a layer: the layer's kind, and the role of each input.
_OPERATORS = {
    "LSTM": ("LSTM", _LSTM_ROLES),
    "GRU": ("GRU", _COMMON_ROLES),
    "RNN": ("RNN", _COMMON_ROLES),
    _QUANTIZED_LSTM: ("LSTM", (*_LSTM_ROLES, *SCALING_ROLES)),
}
_KINDS = ("LSTM", "GRU", "RNN")


def _is_recurrent(node: Node) -> bool:
    return any(kind in node.operator.rpartition(".")[2] for kind in _KINDS)


def _may_hide_a_recurrence(node: Node, nodes: Sequence[Node]) -> bool:
    """Returns whether `node` may be a recurrence that gives no layer.

    That is a loop that carries a state but has no recurrent node, or a foreign operator such as
    ATen's `lstm`.
    """
    stateless_inputs = {"Loop": 2, "Scan": node.attribute("num_scan_inputs", 0)}
    if node.operator in stateless_inputs:
        has_layer = any(_is_recurrent(nodes[index]) for index in node.inner_nodes)
        return len(node.inputs) > stateless_inputs[node.operator] and not has_layer
    title = f"{node.operator.rpartition('.')[2]} {node.attribute('operator', '')}".upper()
    return any(kind in title for kind in _KINDS)


def _inputs_by_role(node: Node) -> tuple[str, dict[str, Value]]:
    """Returns the kind of layer that `node` becomes, and its inputs by their ONNX names."""
    if node.operator not in _OPERATORS:
        raise ValueError(
            f"it must be one of {', '.join(_OPERATORS)}, "
            f"got {node.operator}: not a standard operator"
        )
    kind, roles = _OPERATORS[node.operator]
    if any(node.inputs[len(roles) :]):
        raise ValueError(f"it must have at most {len(roles)} inputs, got {len(node.inputs)}")
    return kind, {role: value for role, value in zip(roles, node.inputs, strict=False) if value}


def _weight(role: str, value: Value, constants: Constants) -> Array:
    if value.is_quantised:
        raise ValueError(f"{role} must be floating point, got the quantised {value.name!r}")
    if not value.is_constant:
        raise ValueError(f"{role} must be a constant, got {value.name!r}, known only at run time")
    array = constants.array(value)
    if array.size > constants.file.size:  # the layer's copy of more than the files can hold
        constants.file.spend(array.size, f"copying {role}")
    return array


def _left_to_the_call(
    node: Node, kind: str, inputs: dict[str, Value], origins: Origins
) -> Iterator[str]:
    """Yields a warning for each thing that the model sets, but that a layer takes in each call."""
    for role in sorted(inputs.keys() & {"initial_h", "initial_c"}, reverse=True):
        name, origin = inputs[role].name, origins.of(inputs[role])
        if inputs[role] in origins.unreadable:
            raise origins.unreadable[inputs[role]]
        if (
            origin == Origin.FIXED
            and origins.nonzero(inputs[role])
            and not inputs[role].has_default
        ):
            raise ValueError(
                f"{role} must be zero or come from the model's inputs, as a layer holds no state, "
                f"got {name!r}, a constant other than zero: "
                f"use {kind}.from_onnx and pass it as the state"
            )
        if origin in (Origin.FIXED, Origin.DOUBTFUL):
            state = "(initial_h, initial_c)" if kind == "LSTM" else role
            yield (
                f"its {role}, {name!r}, may hold numbers other than zero that no input gives, but "
                f"a layer starts from zero: unless it is zero, call layer(x, state={state})"
            )
    lengths = inputs.get("sequence_lens")
    if lengths and (lengths.is_constant or origins.of(lengths) < Origin.CARRIED):
        yield (
            f"its sequence_lens, {lengths.name!r}, is set within the model, but a layer runs "
            f"every step: unless these are full lengths, call layer(x, lengths)"
        )
    if node.attribute("layout"):
        yield "it has layout=1, which a layer does not keep: call it with batch_first=True"


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # onnx has many, for bad constants and missing external data
        raise ValueError(f"cannot load {subject}: {error!s:.1000}") from error


def read_layers(path: str, build: Callable[[str, Parts], LayerT]) -> dict[str, LayerT]:
    """Returns the layer that `build` makes for each recurrent node, under a unique name."""
    file = ModelFile(path)
    constants = Constants(file)
    origins = Origins(constants)
    with _blaming(path):
        nodes = read_nodes(file)
        warnings = [
            f"the {node.operator} node {node.name!r} of {path} may be a recurrence, but gives no "
            f"layer: the layers returned may not be all that the model runs"
            for node in nodes
            if not _is_recurrent(node) and _may_hide_a_recurrence(node, nodes)
        ]
    layers: dict[str, LayerT] = {}
    repeats: Counter[str] = Counter()
    for node in filter(_is_recurrent, nodes):
        name = node.name
        while name in layers:
            repeats[node.name] += 1
            name = f"{node.name}#{repeats[node.name] + 1}"
        subject = f"node {name!r} of {path}"
        with _blaming(subject):
            kind, inputs = _inputs_by_role(node)
            arrays = {
                role: _weight(role, value, constants)
                for role, value in inputs.items()
                if role in _CONSTANT_ROLES
            }
            notes = _left_to_the_call(node, kind, inputs, origins)
            warnings += [f"{subject}: {note}" for note in notes]
            attributes = {key: node.attribute(key) for key in node.attributes}
            if node.operator == _QUANTIZED_LSTM:
                parts = convert_quantized(arrays, attributes)
            else:
                W, R, B, P = map(arrays.get, "WRBP")
                parts = convert(kind, W, R, B, P, attributes | {"layout": None})  # noted above
            layers[name] = build(kind, parts)
    for message in warnings:
        warn(message)
    return layers
