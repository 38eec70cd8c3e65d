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
    """Writes one layer, or a dict of layers and arrays, to a file that `load` reads.

    Parameters
    ----------
    path : str, bytes or path-like
        The file's exact name. The file is an uncompressed .npz, but no suffix is added.
    model : layer or dict
        A cyops layer, or a flat dict whose keys are strings and whose values are layers or arrays.
        An array may hold booleans, numbers, text or bytes. Lists, tensors and single values are
        saved as NumPy arrays. Attributes that you added to a layer are not saved.

    Notes
    -----
    `save` writes a temporary file in the same folder, syncs it and renames it, so after an error
    the old file is whole. Only a killed process can leave a `.cyops-*.tmp` file behind. A symbolic
    link is followed. Other hard links to the old file keep the old contents.

    A new file gets the permissions that `open` would give it. An existing file keeps its permission
    bits, and keeps its owner and group where the process may set them. If the group cannot be kept,
    the new group and all other users get only the rights that both had before. The temporary file
    is private until it has those permissions.

    On Linux, an existing file also keeps its POSIX access control list, its `user.` attributes and
    its SELinux label, and takes nothing from its folder's default list. Python cannot read the
    access control lists of Windows and macOS, so there the file takes those of its folder, as it
    does on NFSv4.

    Examples
    --------
    >>> cyops.save("model.npz", {"encoder": cyops.GRU(8, 16), "mean": np.zeros(8)})
    >>> list(cyops.load("model.npz"))
    ['encoder', 'mean']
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
    """Reads a file that `save` wrote. It runs no code from the file.

    Parameters
    ----------
    path : str, bytes or path-like
        The file's name.

    Returns
    -------
    model : layer or dict
        The layer that was saved, or the dict, in its original order. A subclass of a layer loads as
        the cyops class that it derives from.

    Raises
    ------
    ValueError
        If the file is damaged, is of a newer format, or is not from cyops.

    Notes
    -----
    `load` tests the checksum of every entry, and checks each size that the file claims before it
    allocates memory. To keep its time and memory in proportion to the file's real size, it refuses
    compressed entries, a `config` of over 64 KiB, and a list of entries of over 16 MiB, which is
    about 100,000 arrays.

    Examples
    --------
    >>> cyops.LSTM(8, 16, num_layers=2).save("layer.npz")
    >>> cyops.load("layer.npz")
    LSTM(8, 16, num_layers=2)
    """
    return saving.read(path, _build)


def load_onnx(path: FilePath) -> dict[str, LSTM | GRU | RNN]:
    """Builds a layer for each LSTM, GRU and RNN node of an ONNX model.

    It needs the onnx package. It also reads the quantised LSTMs that ONNX Runtime writes.

    Parameters
    ----------
    path : str, bytes or path-like
        The name of the model's file.

    Returns
    -------
    layers : dict of str to LSTM, GRU or RNN
        The layers by the names of their nodes, in the file's order. A node without a name goes by
        the name of its first output. A repeated name gets "#2", "#3" and so on.

    Raises
    ------
    ValueError
        If a recurrent node cannot become a layer. The message names the node and the cause.

    Warns
    -----
    UserWarning
        If the model sets something that a layer takes in each call, such as its lengths or its
        layout, or if the model may have a recurrence that gives no layer.

    Notes
    -----
    Nodes are found in the main graph, in the subgraphs of If, Loop and Scan, and in the model's
    functions. Their weights may be dense or sparse initialisers, Constant nodes or external data.
    Weights may also be computed from those alone, within a limit on work that the page "Limits"
    states. `LSTM.from_onnx` describes how the attributes are read.

    Examples
    --------
    >>> import onnx
    >>> from onnx import helper, numpy_helper
    >>> weights = [numpy_helper.from_array(np.ones((1, 4, 4), "f"), name) for name in "WR"]
    >>> node = helper.make_node("RNN", ["X", "W", "R"], ["Y"], "encoder", hidden_size=4)
    >>> X, Y = map(helper.make_empty_tensor_value_info, "XY")
    >>> graph = helper.make_graph([node], "model", [X], [Y], weights)
    >>> onnx.save(helper.make_model(graph), "model.onnx")
    >>> cyops.load_onnx("model.onnx")
    {'encoder': RNN(4, 4, bias=False)}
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
