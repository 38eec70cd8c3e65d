"""Threads that cannot all run at once."""

import sys

import pytest
from support import run_python

from cyops._kernels import host

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not host.OPENMP, reason="pins OpenMP's threads to a core"
)
ON_ONE_CORE = """
        import os, numpy as np, cyops
        from cyops._kernels import host
        from support import assert_same_bits
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        layer, x = cyops.LSTM(64, 256, rng=0), np.ones((40, 64), np.float32)
        cyops.set_num_threads(1)
        want = layer(x)
        cyops.set_num_threads(4)
"""


def test_a_team_on_one_core_gives_way_to_one_thread_and_is_tried_again():
    run_python(f"""{ON_ONE_CORE}
        for wanted in (4, 1, 4):
            for _ in range(50_000):
                assert_same_bits(layer(x), want)
                if host.largest_team() == wanted:
                    break
            else:
                raise AssertionError(f"no call ran on {{wanted}} threads")
    """)


def test_sleepers_at_a_barrier_are_always_woken():
    run_python(f"""{ON_ONE_CORE}
        host.insist_on_threads(True)
        for _ in range(100):
            assert_same_bits(layer(x), want)
            assert host.largest_team() == 4
    """)


def test_threads_without_work_are_not_woken():
    run_python(f"""{ON_ONE_CORE}
        host.insist_on_threads(True)
        narrow = cyops.LSTM(64, 4, bidirectional=True)
        narrow(np.ones((20_000, 64)))
        assert host.largest_team() == 2
    """)
