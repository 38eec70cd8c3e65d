"""Every path through a few rows of CTC outputs."""

import itertools

import numpy as np


def normalised(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def spans_of(path, blank):
    """The label, start and stop of each run that is not of blanks."""
    spans, start = [], 0
    for label, run in itertools.groupby(path):
        stop = start + len(list(run))
        spans += [(int(label), start, stop)] * int(label != blank)
        start = stop
    return spans


def every_path(log_probs, blank):
    """Yields each path's log-probability and spans."""
    rows = log_probs.tolist()
    for path in itertools.product(range(log_probs.shape[1]), repeat=len(rows)):
        yield sum(row[label] for row, label in zip(rows, path, strict=True)), spans_of(path, blank)
