# The log-softmax, in reals and in 16-bit floats.
#
# Offers: softmax_group, softmax_peak, softmax_total, SOFTMAX_COST, SOFTMAX_EXP, SOFTMAX_KEPT,
#     SOFTMAX_TASK.
# May use: base, host.

include "half.pyx"
include "sums.pyx"
include "log_softmax.pyx"
