"""What this installation runs with."""

import numpy as np

from . import __version__
from ._kernels import AVAILABLE_ISAS, FLOAT32, ISA, host
from ._threads import get_num_threads


def show_config() -> None:
    """Prints the versions, the instruction set in use and the thread count.

    Use it to check an installation, and quote it when you report a fault or a timing.

    Examples
    --------
    >>> cyops.show_config()
    cyops: ...
    NumPy: ...
    compiler: ...
    instruction set: ... (available: baseline...)
    vectors: ... bits
    OpenMP: ...
    threads: ...
    """
    print(f"cyops: {__version__}")
    print(f"NumPy: {np.__version__}")
    print(f"compiler: {host.COMPILER}")
    print(f"instruction set: {ISA} (available: {', '.join(AVAILABLE_ISAS)})")
    print(f"vectors: {FLOAT32.VECTOR_BITS} bits")
    print(f"OpenMP: {'yes' if host.OPENMP else 'no, built without it: one thread only'}")
    print(f"threads: {get_num_threads()}")
