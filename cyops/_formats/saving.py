"""A layer, or a dict of layers and arrays, as one .npz file. docs/file-format.md describes it.

json is imported on first use, to keep `import cyops` quick.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._checks import Array, any_array
from .._dense.spec import DENSE_KINDS
from .._quantized import Matrix, from_stored, has_factors, stored_arrays, to_stored
from .._recurrent.kinds import KINDS
from .._recurrent.spec import make_spec
from .._weights import LayerSpec, check_names, from_tensor
from .archive import Archive, check_listable, opened
from .files import FilePath, file_name, regular_file, replacing
from .foreign import Parts

FORMAT_VERSION = 3  # the newest; a file has the oldest that can hold it
_DESCRIPTION_LIMIT = 2**16  # bytes in each of format_version, kind and config
_SPECS: dict[str, Callable[..., LayerSpec]] = {
    **{kind: partial(make_spec, kind) for kind in KINDS},
    **DENSE_KINDS,
}

Build = Callable[[str, Parts], Any]  # a layer, from its kind and its parts


class SavedLayer(NamedTuple):
    spec: LayerSpec
    weights: Mapping[str, Matrix]


def _oldest_version(spec: LayerSpec) -> int:
    """Returns the oldest format that holds this layer, unless it has factors, which need 3."""
    return 2 if spec.weight_dtype or spec.kind in DENSE_KINDS else 1


def _is_plain(dtype: np.dtype) -> bool:
    """Returns whether `dtype` is one of numbers or text that a file may hold.

    A dtype of zero bytes is refused, because any number of its elements would fit any file.
    """
    return dtype.kind in "biufcSU" and dtype.itemsize > 0


def _plain_array(name: str, value: Any) -> Array:
    value = from_tensor(value)
    array = any_array(name, value)
    is_typed = isinstance(value, (np.ndarray, np.generic))
    if array.dtype.kind in ("OT" if is_typed else "OSU"):  # text, unless NumPy has made it so
        items = np.array(value, object)
        if all(isinstance(item, str) for item in items.flat):
            array = np.array(items.tolist(), str).reshape(items.shape)
        if array.dtype.kind in "SU" and array.tolist() != items.tolist():
            raise ValueError(
                f"{name} must hold only numbers or only text, and no text that ends in a NUL, "
                f"which NumPy drops; got {value!r:.80}"
            )
    if not _is_plain(array.dtype):
        raise TypeError(
            f"{name} must be a cyops layer or an array of numbers or text, "
            f"got {type(value).__name__} of dtype {array.dtype}"
        )
    return array


def _layer_entries(layer: SavedLayer) -> dict[str, Any]:
    import json

    config = json.dumps(layer.spec.config())
    return {"kind": layer.spec.kind, "config": config, **to_stored(layer.weights)}


def _write(path: FilePath, version: int, entries: dict[str, Any]) -> None:
    version = 3 if has_factors(entries) else version
    with replacing(file_name(path)) as file:
        np.savez(file, format_version=np.int64(version), **entries)


def write_layer(path: FilePath, layer: SavedLayer) -> None:
    _write(path, _oldest_version(layer.spec), _layer_entries(layer))


def write_dict(path: FilePath, model: Mapping[str, Any]) -> None:
    """Writes a dict. Entries are named by the items' numbers, as a zip cannot hold every name."""
    import json

    entries: dict[str, Any] = {"kind": "dict"}
    for number, (name, item) in enumerate(model.items()):
        if not isinstance(name, str):
            raise TypeError(f"model's names must be strings, got {name!r}")
        if json.loads(json.dumps(name)) != name:  # JSON joins the pair into one character
            raise ValueError(f"model's names must not hold a pair of surrogates, got {name!r}")
        if isinstance(item, SavedLayer):
            entries |= {f"{number}/{key}": value for key, value in _layer_entries(item).items()}
        else:
            entries[str(number)] = _plain_array(f"model[{name!r}]", item)
    entries["names"] = json.dumps(list(model))
    check_listable(["format_version", *entries])
    _write(path, 2, entries)


def _text(archive: Archive, name: str) -> str:
    return archive.exactly(name, (), "U", _DESCRIPTION_LIMIT).item()


def _read_layer(
    archive: Archive, kind: str, prefix: str, names: Collection[str], version: int, build: Build
) -> Any:
    """Reads and builds one layer. `names` are the names of its entries, without `prefix`."""
    import json

    if kind not in _SPECS:
        raise ValueError(f"kind must be one of {', '.join(_SPECS)}, got {kind!r}")
    config = json.loads(_text(archive, prefix + "config"))
    spec = _SPECS[kind](**config)
    if version < _oldest_version(spec):
        what = "quantised layer" if spec.weight_dtype else kind
        raise ValueError(f"format_version must be 2 for a {what}, got {version}")
    if version < 3 and has_factors(names):
        raise ValueError(f"format_version must be 3 for a layer with factors, got {version}")
    needed = spec.weight_count() * (1 if spec.weight_dtype else spec.dtype.itemsize)
    layers = config.get("num_layers", 1)
    if needed > archive.unread or layers > len(names):
        raise ValueError(
            f"its config needs {needed} bytes in {layers} layers, but it has "
            f"{archive.unread} bytes in {len(names)} entries"
        )
    arrays = stored_arrays(spec.weight_shapes(), spec.dtype, spec.integer_dtypes(), names)
    check_names(arrays, set(names) - {"kind", "config"}, prefix)
    weights = {
        name: archive.exactly(prefix + name, shape, dtype.char)
        for name, (shape, dtype) in arrays.items()
    }
    return build(kind, Parts(config, from_stored(weights)))


def _check_plain(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if not _is_plain(dtype):
        raise ValueError(f"it must hold numbers or text, got {dtype}")


def _read_dict(archive: Archive, version: int, build: Build) -> dict[str, Any]:
    import json

    if version < 2:
        raise ValueError(f"format_version must be 2 for a dict, got {version}")
    names = json.loads(archive.exactly("names", (), "U").item())
    is_text = isinstance(names, list) and all(isinstance(name, str) for name in names)
    if not is_text or len(set(names)) < len(names):
        raise ValueError(f"names must list different strings, got {names!r:.80}")
    members: dict[str, list[str]] = {}  # each item's entries: "" for an array, or "/kind" etc.
    for entry in sorted(set(archive.names) - {"format_version", "kind", "names"}):
        number, slash, rest = entry.partition("/")
        members.setdefault(number, []).append(slash + rest)

    model = {}
    for number, name in ((str(index), name) for index, name in enumerate(names)):
        own = members.pop(number, [""])
        try:
            if own == [""]:
                model[name] = archive.array(number, _check_plain)
            else:
                own = [entry.removeprefix("/") for entry in own]
                kind = _text(archive, number + "/kind")
                model[name] = _read_layer(archive, kind, number + "/", own, version, build)
        except (TypeError, ValueError) as error:
            raise ValueError(f"in {name!r:.80}, {error}") from error
    if members:
        raise ValueError(f"its entries must belong to its names, got surplus {[*members][:12]}")
    return model


def read(path: FilePath, build: Build) -> Any:
    """Returns the layer or the dict that the file holds. `build` makes each layer."""
    path = file_name(path)
    regular_file(path)
    with opened(path) as archive:
        version = archive.exactly("format_version", (), "qli", _DESCRIPTION_LIMIT).item()
        if not 1 <= version <= FORMAT_VERSION:
            advice = ": it needs a newer cyops" if version > FORMAT_VERSION else ""
            raise ValueError(f"format_version must be 1 to {FORMAT_VERSION}, got {version}{advice}")
        kind = _text(archive, "kind")
        if kind == "dict":
            return _read_dict(archive, version, build)
        names = set(archive.names) - {"format_version"}
        return _read_layer(archive, kind, "", names, version, build)
