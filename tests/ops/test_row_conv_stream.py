import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import AWKWARD, assert_same_bits, assert_same_on_any_threads

from cyops import RowConvStream, row_conv

pytestmark = pytest.mark.kernels


def streamed(stream, chunks):
    return np.concatenate([*map(stream.push, chunks), stream.flush()])


@given(
    sizes=st.lists(st.sampled_from([0, 1, 7]) | st.integers(0, 300), max_size=12),
    width=st.integers(0, 40),
    context=st.integers(1, 70),
    past=st.integers(0, 69),
    dtype=st.sampled_from([np.float32, np.float64]),
    holder=st.sampled_from(sorted(AWKWARD)),
)
def test_any_split_has_the_bits_of_one_call(sizes, width, context, past, dtype, holder):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((sum(sizes), width), dtype)
    weight = rng.standard_normal((context, width), dtype)
    chunks = [AWKWARD[holder](chunk) for chunk in np.split(x, np.cumsum(sizes[:-1], dtype=int))]
    stream = RowConvStream(AWKWARD[holder](weight), past=past % context)
    for _ in range(2):
        assert_same_bits(streamed(stream, chunks), row_conv(x, None, weight, past=past % context))


def test_a_causal_stream_holds_nothing_back():
    stream = RowConvStream([[100], [10], [1]], past=2)
    assert stream.push([[1], [2]]).tolist() == [[1], [12]]
    assert pickle.loads(pickle.dumps(stream)).push([[3]]).tolist() == [[123]]
    assert stream.flush().shape == (0, 1)


def test_rows_come_out_late_and_flush_starts_a_new_sequence():
    stream = RowConvStream([[1], [10], [100]])
    assert stream.push([[1]]).shape == stream.push([]).shape == stream.push([[2]]).shape == (0, 1)
    assert stream.push([[3]]).tolist() == [[321]]
    assert stream.flush().tolist() == [[32], [3]]
    assert stream.flush().shape == (0, 1)
    assert streamed(stream, [[[4]]]).tolist() == [[4]]


def test_same_bits_on_any_threads(rng):
    x, weight = rng.standard_normal((3000, 200)), rng.standard_normal((19, 200))
    assert_same_on_any_threads(lambda: streamed(RowConvStream(weight), np.split(x, 2)))


def test_input_is_cast_to_the_dtype_of_the_weight(rng):
    x, weight = rng.standard_normal((9, 3)), rng.standard_normal((4, 3), np.float32)
    want = row_conv(x.astype(np.float32), None, weight)
    assert_same_bits(streamed(RowConvStream(weight), [x]), want)


def test_the_callers_arrays_may_be_reused():
    weight, buffer = np.array([[1.0], [10], [100]]), np.empty((1, 1))
    stream = RowConvStream(weight)
    weight[:] = np.nan
    results = []
    for value in (1, 2, 3):
        buffer[:] = value
        results.append(stream.push(buffer))
    buffer[:] = np.nan
    assert np.concatenate([*results, stream.flush()]).tolist() == [[321], [32], [3]]


def test_a_pickled_stream_carries_on():
    stream = RowConvStream([[1], [10], [100]])
    stream.push([[1], [2]])
    assert streamed(pickle.loads(pickle.dumps(stream)), [[[3]]]).tolist() == [[321], [32], [3]]


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (np.ones((2, 3)), ValueError, r"x must have shape \(rows, 1\), got \(2, 3\)"),
        (np.ones(1), ValueError, r"x must have shape \(rows, 1\), got \(1,\)"),
        (np.ones((1, 1, 1)), ValueError, "x must have shape"),
        (None, TypeError, "x must be an array of real numbers"),
        (np.broadcast_to(1.0, (2**50, 1)), MemoryError, None),
    ],
)
def test_a_bad_push_loses_nothing(x, error, message):
    stream = RowConvStream([[1], [10], [100]])
    stream.push([[1], [2]])
    with pytest.raises(error, match=message):
        stream.push(x)
    assert streamed(stream, [[[3]]]).tolist() == [[321], [32], [3]]


@pytest.mark.parametrize("shape", [(3,), (0, 2), (1, 2, 3)])
def test_bad_weight(shape):
    with pytest.raises(ValueError, match="weight must"):
        RowConvStream(np.ones(shape))
