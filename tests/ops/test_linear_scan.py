import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_all_close, assert_gradients, assert_same_bits, assert_same_on_any_threads
from support.scans import linear_twin

from cyops import linear_scan, linear_scan_grad, pad

pytestmark = pytest.mark.kernels

both_ways = pytest.mark.parametrize("reverse", [False, True])


def random_case(lengths, channels, dtype=np.float32):
    """grad_y, a, b, the state and its gradient."""
    rng = np.random.default_rng(0)
    rows = rng.uniform(-1, 1, (3, sum(lengths), channels)).astype(dtype)
    return [*rows, *rng.standard_normal((2, len(lengths), channels), dtype)]


def both_passes(lod, grad_y, a, b, state, grad_state, **options):
    y, last = linear_scan(a, b, lod, state, **options)
    g = linear_scan_grad(grad_y, a, b, lod, state, grad_state=grad_state, **options)
    return y, g.a, g.b, last, g.state


def test_worked_example():
    y, state = linear_scan(
        [[0.5], [0], [-2], [3]], [[1], [2], [3], [4]], [3, 0, 1], [[2], [7], [1]]
    )
    assert (y.ravel().tolist(), state.ravel().tolist()) == ([2, 2, -1, 7], [-1, 7, 7])


@given(
    lengths=st.lists(st.integers(0, 20), max_size=5),
    channels=st.integers(0, 70) | st.just(4111),
    dtype=st.sampled_from([np.float32, np.float64]),
    reverse=st.booleans(),
    batch_first=st.booleans(),
)
def test_it_is_a_plain_loop_ragged_or_padded(lengths, channels, dtype, reverse, batch_first):
    case = random_case(lengths, channels, dtype)
    got = both_passes(lengths, *case, reverse=reverse)
    assert_all_close(got[::3], linear_twin(*case[1:3], lengths, case[3], reverse))
    rows = [pad(array, lengths, batch_first=batch_first, value=np.nan) for array in case[:3]]
    padded = both_passes(lengths, *rows, *case[3:], reverse=reverse, batch_first=batch_first)
    want = [pad(array, lengths, batch_first=batch_first) for array in got[:3]]
    assert_same_bits(padded, [*want, *got[3:]])


@both_ways
def test_gradients_match_finite_differences(reverse):
    grad_y, a, b, state, grad_state = random_case([3, 0, 6], 3, np.float64)
    a[4] = 0
    g = linear_scan_grad(grad_y, a, b, [3, 0, 6], state, grad_state=grad_state, reverse=reverse)

    def call():
        return linear_scan(a, b, [3, 0, 6], state, reverse=reverse)

    assert_gradients(call, (grad_y, grad_state), (a, b, state), g)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("index", [1, 2, 3])
def test_nan_and_infinity_spread_as_in_a_plain_loop(value, index):
    case = random_case([2, 5], 3)
    case[index][1, 1], case[1][5] = value, 0
    _, a, b, state, _ = case
    with np.errstate(all="ignore"):
        assert_all_close(linear_scan(a, b, [2, 5], state), linear_twin(a, b, [2, 5], state))


@both_ways
def test_same_bits_in_chunks(reverse):
    grad_y, a, b, state, grad_state = random_case([30], 21)
    y, grad_a, grad_b, last, first = both_passes(
        None, grad_y, a, b, state, grad_state, reverse=reverse
    )
    chunks, states = [slice(0, 7), slice(7, 7), slice(7, 30)][:: -1 if reverse else 1], [state]
    for rows in chunks:
        part, state = linear_scan(a[rows], b[rows], state=states[-1], reverse=reverse)
        assert_same_bits(part, y[rows])
        states.append(state)
    for rows, before in zip(chunks[::-1], states[-2::-1], strict=True):
        arrays = grad_y[rows], a[rows], b[rows], None, before
        *parts, grad_state = linear_scan_grad(*arrays, grad_state=grad_state, reverse=reverse)
        assert_same_bits(parts, (grad_a[rows], grad_b[rows]))
    assert_same_bits((state, grad_state), (last, first))


@pytest.mark.parametrize("lengths", [[2000], [100, 1500, 0, 400]])
def test_same_bits_on_any_threads(lengths):
    case = random_case(lengths, 333)
    assert_same_on_any_threads(lambda: both_passes(lengths, *case))


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (np.ones(3), np.ones(3), r"b must be ragged.*for one feature, pass b\[:, None\]"),
        (0.9, np.ones((3, 1)), r"a must have shape b.shape = \(3, 1\), got \(\)"),
    ],
)
def test_bad_shapes(a, b, message):
    with pytest.raises(ValueError, match=message):
        linear_scan(a, b)


@both_ways
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_narrow_rows_have_the_bits_of_wide_ones_on_any_threads(dtype, reverse):
    lengths = [0, *range(1, 30), 9000, 4000] * 2
    case = random_case(lengths, 40, dtype)
    want = both_passes(lengths, *case, reverse=reverse)
    for channels in range(1, 19):
        got = both_passes(lengths, *[part[:, :channels] for part in case], reverse=reverse)
        assert_same_bits(got, [part[:, :channels] for part in want])
    assert_same_on_any_threads(lambda: both_passes(lengths, *[part[:, :3] for part in case]))
