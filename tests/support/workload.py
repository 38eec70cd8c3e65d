"""One call of every kernel, each large enough to use several threads."""

import numpy as np

import cyops
from support.models import both_passes, model, random_input

LENGTHS = [90, 60, 0, 120] * 4
LAYER = model("lstm-projected", 100, 150)
X, STATE = random_input(np.random.default_rng(0), LAYER, LENGTHS)


def run_all(_=None):
    scores = np.tile(X, 8)
    return (
        both_passes(LAYER, X, LENGTHS, STATE),
        cyops.row_conv(scores, LENGTHS, scores[:9]),
        cyops.row_conv_grad(scores, scores, LENGTHS, scores[:9]),
        cyops.log_softmax(scores),
        cyops.ctc_loss_and_grad(scores, LENGTHS, np.arange(1, 33), [2] * 16),
    )
