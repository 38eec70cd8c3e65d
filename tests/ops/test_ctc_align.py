import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import AWKWARD, assert_close, assert_same_bits, assert_same_on_any_threads, run_python
from support.memory import measures_memory
from support.paths import every_path, normalised, spans_of

from cyops import ctc_align, ctc_greedy_decode, ctc_loss, unpack

pytestmark = pytest.mark.kernels

inf, nan = np.inf, np.nan


def best_score(log_probs, labels, blank):
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    may_skip = np.where(states[2:] != states[:-2], 0, -inf)
    scores = np.where(np.arange(len(states)) == 0, 0, -inf)
    for row in log_probs:
        before = scores.copy()
        scores[1:] = np.maximum(scores[1:], before[:-1])
        scores[2:] = np.maximum(scores[2:], before[:-2] + may_skip)
        scores += row[states]
    return scores[-2:].max()


def assert_is_best(logits, labels, found, blank=0):
    log_probs = normalised(logits)
    want = best_score(log_probs, labels, blank)
    assert found.log_prob.dtype == found.confidence.dtype == logits.dtype
    assert_close(found.log_prob, [want])
    if want == -inf:
        assert {*found.start, *found.stop} <= {-1} and not found.confidence.any()
        return
    spans = list(zip(labels, found.start, found.stop, strict=True))
    path = np.full(len(logits), blank)
    for label, start, stop in spans:
        path[start:stop] = label
    assert spans_of(path, blank) == spans
    assert_close(log_probs[np.arange(len(path)), path].sum(), want)  # to float64's tolerance
    assert_close(found.confidence, [np.exp(log_probs[a:b, label]).mean() for label, a, b in spans])


@pytest.mark.parametrize("blank", [0, -1])
@pytest.mark.parametrize("rows", range(7))
def test_against_every_path(rng, rows, blank):
    logits, best = rng.normal(0, 2, (rows, 3)), {}
    for score, spans in sorted(every_path(normalised(logits), blank % 3)):
        best[tuple(label for label, _, _ in spans)] = score, spans
    for labels, (score, spans) in best.items():
        found = ctc_align(logits, None, labels, None, blank=blank)
        assert list(zip(labels, found.start, found.stop, strict=True)) == spans
        assert_close(found.log_prob, [score])


@given(
    sizes=st.lists(st.tuples(st.integers(0, 90), st.integers(0, 45)), min_size=1, max_size=3),
    classes=st.integers(2, 40),
    dtype=st.sampled_from([np.float32, np.float64]),
    layout=st.sampled_from(list(AWKWARD)),
)
def test_any_batch_and_layout(sizes, classes, dtype, layout):
    rng = np.random.default_rng(classes)
    lod, label_lod = zip(*sizes, strict=True)
    logits = rng.normal(0, 3, (sum(lod), classes)).astype(dtype)
    labels = rng.integers(1, classes, sum(label_lod))
    alone = []
    for x, own in zip(unpack(logits, lod), unpack(labels, label_lod), strict=True):
        alone.append(ctc_align(x, None, own, None))
        assert_is_best(x, own, alone[-1])
    together = ctc_align(AWKWARD[layout](logits), lod, AWKWARD[layout](labels), label_lod)
    assert_same_bits(together, [np.concatenate(parts) for parts in zip(*alone, strict=True)])


@pytest.mark.parametrize(("rows", "count"), [(3000, 800), (700, 700), (701, 690), (4000, 3)])
def test_long_float32_sequences_get_the_exact_best_path(rng, rows, count):
    logits = rng.normal(0, 1e-4, (rows, 9)).astype(np.float32)
    logits[:, 8] = 50  # paths differ by far less than float32 resolves of their scores
    labels = 1 + rng.integers(1, 7, count).cumsum() % 7
    assert_is_best(logits, labels, ctc_align(logits, None, labels, None))


@pytest.mark.parametrize("blank", [0, 2, -1])
def test_greedy_labels_get_their_own_rows_even_among_ties(rng, blank):
    logits, lod = rng.integers(0, 3, (900, 4)).astype(np.float32), [500, 0, 400]
    labels, label_lod = ctc_greedy_decode(logits, lod, blank=blank)
    found = ctc_align(logits, lod, labels, label_lod, blank=blank)
    want = [span for x in unpack(logits, lod) for span in spans_of(x.argmax(1), blank % 4)]
    assert list(zip(labels, found.start, found.stop, strict=True)) == want


def test_sequences_without_a_path_spare_the_others():
    rows = [[0, 1, 0], [0, 1, 0], [0, -inf, 0], [0, -1e30, 0], [0, nan, 0], [inf, 0, 0], [0, 9, 0]]
    arguments = rows, [2, 1, 1, 1, 1, 0, 1], [1] * 8, [2, 1, 1, 1, 1, 1, 1]
    found = ctc_align(*arguments)
    assert found.start.tolist() == [-1] * 7 + [0] and found.stop.tolist() == [-1] * 7 + [1]
    assert_close(found.confidence, [0, 0, 0, 0, nan, nan, 0, 1 / (1 + 2 * np.exp(-9))])
    assert_close(found.log_prob, -ctc_loss(*arguments))


def test_same_on_any_threads(rng):
    logits, labels = rng.normal(size=(6000, 30)), rng.integers(1, 30, 1200)
    assert_same_on_any_threads(lambda: ctc_align(logits, [300] * 20, labels, [60] * 20))


def test_bad_labels():
    with pytest.raises(ValueError, match="other than the blank, 2, got 2"):
        ctc_align(np.zeros((3, 3)), None, [2], None, blank=-1)
    with pytest.raises(ValueError, match="label_lod must have a length for each of the 2"):
        ctc_align(np.zeros((3, 3)), [1, 2], [2], None)


@measures_memory
def test_memory_is_far_below_a_bit_for_each_state():
    run_python("""
        import numpy as np, cyops
        from support.memory import peak_growth
        x, labels = np.zeros((30000, 3), np.float32), np.arange(8000) % 2 + 1
        assert peak_growth(lambda: cyops.ctc_align(x, None, labels, None)) < 20e6
    """)
