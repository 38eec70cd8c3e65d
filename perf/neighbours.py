"""What a second thread costs where it cannot have a core of its own. For `perf.scaling`."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter, sleep
from typing import Any

import cyops
from perf.cases import CASES, Case
from perf.probes import prepared

# Between them, every kernel; and for the layers, each way to divide the work.
ROWS = {
    "inference": ("utterance256", "lstm100b3", "speaker", "tagger"),
    "int8": ("utterance256", "speaker"),
    "int16": ("utterance256", "speaker"),
    "training": ("gru333b3", "speaker"),
    "operators": ("fusion_lstm", "fusion_gru_grad", "rnn"),
    "row_conv": ("2020x512x3", "1001x333x37"),
    "row_conv_grad": ("129x512x19",),
    "log_softmax": ("8000x29",),
    "ctc": ("200x32x29x40",),
}
NEIGHBOUR_CASES = [case for case in CASES if case.name in ROWS.get(case.group, ())]
SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"


@contextmanager
def busy_cores() -> Iterator[None]:
    spinners = {
        core: subprocess.Popen([sys.executable, "-S", "-c", SPIN])
        for core in os.sched_getaffinity(0)
    }
    try:
        for core, spinner in spinners.items():
            os.sched_setaffinity(spinner.pid, [core])
        sleep(0.05)
        yield
    finally:
        for spinner in spinners.values():
            spinner.kill()
            spinner.wait()


def mean_time_ratio(call: Callable[[], Any], threads: int) -> float:
    """Return the mean time on `threads` over that on one. A median would hide the stalls."""
    totals = {threads: 0.0, 1: 0.0}
    for _ in range(4):
        for count in totals:
            cyops.set_num_threads(count)
            start, calls = perf_counter(), 0
            while (spent := perf_counter() - start) < 0.2:
                call()
                calls += 1
            totals[count] += spent / calls
    return totals[threads] / totals[1]


def beside_busy_processes(case: Case, threads: int) -> float:
    call = prepared("cyops", "cyops", case)
    call()
    with busy_cores():
        return mean_time_ratio(call, threads)


def on_one_core(case: Case, threads: int) -> float:
    """OpenMP has counted the cores by now, as when a running process is confined."""
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), [max(os.sched_getaffinity(0))])
    call = prepared("cyops", "cyops", case)
    call()
    return mean_time_ratio(call, threads)
