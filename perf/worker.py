"""One contender at one thread count, in a process that is suspended unless it is asked to work."""

import gc
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

from perf.cases import Arrays, Case

ROOT = Path(__file__).parent.parent
START = "from perf.worker import main; main()"


class ContenderError(Exception):
    """A contender raised, or its result is wrong."""


def environment(threads: int) -> dict[str, str]:
    """Set the thread count, and drop the settings that hold OpenBLAS back from its best kernels."""
    dropped = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    counts = {f"{library}_NUM_THREADS": str(threads) for library in ("OMP", "OPENBLAS", "MKL")}
    return {name: value for name, value in os.environ.items() if name not in dropped} | counts


def time_slice(call: Callable[[], Any], seconds: float) -> float:
    """Return the median time of the calls that fill `seconds`, less the first, which warms up."""
    times = []
    now = perf_counter()
    end = now + seconds
    while now < end:
        start = perf_counter()
        call()
        now = perf_counter()
        times.append(now - start)
    return median(times[1:] or times)


class Worker:
    """The race's handle on a process that runs a Server."""

    def __init__(self, contender: str, threads: int, **variables: str) -> None:
        self.contender, self.threads = contender, threads
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", START, str(theirs.fileno())],
                cwd=ROOT,
                env=environment(threads) | variables,
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
            )
        if threads == 1 and sys.platform == "linux":  # virtual cores may differ in speed by half
            os.sched_setaffinity(self.process.pid, [max(os.sched_getaffinity(0))])

    def send(self, method: str, *arguments: Any) -> None:
        self.process.send_signal(signal.SIGCONT)
        self.connection.send((method, arguments))

    def receive(self) -> Any:
        try:
            reply = self.connection.recv()
        except (EOFError, ConnectionError):
            raise SystemExit(f"{self.contender} died with status {self.process.wait()}") from None
        self.process.send_signal(signal.SIGSTOP)
        if isinstance(reply, ContenderError):
            raise reply
        return reply

    def ask(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


class Server:
    def load(self, module: str) -> str:
        self.module = import_module(module)
        gc.freeze()
        return self.module.VERSION

    def prepare(self, case: Case, threads: int) -> list[str]:
        self.entries = {entry.name: entry for entry in self.module.entries(case, threads)}
        return list(self.entries)

    def compute(self, name: str) -> tuple[Arrays, slice, float | None]:
        entry = self.entries[name]
        return entry.read(entry.call()), entry.rows, entry.tolerance

    def time(self, name: str, seconds: float) -> float:
        return time_slice(self.entries[name].call, seconds)

    def serve(self, connection: Connection) -> None:
        while True:
            method, arguments = connection.recv()
            try:
                reply = getattr(self, method)(*arguments)
            except Exception:
                reply = ContenderError(traceback.format_exc())
            connection.send(reply)


def main() -> None:
    # In a group of its own a worker is spared Ctrl-C, and if the race is killed outright the
    # system hangs up on it, as on any orphaned group that is stopped.
    os.setpgrp()
    with suppress(EOFError, ConnectionError):
        Server().serve(Connection(int(sys.argv[1])))
