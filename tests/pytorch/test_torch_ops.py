"""The differentiable row convolution and CTC loss against PyTorch's own operators."""

import pytest

pytest.importorskip("torch")

import torch
from support.torch_models import LENGTHS, assert_match, both_dtypes, wavy_loss
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence, pad_sequence

from cyops.torch import ctc_loss, row_conv

LABELS, LABEL_LENGTHS = [1, 3, 3, 4, 4, 1, 3, 1], [1, 3, 0, 2, 2]


def leaf(*shape, dtype=torch.float64):
    torch.manual_seed(sum(shape))
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def with_gradients(result, *inputs):
    return result, torch.autograd.grad(wavy_loss(result), inputs)


@both_dtypes
@pytest.mark.parametrize("form", ["ragged", "time-first", "batch-first"])
def test_row_conv_matches_conv1d(dtype, form):
    x, weight = leaf(sum(LENGTHS), 7, dtype=dtype), leaf(7, 4, dtype=dtype).T
    batch_first = form == "batch-first"
    join = torch.cat if form == "ragged" else lambda parts: pad_sequence(parts, batch_first)
    want = [
        functional.conv1d(functional.pad(part.T, (0, 3)), weight.T[:, None], groups=7).T
        for part in x.split(LENGTHS)
    ]
    lengths = torch.tensor(LENGTHS)
    got = row_conv(join(x.split(LENGTHS)), lengths, weight, batch_first=batch_first)
    lengths.zero_()
    assert_match(with_gradients(got, x, weight), with_gradients(join(want), x, weight))


def test_row_conv_promotes_mixed_precision():
    x, weight = leaf(5, 3, dtype=torch.float32), leaf(2, 3)
    got, want = row_conv(x, None, weight), row_conv(x.double(), None, weight)
    assert_match(with_gradients(got, x, weight), with_gradients(want, x, weight))


@both_dtypes
@pytest.mark.parametrize("blank", [0, 2])
@pytest.mark.parametrize("label_lengths", [LABEL_LENGTHS, [3, 1, 0, 2, 2]], ids=["fit", "too-long"])
def test_ctc_loss_matches_pytorch(dtype, blank, label_lengths):
    logits, labels = leaf(sum(LENGTHS), 5, dtype=dtype), torch.tensor(LABELS)
    options = {"blank": blank, "zero_infinity": True}
    log_probs = pad_sequence(logits.log_softmax(1).split(LENGTHS))
    want = functional.ctc_loss(
        log_probs, labels, LENGTHS, label_lengths, reduction="none", **options
    )
    got = ctc_loss(logits, torch.tensor(LENGTHS), labels, label_lengths, **options)
    assert_match(with_gradients(got, logits), with_gradients(want, logits))
    assert_match(ctc_loss(logits.detach(), LENGTHS, LABELS, label_lengths, **options), want)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: row_conv(x, LENGTHS, x[:2]),
        lambda x: ctc_loss(x, LENGTHS, LABELS, LABEL_LENGTHS),
    ],
    ids=["row_conv", "ctc_loss"],
)
class TestBothOperators:
    def test_gradcheck(self, call):
        assert torch.autograd.gradcheck(call, leaf(sum(LENGTHS), 5))

    def test_autocast_computes_in_float32(self, call):
        x = leaf(sum(LENGTHS), 5, dtype=torch.bfloat16)
        with torch.autocast("cpu"):
            got = call(x)
        assert_match(got, call(x.float()))

    def test_second_derivatives(self, call):
        x = leaf(sum(LENGTHS), 5)
        got = torch.autograd.grad(wavy_loss(call(x)), x, create_graph=True)
        assert_match(got, with_gradients(call(x), x)[1])
        assert torch.autograd.gradgradcheck(call, x, fast_mode=True)

    def test_bad_lengths_have_one_message_on_any_device(self, call):
        for device in ("cpu", "meta"):
            with pytest.raises(ValueError, match="lod must sum to the 17 rows"):
                call(leaf(sum(LENGTHS) - 1, 5).to(device))


def test_a_packed_sequence_is_refused_with_the_way_out():
    packed = pack_sequence([leaf(3, 5), leaf(2, 5)])
    with pytest.raises(TypeError, match=r"time order.*cyops\.torch\.CTCLoss"):
        ctc_loss(packed, [3, 2], [1, 2], [1, 1])
    with pytest.raises(TypeError, match=r"time order.*pad_packed_sequence"):
        row_conv(packed, [3, 2], leaf(2, 5))


def test_every_argument_stays_resizable():
    x, weight, upstream = leaf(5, 4), leaf(2, 4), torch.ones(2).double()
    lod, labels, counts = torch.tensor([3, 2]), torch.tensor([1, 2]), torch.tensor([1, 1])
    ctc_loss(row_conv(x, lod, weight), list(lod), labels, counts).backward(upstream)
    for tensor in (x, weight, upstream, lod, labels, counts):
        assert tensor.untyped_storage().resizable()
