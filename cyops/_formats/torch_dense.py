"""The state dicts of PyTorch's Linear and Conv1d."""

from collections.abc import Mapping
from typing import Any

from .._checks import compute_dtype
from .._weights import check_names, weight_array
from .foreign import Parts
from .torch_layout import check_arguments, keys_under


def convert(state_dict: Mapping[str, Any], prefix: str, axes: tuple[str, ...]) -> Parts:
    """Returns a layer's parts. `axes` names the argument for the size of each axis of `weight`."""
    check_arguments(state_dict, prefix)
    if f"{prefix}weight" not in state_dict and f"{prefix}.weight" in state_dict:
        prefix += "."
    keys = keys_under(state_dict, prefix)
    if "weight" not in keys:
        names = [*keys.values()] or [*state_dict]
        raise ValueError(f"state_dict must hold {prefix}weight, got keys such as {names[:8]}")
    check_names({"weight", "bias"} & keys.keys(), keys, prefix)
    weights = {name: weight_array(key, state_dict[key]) for name, key in keys.items()}
    shape = weights["weight"].shape
    if len(shape) != len(axes):
        raise ValueError(f"{prefix}weight must have shape ({', '.join(axes)}), got {shape}")
    options = {"bias": "bias" in weights, "dtype": compute_dtype(**weights)}
    return Parts(dict(zip(axes, shape, strict=True)) | options, weights)
