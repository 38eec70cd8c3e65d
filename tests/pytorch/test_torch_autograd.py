"""The modules among PyTorch's machinery: the graph's life, hooks and autocast."""

import weakref
from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from support.torch_models import (
    assert_match,
    assert_same_training,
    both_passes,
    every_form,
    modules,
    random_input,
    tensors,
    wavy_loss,
)
from torch.utils.checkpoint import checkpoint

from cyops._recurrent.stack import Stack


@pytest.fixture
def tapes(monkeypatch):
    """A weak reference to each tape recorded."""
    references = []
    record = Stack.forward_with_tape

    def spy(*arguments, **keywords):
        y, tape = record(*arguments, **keywords)
        references.append(weakref.ref(tape))
        return y, tape

    monkeypatch.setattr(Stack, "forward_with_tape", spy)
    return references


@pytest.mark.parametrize("used", range(3))
def test_unused_results(used):
    ours, theirs = modules("lstm-both-ways")
    x, state = random_input(ours, "unsorted")
    assert_same_training(ours, theirs, x, state, loss=lambda r: wavy_loss(tensors(r)[used]))


@pytest.mark.parametrize("trained", ["x", "h", "c", "bias_hh_l0", "weight_hr_l1_reverse"])
def test_all_else_frozen(trained):
    ours, theirs = modules("lstm-projected")
    x, (h, c) = random_input(ours)
    named = [("x", x), ("h", h), ("c", c), *ours.named_parameters(), *theirs.named_parameters()]
    for name, tensor in named:
        tensor.requires_grad_(name == trained)
    assert_same_training(ours, theirs, x, (h, c))


def test_nothing_to_train_records_no_tape(tapes):
    ours, _ = modules("gru")
    x, state = random_input(ours)
    with torch.no_grad():
        ours(x, state)
    assert not ours.requires_grad_(False)(x.detach())[0].requires_grad
    assert not tapes


@pytest.mark.parametrize("form", ["time-first", "unbatched", "unsorted"])
def test_results_may_be_edited_in_place(form):
    ours, theirs = modules("lstm-projected")
    x, state = random_input(ours, form)
    got = both_passes(ours, x, state, call=lambda *a: [t.mul_(2) for t in tensors(ours(*a))])
    want = both_passes(theirs, x, state, call=lambda *a: [t * 2 for t in tensors(theirs(*a))])
    assert_match(got, want)


@pytest.mark.parametrize("edited", ["x", "weight_ih_l0", "weight_hh_l1"])
def test_editing_what_the_tape_reads_is_an_error(edited):
    ours, _ = modules("gru")
    x, state = random_input(ours)
    loss = wavy_loss(ours(x, state))
    with torch.no_grad():
        getattr(ours, edited, x).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_tape_lives_as_long_as_pytorchs_buffers(tapes):
    ours, _ = modules("gru")
    x, state = random_input(ours)
    y, _ = ours(x, state)
    upstream = torch.randn_like(y)
    (first,) = torch.autograd.grad(y, x, upstream, retain_graph=True)
    assert tapes[0]() is not None
    assert torch.equal(torch.autograd.grad(y, x, upstream)[0], first)
    assert tapes[0]() is None
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        y.backward(upstream)
    ours(x, state)  # a graph that is dropped unused
    assert [tape() for tape in tapes] == [None, None]


def test_a_state_carried_over_chunks_and_gradients_accumulated():
    pair = modules("lstm")
    x, initial = random_input(pair[0])
    for module in pair * 2:
        loss, state = 0, initial
        for chunk in x.split(2):
            y, state = module(chunk, state)
            loss += wavy_loss(y)
        loss.backward()
    assert_match(*([weight.grad for weight in module.parameters()] for module in pair))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_drops_the_tape_and_runs_forward_once_more(tapes, reentrant):
    ours, theirs = modules("gru")
    x, state = random_input(ours)
    loss = wavy_loss(checkpoint(ours, x, state, use_reentrant=reentrant))
    assert all(tape() is None for tape in tapes)
    before = len(tapes)
    loss.backward()
    assert len(tapes) == before + 1
    got = [leaf.grad for leaf in (x, state, *ours.parameters())]
    assert_match(got, both_passes(theirs, x, state)[2:])


def test_hooks_that_move_saved_tensors(tapes):
    ours, theirs = modules("lstm-projected")
    x, state = random_input(ours, "unsorted")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        got = both_passes(ours, x, state)
    assert_match(got, both_passes(theirs, x, state))
    assert len(tapes) == 1


def test_allowed_mutation_of_saved_tensors():
    ours, theirs = modules("gru")
    x, state = random_input(ours)

    def spoil_afterwards(x, state):
        x = x.clone()
        result = ours(x, state)
        x.zero_()
        return result

    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        got = both_passes(ours, x, state, call=spoil_afterwards)
    assert_match(got, both_passes(theirs, x, state))


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize(
    "wrap", [torch.nn.utils.parametrizations.weight_norm, torch.nn.utils.weight_norm]
)
def test_weight_norm(wrap):
    pair = [wrap(module, "weight_hh_l0") for module in modules("lstm")]
    for _ in range(2):
        assert_same_training(*pair, *random_input(pair[0]))
        for module in pair:
            for weight in module.parameters():
                weight.data.add_(0.1)


def test_functional_call():
    ours, theirs = modules("gru")
    x, state = random_input(ours)

    def halved(module, *inputs):
        weights = {name: weight / 2 for name, weight in module.named_parameters()}
        return torch.func.functional_call(module, weights, inputs)

    assert_match(*(both_passes(m, x, state, call=partial(halved, m)) for m in (ours, theirs)))
    assert_same_training(ours, theirs, x, state)


def test_autocast_computes_in_float32():
    ours, theirs = modules("gru", dtype=torch.float32)
    x, state = random_input(ours)
    with torch.autocast("cpu"):
        got = both_passes(ours, x, state, call=lambda x, h: ours(x.bfloat16(), h.bfloat16()))
    x16, h16 = (t.bfloat16().float() for t in (x, state))
    want = both_passes(theirs, x16, h16)
    assert_match(got[:2] + got[4:], want[:2] + want[4:])
    torch.testing.assert_close(got[2:4], want[2:4], rtol=2**-7, atol=1e-5)  # rounded to bfloat16


def test_float64_input_under_autocast_is_narrowed_with_a_warning():
    ours, _ = modules("gru", dtype=torch.float32)
    x, _ = random_input(ours)
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="narrows float64"):
        got = ours(x.double())
    assert_match(got, ours(x))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", ["lstm-projected", "gru", "rnn-relu"])
@every_form
def test_a_gradient_penalty(name, form):
    pair = modules(name, batch_first=form != "time-first")
    x, state = random_input(pair[0], form)

    def penalty(result):
        (slope,) = torch.autograd.grad(wavy_loss(result), tensors(x), create_graph=True)
        return slope.square().sum()

    assert_same_training(*pair, x, state, loss=penalty)
    assert_same_training(*pair, x, None, loss=penalty)


@pytest.mark.parametrize(("form", "units"), [("time-first", 19), ("unsorted", 64)])
def test_storage_may_be_freed_and_moved_between_the_passes(tapes, form, units):
    """As FSDP does. The tape stays good, and no tensor is left unresizable."""
    ours, theirs = modules("lstm-both-ways", units=units)
    x, state = random_input(ours, form)
    indices = x[1:] if form == "unsorted" else []
    occupied = []

    def move_afterwards(x, state):
        result = ours(x, state)
        for tensor in tensors([x, state, *indices, *ours.parameters()]):
            storage, kept = tensor.untyped_storage(), tensor.detach().clone()
            size = storage.nbytes()
            tensor.data.fill_(-1)
            storage.resize_(0)
            occupied.append(torch.full_like(kept, -1))
            storage.resize_(size)
            tensor.data.copy_(kept)
        return result

    assert_match(both_passes(ours, x, state, call=move_afterwards), both_passes(theirs, x, state))
    assert len(tapes) == 1


@pytest.mark.parametrize("spoil", [torch.Tensor.half, lambda t: t[1:] if t.ndim == 1 else t])
def test_a_hook_that_spoils_the_saved_tensors_is_an_error(spoil):
    ours, _ = modules("gru")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: spoil(t.detach()), lambda t: t):
        y, _ = ours(*random_input(ours))
    with pytest.raises(RuntimeError, match="must not change a tensor's shape or dtype"):
        y.sum().backward()
