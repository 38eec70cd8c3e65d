from collections.abc import Sequence
from typing import Any

import numpy as np

from .._checks import Array

OPENMP: bool
COMPILER: str

class Buffer:
    """Uninitialised memory from the pool."""

    def __init__(self, size: int) -> None: ...

def empty(shape: tuple[int, ...], dtype: np.dtype) -> Array: ...
def any_overlap(first: Array, second: Array, third: Array | None) -> bool: ...
def plain_lengths(given: object) -> tuple[Array, Array, int, int] | None:
    """New arrays of the lengths and their offsets, their sum, and the longest.

    None unless `given` is a flat list, tuple or array of usual integers, and they are valid.
    """

# These read dense tensors on the CPU, whose dtypes `dtypes` maps to NumPy's. What is not a copy
# must be used within the call, as its storage may be resized later.
def view_tensor(dtypes: dict[Any, np.dtype], tensor: Any) -> Array: ...
def copy_tensor(dtypes: dict[Any, np.dtype], tensor: Any) -> Array: ...
def borrow_tensor(dtypes: dict[Any, np.dtype], tensor: Any) -> Any:
    """What the kernels take for a clean array. To Python it shows only `shape` and `dtype`."""

def borrow_cells(
    dtypes: dict[Any, np.dtype], tensors: Sequence[Any], shapes: dict[str, Any], dtype: np.dtype
) -> list[Any]:
    """The cells of `shapes`, by suffix, with the next tensor, checked, in place of each shape."""

def check_tensor(name: str, numbers: Any, shape: tuple[int, ...], dtype: np.dtype) -> None: ...
def instruction_sets() -> list[str]: ...
def processor_count() -> int: ...
def openmp_limit() -> int: ...
def stop_workers() -> None: ...
def largest_team() -> int:
    """The most threads that have worked together since the last time of asking."""

def insist_on_threads(insist: bool) -> None:
    """For tests: a call then has its team even where it would be quicker alone."""
