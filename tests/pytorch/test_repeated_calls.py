"""From its second call on, a module skips the checks of arguments that look the same."""

import pytest

pytest.importorskip("torch")

import torch
from support.torch_models import (
    assert_match,
    assert_same_training,
    every_form,
    modules,
    random_input,
)
from torch.nn.utils.rnn import PackedSequence

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
frames_and_sequences = pytest.mark.parametrize("lengths", [[1, 1], [2, 3]])


@every_form
@frames_and_sequences
@pytest.mark.parametrize("name", ["lstm-projected", "gru"])
def test_they_notice_every_change(name, form, lengths):
    pair = ours, theirs = modules(name, 19, 19, torch.float32, batch_first=form != "time-first")
    changes = [
        lambda m: None,
        lambda m: m.bias_hh_l1.data.add_(1),
        lambda m: m.weight_ih_l1.data.mul_(2),
        lambda m: m.weight_hh_l0.untyped_storage().resize_(100_000),
        lambda m: setattr(m, "bias_ih_l0", torch.nn.Parameter(-m.bias_ih_l0)),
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
        for given in (state, state, None, None):
            assert_same_training(ours, theirs, x, given)
            with torch.no_grad():
                torch.manual_seed(0)
                got = ours(x, given)
                torch.manual_seed(0)
                assert_match(got, theirs(x, given))


@every_form
def test_they_follow_the_lengths_and_the_batch(form):
    ours, theirs = modules("lstm-both-ways", batch_first=form != "time-first")
    for lengths in 2 * [[3, 2], [4, 7], [1, 1], [2, 1], [1], [5], [2, 6, 2]]:
        x, state = random_input(ours, form, lengths)
        assert_same_training(ours, theirs, x, state)
        assert_same_training(ours, theirs, x, None)


@frames_and_sequences
def test_they_take_strided_negated_and_expanded_tensors(lengths):
    ours, theirs = modules("lstm")
    x, (h, c) = random_input(ours, lengths=lengths)
    for change in [
        lambda t: t,
        lambda t: torch.stack([t, t], -1)[..., 1],
        lambda t: t._neg_view(),
        lambda t: t[:, :1].expand_as(t),
    ]:
        assert_same_training(ours, theirs, change(x), (change(h), change(c)))


def test_a_strided_weight_swapped_between_the_passes_acts_as_a_contiguous_one():
    gradients = []
    for arrange in (torch.Tensor.contiguous, lambda weight: weight.T.contiguous().T):
        ours, _ = modules("gru")
        x, h = random_input(ours)
        ours.weight_hh_l0.data = arrange(ours.weight_hh_l0.data)
        ours(x, h)
        y, _ = ours(x, h)
        ours.weight_hh_l0.data = arrange(2 * ours.weight_hh_l0.data)
        gradients.append(torch.autograd.grad(y.sum(), h))
    assert_match(*gradients)


@frames_and_sequences
def test_they_still_refuse_bad_input(lengths):
    ours, _ = modules("gru")
    x, h = random_input(ours, lengths=lengths)
    for _ in range(2):
        ours(x, h)
    bad_x = [x[..., 1:], x[:, :1], x[:, 0], x.to("meta"), x.to_sparse()]
    for bad in [*((part, h) for part in bad_x), (x, h[:1]), (x, h.float()), (x, (h,))]:
        with pytest.raises((RuntimeError, TypeError), match=r"(input|hx) must"):
            ours(*bad)
    ours.bias_hh_l0.data = ours.bias_hh_l0.data[:3]
    with pytest.raises(RuntimeError, match="bias_hh_l0 must have shape"):
        ours(x, h)


def test_they_still_check_a_packed_batch():
    ours, _ = modules("gru")
    x, h = random_input(ours, "packed", [3, 2])
    for _ in range(2):
        ours(x, h)
    for sizes, message in [([2, 2], "sum to the 5 rows"), ([3, 2], "hx must have shape")]:
        with pytest.raises(RuntimeError, match=message):
            ours(PackedSequence(x.data, torch.tensor(sizes)), h)
