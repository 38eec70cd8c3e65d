"""Layers to and from files: our own, and ONNX models."""

from collections.abc import Mapping
from typing import Any

from .._formats import saving
from .._formats.files import FilePath, file_name
from .._formats.foreign import Parts
from .base import BaseLayer
from .conv1d import Conv1d
from .linear import Linear
from .recurrent import GRU, LSTM, RNN

_KINDS = {layer._kind: layer for layer in (LSTM, GRU, RNN, Linear, Conv1d)}


def _build(kind: str, parts: Parts) -> Any:
    return _KINDS[kind]._from_weights(*parts)


def save(path: FilePath, model: Mapping[str, Any] | BaseLayer) -> None:
    """Writes a dict of layers and arrays, or one layer, to one .npz at exactly `path`.

    Names are any strings, and arrays hold numbers or text. A failure leaves the old file.
    """
    if isinstance(model, BaseLayer):
        saving.write_layer(path, model._saved())
        return
    if not isinstance(model, Mapping):
        got = type(model).__name__
        raise TypeError(f"model must be a dict of layers and arrays, or a layer, got {got}")
    items = {
        name: item._saved() if isinstance(item, BaseLayer) else item for name, item in model.items()
    }
    saving.write_dict(path, items)


def load(path: FilePath) -> Any:
    """The layer or the dict that was saved at `path`. Runs no code from the file.

    A file that is damaged, of a newer format or not from cyops at all raises ValueError.
    """
    return saving.read(path, _build)


def load_onnx(path: FilePath) -> dict[str, LSTM | GRU | RNN]:
    """A layer for each LSTM, GRU and RNN node of an ONNX model, by name, in the file's order.

    A node without a name goes by its first output. A repeated name gets "#2", "#3" and so on.
    A recurrent node that cannot be honoured raises ValueError, and what the model fixes but a
    layer leaves to the call gives a warning. Needs the onnx package.
    """
    path = file_name(path)
    try:
        from .._formats.onnx_nodes import read_layers
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"load_onnx needs the onnx package, as in pip install 'cyops[onnx]': {error}",
            name=error.name,
        ) from error
    return read_layers(path, _build)
