"""The machine's limit: fused multiply-adds on registers, raced like any other contender."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from cyops._kernels import FLOAT32
from perf.cases import Case
from perf.contenders import PEAK_FLOPS_PER_THREAD, Entry

VERSION = ""


def entries(case: Case, threads: int) -> Iterator[Entry]:
    repeats = [round(1000 * PEAK_FLOPS_PER_THREAD / FLOAT32.fma_loop(1000))] * threads
    pool = ThreadPoolExecutor(threads)
    yield Entry("FMA peak", lambda: sum(pool.map(FLOAT32.fma_loop, repeats)), lambda flops: {})
