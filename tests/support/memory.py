"""Measures of the process's memory, which see the kernels' own allocations too."""

import ctypes
import gc
import mmap
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import cyops
from support.calls import CALLS, both_passes, make_call

MAP_NORESERVE = 0x4000
UNDER_ASAN = "asan" in os.environ.get("LD_PRELOAD", "")
measures_growth = pytest.mark.skipif(
    sys.platform not in ("linux", "win32") or UNDER_ASAN,
    reason="reads the system's counters, and ASan holds freed memory back",
)
measures_memory = pytest.mark.skipif(
    sys.platform != "linux" or UNDER_ASAN,
    reason="restarts Linux's peak or limits its address space, and ASan holds freed memory back",
)


def resident_mebibytes():
    if sys.platform == "win32":
        counters, own_process = (ctypes.c_size_t * 9)(), ctypes.c_void_p(-1)
        assert ctypes.windll.psapi.GetProcessMemoryInfo(own_process, counters, 72)
        return counters[2] / 2**20  # WorkingSetSize
    # Linux may drop the pages of files, such as libraries, at any moment.
    resident, of_files = map(int, Path("/proc/self/statm").read_text().split()[1:3])
    return (resident - of_files) * os.sysconf("SC_PAGESIZE") / 2**20


def growth(work, warm_up, rounds):
    """Of resident memory, in MiB. Run it in a fresh interpreter, which has no slack to fill."""
    for _ in range(warm_up):
        work()
    gc.collect()
    before = resident_mebibytes()
    for _ in range(rounds):
        work()
    gc.collect()
    return resident_mebibytes() - before


def peak_growth(work):
    """Of resident memory during `work`, in bytes. Run it in a fresh interpreter."""

    def peak():
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    before = peak()
    work()
    return peak() - before


def sparse_zeros(*shape):
    """float32 zeros that take no memory until written."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
    return np.frombuffer(mmap.mmap(-1, 4 * int(np.prod(shape)), flags), np.float32).reshape(shape)


def growth_over_small_calls():
    calls = [make_call(name, [3, 0, 2]) for name in CALLS]
    stream, x = cyops.RowConvStream(np.ones((3, 5))), np.ones((2, 5))

    def work():
        for call in calls:
            both_passes(call, [3, 0, 2])
        layer = cyops.GRU(5, 19, rng=0)
        layer.step(x, layer.zero_state(3), streams=[2, 0])
        stream.push(x)
        cyops.ctc_greedy_decode(x)

    return growth(work, 300, 1500)


def growth_over_changing_shapes():
    rng = np.random.default_rng(0)

    def work():
        lengths = rng.integers(0, 30, rng.integers(1, 20)).tolist()
        sizes = rng.integers(1, 100, 2).tolist()
        both_passes(make_call(rng.choice(list(CALLS)), lengths, *sizes), lengths)

    return growth(work, 500, 1000)


def growth_over_pytorch_steps():
    import torch

    import cyops.torch

    module, x = cyops.torch.LSTM(8, 64, 2), torch.zeros(50, 8, 8)

    def work():
        module(x)  # a graph that is dropped unused
        module(x)[0].sum().backward()

    return growth(work, 20, 60)


def peak_of_chunked_training(library):
    """In bytes, over many short calls before one backward pass."""
    import torch

    import cyops.torch

    torch.manual_seed(0)
    gru = {"cyops": cyops.torch, "torch": torch.nn}[library].GRU(2048, 128)
    chunks = torch.randn(200, 5, 1, 2048)

    def work(count):
        loss, h = 0, None
        for x in chunks[:count]:
            y, h = gru(x, h)
            loss += y.sum()
        return loss

    work(2).backward()
    return peak_growth(lambda: work(200))
