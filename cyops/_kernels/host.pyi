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

def view_tensor(dtypes: dict[Any, np.dtype], for_kernels: bool, tensor: Any) -> Array:
    """A dense tensor's numbers, to be read within this call, as its storage may be resized later.

    `dtypes` maps PyTorch's to NumPy's. `for_kernels` copies unless it is contiguous and aligned.
    """

def instruction_sets() -> list[str]: ...
def processor_count() -> int: ...
def openmp_limit() -> int: ...
def stop_workers() -> None: ...
def largest_team() -> int:
    """The most threads that have worked together since the last time of asking."""

def insist_on_threads(insist: bool) -> None:
    """For tests: a call then has its team even where it would be quicker alone."""
