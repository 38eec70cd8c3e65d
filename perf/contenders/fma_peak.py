"""The machine's limit: fused multiply-adds on registers, raced like any other contender."""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from cyops._kernels import FLOAT32
from perf.cases import Case
from perf.contenders import PEAK_FLOPS_PER_THREAD, Entry

VERSION = ""


def pin(index: int) -> None:
    """Give the calling thread its own core: Linux may leave a woken thread beside its waker."""
    if sys.platform == "linux":
        cores = sorted(os.sched_getaffinity(os.getppid()))
        os.sched_setaffinity(0, [cores[index % len(cores)]])


def entries(case: Case, threads: int) -> Iterator[Entry]:
    repeats = round(1000 * PEAK_FLOPS_PER_THREAD / FLOAT32.fma_loop(1000))
    helpers = [ThreadPoolExecutor(1, initializer=pin, initargs=(i,)) for i in range(1, threads)]
    if helpers:
        pin(0)

    def run() -> int:
        others = [helper.submit(FLOAT32.fma_loop, repeats) for helper in helpers]
        return FLOAT32.fma_loop(repeats) + sum(other.result() for other in others)

    yield Entry("FMA peak", run, lambda flops: {})
