"""What every CTC call makes of padded logits, probabilities, label lists and masks."""

import numpy as np
import pytest
from support import assert_same_bits

import cyops

LOD, LABELS, LABEL_LOD = [7, 0, 12, 3], [1, 2, 2, 3, 1], [2, 0, 2, 1]
DECODER = cyops.CTCDecoder(["", " ", "a", "b"])
CALLS = {
    "loss": lambda x, lod, **o: cyops.ctc_loss(x, lod, LABELS, LABEL_LOD, **o),
    "grad": lambda x, lod, **o: cyops.ctc_loss_and_grad(x, lod, LABELS, LABEL_LOD, **o)[0],
    "align": lambda x, lod, **o: cyops.ctc_align(x, lod, LABELS, LABEL_LOD, **o),
    "greedy": lambda x, lod, **o: cyops.ctc_greedy_decode(x, lod, **o)[0],
    "decoder": lambda x, lod, **o: [found[0].score for found in DECODER(x, lod, **o)],
    "words": lambda x, lod, **o: [h.score for h in DECODER.align(x, lod, ["a"] * 4, **o)],
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
both_orders = pytest.mark.parametrize("batch_first", [False, True])
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def logits(rng):
    return rng.normal(size=(sum(LOD), 4)).astype(np.float32)


def padded(x, batch_first, value):
    """With two steps to spare."""
    rows = np.pad(cyops.pad(x, LOD, value=value), [(0, 2), (0, 0), (0, 0)], constant_values=value)
    return rows.swapaxes(0, 1) if batch_first else rows


@every_call
@both_orders
def test_padded_logits_give_the_same_bits(call, logits, batch_first):
    x = padded(logits, batch_first, np.nan)
    assert_same_bits(call(x, LOD, batch_first=batch_first), call(logits, LOD))
    assert_same_bits(call(logits, LOD, batch_first=batch_first), call(logits, LOD))
    full = padded(logits, batch_first, 0).tolist()
    assert_same_bits(*(call(full, lod, batch_first=batch_first) for lod in (None, [14] * 4)))
    with pytest.raises(ValueError, match="batch_first"):
        call(x, LOD)
    with pytest.raises(ValueError, match="a length for each of the 14 padded sequences"):
        call(x, LOD, batch_first=not batch_first)


@both_orders
def test_the_gradient_has_the_form_of_the_logits(logits, batch_first):
    x = padded(logits, batch_first, np.nan)
    got = cyops.ctc_loss_and_grad(x, LOD, LABELS, LABEL_LOD, batch_first=batch_first)[1]
    want = cyops.ctc_loss_and_grad(logits, LOD, LABELS, LABEL_LOD)[1]
    assert_same_bits(got, padded(want, batch_first, 0))


@every_call
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_probabilities_get_a_warning(call, logits, dtype):
    log_probs = cyops.log_softmax(logits)
    with pytest.warns(UserWarning, match="look like probabilities.*logarithms") as caught:
        call(np.exp(log_probs).astype(dtype), LOD)
    assert [warning.filename for warning in caught] == [__file__]
    for scores in (log_probs, np.zeros_like(logits), np.abs(logits) % 1):
        call(scores, LOD)


def test_probabilities_in_streams_and_in_pytorch():
    rows = np.full((6, 4), 0.25)
    with pytest.warns(UserWarning, match="probabilities"):
        DECODER.stream().push(rows)
    torch = pytest.importorskip("torch")
    from cyops.torch import CTCLoss, ctc_loss

    with pytest.warns(UserWarning, match="probabilities"):
        ctc_loss(torch.tensor(rows), None, [1], None)
    with pytest.warns(UserWarning, match="probabilities"):
        CTCLoss()(torch.tensor(rows), torch.tensor([1]), (6,), (1,))


@pytest.mark.parametrize("labels", [[[1, 2], [3]], [[1], [3]]])
def test_a_list_of_label_lists_is_sent_to_pack(logits, labels):
    with pytest.raises(ValueError, match=r"cyops\.pack"):
        cyops.ctc_loss(logits, [20, 2], labels, None)


@pytest.mark.parametrize(
    "mask", [np.ones((2, 3), int), np.ones((2, 3), bool), [[True] * 3], [[1, 1, 0]]]
)
def test_a_mask_as_lod_is_sent_to_indexing(mask):
    x = np.zeros((len(mask), 3, 4))
    for call in (DECODER, cyops.ctc_greedy_decode, cyops.GRU(4, 2)):
        with pytest.raises((TypeError, ValueError), match=r"x\[mask\]"):
            call(x, mask, batch_first=True)
