# The CTC loss, its greedy decoding and its alignment.
#
# Offers: nothing. Python calls it.
# May use: base, host, softmax.

include "lattice.pyx"
include "loss.pyx"
include "padded.pyx"
include "decode.pyx"
include "align.pyx"
