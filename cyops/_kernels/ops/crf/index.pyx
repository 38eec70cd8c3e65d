# The linear-chain conditional random field.
#
# Offers: nothing. Python calls it.
# May use: base, host, gemm.

include "scores.pyx"
include "group.pyx"
include "forward.pyx"
include "backward.pyx"
include "entries.pyx"
