# The linear recurrences: the plain scan and Mamba's selective scan.
#
# Offers: nothing. Python calls it.
# May use: base, host.

include "linear.pyx"
include "selective_steps.pyx"
include "selective_backward.pyx"
include "selective.pyx"
