# The product of Linear and Conv1d, and its gradients.
#
# Offers: PackedDense.
# May use: base, host, gemm.

include "windows.pyx"
include "forward.pyx"
include "gradients.pyx"
include "input_gradient.pyx"
