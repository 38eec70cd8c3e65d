"""Check the contenders' results, then time them in alternating slices."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from itertools import count
from statistics import median
from time import perf_counter

import numpy as np

from perf.cases import Arrays, Case
from perf.contenders import CONTENDERS, plain_numpy
from perf.worker import ContenderError, Worker

SLICE_SECONDS = 0.025
MIN_ROUNDS = 3
WANTED_ROUNDS = 7  # a slow case may take twice its time to get this many
WITHIN_REACH = 1.5  # a peer this close to the fastest one runs in every round
SLOW_CALL_SECONDS = 0.1


@dataclass
class Lane:
    """One variant of a contender at one thread count, and its time per call in each round."""

    name: str
    role: str
    threads: int
    samples: list[float] = field(default_factory=list)
    rounds: list[int] = field(default_factory=list)  # in which the samples were taken
    error: float | None = None  # of quantised arithmetic

    @property
    def seconds(self) -> float:
        return median(self.samples)

    def relative_to(self, ours: "Lane") -> float:
        """Return the median ratio of times within a round, so that drift cancels."""
        pairs = zip(self.rounds, self.samples, strict=True)
        return median(sample / ours.samples[number] for number, sample in pairs)


@dataclass
class Row:
    group: str
    name: str
    neighbour: bool
    flops: int
    lanes: list[Lane] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def label(self) -> str:
        return self.name + " (odd)" * self.neighbour


@contextmanager
def started(contenders: list[str], threads: list[int]) -> Iterator[tuple[list[Worker], list[str]]]:
    """Give a suspended worker for each contender and thread count, and the versions."""
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker(c, n))) for c in contenders for n in threads]
        for worker in workers:
            worker.send("load", CONTENDERS[worker.contender].path)
        versions = {worker.receive(): None for worker in workers}
        yield workers, [version for version in versions if version]


def check(got: Arrays, want: Arrays, rows: slice, tolerance: float) -> None:
    for name, array in got.items():
        if array.shape != want[name].shape:
            raise ContenderError(f"{name} has shape {array.shape}, not {want[name].shape}")
        error = np.abs(array[rows] - want[name][rows]).max() / np.abs(want[name][rows]).max()
        if not error <= tolerance:
            raise ContenderError(f"{name} is off by {error:.1e}")


def relative_error(got: np.ndarray, want: np.ndarray) -> float:
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def qualify(case: Case, workers: list[Worker], row: Row) -> Iterator[tuple[Worker, Lane]]:
    """Yield the variants whose results are right, and note the others in `row`."""
    reference = next(plain_numpy.entries(case, 1))
    want = reference.read(reference.call())

    @contextmanager
    def noting_failure(name: str, threads: int) -> Iterator[None]:
        try:
            yield
        except ContenderError as error:
            print(f"{name}: {error}", file=sys.stderr)
            row.failures.append(f"{name} (threads: {threads}): {str(error).splitlines()[-1]}")

    for worker in workers:
        contender = CONTENDERS[worker.contender]
        if not contender.runs(case):
            continue
        with noting_failure(worker.contender, worker.threads):
            for name in worker.ask("prepare", case, worker.threads):
                with noting_failure(name, worker.threads):
                    got, rows, tolerance = worker.ask("compute", name)
                    check(got, want, rows, tolerance or case.tolerance)
                    lane = Lane(name, contender.role, worker.threads)
                    if tolerance:
                        lane.error = relative_error(got["y"][rows], want["y"][rows])
                    yield worker, lane


def due(lane: Lane, lanes: list[Lane], round_number: int) -> bool:
    """Spend the time on the lanes that decide the ratio; the others run now and then."""
    if round_number == 0 or lane.role in ("ours", "peak"):
        return True
    best = min(lane.samples)
    if lane.role == "peer":
        rivals = [other for other in lanes if (other.role, other.threads) == ("peer", lane.threads)]
        if best <= WITHIN_REACH * min(rival.seconds for rival in rivals):
            return True
    return round_number % 4 == 1 and best < SLOW_CALL_SECONDS


def race(case: Case, workers: list[Worker], seconds: float) -> Row:
    row = Row(case.group, case.name, case.neighbour, case.flops())
    runners = list(qualify(case, workers, row))
    row.lanes = [lane for _, lane in runners]
    slice_seconds = min(SLICE_SECONDS, seconds / WANTED_ROUNDS)
    start = perf_counter()
    for round_number in count():
        end = start + (seconds if round_number >= WANTED_ROUNDS else 2 * seconds)
        if not row.lanes or (round_number >= MIN_ROUNDS and perf_counter() > end):
            break
        for worker, lane in runners:
            if due(lane, row.lanes, round_number):
                lane.samples.append(worker.ask("time", lane.name, slice_seconds))
                lane.rounds.append(round_number)
    return row
