"""Modules that `quantize` has frozen."""

import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from copy import copy, deepcopy

import pytest

pytest.importorskip("torch")

import numpy as np
import torch
from support import SAVED
from support.torch_habits import LooksAtWeights
from support.torch_models import (
    CONFIGS,
    assert_match,
    assert_same_training,
    both_dtypes,
    every_form,
    every_module,
    modules,
    random_input,
    tensors,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, prune

import cyops.torch
from cyops.torch import quantize, revert

every_format = pytest.mark.parametrize("weights", ["int8", "int16", "float32"])


def frozen(name="lstm", weights="int8", **options):
    return quantize(modules(name, dtype=torch.float32, **options)[1], weights)


def assert_equal(got, want):
    torch.testing.assert_close(tensors(got), tensors(want), rtol=0, atol=0)


def refused(function, *arguments):
    with pytest.raises(RuntimeError, match=r"cyops\.torch\.revert"):
        function(*arguments)


@every_module
@pytest.mark.parametrize(("weights", "inputs"), [("int8", None), ("int16", "int8")])
def test_the_bits_are_the_quantised_layers(name, weights, inputs):
    kind, config = CONFIGS[name]
    for module in modules(name, dtype=torch.float32):
        layer = getattr(cyops, kind)(5, 19, **config)
        layer.load_state_dict(module.state_dict())
        layer, x = layer.quantize(weights, input_dtype=inputs), torch.randn(6, 3, 5)
        assert quantize(module, weights, input_dtype=inputs) is module
        assert isinstance(module, getattr(torch.nn, kind))
        y, state = layer(x.numpy(), [4, 0, 6])
        want = [y, *(state if kind == "LSTM" else [state])]
        assert_equal(module(x, lengths=[4, 0, 6]), [*map(torch.from_numpy, want)])
        want = {name: torch.from_numpy(array) for name, array in layer.state_dict().items()}
        torch.testing.assert_close(module.state_dict(), want, rtol=0, atol=0)


@every_module
@every_form
@both_dtypes
def test_it_keeps_its_inputs(name, form, dtype):
    ours, theirs = modules(name, dtype=dtype, batch_first=form == "batch-first")
    x, state = random_input(ours, form)
    quantize(ours, "float32")
    for given in (state, None):
        got, want = ours(x, given), theirs(x, given)
        assert type(got[0]) is type(want[0])
        torch.testing.assert_close(tensors(got), tensors(want), rtol=0, atol=1e-5)


def test_bad_input_has_the_modules_errors():
    module, x = frozen(), torch.randn(6, 2, 5)
    with pytest.raises(RuntimeError, match="input_size = 5"):
        module(x[..., :4])
    with pytest.raises(ValueError, match="weights' dtype"):
        module(x.double())
    with pytest.raises(RuntimeError, match=r"hx\[1\] must have shape"):
        module(x, (torch.zeros(1, 2, 19), torch.zeros(1, 3, 19)))
    with pytest.raises(RuntimeError, match="hx must have the input's dtype"):
        module(x, torch.zeros(2, 1, 2, 19, dtype=torch.float64))
    refused(module, x.to("meta"))
    module.hidden_size = 20
    refused(module, x)


@every_format
def test_libraries_may_look_at_the_weights(weights):
    torch.manual_seed(0)
    theirs, x = LooksAtWeights(), torch.randn(6, 2, 4)
    ours = quantize(deepcopy(theirs), weights)
    assert type(ours.output) is torch.nn.Linear
    assert [(n, p.shape, p.dtype, p.device) for n, p in ours.named_parameters()] == [
        (n, p.shape, p.dtype, p.device) for n, p in theirs.named_parameters()
    ]
    assert [*ours.state_dict()] == [*theirs.state_dict()]
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            tolerance = 0.01 if weights == "int8" else 1e-4
            torch.testing.assert_close(ours.to("cpu")(x), theirs(x), rtol=0, atol=tolerance)
    assert f"frozen={weights}" in repr(ours) and "(24, 4)" in repr(ours.rnn.weight_ih_l0)


def test_no_floats_are_kept():
    module = torch.nn.LSTM(64, 64)
    module(torch.zeros(2, 64))
    old = [weakref.ref(weight) for weight in module.parameters()]
    floats = len(pickle.dumps(module))
    quantize(module, "int8", input_dtype="int8")
    module.state_dict()
    assert module.to("cpu").float().cpu().to(torch.float32) is module
    gc.collect()
    assert not any(reference() is not None for reference in old)
    assert all(weight.untyped_storage().nbytes() == 4 for weight in module.parameters())
    assert len(pickle.dumps(module)) < 0.33 * floats


@pytest.mark.parametrize(
    "use",
    [
        torch.sum,
        torch.clone,
        np.from_dlpack,
        torch.nn.init.zeros_,
        lambda w: w[0],
        lambda w: w.t(),
        lambda w: w.double(),
        lambda w: w.detach().mul_(2),
        lambda w: w.data.fill_(1),
        lambda w: setattr(w, "data", torch.zeros(w.shape)),
        lambda w: torch.zeros(w.shape).copy_(w),
        lambda w: torch.cat([w, w]),
        lambda w: torch.nn.functional.linear(torch.ones(5), w),
        lambda w: cyops.torch.row_conv(torch.ones(9, 5), None, w),
    ],
)
def test_a_weights_values_cannot_be_used(use):
    refused(use, frozen().weight_ih_l0)


@pytest.mark.parametrize("use", [np.asarray, torch.Tensor.tolist, torch.Tensor.numpy])
def test_nor_can_they_leave_pytorch(use):
    with pytest.raises(RuntimeError, match="tensor subclasses"):
        use(frozen().weight_ih_l0)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "weight_hh_l0", torch.nn.Parameter(torch.zeros(76, 19))),
        lambda m: setattr(m, "weight_hh_l0", frozen().weight_hh_l0),
        lambda m: m.to_empty(device="cpu"),
        lambda m: m.reset_parameters(),
        lambda m: m.double(),
        lambda m: m.half(),
        lambda m: m.to("meta"),
        lambda m: prune.l1_unstructured(m, "weight_hh_l0", 0.5),
    ],
)
def test_a_change_is_never_ignored(change):
    module = frozen()
    refused(lambda: (change(module), module(torch.randn(6, 2, 5))))


def test_a_refused_move_loses_nothing():
    module, x = frozen(), torch.randn(6, 2, 5)
    want = module(x)
    refused(module.double)
    assert_equal([module(x), deepcopy(module)(x)], [want, want])


def test_other_threads_may_call_it_during_a_move_or_a_load():
    module, x = frozen(weights="float32"), torch.randn(6, 2, 5)
    weights, want = module.state_dict(), module(x)
    with ThreadPoolExecutor(1) as pool:
        calls = [pool.submit(module, x) for _ in range(2000)]
        while not calls[-1].done():
            module.to("cpu").load_state_dict(weights)
    assert all(torch.equal(call.result()[0], want[0]) for call in calls)


def test_reverting_a_shallow_copy_leaves_the_original():
    module, x = frozen(), torch.randn(6, 2, 5)
    want = module(x)
    revert(copy(module))
    assert_equal(module(x), want)


def test_a_tensor_subclass_is_named():
    with pytest.raises(RuntimeError, match="only plain tensors, not subclasses"):
        frozen()(torch.randn(6, 2, 5).as_subclass(type("Tagged", (torch.Tensor,), {})))


def test_backward():
    module, head = frozen(), torch.nn.Linear(19, 1)
    head(module(torch.randn(6, 2, 5))[0]).sum().backward()
    assert head.weight.grad.any()
    x, state = random_input(module)
    refused(module(x)[0].sum().backward)
    refused(module(x.detach(), state)[1][1].sum().backward)


def test_dropout_needs_eval():
    module, x = frozen("gru", dropout=0.5), torch.randn(6, 2, 5)
    with pytest.raises(RuntimeError, match=r"needs eval\(\)"):
        module(x)
    assert_equal(module.eval()(x), frozen("gru")(x))


@pytest.mark.filterwarnings("ignore")
def test_tracers():
    model, x = torch.nn.Sequential(frozen("gru")), torch.randn(6, 2, 5)
    refused(torch.jit.trace, model, x)
    refused(torch.jit.script, model)
    refused(make_fx(model), x)
    refused(torch.func.jacrev(model), x)
    refused(lambda: torch.export.export(model, (x,), strict=False))
    for allow_rnn in (False, True):
        torch.compiler.reset()
        with torch._dynamo.config.patch(allow_rnn=allow_rnn):
            assert_equal(torch.compile(model, backend="aot_eager")(x), model(x))
    if torch.__version__ >= "2.8":
        torch.compiler.reset()
        with torch._dynamo.config.patch(allow_rnn=True):
            refused(torch.compile(model, backend="aot_eager", fullgraph=True), x)
        refused(lambda: torch.export.export(model, (x,), strict=True))


@every_format
@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_quantises_anew(weights, assign):
    module, other, x = frozen(weights=weights), torch.nn.LSTM(5, 19), torch.randn(6, 2, 5)
    module.load_state_dict(other.state_dict(), assign=assign)
    want = quantize(other, weights)(x)
    assert_equal(module(x), want)
    module.load_state_dict(module.state_dict())
    assert_match(module(x), want)
    missing, _ = module.load_state_dict({"bias_ih_l0": torch.ones(76)}, strict=False)
    assert len(missing) == 3 and module.state_dict()["bias_ih_l0"].eq(1).all()


def test_weights_that_cannot_be_loaded_leave_the_old_ones():
    module, x = frozen(), torch.randn(6, 2, 5)
    want = module(x)
    with pytest.raises(ValueError, match="weight_hh_l0 must be finite"):
        module.load_state_dict(module.state_dict() | {"weight_hh_l0": torch.ones(76, 19) / 0})
    with pytest.raises(RuntimeError, match="size mismatch"):
        module.load_state_dict(torch.nn.LSTM(5, 18).state_dict())
    assert_equal(module(x), want)


@every_format
def test_copies_and_pickles(weights):
    module, x, file = frozen("gru-both-ways", weights), torch.randn(6, 2, 5), io.BytesIO()
    torch.save(module, file)
    assert b"cyops.torch._" not in pickle.dumps(module)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (deepcopy(module), loaded):
        assert_equal(twin(x), module(x))
        twin.load_state_dict({name: 0 * w for name, w in module.state_dict().items()})
        assert module(x)[0].any() and not twin(x)[0].any()


def test_a_stored_pickle_loads():
    model, x, want = torch.load(SAVED / "frozen_modules.pt", weights_only=False)
    assert "frozen=int8" in repr(model[0]) and isinstance(model[1], cyops.torch.LSTM)
    assert_match([module(x) for module in model], want)


@both_dtypes
def test_revert_gives_a_float_module(dtype):
    ours, theirs = modules("lstm-projected", dtype=dtype)
    calls = []
    for module in (ours, theirs):
        module.bias_ih_l1.requires_grad_(False)
    ours.register_forward_hook(lambda *_: calls.append(1))
    with torch.inference_mode():
        theirs_now = quantize(quantize(ours, "int16"), "int8").state_dict()
        assert type(revert(ours)) is torch.nn.LSTM and vars(ours).keys() == vars(theirs).keys()
    theirs.load_state_dict(theirs_now)
    assert_same_training(ours, theirs, *random_input(ours))
    assert calls == [1]


def test_dtypes_in_other_forms():
    x = torch.randn(6, 2, 5)
    for dtype in ("INT8", np.int8, torch.int8):
        assert_equal(frozen(weights=dtype)(x), frozen()(x))


@pytest.mark.parametrize(
    ("last", "arguments", "message"),
    [
        (lambda m: m, {"dtype": "int4"}, "dtype must be one of int8, int16, float32"),
        (lambda m: m, {"dtype": "float32", "input_dtype": "int8"}, "input_dtype must be None"),
        (lambda m: m.half(), {}, r"model\.1\.weight_ih_l0 must be float32 or float64 on the CPU"),
        (lambda m: parametrizations.weight_norm(m, "weight_hh_l0"), {}, "remove_parametrizations"),
        (lambda m: prune.l1_unstructured(m, "weight_hh_l0", 0.5), {}, "prune.remove"),
        (lambda m: (m.bias_hh_l0.data.fill_(torch.nan), m)[1], {}, r"model\.1, .* finite"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(last, arguments, message):
    model = torch.nn.ModuleList([torch.nn.GRU(4, 5), last(torch.nn.GRU(4, 5))])
    with pytest.raises(ValueError, match=message):
        quantize(model, **{"dtype": "int8"} | arguments)
    assert type(model[0]) is torch.nn.GRU and model[0].weight_ih_l0.any()
