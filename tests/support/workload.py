"""A call of every kernel that NumPy arrays reach. Most are large enough for several threads."""

import numpy as np

import cyops
from support import calls, cells
from support.models import both_passes, model, random_input

LENGTHS = [90, 60, 0, 120] * 4
LAYER = model("lstm-projected", 100, 150)
X, STATE = random_input(np.random.default_rng(0), LAYER, LENGTHS)
QUANTISED = [LAYER.quantize(dtype) for dtype in ("int8", "int16")]
CONV = cyops.Conv1d(100, 64, 3, activation="tanh", rng=0)
LABELS = np.arange(1, 33), [2] * 16
# Made here, as NumPy's own arithmetic follows the caller's rounding mode.
CALLS = [
    calls.make_call(name, LENGTHS, 16, 64) for name in ("rnn", "linear_scan", "selective_scan")
]
CELL = cells.random_job(1, LENGTHS, np.float32, widths=(1, 48, 70))


def run_all(_=None):
    scores, emissions, transitions = np.tile(X, 8), X[:, :40], X[:40, :40]
    tags = np.arange(len(X)) % 40
    y, _, backward = CONV.vjp(X, LENGTHS)
    rounded, _, rounded_backward = LAYER.vjp(X, LENGTHS, precision="int16")
    return (
        both_passes(LAYER, X, LENGTHS, STATE),
        (rounded, rounded_backward(rounded)),
        [layer(X, LENGTHS) for layer in QUANTISED],
        [calls.both_passes(call, LENGTHS) for call in CALLS],
        (y, backward(y)),
        cells.both_passes(CELL),
        cyops.row_conv(scores, LENGTHS, scores[:9]),
        cyops.row_conv_grad(scores, scores, LENGTHS, scores[:9]),
        cyops.log_softmax(scores),
        cyops.from_bfloat16(cyops.to_bfloat16(scores)),
        cyops.ctc_loss_and_grad(scores, LENGTHS, *LABELS),
        cyops.ctc_align(scores.astype(np.float64), LENGTHS, *LABELS),
        cyops.ctc_greedy_decode(scores, LENGTHS)[0],
        cyops.crf_loss(emissions, LENGTHS, tags, transitions),
        cyops.crf_loss_and_grad(emissions, LENGTHS, tags, transitions),
        cyops.crf_marginals(emissions, LENGTHS, transitions),
        cyops.crf_decode(emissions, LENGTHS, transitions),
    )
