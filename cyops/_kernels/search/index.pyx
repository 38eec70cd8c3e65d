# ARPA language models, and the prefix beam search of CTC outputs.
#
# Offers: nothing. Python calls it.
# May use: base, host.

cimport cython  # no-cython-lint
from libc.math cimport INFINITY, M_LN10, exp, log  # no-cython-lint
from libc.stdint cimport *
from libc.stdlib cimport calloc, free, malloc, qsort, realloc  # no-cython-lint
from libc.string cimport memcpy, memset  # no-cython-lint: the other files use these

from cyops._kernels.base.view cimport *
from cyops._kernels.host cimport *

import numpy as np  # no-cython-lint

include "hashing.pyx"
include "ngrams.pyx"
include "arpa.pyx"
include "scorer.pyx"
include "trail.pyx"
include "beam.pyx"
include "pruning.pyx"
include "outcomes.pyx"
include "searches.pyx"
