"""Measure memory, growth with length, and the inputs and neighbours that slow kernels down."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from perf import probes
from perf.cases import TRAINING, Recurrent, between
from perf.contenders import CONTENDERS
from perf.neighbours import NEIGHBOUR_CASES, beside_busy_processes, on_one_core
from perf.report import markdown
from perf.worker import ROOT, environment

Lines = Iterator[dict[str, str]]
TRAINERS = {
    variant: contender
    for variant, contender in [
        ("cyops", "cyops"),
        ("cyops.torch", "cyops.torch"),
        ("PyTorch padded", "torch"),
        ("PyTorch packed", "torch"),
    ]
    if CONTENDERS[contender].installed()
}
BASE = Recurrent("", "LSTM", 128, 128, 1, 1, between(16, 20, 100), gradient=True)
TIME_IMPORT = "import numpy, timeit; print(timeit.timeit('import cyops', number=1))"


def fresh(probe: Callable[..., float], *arguments: Any) -> float:
    print(".", end="", file=sys.stderr, flush=True)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(probe, *arguments).result()


def line(measurement: str, value: float, unit: str, limit: float | None = None) -> dict[str, str]:
    verdict = f"{limit} {unit}: {'met' if value <= limit else 'MISSED'}" if limit else ""
    return {"measurement": measurement, "result": f"{value:.2f} {unit}", "limit": verdict}


def memory() -> Lines:
    """Peak memory of a training step, in MB above the resident level before it"""
    for case in TRAINING:
        if not case.neighbour:
            yield {"case": case.name} | {
                variant: f"{fresh(probes.case_memory, contender, variant, case):.1f}"
                for variant, contender in TRAINERS.items()
            }


def length() -> Lines:
    """Growth with length"""
    longer = replace(BASE, lengths=tuple(10 * length for length in BASE.lengths))
    for name in (name for name in TRAINERS if name.startswith("cyops")):
        title = f"{name}, training on 16 sequences of 200 to 1000 rows against 20 to 100"
        yield line(f"{title}: time", fresh(probes.case_time_ratio, name, longer, BASE), "times", 12)
        large, small = (fresh(probes.case_memory, name, name, case) for case in (longer, BASE))
        yield line(f"{title}: memory", large / small, "times", 12)
    title = "2-layer LSTM 64 to 64 on a million rows: memory beyond input and output"
    yield line(title, fresh(probes.million_rows_memory), "MB", 50)


def subnormals() -> Lines:
    """Time of a training step on tiny values, against usual ones"""
    for title, scales in {
        "weights of 1e-40": {"weight_scale": 1e-40},
        "state decaying from 1e-35": {"x_scale": 0, "state_scale": 1e-35},
        "gradient decaying from 1e-35": {"grad_scale": 1e-35},
    }.items():
        yield line(title, fresh(probes.subnormal_time_ratio, scales), "times")


def skew() -> Lines:
    """Time of lengths [1000] + [10] * 31, against 32 even lengths with the same total"""
    for title, gradient in [("inference", False), ("training", True)]:
        cases = (
            replace(BASE, lengths=lengths, gradient=gradient)
            for lengths in [(1000,) + (10,) * 31, (41,) * 30 + (40,) * 2]
        )
        yield line(title, fresh(probes.case_time_ratio, "cyops", *cases), "times")


def host() -> Lines:
    """Cost to the rest of the program"""
    title = "an LSTM alternating with a NumPy matrix product, against the sum of the two"
    yield line(title, fresh(probes.alternation_time_ratio), "times")
    for streams in (1, 64):
        title = f"CPU time while stepping a batch of {streams} every 32 ms"
        yield line(title, fresh(probes.stepping_cpu_percent, streams), "% of a core")
    with TemporaryDirectory() as cache:  # with bytecode, as after an installation
        command = [sys.executable, "-E", "-X", f"pycache_prefix={cache}", "-c", TIME_IMPORT]
        seconds = median(float(subprocess.check_output(command, cwd=ROOT)) for _ in range(9))
    yield line("`import cyops` after NumPy", 1e3 * seconds, "ms", 30)


def neighbours() -> Lines:
    """Time against one thread's, where the threads lack cores; it should be at most 1.5"""
    threads = int(os.environ["OMP_NUM_THREADS"])
    for case in NEIGHBOUR_CASES:
        yield {
            "case": f"{case.group} {case.name}",
            "a busy process on each core": f"{fresh(beside_busy_processes, case, threads):.2f}",
            "confined to one core": f"{fresh(on_one_core, case, threads):.2f}",
        }


def main() -> None:
    groups = {
        group.__name__: group for group in (memory, length, subnormals, skew, host, neighbours)
    }
    parser = argparse.ArgumentParser("python -m perf.scaling", description=__doc__)
    parser.add_argument("-g", "--groups", nargs="+", choices=groups, default=groups)
    parser.add_argument("-t", "--threads", type=int, default=2, metavar="N", help="default: 2")
    options = parser.parse_args()
    if options.threads < 1:
        parser.error(f"the thread count must be at least 1, got {options.threads}")
    variables = environment(options.threads)
    os.environ.clear()
    os.environ.update(variables)
    for name in options.groups:
        print(name, end=" ", file=sys.stderr, flush=True)
        table = markdown(list(groups[name]()))
        print(file=sys.stderr)
        print(f"### {groups[name].__doc__} (threads: {options.threads})\n\n{table}\n", flush=True)


if __name__ == "__main__":
    main()
