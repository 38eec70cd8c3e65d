"""Repeated calls leak nothing, and a call's workspace does not grow with its input."""

import gc
import os
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from calls import CALLS, both_passes, every_call, make_call
from support import run_python

import cyops

measures_memory = pytest.mark.skipif(
    sys.platform != "linux" or "asan" in os.environ.get("LD_PRELOAD", ""),
    reason="reads Linux's counters, and ASan holds freed memory back",
)


def resident_mebibytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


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


@every_call
def test_calls_and_refusals_keep_no_objects(name):
    call, lod = make_call(name, [3, 0, 2]), cyops.LoD([3, 0, 2])

    def counts():
        for _ in range(200):
            both_passes(call, lod)
            with suppress(ValueError):
                both_passes(call, [9])
        gc.collect()
        sys._clear_type_cache()  # it holds up to 4,096 of the names that NumPy looks up
        return sys.getallocatedblocks(), [sys.getrefcount(item) for item in (lod, *call.arrays)]

    blocks, references = counts()
    later_blocks, later_references = counts()
    assert later_blocks - blocks < 100
    assert later_references == references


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


@measures_memory
@pytest.mark.parametrize(
    ("measure", "mebibytes"),
    [
        (growth_over_small_calls, 0.5),
        (growth_over_changing_shapes, 64),  # the pool of freed blocks may still be filling
        (growth_over_pytorch_steps, 8),
    ],
)
def test_resident_memory_levels_off(measure, mebibytes):
    if measure is growth_over_pytorch_steps:
        pytest.importorskip("torch")
    code = f"import test_memory; print(test_memory.{measure.__name__}())"
    assert float(run_python(code).stdout) < mebibytes


@measures_memory
@pytest.mark.parametrize(
    ("options", "outputs"), [("num_layers=3", 1), ("num_layers=2, bidirectional=True", 2)]
)
def test_a_million_rows_need_only_their_output(options, outputs):
    run_python(f"""
        import numpy as np, cyops
        layer, x = cyops.LSTM(1, 8, {options}), np.ones((10**6, 1), np.float32)
        def peak():
            return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        before = peak()
        y, _ = layer(x)
        assert peak() - before < {outputs} * y.nbytes + 10 * 2**20
    """)


@measures_memory
def test_spare_blocks_give_way_to_a_larger_request():
    run_python("""
        import resource, numpy as np, cyops
        cyops.set_num_threads(1)
        x = np.zeros((100, 2**18), np.float32)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (290 << 20),) * 2)
        results = [cyops.log_softmax(x[:40]) for _ in range(6)]
        del results
        assert cyops.log_softmax(x).shape == x.shape
    """)
