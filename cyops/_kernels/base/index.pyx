# Vectors, rows, sequences, activations, threads and memory. Nothing here knows an operator.
#
# Offers: everything.
# May use: host.

cimport cython  # no-cython-lint
from libc.math cimport INFINITY, M_E, M_LN2, M_LOG2E, NAN, sqrt  # no-cython-lint
from libc.stdint cimport *
from libc.string cimport memcpy, memset  # no-cython-lint: the other files use these

from cyops._kernels.base.arrays cimport *
from cyops._kernels.base.barrier cimport *
from cyops._kernels.base.elementary cimport *
from cyops._kernels.base.integers cimport *
from cyops._kernels.base.ranges cimport *
from cyops._kernels.base.rows cimport *
from cyops._kernels.base.system cimport *
from cyops._kernels.base.vector cimport *
from cyops._kernels.base.view cimport *
from cyops._kernels.host cimport *

include "activations.pyx"
include "peak.pyx"
include "schedule.pyx"

VECTOR_BITS = LANES * REAL_BITS
