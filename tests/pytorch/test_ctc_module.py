"""CTCLoss against torch.nn's, whose gradient is not the derivative: so no gradcheck."""

import pytest
from support import assert_same_on_any_threads

pytest.importorskip("torch")

import torch
from support.torch_models import assert_match, both_dtypes, wavy_loss

import cyops.torch

LENGTHS, COUNTS = [30, 12, 0, 25, 1, 7], [11, 3, 0, 0, 1, 2]


def batch(dtype=torch.float64, classes=6, blank=0):
    """Scores that are not normalised, and padded targets with repeats."""
    torch.manual_seed(0)
    scores = torch.randn(31, len(LENGTHS), classes, dtype=dtype)
    targets = (torch.randint(1, classes, (len(LENGTHS), 12)) + blank) % classes
    return scores, targets, torch.tensor(LENGTHS), torch.tensor(COUNTS)


def both_passes(library, scores, *rest, **options):
    scores = scores.detach().requires_grad_()
    loss = library.CTCLoss(**{"reduction": "none"} | options)(scores, *rest)
    weights = torch.linspace(0.5, 2, loss.numel()).reshape(loss.shape)
    return loss.detach(), *torch.autograd.grad(loss, scores, weights)


def assert_as_pytorch(*arguments, **options):
    """The same loss, and the same gradient wherever PyTorch's is finite."""
    loss, grad = both_passes(cyops.torch, *arguments, **options)
    want_loss, want_grad = both_passes(torch.nn, *arguments, **options)
    tolerance = 1e-4 if loss.dtype == torch.float32 else 1e-10
    torch.testing.assert_close(loss, want_loss, rtol=tolerance, atol=tolerance, equal_nan=True)
    finite = want_grad.isfinite()
    torch.testing.assert_close(grad[finite], want_grad[finite], rtol=tolerance, atol=tolerance)
    with torch.no_grad():
        alone = cyops.torch.CTCLoss(**{"reduction": "none"} | options)(*arguments)
    torch.testing.assert_close(alone, loss, rtol=0, atol=0, equal_nan=True)
    return loss, grad


@both_dtypes
@pytest.mark.kernels
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(("classes", "blank"), [(2, 0), (6, 5), (41, 3)])
def test_matches_pytorch(monkeypatch, dtype, reduction, classes, blank):
    monkeypatch.delattr(torch, "_ctc_loss")  # no sequence is left to PyTorch
    scores, *rest = batch(dtype, classes, blank)
    for form in (scores, scores.log_softmax(2), scores + 2):
        assert_as_pytorch(form, *rest, blank=blank, reduction=reduction)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_every_form_of_argument(reduction):
    scores, targets, lengths, counts = batch()
    joined = targets[torch.arange(12) < counts[:, None]]
    spoiled = torch.where(torch.arange(12) < counts[:, None], targets, -100)
    padding = torch.arange(31)[:, None, None] >= lengths[:, None]
    for arguments in [
        (scores, joined, lengths, counts),
        (scores, joined.int(), lengths.int(), counts.byte()),
        (scores, targets.float(), tuple(LENGTHS), COUNTS),
        (scores, targets.T.contiguous().T, lengths[:, None], counts[:, None]),
        (scores.masked_fill(padding, torch.nan), spoiled, lengths, counts),
        (scores.transpose(0, 1).contiguous().transpose(0, 1), targets, lengths, counts),
        (scores.transpose(0, 2).contiguous().transpose(0, 2), targets, lengths, counts),
        (scores[:, :1].expand_as(scores), targets, lengths, counts),
        (scores, joined[:0], lengths, 0 * counts),
        (scores[:, 0], targets[0, :11], lengths[0], counts[0]),
        (scores[:, 0], targets[:1], (30,), (11,)),
        (scores, targets, list(lengths), list(counts)),
    ]:
        assert_as_pytorch(*arguments, reduction=reduction)


@both_dtypes
@pytest.mark.kernels
@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("value", [-torch.inf, torch.inf, torch.nan, -3e38, -1e30, 88.5])
def test_extreme_scores(dtype, zero_infinity, value):
    scores, targets, *rest = batch(dtype)
    targets[1, :3] = torch.tensor([1, 2, 2])
    clean = both_passes(cyops.torch, scores, targets, *rest)
    # A class that is no label, the blank, a label too soon, a label throughout; a whole row.
    places = [(4, 1, 5), (4, 1, 0), (0, 1, 2), (slice(None), 1, 1), (4, 1)]
    for place in places:
        spoiled = scores.clone()
        spoiled[place] = value
        loss, grad = assert_as_pytorch(spoiled, targets, *rest, zero_infinity=zero_infinity)
        assert torch.equal(loss[2:], clean[0][2:])
        assert torch.equal(grad[:, 2:], clean[1][:, 2:])


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_targets_that_do_not_fit_or_hold_the_blank(zero_infinity):
    scores, targets, lengths, _ = batch()
    targets[0, [2, 10]] = 0
    targets[5] = 3
    counts = torch.tensor([11, 3, 1, 0, 2, 5])
    loss, grad = assert_as_pytorch(scores, targets, lengths, counts, zero_infinity=zero_infinity)
    assert loss[[2, 4, 5]].tolist() == [0 if zero_infinity else torch.inf] * 3
    assert grad.isfinite().all() == zero_infinity


@pytest.mark.kernels
def test_long_sequences_have_the_same_bits_on_any_threads():
    torch.manual_seed(0)
    scores = torch.randn(900, 3, 40).log_softmax(2)
    rest = torch.randint(1, 40, (3, 200)), (900, 700, 30), (200, 90, 4)
    assert_same_on_any_threads(lambda: both_passes(cyops.torch, scores, *rest))
    want = both_passes(torch.nn, scores.double(), *rest)
    assert_match(both_passes(cyops.torch, scores, *rest), [part.float() for part in want])


@pytest.mark.parametrize(
    "change",
    [
        {1: torch.ones(5, 12)},
        {1: torch.ones(6, 10)},
        {1: torch.ones(18)},
        {1: torch.ones(6, 12, 1)},
        {2: torch.tensor([32] * 6)},
        {2: torch.tensor([-1] * 6)},
        {2: torch.tensor([30] * 5)},
        {2: torch.tensor([30.0] * 6)},
        {3: torch.tensor([-1] * 6)},
        {0: torch.zeros(31, 6, 6).half()},
        {0: torch.zeros(0, 6, 6)},
    ],
)
def test_bad_input_raises_the_type_that_pytorch_raises(change):
    arguments = (dict(enumerate(batch())) | change).values()
    for library in (torch.nn, cyops.torch):
        with pytest.raises(RuntimeError):
            library.CTCLoss()(*arguments)


def test_classes_that_do_not_exist():
    scores, targets, *rest = batch()
    for blank in (-1, 6):
        with pytest.raises(RuntimeError, match="blank must be in label range"):
            cyops.torch.CTCLoss(blank)(scores, targets, *rest)
    for label in (-1, 6):  # PyTorch reads outside the row
        with pytest.raises(RuntimeError, match=f"classes from 0 to 5, got {label}"):
            cyops.torch.CTCLoss()(scores, torch.full_like(targets, label), *rest)


def test_autocast_computes_in_float32():
    with torch.autocast("cpu"):
        got, want = (both_passes(x, *batch(torch.bfloat16)) for x in (cyops.torch, torch.nn))
    assert_match(got[0], want[0])
    torch.testing.assert_close(got[1], want[1])


def test_arguments_may_be_resized_and_reused():
    scores, *rest = batch()
    want = torch.autograd.grad(torch.nn.CTCLoss()(scores.requires_grad_(), *rest), scores)
    loss = cyops.torch.CTCLoss()(scores, *rest)
    for tensor in rest:
        tensor.resize_(1000).zero_()
    assert_match(torch.autograd.grad(loss, scores), want)
    assert scores.untyped_storage().resizable()


def test_a_second_derivative_is_refused():
    scores, *rest = batch()
    loss = wavy_loss(cyops.torch.CTCLoss()(scores.requires_grad_(), *rest))
    (slope,) = torch.autograd.grad(loss, scores, create_graph=True)
    assert_match(slope, torch.autograd.grad(loss, scores))
    with pytest.raises(RuntimeError, match=r"cyops\.torch\.CTCLoss has no second derivatives"):
        slope.sum().backward()
