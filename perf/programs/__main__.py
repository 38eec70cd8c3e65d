"""Time whole programs on their real libraries, and print each variant's gain over stock.

A program's module has `entries((work, variant), threads)`, which yields one `Entry`. Each variant
has its own process. They are checked against the first, and then take turns.
"""

import argparse
import sys
from contextlib import ExitStack, closing
from importlib.util import find_spec
from typing import NamedTuple

from perf.race import Lane, check
from perf.report import duration, markdown
from perf.worker import ContenderError, Worker

SLICE_SECONDS = 0.3


class Program(NamedTuple):
    module: str
    package: str  # without which it is left out
    work: str
    variants: tuple[str, ...]  # the stock program first


_FLAIR = ("stock", "PyTorch's int8", "convert", "quantize float32", "quantize int8")
_TAGGER = ("stock", "convert", "convert and CRF")
PROGRAMS = [
    Program("deepar", "pytorch_forecasting", "predict", ("stock", "convert", "quantize int8")),
    Program("deepar", "pytorch_forecasting", "fit", ("stock", "convert")),
    Program("flair_tagger", "flair", "32 in a batch", _FLAIR),
    Program("flair_tagger", "flair", "one at a time", _FLAIR),
    Program("ppo", "sb3_contrib", "learn", ("stock", "one masked call", "convert", "example")),
    *(
        Program("crf_tagger", "torchcrf", f"{task}, {tags} tags", _TAGGER)
        for tags in (17, 73)
        for task in ("train", "decode")
    ),
]


def race(program: Program, threads: int, rounds: int) -> list[Lane]:
    with ExitStack() as stack:
        runners, want = [], None
        for variant in program.variants:
            worker = stack.enter_context(closing(Worker(variant, threads)))
            version = worker.ask("load", f"perf.programs.{program.module}")
            worker.ask("prepare", (program.work, variant), threads)
            got, rows, tolerance = worker.ask("compute", variant)
            want = want or got
            check(got, want, rows, tolerance or 1e-3)
            runners.append((worker, Lane(variant, version, threads)))
        for number in range(rounds):
            for worker, lane in runners:
                lane.samples.append(worker.ask("time", lane.name, SLICE_SECONDS))
                lane.rounds.append(number)
        return [lane for _, lane in runners]


def main() -> None:
    parser = argparse.ArgumentParser("python -m perf.programs", description=__doc__)
    names = list(dict.fromkeys(program.module for program in PROGRAMS))
    parser.add_argument("-p", "--programs", nargs="+", choices=names, default=names)
    parser.add_argument("-t", "--threads", nargs="+", type=int, default=[1, 2], metavar="N")
    parser.add_argument("-r", "--rounds", type=int, default=7, help="turns of each (default: 7)")
    options = parser.parse_args()
    if min(options.rounds, *options.threads) < 1:
        parser.error("threads and rounds must be at least 1")
    lines = []
    for program in [program for program in PROGRAMS if program.module in options.programs]:
        if not find_spec(program.package):
            print(f"{program.package} is missing: pip install --group programs", file=sys.stderr)
            continue
        for threads in options.threads:
            print(f"{program.module}: {program.work}, threads: {threads}", file=sys.stderr)
            stock, *others = race(program, threads, options.rounds)
            row = {"library": stock.role, "work": program.work, "threads": str(threads)}
            row["stock"] = duration(stock.seconds)
            for lane in others:
                gain = f"{stock.relative_to(lane):.2f}"
                lines.append(row | {"variant": lane.name, "times as fast": gain})
    print(markdown(lines) if lines else "nothing was timed")


if __name__ == "__main__":
    try:
        main()
    except ContenderError as error:
        sys.exit(f"a program failed\n{error}")
    except KeyboardInterrupt:
        sys.exit(130)
