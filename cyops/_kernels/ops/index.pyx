# The operators that need no recurrent driver.
#
# Offers: nothing. Python calls it.
# May use: base, gemm.

include "row_conv_tiles.pyx"
include "row_conv.pyx"
include "half.pyx"
include "softmax_sums.pyx"
include "log_softmax.pyx"
include "ctc_lattice.pyx"
include "ctc.pyx"
include "ctc_padded.pyx"
include "ctc_decode.pyx"
include "ctc_align.pyx"
include "crf_scores.pyx"
include "crf_group.pyx"
include "crf_forward.pyx"
include "crf_backward.pyx"
include "crf.pyx"
include "linear_scan.pyx"
include "selective_steps.pyx"
include "selective_backward.pyx"
include "selective_scan.pyx"
include "dense_windows.pyx"
include "dense.pyx"
include "dense_gradients.pyx"
