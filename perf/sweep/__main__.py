"""Time every public call on random shapes, and print the worst ratios first.

Each call runs on every instruction set that the CPU has, and beside its plainest peer.
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import fields
from fnmatch import fnmatch
from statistics import geometric_mean
from typing import NamedTuple

from cyops._kernels import AVAILABLE_ISAS, INTEGER_VARIANTS
from perf.cases import Case
from perf.race import Lane, check
from perf.report import duration, markdown
from perf.sweep.shapes import FAMILIES, drawn, is_quantised
from perf.worker import ContenderError, Worker

NARROWER = {"avx2": "baseline", "avx512": "avx2", **INTEGER_VARIANTS}
PEER = "peer"
ROUNDS = 5
SUSPECT = 0.93  # a lower ratio gets four times the rounds, as it may be noise
SHORTEST_SECONDS = 20e-6  # a shorter call is not set against its peer, as its time is Python's


class Ratio(NamedTuple):
    value: float
    case: Case
    ours: Lane
    other: Lane


def sizes(case: Case) -> str:
    shown = []
    for field in fields(case)[len(fields(Case)) :]:
        value = getattr(case, field.name)
        if field.name == "lengths":
            value = f"{len(value)}x{min(value)}..{max(value)}"
        if value != field.default:
            shown.append(f"{field.name}={value}")
    return " ".join(shown)


def sets_for(case: Case) -> list[str]:
    """Return those whose code for the case differs, the widest last."""
    has_integers = is_quantised(case) or getattr(case, "precision", "")
    return [isa for isa in AVAILABLE_ISAS if has_integers or isa not in INTEGER_VARIANTS]


def ratios(case: Case, lanes: dict[str, Lane]) -> Iterator[Ratio]:
    pairs = [(isa, NARROWER[isa]) for isa in sets_for(case)[1:]]
    widest = sets_for(case)[-1]
    if PEER in lanes and lanes[widest].seconds > SHORTEST_SECONDS:
        pairs.append((widest, PEER))
    for ours, other in pairs:
        yield Ratio(lanes[other].relative_to(lanes[ours]), case, lanes[ours], lanes[other])


def measure(case: Case, workers: dict[str, Worker], threads: int, seconds: float) -> list[Ratio]:
    """Check every result against the first, which is the peer's if there is one. Then time them."""
    entries, want = {}, None
    for name in (PEER, *sets_for(case)):
        for entry in workers[name].ask("prepare", case, threads):
            got, rows, tolerance = workers[name].ask("compute", entry)
            want, entries[name] = want or got, entry
            shared = {key: got[key] for key in got.keys() & want.keys() if want[key].any()}
            check(shared, want, rows, max(tolerance or 0, case.tolerance, 1e-3))
    lanes = {name: Lane(name, "", threads) for name in entries}
    for number in range(4 * ROUNDS):
        if number == ROUNDS and all(ratio.value > SUSPECT for ratio in ratios(case, lanes)):
            break
        for name, lane in lanes.items():
            lane.samples.append(workers[name].ask("time", entries[name], seconds))
            lane.rounds.append(number)
    return [*ratios(case, lanes)]


def table(title: str, found: list[Ratio], most: int) -> str:
    lines = [
        {
            "ratio": f"{ratio.value:.2f}",
            "call": ratio.case.group + " and gradients" * ratio.case.gradient,
            "dtype": ratio.case.dtype,
            "sizes": sizes(ratio.case),
            "on": f"{ratio.ours.name}: {duration(ratio.ours.seconds)}",
            "against": f"{ratio.other.name}: {duration(ratio.other.seconds)}",
        }
        for ratio in sorted(found, key=lambda ratio: ratio.value)[:most]
    ]
    mean, low = geometric_mean([r.value for r in found]), sum(r.value < 0.9 for r in found)
    summary = f"Of {len(found)} ratios, {low} are below 0.9. Their geometric mean is {mean:.2f}."
    return f"## {title}\n\n{summary}\n\n{markdown(lines)}\n"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m perf.sweep", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0, help="a new seed gives new shapes (default: 0)")
    add("-c", "--calls", nargs="+", default=["*"], metavar="NAME", help="names or patterns")
    add("-n", "--shapes", type=int, default=6, help="for each call (default: 6)")
    add("-t", "--threads", type=int, default=1, help="default: 1")
    add("-s", "--seconds", type=float, default=0.003, help="in a slice (default: 0.003)")
    add("-m", "--most", type=int, default=20, help="rows in a table (default: 20)")
    return parser


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    names = [name for name in FAMILIES if any(fnmatch(name, p) for p in options.calls)]
    if not names or min(options.shapes, options.threads, options.most, options.seconds) <= 0:
        parser.error(f"numbers must be positive, and calls among: {' '.join(FAMILIES)}")
    found: list[Ratio] = []
    failures = 0
    with ExitStack() as stack:
        workers = {}
        for name in (PEER, *AVAILABLE_ISAS):
            role = (
                {"SWEEP_ROLE": PEER} if name == PEER else {"SWEEP_ROLE": "ours", "CYOPS_ISA": name}
            )
            worker = Worker(name, options.threads, KERAS_BACKEND="torch", **role)
            workers[name] = stack.enter_context(closing(worker))
            worker.ask("load", "perf.sweep.entries")
        for number, name in enumerate(names, 1):
            print(f"[{number}/{len(names)}] {name}", file=sys.stderr)
            for case in drawn(name, options.seed, options.shapes):
                try:
                    found += measure(case, workers, options.threads, options.seconds)
                except ContenderError as error:
                    print(f"{name}, {case.dtype}, {sizes(case)}: {error}", file=sys.stderr)
                    failures += 1
    for title, is_peer in [("Against the next narrower set", False), ("Against the peer", True)]:
        if chosen := [ratio for ratio in found if (ratio.other.name == PEER) == is_peer]:
            print(table(title, chosen, options.most))
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
