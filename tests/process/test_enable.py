"""Under `cyops.enable`, a PyTorch program computes what it did before."""

import io
import multiprocessing
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")

import torch
from support import assert_close, assert_same_bits, torch_habits
from support.kernel_calls import kernel_calls
from support.switch import enabled, on_cyops, places
from support.torch_models import (
    GRAPH_MAKERS,
    assert_match,
    both_dtypes,
    both_passes,
    every_form,
    every_module,
    modules,
    random_input,
    tensors,
    wavy_loss,
)
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import cyops
import cyops.torch

pytestmark = pytest.mark.filterwarnings("ignore")


def stock(name, form="time-first", **options):
    module = modules(name, batch_first=form == "batch-first", **options)[1]
    return module, *random_input(module, form)


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)[0]


@every_module
@every_form
@both_dtypes
def test_results_gradients_and_seeds(name, form, dtype):
    module, x, state = stock(name, form, dtype=dtype, dropout=0.3)

    def with_dropout(x, state):  # whose mask follows the strides of y
        return [functional.dropout(part, 0.5) for part in tensors(module(x, state))], torch.rand(1)

    got = on_cyops(both_passes, module, x, state, call=with_dropout)
    assert_match(got, both_passes(module, x, state, call=with_dropout))


@every_module
@pytest.mark.parametrize("shape", [(1, 1, 5), (3, 1, 5), (1, 3, 5), (2, 2, 5), (4, 7, 5)])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_has_pytorchs_memory_order(name, shape, mode):
    module, x = stock(name, "batch-first", dtype=torch.float32)[0], torch.randn(shape)
    with mode():
        got, want = on_cyops(module, x), module(x)
    assert_match(got, want)
    assert got[0].transpose(0, 1).is_contiguous() and want[0].transpose(0, 1).is_contiguous()


@every_module
@every_form
@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lengths", [[4, 2, 1], [3, 3]])
def test_autocast_gives_pytorchs_dtypes(name, form, input_dtype, lengths):
    module = stock(name, form, dtype=torch.float32)[0]
    x, _ = random_input(module, form, lengths)
    x, exact = x.to(input_dtype), module(x.to(input_dtype).to(torch.float32))
    with torch.autocast("cpu"):
        try:
            want = module(x)
        except RuntimeError:  # as for an LSTM on a CPU without bfloat16
            return
        got = on_cyops(module, x)
    assert [part.dtype for part in tensors(got)] == [part.dtype for part in tensors(want)]
    for part, other in zip(tensors(got), tensors(exact), strict=True):
        assert_close(part.detach().float(), other.detach(), 2**-8)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch_habits.MixedLSTM(4, 5, 2),
        lambda: torch_habits.WithHead(4),
        lambda: torch_habits.HalvesAWeight(4, 5),
        lambda: torch_habits.NegatesItsState(4, 5),
        lambda: torch.nn.utils.parametrizations.weight_norm(torch.nn.GRU(4, 5), "weight_hh_l0"),
        lambda: torch.jit.script(Wrapper(torch.nn.LSTM(4, 5, 2))),
    ],
)
def test_subclasses_and_torchscript(make):
    module, x = make(), torch.randn(6, 3, 4, requires_grad=True)
    for _ in range(3):  # TorchScript optimises a graph after its first runs
        arguments = (module, x, None, wavy_loss, lambda x, _: module(x))
        assert_match(on_cyops(both_passes, *arguments), both_passes(*arguments))


def test_it_has_the_bits_of_convert_and_its_precision():
    module, x = torch.nn.GRU(64, 128), torch.randn(40, 8, 64)
    for precision in ("float32", "int16"):
        converted = cyops.torch.convert(deepcopy(module), precision=precision)
        with torch.no_grad():
            want = converted(x)
            assert_same_bits(on_cyops(module, x, precision=precision), want)
            assert_same_bits(on_cyops(converted, x, precision="int16"), want)
    with torch.no_grad():
        unset = cyops.torch.convert(deepcopy(module))
        assert_same_bits(on_cyops(unset, x, precision="int16"), want)
    with pytest.raises(ValueError, match="precision"):
        cyops.enable("int8")


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("form", [list, torch.tensor])
def test_ctc_loss(reduction, form):
    logits, targets = torch.randn(9, 3, 5, requires_grad=True), torch.randint(4, (3, 4))

    def run():
        batch = (logits.log_softmax(2), targets, form([9, 2, 7]), form([3, 4, 0]))
        loss = functional.ctc_loss(*batch, 4, reduction, zero_infinity=True)
        return loss, torch.autograd.grad(loss.sum(), logits)

    assert_match(on_cyops(run), run())


@pytest.mark.parametrize("name", ["lstm", "gru"])
@pytest.mark.parametrize("form", ["time-first", "unsorted"])
def test_second_derivatives(name, form):
    module, x, state = stock(name, form)

    def run():
        leaves = tensors([x, state, *module.parameters()])
        first = torch.autograd.grad(wavy_loss(module(x, state)), leaves, create_graph=True)
        return torch.autograd.grad(wavy_loss(first), leaves)

    with enabled() as report:
        got = run()
    assert_match(got, run())
    assert places(report) == {"float64", "second derivatives"}


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(is_reentrant):
    model, x = Wrapper(torch.nn.GRU(4, 5, 2, dropout=0.5)), torch.randn(6, 3, 4, requires_grad=True)

    def run():
        torch.manual_seed(0)
        x.grad = None
        wavy_loss(checkpoint(model, x, use_reentrant=is_reentrant)).backward()
        return x.grad

    assert_match(on_cyops(run), run())


def _decomposed(model, inputs):
    return torch.export.export(model, inputs, strict=False).run_decompositions().module()


@pytest.mark.parametrize("name", ["lstm", "gru"])
@pytest.mark.parametrize("how", [*GRAPH_MAKERS, "decomposed"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_graphs_are_those_of_stock(name, how, mode):
    model, x = Wrapper(stock(name, dtype=torch.float32)[0]), torch.randn(3, 2, 5)

    def graph():
        try:
            with mode():
                made = GRAPH_MAKERS.get(how, _decomposed)(model, (x,))
        except Exception as error:  # each version of PyTorch has some that it cannot make
            return type(error)
        if how == "trace":
            return [node.kind() for node in made.inlined_graph.nodes()]
        return [str(node.target) for node in made.graph.nodes]

    before = graph()
    with enabled():
        assert graph() == before
    assert graph() == before


def test_the_onnx_export_is_that_of_stock():
    pytest.importorskip("onnx")
    model, x = Wrapper(torch.nn.LSTM(4, 5)), torch.randn(3, 2, 4)
    torch.onnx.export(model, (x,), want := io.BytesIO(), dynamo=False)
    with enabled():
        torch.onnx.export(model, (x,), got := io.BytesIO(), dynamo=False)
    assert got.getvalue() == want.getvalue()


def test_compiled_and_traced_models_run_the_kernels():
    model, x = Wrapper(torch.nn.GRU(4, 5)), torch.randn(6, 3, 4, requires_grad=True)
    want = both_passes(model, x, None, call=lambda x, _: model(x))
    torch.compiler.reset()
    for made in (torch.compile(model, backend="aot_eager"), torch.jit.trace(model, (x,))):
        assert_match(on_cyops(both_passes, model, x, None, call=lambda x, _, f=made: f(x)), want)


def test_transforms_and_modes_get_pytorchs_operators():
    model, x = Wrapper(torch.nn.GRU(4, 5)), torch.randn(6, 3, 4)

    def run():
        with FlopCounterMode(display=False) as counter:
            model(x)
        gradient = torch.func.grad(lambda x: wavy_loss(model(x)))(x)
        slope = torch.func.jvp(model, (x,), (x,))[1]
        return gradient.detach(), slope.detach(), counter.get_total_flops()

    with enabled() as report:
        got = run()
    assert_same_bits(got, run())
    assert not any(row.on_cyops for row in report.rows)


@pytest.mark.parametrize("where", [{"device": "meta"}, {"dtype": torch.bfloat16}])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_other_devices_and_dtypes(where, mode):
    module, x = torch.nn.GRU(4, 5, **where), torch.randn(6, 3, 4, **where)
    with mode(), enabled(), kernel_calls() as calls:
        y, _ = module(x)
    assert (y.shape, y.dtype, y.device, calls) == ((6, 3, 5), x.dtype, x.device, [])


@pytest.mark.parametrize(
    ("x", "h"),
    [
        (torch.ones(0, 3, 4), torch.ones(1, 3, 5)),
        (torch.ones(2, 0, 4), torch.ones(1, 0, 5)),
        (torch.ones(2, 3, 4), torch.ones(1, 1, 5)),
        (torch.ones(2, 3, 7), torch.ones(1, 3, 5)),
        (torch.ones(2, 4), torch.ones(1, 5)),
        (torch.ones(2, 3, 4), torch.ones(1, 3, 5, dtype=torch.float64)),
        (torch.ones(2, 3, 4, dtype=torch.int64), torch.ones(1, 3, 5)),
    ],
)
def test_odd_calls_have_pytorchs_results_or_errors(x, h):
    weights = [*torch.nn.GRU(4, 5).parameters()]

    def run():
        try:
            results = torch.gru(x, h, weights, True, 1, 0.0, False, False, False)
        except Exception as error:
            return type(error), str(error).splitlines()[0]
        return [part.tolist() for part in results]

    with enabled():
        got = run()
    assert got == run()


def test_threads_may_run_while_the_switch_is_turned():
    module, x = torch.nn.LSTM(4, 32), torch.randn(30, 3, 4)
    want = module(x)
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(module, x) for _ in range(300)]
        while not calls[-1].done():
            cyops.enable()
            calls[0].result()
            cyops.disable()
    for call in calls:
        assert_match(call.result(), want)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_worker_inherits_it():
    module, x = torch.nn.GRU(4, 5), torch.randn(6, 3, 4)

    def work():
        torch.set_num_threads(1)  # as a data loader's worker does
        with kernel_calls() as calls:
            module(x)
        sys.exit(0 if calls else 1)

    with enabled():
        module(x)
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
    assert worker.exitcode == 0


def test_nothing_is_left_behind(monkeypatch):
    monkeypatch.setattr("cyops.torch._bridge.overrides.active_count", lambda: 1)
    with enabled():  # an old PyTorch may have kept the kernels, for the sake of other threads
        pass

    def state():
        names = ["lstm.input", "gru.data", "ctc_loss.Tensor", "gru_cell"]
        return [torch._C._dispatch_dump(f"aten::{name}") for name in names], [*sys.meta_path]

    module, x, before = torch.nn.GRU(4, 5), torch.randn(6, 3, 4), state()
    with enabled():
        cyops.enable()
        y, _ = module(x)
        assert b"cyops" not in pickle.dumps(module)
    assert state() == before
    y.sum().backward()
    with kernel_calls() as calls:
        module(x)
    assert not calls and module.weight_hh_l0.grad.any()


def test_a_pytorch_that_refuses_the_kernels(monkeypatch):
    def refuse(*_):
        raise RuntimeError("not allowed")

    monkeypatch.setattr(torch.library.Library, "impl", refuse)
    monkeypatch.setattr("cyops.torch._bridge.overrides._libraries", {})
    finders = [*sys.meta_path]
    with pytest.raises(RuntimeError, match=r"use cyops\.torch\.convert instead.*not allowed"):
        cyops.enable()
    assert sys.meta_path == finders


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_batch_first_input_may_change_before_the_backward_pass(name):
    module, x = stock(name, "batch-first", inputs=5, units=5)[:2]

    def run(module):
        residual = x + 0
        residual += module(residual)[0][..., :5]
        return torch.autograd.grad(wavy_loss(residual), [x, *module.parameters()])

    assert_match(on_cyops(run, module), run(module))
    assert_match(run(cyops.torch.convert(deepcopy(module))), run(module))


def test_old_frameworks(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras", SimpleNamespace(__version__="2.15.0"))
    with pytest.warns(UserWarning, match=r"leaves Keras 2\.15\.0 alone"), enabled():
        pass
    monkeypatch.setattr(torch, "__version__", "2.6.0")
    with pytest.raises(RuntimeError, match=r"needs PyTorch 2\.7"):
        cyops.enable()
