"""Loads the compiled kernels for the widest instruction set that the CPU has."""

import os
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, cast

import numpy as np


def _import_host() -> ModuleType:
    """Imports the first module that links OpenMP, with a short spin for idle workers.

    By default libgomp's workers spin for milliseconds after each call, which starves NumPy's BLAS
    threads. A spin shorter than a wake-up lets two threads take turns to fall asleep, call after
    call. libgomp reads its settings once, on loading, so the variable need not stay set.
    """
    if os.environ.keys() & {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"}:
        return import_module(".host", __name__)
    os.environ["GOMP_SPINCOUNT"] = "3000"
    try:
        return import_module(".host", __name__)
    finally:
        del os.environ["GOMP_SPINCOUNT"]


if TYPE_CHECKING:
    from . import host
    from .kernels import Kernels
else:
    host = _import_host()

AVAILABLE_ISAS = host.instruction_sets()
ISA = os.environ.get("CYOPS_ISA", "").strip().lower() or AVAILABLE_ISAS[-1]
if ISA not in AVAILABLE_ISAS:
    raise ImportError(
        f"CYOPS_ISA must be one that this CPU has ({', '.join(AVAILABLE_ISAS)}), got {ISA!r}"
    )

# These change only the integer products of another set, whose code they have for all else.
INTEGER_VARIANTS = {"avxvnni": "avx2", "avx512vnni": "avx512", "dotprod": "baseline"}
_HALF_VECTOR = 32  # bytes, of AVX-512
_HALVED_ISA = {"avx512": "avx2", "avx512vnni": "avxvnni" if "avxvnni" in AVAILABLE_ISAS else "avx2"}


@cache
def _load(isa: str, itemsize: int) -> "Kernels":
    isa = INTEGER_VARIANTS.get(isa, isa) if itemsize == 8 else isa
    return cast("Kernels", import_module(f".{isa}_float{8 * itemsize}", __name__))


FLOAT32, FLOAT64 = _load(ISA, 4), _load(ISA, 8)
KERNELS: dict[np.dtype, "Kernels"] = {np.dtype(np.float32): FLOAT32, np.dtype(np.float64): FLOAT64}


def kernels_for(dtype: np.dtype, width: int) -> "Kernels":
    """Chooses the kernels for work along rows of `width` reals.

    Rows that fill at most half of an AVX-512 vector are quicker in AVX2's. The width must not
    depend on the batch, or a sequence's bits would too.
    """
    if width * dtype.itemsize <= _HALF_VECTOR:
        return _load(_HALVED_ISA.get(ISA, ISA), dtype.itemsize)
    return KERNELS[dtype]
