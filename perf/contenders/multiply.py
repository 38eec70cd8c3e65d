"""The linear scan's yardstick: `np.multiply` over as many bytes, into memory that is ready."""

from collections.abc import Iterator

import numpy as np

from perf.cases import LinearScan, noise
from perf.contenders import Entry

VERSION = ""


def entries(case: LinearScan, threads: int) -> Iterator[Entry]:
    arrays = 5 if case.gradient else 3  # that the scan reads or writes
    a, b, out = noise(0, 3, case.batch * case.steps * case.channels * arrays // 3)
    yield Entry("np.multiply", lambda: np.multiply(a, b, out=out), lambda _: {})
