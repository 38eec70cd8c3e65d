"""Layers from files: our own, and ONNX models."""

from .._formats.files import FilePath, file_name
from .._formats.saving import read
from .recurrent import GRU, LSTM, RNN

_KINDS: dict[str, type[LSTM | GRU | RNN]] = {"LSTM": LSTM, "GRU": GRU, "RNN": RNN}


def load(path: FilePath) -> LSTM | GRU | RNN:
    """The layer that `layer.save(path)` wrote. Runs no code from the file.

    A file that is damaged, of a newer format or no saved layer at all raises ValueError.
    """
    kind, parts = read(path)
    return _KINDS[kind]._from_weights(*parts)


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
    return read_layers(path, lambda kind, parts: _KINDS[kind]._from_weights(*parts))
