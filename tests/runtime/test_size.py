"""Inputs beyond 32-bit indices, and requests beyond memory."""

import os
import sys

import numpy as np
import pytest
from support import assert_same_bits, run_python
from support.memory import sparse_zeros

import cyops

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's memory maps")


def test_a_layer_reads_rows_beyond_element_2_to_the_31(rng):
    layer = cyops.LSTM(2**12, 1, bidirectional=True, rng=0)
    x = sparse_zeros(2, 2**19 + 1, 2**12)
    x[1, :3] = rng.normal(size=(3, 2**12))
    y, _ = layer(x, [0, 3], batch_first=True)
    assert_same_bits(y[1, :3], layer(x[1, :3])[0])


def ctc_gradient(x):
    """In short sequences. A long one's loss would be computed again, from a float64 copy."""
    count = len(x) // 2
    return cyops.ctc_loss_and_grad(x, [2] * count, [5] * count, [1] * count)[1]


@pytest.mark.skipif("CYOPS_TEST_HUGE" not in os.environ, reason="CYOPS_TEST_HUGE=1 takes 18 GB")
@pytest.mark.parametrize(
    "call",
    [
        cyops.log_softmax,
        lambda x: cyops.log_softmax(x.reshape(-1, 64, 64), 1).reshape(x.shape),
        lambda x: cyops.log_softmax_grad(x, x),
        lambda x: cyops.row_conv(x, None, np.ones((2, 2**12), np.float32)),
        lambda x: cyops.row_conv_grad(x, x, None, np.ones((2, 2**12), np.float32)).x,
        ctc_gradient,
        lambda x: cyops.ctc_greedy_decode(x)[0],
        lambda x: cyops.RNN(2**12, 1, rng=0).vjp(x, [len(x) - 2, 2])[2](x[:, :1]).x,
        lambda x: cyops.RNN(1, 2**12, rng=0)(x[None, :, :1], [0] * (len(x) - 1) + [1])[0][0],
    ],
)
def test_the_last_row_is_right_beyond_element_2_to_the_31(rng, call):
    x = sparse_zeros(2**19 + 2, 2**12)
    x[-2:] = rng.normal(size=(2, 2**12))
    assert_same_bits(call(x)[-1], call(x[-4:])[-1])


@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="ASan needs address space")
def test_too_large_a_request_raises_memory_error():
    run_python("""
        import resource, numpy as np, pytest, cyops
        from support.memory import sparse_zeros
        cyops.set_num_threads(1)
        narrow, wide = sparse_zeros(2**24, 1), sparse_zeros(2**20, 2**12)
        layer = cyops.LSTM(1, 512, proj_size=1)
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**31,) * 2)
        for call in [
            lambda: cyops.LSTM(10**6, 10**6),
            lambda: cyops.RNN(4, 4, 10**12),
            lambda: layer.zero_state(10**9),
            lambda: layer.vjp(narrow),
            lambda: cyops.GRU(1, 512)(narrow),
            lambda: cyops.pad(narrow, [2**23] + [2**10] * 2**13),
            lambda: cyops.log_softmax(wide),
            lambda: cyops.row_conv(wide, None, wide[:2]),
            lambda: cyops.ctc_loss_and_grad(narrow.reshape(-1, 4), None, [1, 2] * 2**18, None),
        ]:
            with pytest.raises(MemoryError):
                call()
        assert layer.vjp(narrow[:5])[0].shape == (5, 1)
    """)
