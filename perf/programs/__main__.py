"""Time whole programs on their real libraries, and print each variant's gain over stock.

A program's module has `entries((work, variant), threads)`, which yields one `Entry`. Each variant
has its own process. They are checked against the first, and then take turns.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from perf.cases import SCAN_SIZES, label
from perf.race import Lane, check
from perf.report import duration, markdown
from perf.worker import ContenderError, Worker

SLICE_SECONDS = 0.3


class Program(NamedTuple):
    module: str
    package: str  # without which it is left out
    works: list[str]
    variants: list[str]  # the stock program first


def each(form: str, *choices: list[Any]) -> list[str]:
    return [form.format(*chosen) for chosen in product(*choices)]


def in_both_passes(*works: str) -> list[str]:
    pairs = product(map(str.split, works), ["inference", "training"])
    return [f"{name} {task}, {sizes}" for (name, sizes), task in pairs]


ONE_LINE = ["stock", "enable", "convert"]
PROGRAMS = {
    "neuralforecast": Program(
        "neural_forecast",
        "neuralforecast",
        each("{}, {} units", ["fit", "predict"], [128, 200]),
        [*ONE_LINE, "enable int16"],
    ),
    "darts": Program(
        "darts_models",
        "darts",
        each("BlockRNNModel {}, {} units", ["fit", "predict"], [128, 50])
        + each("RNNModel {}, {} units", ["fit", "predict"], [64, 25]),
        [*ONE_LINE, "enable int16"],
    ),
    "transformers": Program(
        "language_model",
        "transformers",
        each("{} {}, {} wide", ["Mamba", "Mamba2"], ["prompt", "generate"], [768, 384]),
        [*ONE_LINE, "quantize int16 linear", "quantize int8 linear"],
    ),
    "frames": Program(
        "frames",
        "torch",
        each(
            "{} {}, {} units, {} in a batch",
            ["LSTM", "GRU", "RNN"],
            ["inference", "training"],
            [8, 100, 600],
            [1, 24],
        ),
        ONE_LINE,
    ),
    "cells": Program(
        "cells",
        "jax",
        in_both_passes(
            "LSTM 32x100x64",
            "LSTM-norm 32x100x128",
            "LiGRU 8x200x256",
            "CfC 64x100x32",
            "rainfall 100x365x4",
            "LSTM 1x500x32",
            "LSTM 21x70x100",
            "LSTM-norm 5x150x200",
            "LiGRU 50x40x400",
            "CfC 13x300x20",
            "rainfall 30x700x1",
            "leaky 4x16x8",
            "leaky 256x16x1000",
        ),
        ["stock", "scan", "JAX", "JAX unrolled"],
    ),
    "loops": Program(
        "own_loops",
        "speechbrain",
        in_both_passes(
            "speechbrain 8x200x256",
            "pypots 32x48x64",
            "ncps 64x100x32",
            "neuralhydrology 32x365x64",
            "speechbrain 12x150x500",
            "pypots 20x100x128",
            "ncps 16x60x50",
            "neuralhydrology 100x100x128",
        ),
        ["stock", "scan"],
    ),
    "deepar": Program(
        "deepar",
        "pytorch_forecasting",
        each("{}, {} units", ["predict", "fit"], [128, 100]),
        ONE_LINE,
    ),
    "deepar-int8": Program(
        "deepar",
        "pytorch_forecasting",
        each("predict, {} units", [128, 100]),
        ["stock", "quantize int16", "quantize int8"],
    ),
    "flair": Program(
        "flair_tagger",
        "flair",
        each("{} in a batch, {} units", [32, 1], [1024, 600]),
        [*ONE_LINE, "PyTorch's int8", "quantize int16 linear", "quantize int8 linear"],
    ),
    "ppo": Program(
        "ppo",
        "sb3_contrib",
        each("learn, {} units", [256, 100]),
        [*ONE_LINE, "one masked call", "example"],
    ),
    "tagger": Program(
        "crf_tagger",
        "torchcrf",
        each("{}, {}", ["train", "decode"], ["17 tags, 128 units", "73 tags, 200 units"]),
        ONE_LINE,
    ),
    "mamba": Program(
        "mamba_block",
        "mambapy",
        [*map(label, SCAN_SIZES)],
        ["mambapy", "transformers", "transformers with pscan", "cyops"],
    ),
}
for _backend in ("jax", "tensorflow", "torch"):
    _works = each(
        "{} {} {}, {} units", [_backend], ["BiLSTM", "GRU", "series"], ["fit", "predict"], [64, 100]
    )
    PROGRAMS[f"keras-{_backend}"] = Program("keras_models", _backend, _works, ONE_LINE)


def race(workers: list[Worker], work: str, rounds: int) -> list[Lane]:
    want, lanes = None, [Lane(worker.contender, "", worker.threads) for worker in workers]
    for worker in workers:
        worker.ask("prepare", (work, worker.contender), worker.threads)
        got, rows, tolerance = worker.ask("compute", worker.contender)
        want = want or got
        check(got, want, rows, tolerance or 1e-3)
    for number, (worker, lane) in product(range(rounds), zip(workers, lanes, strict=True)):
        lane.samples.append(worker.ask("time", lane.name, SLICE_SECONDS))
        lane.rounds.append(number)
    return lanes


def measure(program: Program, threads: int, rounds: int) -> Iterator[dict[str, str]]:
    """The lines of the table."""
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker(name, threads))) for name in program.variants]
        (version,) = {worker.ask("load", f"perf.programs.{program.module}") for worker in workers}
        for work in program.works:
            print(f"{version}: {work}, threads: {threads}", file=sys.stderr)
            stock, *others = race(workers, work, rounds)
            line = {"library": version, "work": work, "threads": str(threads)}
            gains = {lane.name: f"{stock.relative_to(lane):.2f}" for lane in others}
            yield line | {"stock": duration(stock.seconds)} | gains


def main() -> None:
    parser = argparse.ArgumentParser("python -m perf.programs", description=__doc__)
    parser.add_argument("-p", "--programs", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    parser.add_argument("-t", "--threads", nargs="+", type=int, default=[1, 2], metavar="N")
    parser.add_argument("-r", "--rounds", type=int, default=7, help="turns of each (default: 7)")
    parser.add_argument("-w", "--works", default="", help="a regular expression that picks rows")
    parser.add_argument("--json", type=Path, metavar="FILE", help="add the tables to this file")
    options = parser.parse_args()
    if min(options.rounds, *options.threads) < 1:
        parser.error("threads and rounds must be at least 1")
    saved = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    for name in options.programs:
        program, lines = PROGRAMS[name], []
        if not find_spec(program.package):
            print(f"{program.package} is missing: pip install --group programs", file=sys.stderr)
            continue
        works = [work for work in program.works if re.search(options.works, work)]
        for threads in options.threads if works else []:
            lines += measure(program._replace(works=works), threads, options.rounds)
        print(
            f"### {name}: times as fast as stock\n\n{markdown(lines) if lines else 'not timed'}\n"
        )
        if options.json and lines:
            saved[name] = lines
            options.json.write_text(json.dumps(saved, indent=1))


if __name__ == "__main__":
    try:
        main()
    except ContenderError as error:
        sys.exit(f"a program failed\n{error}")
    except KeyboardInterrupt:
        sys.exit(130)
