"""hmmlearn's compiled Viterbi, called directly on scores that are ready for it."""

from collections.abc import Iterator

import hmmlearn
import numpy as np
from hmmlearn._hmmc import viterbi

from perf.cases import CRF
from perf.contenders import Entry

VERSION = f"hmmlearn {hmmlearn.__version__}"


def entries(case: CRF, threads: int) -> Iterator[Entry]:
    scores = {name: array.astype(np.float64) for name, array in case.scores().items()}
    emissions = case.emissions().astype(np.float64)
    emissions[:, -1] += scores["end_transitions"]
    start, transitions = np.exp(scores["start_transitions"]), np.exp(scores["transitions"])
    yield Entry(
        "hmmlearn",
        lambda: [viterbi(start, transitions, sequence)[1] for sequence in emissions],
        lambda paths: {"y": case.path_scores(np.array(paths))},
    )
