"""Under every tracer and transform, each module and function is right or refuses by name."""

import io
import pickle
from contextlib import nullcontext
from functools import partial

import pytest

pytest.importorskip("torch")

import numpy as np
import torch
from support import run_python
from support.kernel_calls import kernel_calls, kernels_reached
from support.torch_models import (
    GRAPH_MAKERS,
    assert_match,
    both_passes,
    modules,
    random_input,
    tensors,
    wavy_loss,
)
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import cyops.torch
from cyops._recurrent.stack import Stack
from cyops.torch import ctc_loss, row_conv

pytestmark = pytest.mark.filterwarnings("ignore")

BY_NAME = r"^cyops\.torch.*revert"
CALLS = {
    "LSTM": lambda m, x, n: m.inner(x)[0],
    "GRU": lambda m, x, n: m.inner(x)[1],
    "row_conv": lambda m, x, n: row_conv(x, None, m.taps),
    "row_conv-padded": lambda m, x, n: row_conv(
        x.transpose(0, 1), n, m.taps, past=2, batch_first=True
    ),
    "row_conv-ragged": lambda m, x, n: row_conv(x[:, 0], n, m.taps),
    "row_conv-centred": lambda m, x, n: row_conv(x[:, 0], n, m.taps, past=1),
    "ctc_loss": lambda m, x, n: ctc_loss(x[:, 0] * m.taps[0], n, [1, 1, 3], m.label_lod),
    "CTCLoss": lambda m, x, n: m.inner(
        (x * m.taps[0]).log_softmax(2), n.new_ones(2, 2), n, n.new_ones(2)
    ),
}
every_call = pytest.mark.parametrize("name", CALLS)


class Model(torch.nn.Module):
    def __init__(self, name, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.name, self.label_lod = name, cyops.LoD([2, 1])
        if name == "CTCLoss":
            self.inner = cyops.torch.CTCLoss(reduction="none")
        if name in ("LSTM", "GRU"):
            self.inner = getattr(cyops.torch, name)(4, 3, dtype=dtype)
        else:
            self.taps = torch.nn.Parameter(torch.randn(3, 4, dtype=dtype))

    def forward(self, x, lengths):
        return CALLS[self.name](self, x, lengths)


def example(*lengths, dtype=torch.float64):
    return torch.randn(sum(lengths), 2, 4, dtype=dtype), torch.tensor(lengths)


def with_gradient(function, x, lengths):
    x = x.detach().requires_grad_()
    y = function(x, lengths)
    return y, torch.autograd.grad(wavy_loss(y), x)


def refused(function, *arguments):
    with pytest.raises(RuntimeError, match=BY_NAME):
        function(*arguments)


OLDEST_DYNAMO = torch.__version__ < "2.8"


@every_call
@pytest.mark.parametrize("mode", [nullcontext, BaseTorchFunctionMode, lambda: torch.device("cpu")])
def test_eager_calls_reach_the_kernels(name, mode):
    model, inputs = Model(name), example(4, 2)
    with mode():
        with kernel_calls() as forward:
            y = model(inputs[0].requires_grad_(), inputs[1])
        backward = kernels_reached(y.sum().backward)
    assert forward and (backward or name == "ctc_loss")  # whose tape is its gradient


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_inference_reaches_the_kernels(monkeypatch, mode):
    calls, forward = [], Stack.forward
    monkeypatch.setattr(Stack, "forward", lambda *a: calls.append(1) or forward(*a))
    with mode():
        Model("LSTM").requires_grad_(False)(*example(4, 2))
    assert calls == [1]


@pytest.mark.slow
def test_the_kernels_run_even_if_cyops_was_imported_in_a_mode():
    run_python("""
        import torch, torch.utils.flop_counter
        with torch.inference_mode(), torch.utils.flop_counter.FlopCounterMode(display=False):
            import cyops.torch
        gru, x = cyops.torch.GRU(2, 3), torch.ones(4, 2)
        from support.kernel_calls import kernels_reached
        assert kernels_reached(gru, x)
        with torch.utils.flop_counter.FlopCounterMode(display=False):
            assert not kernels_reached(gru, x)
    """)


@pytest.mark.slow
def test_the_kernels_run_whichever_dispatch_keys_are_the_default():
    run_python("""
        import torch
        default = torch._C._dispatch_tls_local_include_set
        one_more = torch._C.DispatchKeySet(torch._C.DispatchKey.Conjugate)
        torch._C._dispatch_tls_local_include_set = lambda: default() | one_more
        import cyops.torch
        from support.kernel_calls import kernels_reached
        assert kernels_reached(cyops.torch.GRU(2, 3), torch.ones(4, 2))
    """)


@every_call
@pytest.mark.parametrize("how", GRAPH_MAKERS)
def test_graphs_hold_standard_operators_and_follow_their_inputs(name, how):
    if OLDEST_DYNAMO and how == "strict" and not name.startswith("row_conv"):
        pytest.skip("it cannot export a subclass of torch.nn.RNNBase, a LoD or an exception")
    model, inputs = Model(name), example(4, 2)
    if name == "CTCLoss" and how in ("export", "strict"):  # PyTorch's has no fake kernel
        with pytest.raises(RuntimeError, match=r"cyops\.torch\.CTCLoss cannot be exported"):
            GRAPH_MAKERS[how](model, inputs)
        return
    with torch.no_grad():
        graph = GRAPH_MAKERS[how](model, inputs)
    text = str(graph.inlined_graph) if how == "trace" else str(graph.graph)
    assert not any(mark in text for mark in ("cyops::", "ops.cyops", "PythonOp"))
    others = [example(3, 3), example(1, 5)] + [example(9, 7)] * (how == "trace")
    for inputs in others:
        assert_match(graph(*inputs).nan_to_num(posinf=-1), model(*inputs).nan_to_num(posinf=-1))
    assert_match(with_gradient(graph, *others[0]), with_gradient(model, *others[0]))


@pytest.mark.parametrize("name", ["row_conv-padded", "row_conv-ragged", "ctc_loss"])
def test_graphs_check_their_lengths(name):
    x, lengths = example(4, 2)
    graph = torch.jit.trace(Model(name), (x, lengths))
    for wrong in [[7, 2], [7, -1], *[[3, 2]] * (name != "row_conv-padded")]:
        with pytest.raises(RuntimeError, match="out of"):
            graph(x, torch.tensor(wrong))


@pytest.mark.parametrize("name", ["GRU", "row_conv", "row_conv-padded", "row_conv-ragged"])
def test_onnx_export(name):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnx")
    model, file = Model(name, torch.float32), io.BytesIO()
    with torch.no_grad():
        torch.onnx.export(
            model,
            example(4, 2, dtype=torch.float32),
            file,
            dynamo=False,
            input_names=["x", "lengths"],
            dynamic_axes={"x": [0]},
        )
    session = onnxruntime.InferenceSession(file.getvalue())
    x, lengths = example(2, 7, dtype=torch.float32)
    given = {"x": x.numpy(), "lengths": lengths.numpy()}
    (got,) = session.run(None, {entry.name: given[entry.name] for entry in session.get_inputs()})
    assert_match(torch.from_numpy(got), model(x, lengths))


@every_call
def test_symbolic_trace(name):
    model, inputs = Model(name), example(4, 2)
    graph = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model)))
    assert_match(with_gradient(graph, *inputs), with_gradient(model, *inputs))


def test_symbolic_trace_leaves_hooks_and_mode_to_the_module():
    model, inputs = Model("LSTM"), example(4, 2)
    model.inner.register_forward_hook(lambda _, inputs, result: (2 * result[0], result[1]))
    assert_match(torch.fx.symbolic_trace(model)(*inputs), model(*inputs))
    refused(torch.fx.symbolic_trace, model.inner)  # nor can PyTorch's be the root


@every_call
def test_fake_tensors(name):
    want = Model(name)(*example(4, 2))
    with FakeTensorMode(allow_non_fake_inputs=True):
        model, inputs = Model(name), example(4, 2)
        if name == "CTCLoss":
            refused(model, *inputs)
        else:
            y, (gradient,) = with_gradient(model, *inputs)
            assert (y.shape, gradient.shape) == (want.shape, inputs[0].shape)


@every_call
def test_transforms(name):
    model, (x, lengths) = Model(name), example(4, 2)

    def f(x):
        return model(x, lengths)

    def dual():
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x))).tangent

    jacobian = torch.autograd.functional.jacobian(f, x)
    assert_match(torch.autograd.functional.jacobian(f, x, vectorize=True), jacobian)
    assert_match(torch.func.jacrev(f)(x), jacobian)
    assert_match(torch.func.functionalize(f)(x), f(x))
    if name == "CTCLoss":
        refused(dual)
    else:
        assert_match(dual(), torch.tensordot(jacobian, x, 3))
        assert_match(torch.func.jacfwd(f)(x), jacobian)
    if name in ("LSTM", "GRU"):
        refused(torch.vmap(f), torch.stack([x, -x]))
    else:
        assert_match(torch.vmap(f)(torch.stack([x, -x])), torch.stack([f(x), f(-x)]))


@every_call
def test_a_backward_pass_that_is_traced_alone(name):
    x, lengths = example(4, 2)
    y = Model(name)(x.requires_grad_(), lengths)

    def backward(upstream):
        return torch.autograd.grad(y, x, upstream, retain_graph=True)

    upstream = torch.randn_like(y)
    assert_match(make_fx(backward)(torch.ones_like(y))(upstream), backward(upstream))


def test_dispatch_modes_and_tensor_subclasses_see_pytorchs_operators():
    class Tagged(torch.Tensor):
        pass

    ours, theirs = modules("gru")
    x, _ = random_input(ours)
    counts = []
    for module in (ours, theirs):
        with FlopCounterMode(display=False) as counter:
            module(x)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0
    assert type(ours(x.as_subclass(Tagged))[0]) is Tagged


def test_scripting_is_an_error_whose_advice_works():
    for module in (modules("gru")[0], cyops.torch.CTCLoss()):
        refused(torch.jit.script, torch.nn.Sequential(module))
        torch.jit.script(cyops.torch.revert(module))
    for other in (row_conv, cyops.torch.CRF(4), cyops.torch.Mamba(4)):
        with pytest.raises(RuntimeError, match=r"scripted; use torch.jit.trace or torch.export$"):
            torch.jit.script(other)


@pytest.fixture
def compiled():
    """Compiles with no graph break allowed."""
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        yield partial(torch.compile, fullgraph=True, backend="aot_eager")


def assert_same_bits(got, want):
    torch.testing.assert_close(tensors(got), tensors(want), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["LSTM", "row_conv-padded", "ctc_loss", "CTCLoss"])
def test_compiled_graphs_run_the_kernels(compiled, name):
    model = Model(name)
    function = compiled(model, dynamic=True)
    for inputs in (example(4, 2), example(5, 6)):
        with torch.profiler.profile() as profile:
            got = with_gradient(function, *inputs)
        assert_same_bits(got, with_gradient(model, *inputs))
    assert len({event.name for event in profile.events() if event.name.startswith("cyops::")}) == 2


@pytest.mark.parametrize(
    ("name", "form", "options"),
    [
        ("lstm-projected", "unsorted", {}),
        ("gru", "batch-first", {"dropout": 0.3, "batch_first": True}),
        ("rnn", "unbatched", {}),
    ],
)
def test_compiled_modules_keep_their_tape(compiled, monkeypatch, name, form, options):
    ours, _ = modules(name, **options)
    x, state = random_input(ours, form)
    want = both_passes(ours, x, state)
    if OLDEST_DYNAMO and name != "rnn":  # named tuples break its graph
        compiled = partial(compiled, fullgraph=False)
    tapes, record = [], Stack.forward_with_tape
    monkeypatch.setattr(
        Stack, "forward_with_tape", lambda *a, **k: tapes.append(1) or record(*a, **k)
    )
    assert_same_bits(both_passes(ours, x, state, call=compiled(ours)), want)
    assert len(tapes) == (2 if options else 1)
    with torch.no_grad():
        assert_same_bits(compiled(ours.eval())(x), ours(x))


def test_sizes_may_be_numpy_integers(compiled):
    lstm, x = cyops.torch.LSTM(3, 4, np.int64(2), proj_size=np.int64(2)), torch.randn(5, 2, 3)
    assert_same_bits(compiled(lstm, fullgraph=False)(x), lstm(x))


@pytest.mark.slow
def test_the_import_works_after_the_main_thread_has_ended():
    printed = run_python("""
        import threading, torch._dynamo
        def late():
            threading.main_thread().join()
            import cyops.torch
            print("imported")
        threading.Thread(target=late).start()
    """)
    assert "imported" in printed.stdout


def test_a_transform_inside_a_compiled_graph(compiled):
    model, inputs = Model("row_conv-ragged"), example(4, 2)
    got = compiled(torch.func.grad(lambda *inputs: wavy_loss(model(*inputs))))(*inputs)
    assert_match(got, with_gradient(model, *inputs)[1])


def test_compile_without_allow_rnn_breaks_the_graph_round_a_module():
    ours, _ = modules("lstm")
    taps = torch.randn(3, 19, dtype=torch.float64)

    def step(x):
        y = row_conv(ours(x.sin())[0].tanh(), None, taps)
        loss = ctc_loss(2 * y[:, 0], None, [1, 2], None).sum()
        return loss, torch.autograd.grad(loss, [x, *ours.parameters()])

    x, _ = random_input(ours)
    assert_match(torch.compile(step, backend="aot_eager")(x), step(x))
    assert_match(torch.compile(ours, backend="aot_eager")(x), ours(x))
