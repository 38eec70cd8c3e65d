"""Every operator takes the same way for the same dtypes, devices and threads."""

import pytest

pytest.importorskip("torch")

import torch
from support import run_python
from support.kernel_calls import kernels_reached
from torch.utils.flop_counter import FlopCounterMode

import cyops.torch
from cyops._kernels import host

LOD, TAGS = [2, 4], torch.zeros(3, 2, dtype=torch.int64, device="cpu")


def crf(x):
    module = cyops.torch.CRF(3).to(x)
    return torch.func.functional_call(
        module, {"transitions": x[:3], "start_transitions": x[3], "end_transitions": x[4]},
        (x.reshape(3, 2, 3), TAGS),
    )  # fmt: skip


CALLS = {
    "row_conv": lambda x: cyops.torch.row_conv(x, LOD, x[:2]),
    "ctc_loss": lambda x: cyops.torch.ctc_loss(x, LOD, [1, 2, 1], [1, 2]),
    "linear_scan": lambda x: cyops.torch.linear_scan(x, x, LOD)[0],
    "selective_scan": lambda x: cyops.torch.selective_scan(x, LOD, x, -x[:3], x, x)[0],
    "CRF": crf,
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.rand(6, 3)


@every_call
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_computed_and_returned_in_float32(call, x, dtype):
    x = x.to(dtype).requires_grad_()
    want = call(x.float())
    assert kernels_reached(call, x)
    torch.testing.assert_close(call(x), want, rtol=0, atol=0)
    assert torch.autograd.grad(call(x).sum(), x)[0].dtype == dtype
    with FlopCounterMode(display=False):
        torch.testing.assert_close(call(x), want)


@every_call
def test_another_device_gets_standard_operators(call, x):
    want = call(x)
    for default in ("cpu", "meta"):
        with torch.device(default):
            got = call(x.to("meta"))
        assert (got.is_meta, got.shape, got.dtype) == (True, want.shape, want.dtype)


def test_inputs_that_no_route_takes(x):
    with pytest.raises(RuntimeError, match="weight must be on the device of x, cpu, got meta"):
        cyops.torch.row_conv(x, None, x.to("meta"))
    with pytest.raises(TypeError, match="b must be a dense tensor"):
        cyops.torch.linear_scan(x, x.to_sparse())


@pytest.mark.skipif(not host.OPENMP, reason="built without OpenMP")
@pytest.mark.slow
def test_pytorchs_thread_count_holds_in_a_pools_thread():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        import torch, cyops.torch
        from support.kernel_calls import kernel_calls
        x, crf, gru = torch.ones(4, 2, 3), cyops.torch.CRF(3), cyops.torch.GRU(3, 3)
        frozen = cyops.torch.quantize(torch.nn.GRU(3, 3), "int8").requires_grad_(False)
        cyops.set_num_threads(2)
        torch.set_num_threads(1)
        frame, weight = x[:1], x[0]
        for call in [
            lambda: gru(x), lambda: torch.no_grad()(gru)(frame), lambda: frozen(x),
            lambda: frozen(frame), lambda: crf.decode(x),
            lambda: cyops.torch.row_conv(x, None, weight),
        ]:
            with kernel_calls() as calls, ThreadPoolExecutor(1) as pool:
                pool.submit(call).result()
            assert {given["threads"] for _, given in calls if "threads" in given} == {1}
    """
    run_python(code, OMP_NUM_THREADS="4")
