import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    AWKWARD,
    assert_close,
    assert_same_bits,
    assert_same_on_any_threads,
    finite_differences,
    run_python,
)
from support.memory import measures_memory

from cyops import LoD, ctc_greedy_decode, ctc_loss, ctc_loss_and_grad, log_softmax, unpack

pytestmark = pytest.mark.kernels

DTYPES = [np.float32, np.float64]
GRADIENT_TOLERANCE = {np.float32: 5e-5, np.float64: 1e-9}
inf, nan = np.inf, np.nan


def arrivals(emitted, states):
    """The log-probability of reaching each state at each step, before that step's emission."""
    may_skip = np.where(states[2:] != states[:-2], 0, -inf)
    table = np.full(emitted.shape, -inf)
    table[0, :2] = 0
    for t in range(1, len(table)):
        table[t] = before = table[t - 1] + emitted[t - 1]
        table[t, 1:] = np.logaddexp(table[t, 1:], before[:-1])
        table[t, 2:] = np.logaddexp(table[t, 2:], before[:-2] + may_skip)
    return table


def twin_of_one(logits, labels, blank):
    if len(logits) == 0:
        return inf if len(labels) else 0, logits
    log_p = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    emitted = log_p[:, states]
    paths = arrivals(emitted, states) + emitted + np.flip(arrivals(np.flip(emitted), states[::-1]))
    total = np.logaddexp.reduce(paths, axis=1, keepdims=True)
    if total[0, 0] == -inf:
        return inf, np.zeros_like(logits)
    posterior = np.exp(paths - total) @ np.eye(logits.shape[1])[states]
    return -total[0, 0], np.exp(log_p) - posterior


def assert_matches_twin(logits, lod, labels, label_lod, blank=0):
    pairs = zip(unpack(np.float64(logits), lod), unpack(labels, label_lod), strict=True)
    want_loss, want_grad = zip(*(twin_of_one(*pair, blank) for pair in pairs), strict=True)
    loss, grad = ctc_loss_and_grad(logits, lod, labels, label_lod, blank=blank)
    assert loss.dtype == grad.dtype == logits.dtype
    for got, want in zip(loss, want_loss, strict=True):
        assert_close(got, want)
    assert_close(grad, np.concatenate(want_grad), GRADIENT_TOLERANCE[logits.dtype.type])
    assert_same_bits(ctc_loss(logits, lod, labels, label_lod, blank=blank), loss)
    return loss, grad


def batch(rng, lod, label_lod, classes, dtype=np.float32, scale=2, blank=0):
    logits = (scale * rng.standard_normal((sum(lod), classes))).astype(dtype)
    labels = (blank + rng.integers(1, classes, sum(label_lod))) % classes
    return logits, lod, labels, label_lod


def collapsed(path, blank=0):
    return [label for label, _ in itertools.groupby(path) if label != blank]


@pytest.mark.parametrize("dtype", DTYPES)
def test_equally_likely_classes(dtype):
    loss = ctc_loss(np.zeros((9, 3), dtype), [3, 3, 3], [1, 1, 1], [1, 2, 0])
    np.testing.assert_allclose(loss, [1.504077, 3.295837, 3.295837], rtol=0, atol=1e-6)


@pytest.mark.parametrize("labels", [[], [2], [1, 1], [1, 2, 1], [2, 2, 1], [1, 2, 2, 1]])
def test_is_the_sum_over_all_paths(rng, labels):
    log_p = log_softmax(rng.standard_normal((5, 3)))
    paths = [path for path in itertools.product(range(3), repeat=5) if collapsed(path) == labels]
    total = sum(np.exp(log_p[range(5), path].sum()) for path in paths)
    assert_close(ctc_loss(log_p, None, labels, None), [-np.log(total)])


@given(
    sizes=st.lists(st.tuples(st.integers(0, 70), st.integers(0, 35)), min_size=1, max_size=4),
    classes=st.sampled_from([2, 3, 16, 29, 70]),
    blank=st.integers(0, 69),
    scale=st.sampled_from([0, 1, 30, 1000]),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(sorted(AWKWARD)),
)
def test_any_batch_and_layout(sizes, classes, blank, scale, dtype, layout):
    blank %= classes
    rng = np.random.default_rng(np.ravel(sizes))
    arguments = batch(rng, *zip(*sizes, strict=True), classes, dtype, scale, blank)
    want = assert_matches_twin(*arguments, blank)
    held = [AWKWARD[layout](np.asarray(argument)) for argument in arguments]
    assert_same_bits(ctc_loss_and_grad(*held, blank=blank), want)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_small_label_count(rng, dtype):
    assert_matches_twin(*batch(rng, [n + n // 3 for n in range(50)], range(50), 11, dtype))


def test_gradient_matches_finite_differences(rng):
    arguments = batch(rng, [7, 0, 3, 9], [3, 0, 0, 4], 4, np.float64)
    want = finite_differences(lambda: ctc_loss(*arguments).sum(), arguments[0])
    assert_close(ctc_loss_and_grad(*arguments)[1], want, 1e-7)


@pytest.mark.parametrize("dtype", DTYPES)
def test_matches_pytorch(rng, dtype):
    torch = pytest.importorskip("torch")
    lod, label_lod = [200, 1, 57, 900, 3], [40, 0, 20, 300, 4]
    logits, _, labels, _ = arguments = batch(rng, lod, label_lod, 29, dtype, blank=28)
    x = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    padded = torch.nn.utils.rnn.pad_sequence(x.log_softmax(1).split(lod))
    want = torch.nn.functional.ctc_loss(
        padded, torch.tensor(labels), lod, label_lod, 28, "none", zero_infinity=True
    )
    want.sum().backward()
    loss, grad = ctc_loss_and_grad(*arguments, blank=28, zero_infinity=True)
    assert_close(loss, want.detach().numpy())
    assert_close(grad, x.grad.numpy(), GRADIENT_TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("zero_infinity", [False, True])
def test_impossible_alignments_affect_their_own_sequence(rng, dtype, zero_infinity):
    logits = rng.standard_normal((11, 3)).astype(dtype)
    logits[3:7, 2] = -inf
    loss, grad = ctc_loss_and_grad(
        logits, [2, 1, 0, 4, 4], [1, 1, 1, 2, 1, 2, 1, 2], [2, 2, 1, 1, 2],
        zero_infinity=zero_infinity,
    )  # fmt: skip
    assert loss[:4].tolist() == [0 if zero_infinity else inf] * 4
    assert not grad[:7].any()
    assert_same_bits((loss[4:], grad[7:]), ctc_loss_and_grad(logits[7:], None, [1, 2], None))


def test_empty_batches():
    for lod in ([], [0, 0]):
        logits = np.zeros((0, 3), np.float32)
        assert_same_bits(ctc_loss_and_grad(logits, lod, [], lod), (np.float32(lod), logits))
        labels, label_lod = ctc_greedy_decode(logits, lod)
        assert (labels.tolist(), label_lod) == ([], LoD(lod))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mask", [-inf, -1e4, -1e9, np.finfo(np.float32).min])
def test_masked_logits(rng, dtype, mask):
    logits, *rest = batch(rng, [60, 40], [9, 3], 6, dtype)
    logits[rng.random(logits.shape) < 0.15] = mask
    loss, grad = assert_matches_twin(logits, *rest)
    assert loss.max() < 1000
    assert not grad[logits == mask].any()


@pytest.mark.parametrize("gap", [1e3, 1e5, 1e7, 1e9])
def test_float32_with_a_label_that_is_all_but_ruled_out(rng, gap):
    logits, lod, labels, label_lod = batch(rng, [9, 30], [2, 6], 5)
    logits[9:, labels[4]] = -gap
    assert_matches_twin(logits, lod, labels, label_lod)


def test_a_loss_beyond_float32_is_infinite():
    loss, grad = ctc_loss_and_grad(np.float32([[-3e38, 0]] * 2), None, [], None)
    assert (loss.tolist(), grad.any()) == ([inf], False)


@pytest.mark.parametrize("bad", [nan, inf])
@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_stays_in_its_sequence(rng, dtype, bad):
    logits, *rest = batch(rng, [5, 6, 7], [2, 0, 3], 20, dtype)
    loss, grad = ctc_loss_and_grad(logits, *rest)
    logits[8, 19] = bad
    loss[1] = grad[5:11] = nan
    assert_same_bits(ctc_loss_and_grad(logits, *rest, zero_infinity=True), (loss, grad))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["flat", "peaked", "mismatched"])
def test_long_sequences(rng, dtype, kind):
    steps = 12_000
    logits, lod, labels, label_lod = batch(rng, [steps], [40], 9, dtype, scale=1)
    if kind == "peaked":
        logits[:, 0] += 12
        logits[np.arange(40) * 300, labels] += 24
    if kind == "mismatched":  # the likely beginnings lead nowhere
        logits[range(steps), rng.integers(0, 9, steps)] += 30
        logits[np.arange(40) * 2, labels] += 200
        logits[-steps // 2 :, labels[0]] += 40
    loss, grad = ctc_loss_and_grad(logits, lod, labels, label_lod)
    want_loss, want_grad = twin_of_one(np.float64(logits), labels, 0)
    assert_close(loss, [want_loss])
    assert_close(grad, want_grad, GRADIENT_TOLERANCE[dtype])


def test_a_long_and_confident_sequence_keeps_its_small_loss(rng):
    path = rng.integers(0, 9, 5000) * (rng.random(5000) < 0.02)
    logits = np.float32(rng.standard_normal((5000, 9)) + 19 * np.eye(9)[path])
    labels = np.array(collapsed(path))
    loss, _ = assert_matches_twin(logits, [5000], labels, [len(labels)])
    assert loss[0] < 0.01


def test_a_long_sequence_with_many_labels():
    steps, count = 8000, 2000
    arguments = np.zeros((steps, 3), np.float32), None, [1, 2] * (count // 2), None
    want = steps * math.log(3) - math.log(math.comb(steps + count, 2 * count))
    assert_close(ctc_loss(*arguments), [want])
    assert_close(ctc_loss_and_grad(*arguments)[0], [want])


@measures_memory
def test_memory_does_not_follow_steps_times_labels():
    run_python("""
        import numpy as np, cyops
        from support.memory import peak_growth
        steps, count = 8000, 2000
        arguments = np.zeros((steps, 3), np.float32), None, [1, 2] * (count // 2), None
        cyops.ctc_loss_and_grad(arguments[0][:9], None, [1], None)  # brings the code into memory
        assert peak_growth(lambda: cyops.ctc_loss(*arguments)) < 1e6
        assert 1e6 < peak_growth(lambda: cyops.ctc_loss_and_grad(*arguments)) < steps * count
    """)


@pytest.mark.parametrize("dtype", DTYPES)
def test_same_bits_on_any_threads_and_in_any_batch(rng, dtype):
    lod = rng.integers(0, 400, 40)
    logits, _, labels, label_lod = arguments = batch(rng, lod, lod // 4, 29, dtype)
    assert_same_on_any_threads(lambda: ctc_loss_and_grad(*arguments))
    repeated = np.tile(logits, (4, 1)), np.tile(lod, 4)  # enough for threads, even at 16 lanes
    assert_same_on_any_threads(lambda: ctc_greedy_decode(*repeated)[0])
    pairs = zip(unpack(logits, lod), unpack(labels, label_lod), strict=True)
    alone = zip(*(ctc_loss_and_grad(x, None, own, None) for x, own in pairs), strict=True)
    assert_same_bits(ctc_loss_and_grad(*arguments), [np.concatenate(parts) for parts in alone])


@given(
    lod=st.lists(st.integers(0, 30), min_size=1, max_size=5),
    classes=st.integers(1, 70),
    blank=st.integers(0, 69),
    dtype=st.sampled_from([*DTYPES, np.float16]),
    layout=st.sampled_from(sorted(AWKWARD)),
)
def test_greedy_decode(lod, classes, blank, dtype, layout):
    blank %= classes
    logits = np.random.default_rng(lod).integers(-9, 0, (sum(lod), classes)).astype(dtype)
    labels, label_lod = ctc_greedy_decode(AWKWARD[layout](logits), lod, blank=blank)
    want = [collapsed(x.argmax(1), blank) for x in unpack(logits, lod)]
    assert [own.tolist() for own in unpack(labels, label_lod)] == want


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("classes", [161, 320, 321, 384, 385, 901])
@pytest.mark.parametrize("peak", [1, inf, nan])
def test_greedy_decode_finds_the_first_peak_among_many_classes(rng, classes, dtype, peak):
    logits, first = np.full((classes, classes), -inf, dtype), np.arange(classes)
    logits[first, first] = logits[first, rng.integers(first, classes)] = peak
    logits[::2, -1] = peak
    assert ctc_greedy_decode(logits)[0].tolist() == [*range(1, classes)]


def test_greedy_decode_edges():
    labels, label_lod = ctc_greedy_decode(2 * np.eye(3)[[1, 1, 0, 1, 1, 2]], [4, 0, 2])
    assert (labels.tolist(), label_lod) == ([1, 1, 1, 2], LoD([2, 0, 2]))
    logits = [[-inf, -inf, -inf], [0, nan, 9], [0, 1, inf]]
    assert ctc_greedy_decode(logits)[0].tolist() == [1, 2]


@pytest.mark.parametrize("function", [ctc_loss, ctc_loss_and_grad])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"labels": [1, -1]}, ValueError, "labels must be classes from 0 to 2.*got -1 at index 1"),
        ({"labels": [3, 1]}, ValueError, "labels must be classes.*got 3"),
        ({"labels": [1, 0]}, ValueError, "other than the blank, 0, got 0"),
        ({"blank": 2}, ValueError, "other than the blank, 2, got 2"),
        ({"labels": [1, 1.5]}, ValueError, "labels must hold whole numbers"),
        ({"labels": [[1], [2]]}, ValueError, "labels must be 1-D"),
        ({"labels": "ab"}, TypeError, "labels must hold integers"),
        ({"label_lod": [2]}, ValueError, "label_lod must have a length for each of the 2"),
        ({"label_lod": [2, 1]}, ValueError, "label_lod must sum to the 2"),
        ({"lod": [2, 2]}, ValueError, "lod must sum to the 5 rows of logits"),
        ({"logits": np.zeros((5, 1, 3))}, ValueError, "logits must be 2-D"),
        ({"logits": np.zeros((5, 0))}, ValueError, "blank must be below the 0 classes"),
        ({"logits": None}, TypeError, "logits must be an array"),
        ({"blank": -4}, ValueError, "blank must be at least -3"),
        ({"blank": 3}, ValueError, "blank must be below the 3 classes"),
        ({"zero_infinity": "no"}, TypeError, "zero_infinity must be True or False"),
    ],
)
def test_bad_input(function, change, error, message):
    good = {"logits": np.zeros((5, 3)), "lod": [2, 3], "labels": [1, 2], "label_lod": [1, 1]}
    with pytest.raises(error, match=message):
        function(**good | change)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_needed_class_that_is_masked(dtype):
    """Either the gradient is right, or the labels count as impossible."""
    loss, grad = ctc_loss_and_grad(np.array([[0, -1e14, 0]] * 3, dtype), None, [1], None)
    assert_close(loss, [1e14], 1e-6)
    assert_close(grad[:, 1], [-1 / 3] * 3, 1e-6)
    for mask in (-1e16, -1e30, np.finfo(dtype).min):
        loss, grad = ctc_loss_and_grad(np.array([[0, mask, 0]] * 3, dtype), None, [1], None)
        assert (loss[0], grad.any()) == (inf, False)


@pytest.mark.parametrize("blank", [-1, -2, -5])
def test_a_negative_blank_counts_from_the_last_class(rng, blank):
    arguments = batch(rng, [9, 7], [3, 2], 5, blank=5 + blank)
    for function in (ctc_loss, ctc_loss_and_grad):
        got, want = (function(*arguments, blank=b) for b in (blank, 5 + blank))
        assert_same_bits(got, want)
    labels, _ = ctc_greedy_decode(arguments[0], blank=blank)
    assert labels.tolist() == collapsed(arguments[0].argmax(1), 5 + blank)
