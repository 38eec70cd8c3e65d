"""Weights and inputs may change between calls, between the passes, and under a call."""

from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from support import run_python
from support.torch_models import (
    assert_match,
    assert_same_training,
    both_passes,
    every_form,
    modules,
    random_input,
    wavy_loss,
)
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils.rnn import PackedSequence

from cyops._kernels import FLOAT64
from cyops.torch._recurrent.operator import RECURRENCE

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
frames_and_sequences = pytest.mark.parametrize("lengths", [[1, 1], [2, 3]])


@every_form
@frames_and_sequences
@pytest.mark.parametrize("name", ["lstm-projected", "gru"])
def test_a_call_notices_every_change(name, form, lengths):
    pair = ours, theirs = modules(name, 19, 19, torch.float32, batch_first=form != "time-first")
    changes = [
        lambda m: None,
        lambda m: m.bias_hh_l1.data.add_(1),
        lambda m: m.weight_ih_l1.data.mul_(2),
        lambda m: m.weight_hh_l0.untyped_storage().resize_(100_000),
        lambda m: setattr(m, "bias_ih_l0", torch.nn.Parameter(-m.bias_ih_l0)),
        lambda m: setattr(m, "bias_hh_l0", m.bias_ih_l0),
        lambda m: m.flatten_parameters(),
        lambda m: m.double(),
        lambda m: setattr(m, "dropout", 0.5),
        lambda m: m.eval(),
        lambda m: m.weight_ih_l0.data.mul_(2),
        lambda m: setattr(m.weight_ih_l0, "data", m.weight_ih_l0.data.view(19, -1).T),
    ]
    for change in changes:
        for module in pair:
            change(module)
        x, state = random_input(ours, form, lengths)
        for given in (state, None):
            assert_same_training(ours, theirs, x, given)
            with torch.no_grad():
                torch.manual_seed(0)
                got = ours(x, given)
                torch.manual_seed(0)
                assert_match(got, theirs(x, given))


@frames_and_sequences
def test_strided_negated_and_expanded_tensors(lengths):
    ours, theirs = modules("lstm")
    x, (h, c) = random_input(ours, lengths=lengths)
    for change in [
        lambda t: t,
        lambda t: torch.stack([t, t], -1)[..., 1],
        lambda t: t._neg_view(),
        lambda t: t[:, :1].expand_as(t),
    ]:
        assert_same_training(ours, theirs, change(x), (change(h), change(c)))


@frames_and_sequences
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, lambda w: w.mT.contiguous().mT])
def test_data_replaced_between_the_passes_leaves_the_gradients(lengths, create_graph, arrange):
    ours, theirs = modules("gru")
    x, h = random_input(ours, lengths=lengths)
    want = both_passes(theirs, x, h)[2:]
    ours.weight_hh_l0.data = arrange(ours.weight_hh_l0.data)
    loss = wavy_loss(ours(x, h))
    for tensor in (x, ours.weight_hh_l0, ours.weight_ih_l1):
        tensor.data = arrange(2 * tensor.data)
    got = torch.autograd.grad(loss, [x, h, *ours.parameters()], create_graph=create_graph)
    assert_match(got, want)


@pytest.mark.parametrize("name", ["gru", "rnn"])
def test_the_input_of_a_frozen_module_may_be_edited_in_place(name):
    pair = [module.requires_grad_(False) for module in modules(name, 19, 19)]
    x, h = random_input(pair[0])

    def residual(module, x, h):
        x = 1 * x
        x += module(x, h)[0]
        return x

    assert_match(*(both_passes(m, x, h, call=partial(residual, m)) for m in pair))


@frames_and_sequences
@pytest.mark.parametrize("size", [0, 8])
@pytest.mark.parametrize("name", ["x", "h", "weight_hh_l0", "bias_ih_l1"])
def test_a_storage_that_is_too_small_is_an_error(lengths, name, size):
    ours, _ = modules("gru")
    x, h = random_input(ours, lengths=lengths)
    loss = wavy_loss(ours(x, h))
    dict(ours.named_parameters(), x=x, h=h)[name].untyped_storage().resize_(size)
    with pytest.raises(RuntimeError, match="must lie within its storage"):
        ours(x, h)
    if name != "h":  # which the tape holds
        with pytest.raises(RuntimeError, match="must lie within its storage"):
            loss.backward()


@frames_and_sequences
@pytest.mark.parametrize("training", [False, True])
def test_a_call_holds_the_weights_that_it_reads(monkeypatch, lengths, training):
    """Another thread may replace them while the kernels run, which release the GIL."""
    ours, theirs = modules("gru")
    x, h = random_input(ours, lengths=lengths)
    run, storages = FLOAT64.run_forward, []

    def replace_first(*arguments, **options):
        for weight in ours.parameters():
            storages.append(StorageWeakRef(weight.untyped_storage()))
            weight.data = weight.data.clone()
        assert not any(storage.expired() for storage in storages)
        return run(*arguments, **options)

    monkeypatch.setattr(FLOAT64, "run_forward", replace_first)
    with torch.set_grad_enabled(training):
        assert_match(ours(x, h), theirs(x, h))
    assert storages
    assert all(storage.expired() for storage in storages)


@pytest.mark.slow
def test_another_thread_may_replace_the_weights():
    run_python("""
        import threading, torch, cyops.torch
        gru, x = cyops.torch.GRU(512, 512).requires_grad_(False), torch.randn(2, 2, 512)
        want, done = [gru(x)[0], gru(x[:1])[0]], threading.Event()

        def replace():
            while not done.is_set():
                for weight in gru.parameters():
                    weight.data = weight.data.clone()

        threading.Thread(target=replace, daemon=True).start()
        for _ in range(50):
            torch.testing.assert_close([gru(x)[0], gru(x[:1])[0]], want, rtol=0, atol=0)
        done.set()
        [thread.join() for thread in threading.enumerate()[1:]]
    """)


@frames_and_sequences
def test_a_bias_that_changes_during_a_call_leaves_no_trace(monkeypatch, lengths):
    ours, theirs = modules("gru")
    x, h = random_input(ours, lengths=lengths)
    pack = FLOAT64.pack_layers

    def pack_another_bias(*arguments, **options):
        ours.bias_ih_l0.data.neg_()
        layers = pack(*arguments, **options)
        ours.bias_ih_l0.data.neg_()
        return layers

    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(FLOAT64, "pack_layers", pack_another_bias)
        assert not torch.allclose(ours(x, h)[0], theirs(x, h)[0])
    with torch.no_grad():
        assert_match(ours(x, h), theirs(x, h))


@every_form
@pytest.mark.parametrize("name", ["lstm", "lstm-projected", "gru", "rnn"])
def test_the_short_way_for_frames_has_the_bits_of_the_general_one(monkeypatch, name, form):
    ours, _ = modules(name, batch_first=form != "time-first")
    x, state = random_input(ours, form, [1, 1])
    want = ours(x, state)
    if not isinstance(x, PackedSequence) and not ours.bidirectional:
        monkeypatch.setattr(RECURRENCE, "run", None)
    with torch.no_grad():
        torch.testing.assert_close(ours(x, state), want, rtol=0, atol=0)


@frames_and_sequences
def test_bad_input_is_refused_after_good(lengths):
    ours, _ = modules("gru")
    x, h = random_input(ours, lengths=lengths)
    ours(x, h)
    bad_x = [x[..., 1:], x[:, :1], x[:, 0], x.to("meta"), x.to_sparse()]
    for bad in [*((part, h) for part in bad_x), (x, h[:1]), (x, h.float()), (x, (h,))]:
        with pytest.raises((RuntimeError, TypeError), match=r"(input|hx) must"):
            ours(*bad)
    bias = ours.bias_hh_l0.detach()
    for bad in (bias[:3], bias.float(), bias.half(), bias.to("meta"), bias.to_sparse(), None):
        ours.bias_hh_l0 = None if bad is None else torch.nn.Parameter(bad)
        with pytest.raises((RuntimeError, TypeError), match="bias_hh_l0 must"):
            ours(x, h)


def test_a_packed_batch_must_match_its_rows_and_its_state():
    ours, _ = modules("gru")
    x, h = random_input(ours, "packed", [3, 2])
    for sizes, message in [([2, 2], "sum to the 5 rows"), ([3, 2], "hx must have shape")]:
        with pytest.raises(RuntimeError, match=message):
            ours(PackedSequence(x.data, torch.tensor(sizes)), h)


@frames_and_sequences
@pytest.mark.parametrize(
    ("name", "value"),
    [("bidirectional", True), ("bias", False), *(("num_layers", n) for n in (0, 1, 3))],
)
def test_options_that_no_longer_match_the_weights_are_refused(lengths, name, value):
    ours, _ = modules("gru", 19, 19)
    x, _ = random_input(ours, lengths=lengths)
    setattr(ours, name, value)
    with torch.no_grad(), pytest.raises(RuntimeError, match="must match the weights"):
        ours(x)


def test_zero_gradients_that_autograd_does_not_store():
    pair = modules("gru")
    x, _ = random_input(pair[0])

    def penalised(module):
        (slope,) = torch.autograd.grad(module(x)[0].abs().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum() + module(x)[0].sgn().sum(), x)

    assert_match(*map(penalised, pair))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_call_that_pytorch_takes_over_draws_its_random_numbers(dtype):
    x, results = torch.randn(3, 2, 5, dtype=dtype), []
    for module in modules("gru", dtype=dtype):
        torch.nn.utils.parametrize.register_parametrization(
            module, "weight_ih_l0", torch.nn.Dropout()
        )
        torch.manual_seed(0)
        call = torch.func.grad(lambda x, module=module: module(x)[0].sum())
        results.append(call(x) if dtype == torch.float32 else module(x)[0])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@frames_and_sequences
@pytest.mark.parametrize("training", [False, True])
def test_a_weight_replaced_in_pytorchs_own_list_counts(lengths, training):
    pair = modules("lstm")
    x, state = random_input(pair[0], lengths=lengths)
    for change in [
        lambda m: m._flat_weights.__setitem__(1, 2 * m.weight_hh_l0),
        lambda m: setattr(m, "weight_hh_l0", torch.nn.Parameter(-m.weight_hh_l0)),
        lambda m: m._flat_weights.__setitem__(0, 3 * m.weight_ih_l0),
    ]:
        with torch.set_grad_enabled(training):
            assert_match(*[(change(module), module(x, state))[1] for module in pair])
