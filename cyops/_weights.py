"""Any layer's weights as a mapping with PyTorch's names."""

import math
from collections.abc import Collection, Mapping
from typing import Any, Protocol

import numpy as np

from ._arrays import copy_of
from ._checks import Array, check_shape, real_array
from ._quantized import Matrix, Quantized, check_finite, checked, quantize, quantize_first

_FIRST_MATRICES = ("weight", "weight_ih_l0", "weight_ih_l0_reverse")  # which meet a user's features


class LayerSpec(Protocol):
    """What weights and files need to know of a layer's options. `Spec` explains each."""

    @property
    def kind(self) -> str: ...
    @property
    def dtype(self) -> np.dtype: ...
    @property
    def weight_dtype(self) -> str | None: ...
    @property
    def fan_in(self) -> int: ...
    def config(self) -> dict[str, Any]: ...
    def weight_shapes(self) -> dict[str, tuple[int, ...]]: ...
    def integer_dtypes(self) -> dict[str, str]: ...
    def weight_count(self) -> int: ...


def random_weights(spec: LayerSpec, rng: Any) -> dict[str, Array]:
    """Draws a layer's weights uniformly within 1 / sqrt(fan_in) of zero, as PyTorch does."""
    try:
        generator = np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(f"rng must be a seed or a Generator, got {rng!r}") from error
    bound, count = spec.fan_in**-0.5, spec.weight_count()
    values = generator.uniform(-bound, bound, count)  # all at once, so that too many fail at once
    shapes = spec.weight_shapes()
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()], dtype=np.int64)
    parts = np.split(values, ends[:-1])
    return {name: part.reshape(shapes[name]) for name, part in zip(shapes, parts, strict=True)}


def from_tensor(value: Any) -> Any:
    """Detaches a tensor and moves it to the CPU, so that NumPy can convert it.

    Any other value is returned as it is.
    """
    if not (hasattr(value, "detach") and hasattr(value, "cpu")):
        return value
    value = value.detach().cpu()
    return value.float() if str(value.dtype) == "torch.bfloat16" else value


def weight_array(name: str, value: Any) -> Array:
    array = real_array(name, from_tensor(value))
    if array.dtype.kind in "iu" and array.dtype.itemsize <= 2:
        raise ValueError(f"{name} must be floating point, got {array.dtype}: quantised weights")
    return array


def check_names(wanted: Collection[str], given: Collection[str], prefix: str = "") -> None:
    missing = [f"{prefix}{name}" for name in wanted if name not in given]
    surplus = [f"{prefix}{name}" for name in given if name not in wanted]
    if missing or surplus:
        raise ValueError(
            f"the weights must match the layer: missing {missing[:12]}, surplus {surplus[:12]}"
        )


def checked_copies(spec: LayerSpec, mapping: Mapping[str, Any]) -> dict[str, Matrix]:
    """Checks the weights, and returns copies in the layer's dtype, quantised if the layer is."""
    if not isinstance(mapping, Mapping):
        raise TypeError(f"the weights must be a mapping of names, got {type(mapping).__name__}")
    shapes = spec.weight_shapes()
    if mapping.keys() != shapes.keys():
        check_names(shapes, mapping)
    dtype, is_quantised, integer_dtypes = spec.dtype, spec.weight_dtype, spec.integer_dtypes()
    copies: dict[str, Matrix] = {}
    for name, shape in shapes.items():
        array = mapping[name]
        if isinstance(array, Quantized):  # from a file or a pickle
            copies[name] = checked(name, array, integer_dtypes.get(name), shape)
            continue
        if type(array) is not np.ndarray or array.dtype is not dtype:
            array = weight_array(name, array)
        check_shape(name, array, shape)
        array = copy_of(array, dtype)
        if is_quantised:
            check_finite(name, array)
        copies[name] = array
        if name in integer_dtypes:
            rounder = quantize_first if name in _FIRST_MATRICES else quantize
            copies[name] = rounder(array, integer_dtypes[name])
    return copies
