"""Repeated calls leak nothing, and a call's workspace does not grow with its input."""

import gc
import sys
from contextlib import suppress

import pytest
from support import run_python
from support.calls import both_passes, every_call, make_call
from support.memory import measures_growth, measures_memory

import cyops


@pytest.mark.slow
@every_call
def test_calls_and_refusals_keep_no_objects(name):
    call, lod = make_call(name, [3, 0, 2]), cyops.LoD([3, 0, 2])

    def counts():
        for _ in range(200):
            both_passes(call, lod)
            with suppress(ValueError):
                both_passes(call, [9])
        gc.collect()
        # The type cache holds up to 4,096 of the names that NumPy looks up.
        (sys._clear_internal_caches if sys.version_info >= (3, 13) else sys._clear_type_cache)()
        return sys.getallocatedblocks(), [sys.getrefcount(item) for item in (lod, *call.arrays)]

    blocks, references = counts()
    later_blocks, later_references = counts()
    assert later_blocks - blocks < 100
    assert later_references == references


@measures_growth
@pytest.mark.parametrize(
    ("measure", "mebibytes"),
    [
        ("growth_over_small_calls", 0.5),
        ("growth_over_changing_shapes", 64),  # the pool of freed blocks may still be filling
        ("growth_over_pytorch_steps", 8),
    ],
)
@pytest.mark.slow
def test_resident_memory_levels_off(measure, mebibytes):
    if "pytorch" in measure:
        pytest.importorskip("torch")
    code = f"from support import memory; print(memory.{measure}())"
    assert float(run_python(code).stdout) < mebibytes


@pytest.mark.slow
@measures_memory
@pytest.mark.parametrize(
    ("options", "outputs"), [("num_layers=3", 1), ("num_layers=2, bidirectional=True", 2)]
)
def test_a_million_rows_need_only_their_output(options, outputs):
    run_python(f"""
        import numpy as np, cyops
        layer, x = cyops.LSTM(1, 8, {options}), np.ones((10**6, 1), np.float32)
        from support.memory import peak_growth
        assert peak_growth(lambda: layer(x)) < {outputs} * layer(x)[0].nbytes + 10 * 2**20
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


@measures_memory
def test_both_dtypes_share_one_pool():
    run_python("""
        import numpy as np, cyops
        from support.memory import peak_growth
        narrow, wide = cyops.RNN(1, 32), cyops.RNN(1, 32, dtype=np.float64)
        narrow.vjp(np.ones((200_000, 1)))
        assert peak_growth(lambda: wide.vjp(np.ones((100_000, 1)))) < 10 * 2**20  # of 51 MB
    """)


@measures_memory
def test_a_step_that_runs_out_of_memory_advances_no_layer():
    run_python(
        """
        import resource, numpy as np, cyops
        cyops.set_num_threads(1)
        layer = cyops.GRU(1, 256, 2, rng=0)  # the second layer needs the larger workspace
        x, state = np.ones((128, 1), np.float32), layer.zero_state(128)
        want = layer(x[:1])[1]
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        failures = 0
        for spare in range(0, 2**23, 2**15):
            resource.setrlimit(resource.RLIMIT_AS, (used + spare, resource.RLIM_INFINITY))
            try:
                layer.step(x, state)
                break
            except MemoryError:
                failures += 1
            finally:
                resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
            assert not state.any()
        assert failures and (state == want).all()
    """,
        MALLOC_MMAP_THRESHOLD_="65536",
    )


@measures_memory
@pytest.mark.slow
def test_chunks_that_await_a_backward_pass_hold_no_more_than_pytorchs():
    pytest.importorskip("torch")
    code = "from support import memory; print(memory.peak_of_chunked_training({!r}))"
    ours, theirs = (int(run_python(code.format(name)).stdout) for name in ("cyops", "torch"))
    assert ours <= theirs


@pytest.mark.parametrize(
    "setup",
    [
        "layer = cyops.GRU(1, 1)",
        "layer = cyops.Conv1d(1, 1, 1)",
        "import torch, cyops.torch; gru = cyops.torch.GRU(1, 1); "
        "layer = lambda x: gru(torch.from_numpy(x))",
    ],
    ids=["GRU", "Conv1d", "torch"],
)
def test_no_cache_of_shapes_grows_with_the_batch(setup):
    if "torch" in setup:
        pytest.importorskip("torch")
    run_python(f"""
        import tracemalloc, numpy as np, cyops
        {setup}
        layer(np.ones((1, 2, 1), np.float32))
        tracemalloc.start()
        for batch in range(50_000, 50_020):
            layer(np.ones((1, batch, 1), np.float32))
        assert tracemalloc.get_traced_memory()[0] < 50_000 * 8
    """)
