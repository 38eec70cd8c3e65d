"""Modules that `quantize` has frozen."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from copy import copy, deepcopy

import pytest

pytest.importorskip("torch")

import numpy as np
import torch
from support import SAVED, run_python
from support.kernel_calls import kernels_reached
from support.torch_habits import LooksAtWeights
from support.torch_models import (
    CONFIGS,
    assert_match,
    both_dtypes,
    every_form,
    every_module,
    modules,
    random_input,
    tensors,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, parametrize, prune

import cyops.torch
from cyops.torch import quantize, revert

every_format = pytest.mark.parametrize("weights", ["int8", "int16", "float32"])


def frozen(name="lstm", weights="int8", **options):
    return quantize(modules(name, dtype=torch.float32, **options)[1], weights)


def assert_equal(got, want):
    torch.testing.assert_close(tensors(got), tensors(want), rtol=0, atol=0)


def through_a_file(value, weights_only=False):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


def assert_is_of_its_weights(module):
    """It computes what a module frozen now, from the values that it shows, computes."""
    other, x = torch.nn.LSTM(5, 19), torch.randn(6, 2, 5)
    other.load_state_dict(module.state_dict())
    for steps in (x[:1], x):
        with torch.no_grad():
            assert_equal(module(steps), quantize(other, "int8")(steps))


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
        torch.testing.assert_close(through_a_file(module).state_dict(), want, rtol=0, atol=0)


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
    assert f"cyops=frozen {weights}" in repr(ours)
    assert repr(ours.rnn.weight_ih_l0) == repr(theirs.rnn.weight_ih_l0)


def test_a_pickle_holds_only_the_integers():
    module = torch.nn.LSTM(64, 64)
    floats = len(pickle.dumps(module))
    quantize(module, "int8", input_dtype="int8")
    for twin in (module, deepcopy(module), through_a_file(module)):
        assert len(pickle.dumps(twin)) < 0.33 * floats


def through_data(weight):
    other = torch.nn.Parameter(torch.empty(0))
    other.data = weight
    return other


@pytest.mark.parametrize(
    "read",
    [
        torch.clone,
        deepcopy,
        through_data,
        lambda w: w.t().t(),
        lambda w: torch.nn.Parameter(w.data),
        lambda w: torch.tensor(w.tolist()),
        lambda w: torch.tensor(w.detach().numpy()),
        lambda w: torch.nn.functional.linear(torch.eye(5), w).t(),
        lambda w: cyops.torch.row_conv(w, None, torch.ones(1, 5)),
        lambda w: through_a_file({"weight": w}, weights_only=True)["weight"],
    ],
)
def test_a_read_gives_the_true_values(read):
    want = modules("lstm", dtype=torch.float32)[1].weight_ih_l0
    assert torch.equal(read(frozen().weight_ih_l0), want)


def test_checkpoints_of_its_weights_are_plain():
    module, stock = frozen(), modules("lstm", dtype=torch.float32)[1]
    for take in (torch.nn.Module.state_dict, lambda m: dict(m.named_parameters())):
        assert b"cyops" not in pickle.dumps(take(module))
        for got in (through_a_file(take(module), weights_only=True), deepcopy(take(module))):
            assert_equal([*got.values()], [*take(stock).values()])
            assert [*map(type, got.values())] == [*map(type, take(stock).values())]


def fused_step(module):
    module.weight_hh_l0.grad = torch.ones(76, 19)
    torch.optim.SGD([module.weight_hh_l0], lr=0.1, fused=True).step()


def through_a_vector(module):
    vector = torch.randn(sum(weight.numel() for weight in module.parameters()))
    torch.nn.utils.vector_to_parameters(vector, module.parameters())
    module(torch.ones(1, 5))
    vector.zero_()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        fused_step,
        through_a_vector,
        lambda m: m.reset_parameters(),
        lambda m: m.weight_hh_l0.mul_(2),
        lambda m: m.weight_hh_l0.data.mul_(2),
        lambda m: m.weight_hh_l0.data[:38].t().data.mul_(2),
        lambda m: m.weight_hh_l0.chunk(4)[1].data.fill_(1),
        lambda m: m.bias_ih_l0.detach().data.add_(1),
        lambda m: [value.copy_(-value) for value in m.state_dict().values()],
        lambda m: [value.data.copy_(-value) for value in m.state_dict().values()],
        lambda m: setattr(m.weight_hh_l0, "data", torch.ones(76, 19)),
        lambda m: setattr(m, "weight_hh_l0", torch.nn.Parameter(torch.zeros(76, 19))),
        lambda m: m.load_state_dict(torch.nn.LSTM(5, 19).state_dict(), assign=True),
    ],
)
def test_a_write_takes_effect(write, mode):
    module, x = frozen(), torch.randn(6, 2, 5)
    before = module(x)[0]
    with mode():
        write(module)
    assert not torch.equal(module(x)[0], before)
    assert_is_of_its_weights(module)
    module.bias_hh_l0.data.add_(1)  # and the weights are still watched
    assert_is_of_its_weights(module)


@pytest.mark.slow
def test_a_collective_counts_as_a_write(tmp_path):
    run_python(
        f"""
        import os, torch, cyops.torch
        from torch import distributed
        store = distributed.FileStore({str(tmp_path / "store")!r}, 1)
        distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        gru, x = cyops.torch.quantize(torch.nn.GRU(2, 3), "float32"), torch.ones(4, 2)
        for weight in gru.parameters():
            distributed.all_gather([weight.data], torch.zeros(weight.shape))
        assert not gru(x)[0].any()
        os._exit(0)  # as PyTorch can deadlock in destroying a group that has just worked
    """,
        GLOO_SOCKET_IFNAME="lo",
    )


@pytest.mark.parametrize(
    "export", [np.asarray, lambda w: w.numpy(), lambda w: w.data.cpu().view(-1).numpy()]
)
def test_numpys_views_are_read_only(export):
    with pytest.raises(ValueError, match="read-only"):
        export(frozen().state_dict()["weight_ih_l0"])[...] = 0


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.half(),
        lambda m: m.to("meta"),
        lambda m: m.weight_hh_l0.data.fill_(torch.nan),
        lambda m: prune.l1_unstructured(m, "weight_hh_l0", 0.5),
        lambda m: parametrize.register_parametrization(m, "weight_hh_l0", torch.nn.Tanh()),
    ],
)
def test_weights_that_cannot_be_packed_are_refused_in_every_call(change):
    module = frozen()
    change(module)
    for _ in range(2):
        refused(module, torch.randn(6, 2, 5))


def test_a_move_loses_nothing():
    module, x = frozen(), torch.randn(6, 2, 5)
    want = module(x)
    assert_equal(module.double()(x.double())[0].float(), want[0])
    assert_equal(module.float().share_memory()(x), want)


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        module = torch.nn.LSTM(5, 19)
        weights = [*module.parameters()]
        quantize(module, "int8")
        for twin in (module, deepcopy(module), through_a_file(module)):
            twin.weight_hh_l0.data.mul_(2)
            assert_is_of_its_weights(twin)
    assert [*map(id, revert(module).parameters())] == [*map(id, weights)]


@pytest.mark.parametrize("duplicate", [lambda model: model, deepcopy, through_a_file])
def test_ties_hold(duplicate):
    first, second, head = torch.nn.GRU(4, 5), torch.nn.GRU(4, 5), torch.nn.Linear(4, 15)
    head.weight, second.weight_hh_l0 = first.weight_ih_l0, first.weight_hh_l0
    model, x = quantize(torch.nn.ModuleList([first, second, head]), "int8"), torch.ones(3, 4)
    twin = duplicate(duplicate(model))
    assert twin[2].weight is twin[0].weight_ih_l0 and twin[1].weight_hh_l0 is twin[0].weight_hh_l0
    assert_equal([part(x) for part in twin], [part(x) for part in model])
    assert torch.equal(twin[0].weight_hh_l0, first.weight_hh_l0) or duplicate is through_a_file
    before = twin[0](x)[0]
    twin[2](x).sum().backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    assert not torch.equal(twin[0](x)[0], before)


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
    twin = revert(copy(module))
    twin.weight_hh_l0.data.mul_(2)
    quantize(twin, "int8")
    assert_is_of_its_weights(module)


@pytest.mark.filterwarnings("ignore")
def test_other_models_may_take_or_share_its_weights():
    module, x = frozen(), torch.randn(6, 2, 5)
    taker, sharer, head = cyops.torch.LSTM(5, 19), cyops.torch.LSTM(5, 19), torch.nn.Linear(5, 76)
    taker.load_state_dict(module.state_dict(), assign=True)
    assert {*map(type, taker.parameters())} == {torch.nn.Parameter}
    sharer.weight_ih_l0 = head.weight = module.weight_ih_l0
    assert "run_backward" in kernels_reached(sharer(x)[0].sum().backward)
    assert module.weight_ih_l0.grad.any()
    torch.compiler.reset()
    compiled = torch.compile(head, fullgraph=torch.__version__ >= "2.8", backend="aot_eager")
    assert_equal(compiled(x), head(x))
    assert f"{module.state_dict()['bias_ih_l0'][0]:.2f}" == f"{module.bias_ih_l0.tolist()[0]:.2f}"


def test_a_tensor_subclass_is_named():
    with pytest.raises(RuntimeError, match="only plain tensors, not subclasses"):
        frozen()(torch.randn(6, 2, 5).as_subclass(type("Tagged", (torch.Tensor,), {})))


def test_training_through_it_is_an_error_and_after_it_needs_no_grad():
    module, head, x = frozen(), torch.nn.Linear(19, 1), torch.randn(6, 2, 5)
    for steps in (x, x[:1]):
        refused(head(module(steps)[0]).sum().backward)
    with torch.no_grad():
        y, _ = module(x)
    head(y).sum().backward()
    head(module.requires_grad_(False)(x)[0]).sum().backward()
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


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_parent_may_look_at_the_weights():
    model, x = quantize(LooksAtWeights(), "int8"), torch.randn(6, 2, 4)
    torch.compiler.reset()
    assert_match(torch.compile(model, backend="aot_eager")(x), model(x))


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
    assert "cyops=frozen int8" in repr(model[0]) and isinstance(model[1], cyops.torch.LSTM)
    assert_match([module(x) for module in model], want)


@both_dtypes
def test_revert_gives_the_same_parameters_and_an_earlier_optimiser_trains_them(dtype):
    ours, theirs = modules("lstm-projected", dtype=dtype)
    for module in (ours, theirs):
        module.bias_ih_l1.requires_grad_(False)
    weights, calls = [*ours.parameters()], []
    optimisers = [torch.optim.SGD(module.parameters(), 0.1) for module in (ours, theirs)]
    ours.register_forward_hook(lambda *_: calls.append(1))
    with torch.inference_mode():
        quantize(quantize(ours, "int16"), "int8")
        assert type(revert(ours)) is torch.nn.LSTM and vars(ours).keys() == vars(theirs).keys()
    assert [(id(w), type(w)) for w in ours.parameters()] == [
        (id(w), torch.nn.Parameter) for w in weights
    ]
    x, _ = random_input(ours)
    for module, optimiser in zip((ours, theirs), optimisers, strict=True):
        module(x)[0].sum().backward()
        optimiser.step()
    assert_equal([*ours.parameters()], [*theirs.parameters()])
    assert calls == [1]


def test_dtypes_in_other_forms():
    x = torch.randn(6, 2, 5)
    for dtype in ("INT8", np.int8, torch.int8, torch.qint8):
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
