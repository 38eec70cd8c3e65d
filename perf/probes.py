"""The measurements of `perf.scaling`. Each is meant to run in a fresh process, on Linux."""

import ctypes
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import cyops
from perf.cases import Case, Recurrent, noise
from perf.contenders import CONTENDERS
from perf.worker import time_slice

Call = Callable[[], Any]
WIDTH = 128


def resident_megabytes(field: str) -> float:
    status = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
    return int(status[field]) * 1024 / 1e6


def peak_megabytes(call: Call) -> float:
    """Return the peak of resident memory during a call, above the level before it."""
    ctypes.CDLL(None).malloc_trim(0)  # or memory freed by the set-up would serve unseen
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    before = resident_megabytes("VmRSS")
    call()
    return resident_megabytes("VmHWM") - before


def time_ratio(call: Call, *usual: Call, seconds: float = 0.05) -> float:
    """Return the time of `call` over the summed times of `usual`: the median of 7 rounds."""
    return median(
        time_slice(call, seconds) / sum(time_slice(other, seconds) for other in usual)
        for _ in range(7)
    )


def prepared(contender: str, variant: str, case: Case) -> Call:
    entries = CONTENDERS[contender].load().entries(case, cyops.get_num_threads())
    return next(entry.call for entry in entries if entry.name == variant)


def case_memory(contender: str, variant: str, case: Case) -> float:
    return peak_megabytes(prepared(contender, variant, case))


def case_time_ratio(contender: str, case: Case, usual: Case) -> float:
    return time_ratio(*(prepared(contender, contender, each) for each in (case, usual)))


def million_rows_memory() -> float:
    layer, x = cyops.LSTM(64, 64, 2, rng=0), noise(0, 1_000_000, 64)
    return peak_megabytes(lambda: layer(x)) - x.nbytes / 1e6  # the output is as large as x


def training_step(
    *, weight_scale: float = 1, x_scale: float = 1, state_scale: float = 1, grad_scale: float = 1
) -> Call:
    """Return a step that lets small values decay: no bias, and a gradient on the last row only."""
    layer = cyops.LSTM(WIDTH, WIDTH, bias=False, rng=0)
    layer.load_state_dict({name: w * weight_scale for name, w in layer.state_dict().items()})
    x, grad_y = noise(0, 40, 16, WIDTH, bound=x_scale), noise(1, 40, 16, WIDTH, bound=grad_scale)
    grad_y[:-1] = 0
    state = tuple(noise(2, 2, 1, 16, WIDTH, bound=state_scale))
    return lambda: layer.vjp(x, None, state)[2](grad_y)


def subnormal_time_ratio(scales: dict[str, float]) -> float:
    return time_ratio(training_step(**scales), training_step())


def alternation_time_ratio() -> float:
    kernel = prepared("cyops", "cyops", Recurrent("", "LSTM", WIDTH, WIDTH, 1, 1, (30,) * 16))
    product = partial(np.matmul, noise(0, 480, 512), noise(1, 512, 256))

    def rounds(*calls: Call) -> None:  # many at once, so that a median cannot hide the stalls
        for call in calls * 30:
            call()

    apart = partial(rounds, kernel), partial(rounds, product)
    return time_ratio(partial(rounds, kernel, product), *apart, seconds=0.25)


def stepping_cpu_percent(streams: int) -> float:
    layer, x = cyops.LSTM(WIDTH, WIDTH, rng=0), noise(0, streams, WIDTH)
    state = layer.zero_state(streams)
    time.sleep(0.5)  # NumPy's BLAS threads spin for a while after they start
    cpu, wall = time.process_time(), time.perf_counter()
    for _ in range(50):
        layer.step(x, state)
        time.sleep(0.032)
    return 100 * (time.process_time() - cpu) / (time.perf_counter() - wall)
