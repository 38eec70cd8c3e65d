"""Tensors within tuples, lists and dicts."""

from collections.abc import Iterator
from copy import copy
from typing import Any

from torch import Tensor

Path = tuple[Any, ...]


def leaves(name: str, nest: Any, path: Path = ()) -> dict[Path, Tensor]:
    """The tensors of a nest, each under the path of keys that leads to it. None is empty."""
    if isinstance(nest, Tensor):
        return {path: nest}
    if not (nest is None or isinstance(nest, (tuple, list, dict))):
        raise TypeError(
            f"{name} must be a tensor, or tuples, lists and dicts of tensors, "
            f"got {type(nest).__name__}"
        )
    found: dict[Path, Tensor] = {}
    for key, item in nest.items() if isinstance(nest, dict) else enumerate(nest or ()):
        found.update(leaves(name, item, (*path, key)))
    return found


def rebuilt(nest: Any, tensors: Iterator[Any]) -> Any:
    """A nest of the same form that holds `tensors`, which come in the order of `leaves`."""
    if nest is None or isinstance(nest, Tensor):
        return None if nest is None else next(tensors)
    if isinstance(nest, dict):
        twin = copy(nest)  # which keeps a subclass
        for key, item in nest.items():
            twin[key] = rebuilt(item, tensors)
        return twin
    items = [rebuilt(item, tensors) for item in nest]
    return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)


def step_results(results: Any) -> tuple[Any, Any]:
    if not isinstance(results, (tuple, list)) or len(results) != 2:
        got = (
            f"{len(results)} items"
            if isinstance(results, (tuple, list))
            else type(results).__name__
        )
        raise TypeError(f"step must return a pair, (state, y), got {got}")
    return results[0], results[1]
