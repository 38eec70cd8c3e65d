"""The benchmarks compute the right things and clean up after themselves. No time is asserted."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from perf.cases import CASES, CRF, CTC, Conv1d, Linear, LogSoftmax, Recurrent, RowConv, Scan
from perf.contenders import CONTENDERS, PEAK_FLOPS_PER_THREAD, plain_numpy
from perf.race import Lane, Row, check, race, started
from perf.report import report
from perf.results import Run
from perf.sweep.shapes import FAMILIES, drawn
from perf.worker import ROOT, ContenderError

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the race suspends its processes")


def shrunk(case):
    if isinstance(case, Recurrent):
        lengths = (3, 5, 2) if case.ragged else tuple(min(n, 4) for n in case.lengths[:2])
        return replace(case, inputs=6, hidden=5, lengths=lengths)
    if isinstance(case, Scan):
        return replace(case, name="", batch=2, steps=5, channels=3)
    sizes = {
        RowConv: {"rows": 9, "width": 5, "context": 3},
        Linear: {"rows": 3, "inputs": 5, "outputs": 4},
        Conv1d: {"inputs": 3, "outputs": 4, "lengths": (3, 8, 5)},
        LogSoftmax: {"shape": (3, 4, 5)},
        CRF: {"batch": 2, "steps": 4, "tags": 3},
        CTC: {"steps": 9, "batch": 2, "classes": 3, "label_length": 4},
    }
    return replace(case, name="", **sizes[type(case)]) if type(case) in sizes else case


@pytest.mark.parametrize(
    "contender",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name == "jax"))
        for name in CONTENDERS
        if name != "numpy"
    ],
)
def test_every_kind_of_case_agrees_with_the_reference(contender):
    if not CONTENDERS[contender].installed():
        pytest.skip(f"{contender} is not installed")
    cases = dict.fromkeys(shrunk(case) for case in CASES if not case.neighbour)
    with started([contender], [1]) as (workers, _):
        rows = [race(case, workers, 1e-4) for case in cases]
    assert [(row.group, row.name, row.failures) for row in rows if row.failures] == []
    assert any(row.lanes for row in rows)


@pytest.mark.parametrize("got", [[1.0, 2.01], [1.0, np.nan], [[1.0, 2.0]]])
def test_a_wrong_result_fails_the_check(got):
    with pytest.raises(ContenderError, match="y "):
        check({"y": np.array(got)}, {"y": np.array([1.0, 2.0])}, slice(None), 1e-4)


def test_a_wrong_contender_is_reported_and_not_timed(monkeypatch):
    case = LogSoftmax("small", (3, 4))
    monkeypatch.setattr(plain_numpy, "normalise", lambda x, axis: x)
    with started(["numpy"], [1]) as (workers, _):
        row = race(case, workers, 1e-4)
    assert row.lanes == []
    assert "y is off by" in report(Run("", [], [row]))


def test_an_interruption_ends_the_suspended_workers():
    with pytest.raises(KeyboardInterrupt), started(["numpy"], [1, 2]) as (workers, _):
        raise KeyboardInterrupt
    assert [worker.process.poll() for worker in workers] == [-9, -9]


def test_a_ratio_pairs_the_slices_of_a_round():
    ours = Lane("cyops", "ours", 1, [1.0, 1.0, 1.0, 4.0, 4.0], [0, 1, 2, 3, 4])
    assert Lane("peer", "peer", 1, [2.0, 8.0, 8.0], [0, 3, 4]).relative_to(ours) == 2


def test_the_report_compares_with_the_fastest_peer_and_keeps_odd_sizes_apart():
    def row(name, peer_seconds, neighbour=False):
        lanes = [
            Lane("cyops", "ours", 1, [1e-3, 1e-3, 9.0], [0, 1, 2]),
            Lane("slow", "peer", 1, [1.0], [0]),
            Lane("fast", "peer", 1, [peer_seconds], [1]),
            Lane("NumPy", "baseline", 1, [5e-4], [0]),
            Lane("FMA peak", "peak", 1, [1e-3], [0]),
        ]
        return Row("inference", name, neighbour, PEAK_FLOPS_PER_THREAD // 4, lanes)

    text = report(Run("", [], [row("a", 2e-3), row("b", 8e-3), row("c", 5e-4, True)]))
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "| a | 1 | 1 ms | fast | 2 ms | 2.00 | 0.50 | 25% |" in lines
    assert "| inference | 1 | 4.00 | 2.00 (a) | 0.50 | 0.50 (c) |" in lines


def test_a_saved_run_gives_the_same_report(tmp_path):
    def perf(*arguments):
        command = [sys.executable, "-m", "perf", *arguments]
        return subprocess.check_output(command, cwd=ROOT, encoding="utf-8")

    path = tmp_path / "run.json"
    printed = perf("-g", "step", "-w", "cyops", "numpy", "-s", "0.001", "--json", path)
    assert "| frame " in printed
    assert perf("--load", path) == printed


def test_a_seed_gives_the_sweeps_shapes():
    for name in FAMILIES:
        first, again, other = [[*drawn(name, seed, 3)] for seed in (0, 0, 1)]
        assert first == again != other


@pytest.mark.slow
def test_the_sweep_checks_every_call_against_its_peer():
    for package in ("torch", "torchcrf", "hmmlearn", "mambapy", "keras"):
        pytest.importorskip(package)
    command = [sys.executable, "-m", "perf.sweep", "--shapes", "1", "--seconds", "1e-5"]
    printed = subprocess.check_output(command, cwd=ROOT, encoding="utf-8")
    assert "Against the peer" in printed
