"""PyTorch's state dicts, whose names and gate order are the layers' own."""

from collections.abc import Mapping
from typing import Any

from .._checks import check_matrix, compute_dtype
from .._recurrent.kinds import KINDS, CellWeights
from .._recurrent.spec import make_spec
from .._weights import check_names, weight_array
from .foreign import Parts

_FIRST_WEIGHTS = ("weight_ih_l0", "weight_ih")  # of a module, and of a cell such as LSTMCell


def _full_prefix(state_dict: Mapping[str, Any], prefix: str) -> str:
    """Returns `prefix`, with its final dot if that was left out. It must lead to a layer."""
    found = [
        str(key).removesuffix(name)
        for key in state_dict
        for name in _FIRST_WEIGHTS
        if str(key).endswith(name)
    ]
    for candidate in (prefix, prefix + "."):
        if candidate in found:
            return candidate
    if found:
        raise ValueError(f"prefix must be one of {found}, where the layers are, got {prefix!r}")
    names = [key for key in state_dict if str(key).startswith(prefix)] or list(state_dict)
    raise ValueError(
        f"state_dict must hold {prefix}weight_ih_l0 or {prefix}weight_ih, got keys such as "
        f"{names[:8]}"
    )


def check_arguments(state_dict: Any, prefix: Any) -> None:
    if not isinstance(state_dict, Mapping):
        got = type(state_dict).__name__
        raise TypeError(f"state_dict must be a mapping such as module.state_dict(), got {got}")
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, got {prefix!r}")


def keys_under(state_dict: Mapping[str, Any], prefix: str) -> dict[str, str]:
    """Returns the keys that start with `prefix`, each under the rest of its name."""
    return {str(key).removeprefix(prefix): key for key in state_dict if str(key).startswith(prefix)}


def convert(kind: str, state_dict: Mapping[str, Any], prefix: str, **options: Any) -> Parts:
    check_arguments(state_dict, prefix)
    prefix = _full_prefix(state_dict, prefix)
    keys = keys_under(state_dict, prefix)
    if "weight_ih_l0" not in keys:
        renamed = {field: f"{field}_l0" for field in CellWeights._fields}  # a cell is one layer
        keys = {renamed.get(name, name): key for name, key in keys.items()}

    layers = 1
    while f"weight_ih_l{layers}" in keys:
        layers += 1
    config: dict[str, Any] = options | {
        "num_layers": layers,
        "bidirectional": "weight_ih_l0_reverse" in keys,
        "bias": "bias_ih_l0" in keys or "bias_hh_l0" in keys,
    }
    projected = kind == "LSTM" and "weight_hr_l0" in keys
    if kind == "LSTM":
        config |= {"proj_size": int(projected), "peepholes": "weight_peephole_l0" in keys}
    check_names(make_spec(kind, 1, 1, **config).weight_shapes(), keys, prefix)

    weights = {name: weight_array(key, state_dict[key]) for name, key in keys.items()}
    check_matrix(keys["weight_ih_l0"], weights["weight_ih_l0"], "(gates * hidden, inputs)")
    check_matrix(keys["weight_hh_l0"], weights["weight_hh_l0"], "(gates * hidden, hidden)")
    gates = KINDS[kind].gates
    rows, hidden = weights["weight_hh_l0"].shape
    if projected:
        config["proj_size"], hidden = hidden, rows // gates
    if rows != gates * hidden:
        raise ValueError(
            f"{keys['weight_hh_l0']} must have shape ({gates} * hidden, hidden) for {kind}, "
            f"got {weights['weight_hh_l0'].shape}"
        )
    sizes = {"input_size": weights["weight_ih_l0"].shape[1], "hidden_size": hidden}
    return Parts(config | sizes | {"dtype": compute_dtype(**weights)}, weights)
