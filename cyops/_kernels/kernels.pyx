"""The one kernel source. setup.py compiles it for each instruction set and element type.

The parts share a namespace so that they inline into each other. Each uses only those above it.
Kernels trust their arguments: shapes, lengths and indices are checked in Python.
"""

include "vector.pyx"
include "elementary.pyx"
include "team.pyx"
include "memory.pyx"
include "arrays.pyx"
include "peak.pyx"
include "row_conv_tiles.pyx"
include "row_conv.pyx"
include "half.pyx"
include "softmax_sums.pyx"
include "log_softmax.pyx"
include "ctc_lattice.pyx"
include "ctc.pyx"
include "ctc_decode.pyx"
include "gemm.pyx"
include "packing.pyx"
include "activations.pyx"
include "cell_weights.pyx"
include "cells.pyx"
include "schedule.pyx"
include "forward.pyx"
include "backward.pyx"
