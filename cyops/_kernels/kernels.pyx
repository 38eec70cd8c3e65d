"""The one kernel source. setup.py compiles it for each instruction set and element type.

The folders share a namespace so that they inline into each other. Each one's index says what it
offers and what it may use. Kernels trust their arguments: shapes, lengths and indices are checked
in Python. kernels.pyi describes what Python may call.
"""

include "base/index.pyx"
include "gemm/index.pyx"
include "recurrent/index.pyx"
include "ops/row_conv/index.pyx"
include "ops/softmax/index.pyx"
include "ops/ctc/index.pyx"
include "ops/crf/index.pyx"
include "ops/scan/index.pyx"
include "ops/dense/index.pyx"
include "ops/cell/index.pyx"
