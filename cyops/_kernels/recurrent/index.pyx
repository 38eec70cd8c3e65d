# The one recurrence: the cells, and a forward and a backward driver that run any of them.
#
# Offers: nothing. Python calls it.
# May use: base, host, gemm.

include "cell.pyx"
include "elman.pyx"
include "gru.pyx"
include "lstm.pyx"
include "kinds.pyx"
include "packed_cell.pyx"
include "partition.pyx"
include "tape.pyx"
include "forward_space.pyx"
include "chunk_projection.pyx"
include "forward.pyx"
include "pipeline.pyx"
include "layers.pyx"
include "backward_space.pyx"
include "chunk_gradients.pyx"
include "weight_gradients.pyx"
include "backward.pyx"
include "add.pyx"
