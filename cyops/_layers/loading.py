"""Layers from files: our own, and ONNX models."""

from typing import TYPE_CHECKING

from .._checks import Array
from .._formats.files import FilePath, file_name
from .._formats.saving import read
from .recurrent import GRU, LSTM, RNN

if TYPE_CHECKING:
    from .._formats.onnx_graph import Node

_KINDS: dict[str, type[LSTM | GRU | RNN]] = {"LSTM": LSTM, "GRU": GRU, "RNN": RNN}
_ONNX_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")


def load(path: FilePath) -> LSTM | GRU | RNN:
    """The layer that `layer.save(path)` wrote. Runs no code from the file.

    A file that is damaged, of a newer format or no saved layer at all raises ValueError.
    """
    kind, parts = read(path)
    return _KINDS[kind]._from_weights(*parts)


def _onnx_layer(node: "Node") -> LSTM | GRU | RNN:
    operator, domain = node.proto.op_type, node.proto.domain
    if operator not in _KINDS or not node.is_standard:
        what = "quantised" if "Quant" in operator else "not a standard operator"
        raise ValueError(f"it must be ONNX's LSTM, GRU or RNN, got {domain}.{operator}: {what}")
    weights: dict[str, Array] = {}
    for role, name, value in zip(_ONNX_INPUTS, node.proto.input, node.inputs, strict=False):
        if value is None:
            continue
        if role in ("W", "R", "B", "P"):
            if value.is_quantised:
                raise ValueError(f"{role} must be floating point, got the quantised {name!r}")
            if not value.is_constant:
                raise ValueError(f"{role} must be a constant, got {name!r}, known only at run time")
            weights[role] = value.array()
        elif role.startswith("initial_") and any(a.any() for a in value.fixed_numbers() or ()):
            raise ValueError(
                f"{role} must be zero or come from the model's inputs, as a layer holds no state, "
                f"got the constant {name!r}: use {operator}.from_onnx and pass it as the state"
            )
    return _KINDS[operator].from_onnx(**weights, **node.attributes())


def load_onnx(path: FilePath) -> dict[str, LSTM | GRU | RNN]:
    """A layer for each LSTM, GRU and RNN node of an ONNX model, by name, in the file's order.

    A node without a name goes by its first output. A repeated name gets "#2", "#3" and so on.
    A recurrent node that cannot be honoured raises ValueError. Needs the onnx package.
    """
    path = file_name(path)
    try:
        from .._formats.onnx_graph import read_nodes
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"load_onnx needs the onnx package, as in pip install 'cyops[onnx]': {error}",
            name=error.name,
        ) from error

    layers = {}
    for node in read_nodes(path):
        proto = node.proto
        if not any(kind in proto.op_type for kind in _KINDS):
            continue
        name = stem = next(filter(None, [proto.name, *proto.output, proto.op_type]))
        repeat = 1
        while name in layers:
            repeat += 1
            name = f"{stem}#{repeat}"
        try:
            layers[name] = _onnx_layer(node)
        except MemoryError:
            raise
        except Exception as error:  # onnx has many, for bad constants and missing external data
            raise ValueError(f"cannot load node {name!r} of {path}: {error}") from error
    return layers
