# An interpreter for the step of any cell, or for its derivative.
#
# Offers: nothing. Python calls it.
# May use: base, host, gemm, dense.

include "functions.pyx"
include "instructions.pyx"
include "driver.pyx"
