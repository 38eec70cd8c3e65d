import itertools
import os

import ml_dtypes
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
    recorded,
)

from cyops import from_bfloat16, log_softmax, log_softmax_grad, to_bfloat16

pytestmark = pytest.mark.kernels

FULL = [np.float32, np.float64]
HALF = [np.float16, ml_dtypes.bfloat16]
inf, nan = np.inf, np.nan


def twin(x, axis=-1):
    x = np.asarray(x, np.float64)
    with np.errstate(invalid="ignore"):
        shifted = x - x.max(axis, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def twin_grad(grad_out, y, axis=-1):
    grad_out = np.asarray(grad_out, np.float64)
    return grad_out - np.exp(np.asarray(y, np.float64)) * grad_out.sum(axis, keepdims=True)


def both(x, grad_out, axis=-1, **options):
    y = log_softmax(x, axis, **options)
    return y, log_softmax_grad(grad_out, y, axis, **options)


def assert_matches_twin(x, grad_out, axis, tolerance=None):
    y, grad_x = both(x, grad_out, axis)
    assert y.dtype == grad_x.dtype == x.dtype
    assert_close(y, twin(x, axis), tolerance)
    assert_close(grad_x, twin_grad(grad_out, y, axis), tolerance)
    return y, grad_x


@recorded("log_softmax")
def test_recorded(case, attrs):
    axis = attrs["axis"]
    assert_close(log_softmax(case["x"], axis), case["out"])
    if "grad_x" in case:
        assert_close(log_softmax_grad(case["grad_out"], case["out"], axis), case["grad_x"])
    if "x_bf16" in case:
        y = from_bfloat16(log_softmax(case["x_bf16"], axis, bfloat16=True))
        np.testing.assert_allclose(y, case["out"], rtol=2**-8, atol=2e-5)


@pytest.mark.parametrize("dtype", FULL)
def test_every_small_size(rng, dtype):
    for size in [*range(1, 100), 255, 256, 257, 511, 512, 513, 2049]:
        x, grad_out = (3 * rng.standard_normal((2, 19, size))).astype(dtype)
        for axis in (0, 1):
            assert_matches_twin(x, grad_out, axis)


@pytest.mark.parametrize("dtype", FULL)
def test_long_axis_before_a_short_one(rng, dtype):
    for count, inner in itertools.product([15, 16, 31, 127, 128, 1037], range(2, 18)):
        x, grad_out = (3 * rng.standard_normal((2, 2, count, inner)) - 50).astype(dtype)
        x[0, -1, 0], x[1, 0, -1], x[1, 1, 0] = nan, -inf, 200
        assert_matches_twin(x, grad_out, 1)


@given(
    shape=st.lists(st.sampled_from([1, 2, 3, 8, 17, 33]), min_size=1, max_size=4),
    axis=st.integers(0, 3),
    dtype=st.sampled_from([*FULL, np.float16]),
    layout=st.sampled_from(sorted(AWKWARD)),
)
def test_any_shape_and_layout(shape, axis, dtype, layout):
    x, grad_out = np.random.default_rng(shape).standard_normal((2, *shape)).astype(dtype)
    axis %= len(shape)
    tolerance = 2**-11 + 2e-5 if dtype is np.float16 else None
    y, grad_x = assert_matches_twin(x, grad_out, axis, tolerance)
    hold = AWKWARD[layout]
    assert_same_bits(log_softmax(hold(x), axis - len(shape)), y)
    assert_same_bits(log_softmax_grad(hold(grad_out), hold(y), axis), grad_x)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_gradient_matches_finite_differences(rng, axis):
    x, grad_out = rng.standard_normal((2, 3, 4, 5))
    want = finite_differences(lambda: (log_softmax(x, axis) * grad_out).sum(), x)
    assert_close(both(x, grad_out, axis)[1], want, 1e-8)


@pytest.mark.parametrize("axis", [0, 1])
def test_matches_pytorch(rng, axis):
    torch = pytest.importorskip("torch")
    x, grad_out = torch.from_numpy(rng.standard_normal((2, 37, 70)))
    got = both(x, grad_out, axis)
    y = x.requires_grad_().log_softmax(axis)
    y.backward(grad_out)
    assert_close(got[0], y.detach().numpy())
    assert_close(got[1], x.grad.numpy())


@pytest.mark.parametrize("dtype", FULL + HALF)
def test_scalars_and_empty_arrays(dtype):
    for axis in (0, -1):
        assert_same_bits(both(dtype(3), dtype(2), axis), [np.zeros((), dtype)] * 2)
    for shape in [(0,), (0, 3), (3, 0), (2, 0, 3)]:
        empty = np.zeros(shape, dtype)
        for axis in range(len(shape)):
            assert_same_bits(both(empty, empty, axis), (empty, empty))


@pytest.mark.parametrize("as_column", [False, True])
@pytest.mark.parametrize(
    ("x", "want"),
    [
        ([0, -40], [0, -40]),
        ([1e8, 1e8], [-0.6931472] * 2),
        ([-inf] * 100 + [0], [-inf] * 100 + [0]),
        ([0, -100, -inf], [0, -100, -inf]),
        ([3e38, -3e38], [0, -inf]),
        ([-3e38] * 2, [-0.6931472] * 2),
    ],
)
def test_extreme_values(x, want, as_column):
    x = np.float32(x)
    y = log_softmax(np.stack([x, x], 1), 0)[:, 1] if as_column else log_softmax(x)
    np.testing.assert_allclose(y, want, rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", FULL + HALF)
@pytest.mark.parametrize("size", [1, 3, 16, 37, 150])
def test_nan_fills_its_own_slice_only(rng, dtype, size):
    for bad in (nan, inf):
        x = rng.standard_normal((size + 2, size)).astype(dtype)
        x[range(size), range(size)] = bad
        x[size] = -inf
        for y in (log_softmax(x), log_softmax(x.T, 0).T):
            assert np.isnan(y[:-1]).all()
            assert np.isfinite(y[-1]).all()


@pytest.mark.parametrize("shape", [(3_000_000,), (1_000_000, 2)])
def test_long_slices_stay_accurate(shape):
    x = np.full(shape, -0.1, np.float32)
    x[0] = 0
    y, grad_x = both(x, x, 0)
    assert_close(y, twin(x, 0), 2e-7)
    assert_close(grad_x, twin_grad(x, y, 0), 1e-6)


@pytest.mark.skipif(
    os.name == "posix" and os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 15e9,
    reason="writes to 4.3 GB",
)
@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    x = np.zeros((2**22 + 1, 512), np.uint16)
    x[-1] = to_bfloat16(np.arange(512) % 7)
    want = log_softmax(x[-2:], bfloat16=True)
    assert_same_bits(log_softmax(x, bfloat16=True, out=x)[-2:], want)


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_16_bit_results_are_the_float32_results_rounded(rng, dtype, axis):
    x, grad_out = (4 * rng.standard_normal((2, 5, 30, 300))).astype(dtype)
    y, grad_x = both(x, grad_out, axis)
    assert_same_bits(y, log_softmax(np.float32(x), axis).astype(dtype))
    want = log_softmax_grad(np.float32(grad_out), np.float32(y), axis)
    assert_same_bits(grad_x, want.astype(dtype))


@pytest.mark.parametrize("dtype", HALF)
def test_every_16_bit_value_is_widened_and_rounded(rng, dtype):
    values = np.arange(2**16).astype(np.uint16).view(dtype)
    grad_out = np.stack([values, rng.permutation(values)], 1)
    for y in ([-inf, -inf], [0, 0], [-1, -9]):
        y = np.tile(y, (2**16, 1)).astype(dtype)
        with np.errstate(all="ignore"):
            want = log_softmax_grad(np.float32(grad_out), np.float32(y)).astype(dtype)
            np.testing.assert_array_equal(
                np.float32(log_softmax_grad(grad_out, y)), np.float32(want)
            )


def test_bfloat16_as_bits(rng):
    assert (from_bfloat16(log_softmax(np.zeros(512, np.uint16), bfloat16=True)) == -6.25).all()
    x, grad_out = rng.standard_normal((2, 4, 9)).astype(ml_dtypes.bfloat16)
    want = [result.view(np.uint16) for result in both(x, grad_out)]
    for hold in AWKWARD.values():
        bits = hold(x.view(np.uint16)), hold(grad_out.view(np.uint16))
        assert_same_bits(both(*bits, bfloat16=True), want)
    assert_same_bits(log_softmax_grad(grad_out, want[0], bfloat16=True), want[1])


def test_result_dtypes():
    assert_close(log_softmax([[1, 2], [3, 5]]), twin([[1, 2], [3, 5]]))
    assert log_softmax(np.arange(3, dtype=np.int8)).dtype == np.float64
    y = np.array([-0.5, -1.0])
    for grad_out, y_as_held, dtype in [
        ([1, 2], np.float32(y), np.float32),
        ([1.0, 2.0], np.float16(y), np.float16),
        (np.array([1, 2]), y.astype(ml_dtypes.bfloat16), ml_dtypes.bfloat16),
        (np.float64([1, 2]), np.float32(y), np.float64),
        (np.float16([1, 2]), y.astype(ml_dtypes.bfloat16), np.float32),
    ]:
        got = log_softmax_grad(grad_out, y_as_held)
        assert got.dtype == dtype
        assert_close(got, twin_grad([1, 2], y), 2**-8)
    got = log_softmax_grad(np.float32([1, 2]), to_bfloat16(y), bfloat16=True)
    assert_same_bits(got, log_softmax_grad([1, 2], np.float32(y)))


@pytest.mark.parametrize("dtype", FULL + HALF)
@pytest.mark.parametrize("axis", [0, 1])
def test_out_may_be_an_input(rng, dtype, axis):
    x, grad_out = rng.standard_normal((2, 21, 301)).astype(dtype)
    y, grad_x = both(x, grad_out, axis)
    out = np.empty_like(x)
    assert log_softmax(x, axis, out=out) is out
    assert_same_bits((out, log_softmax(x[:], axis, out=x)), (y, y))
    assert_same_bits(log_softmax_grad(grad_out, y, axis, out=y), grad_x)
    assert_same_bits(log_softmax_grad(grad_out, x, axis, out=grad_out), grad_x)


def test_a_bad_out_is_refused_before_anything_is_written():
    memory = np.arange(20.0)
    x = memory[:16].reshape(4, 4)
    for source, out, error, message in [
        (x, memory[4:].reshape(4, 4), ValueError, "out must not overlap"),
        (x.T, x, ValueError, "out must not overlap"),
        (x, x.T, ValueError, "out must be C-contiguous"),
        (x, memory[:16], ValueError, "out must have shape"),
        (x, AWKWARD["read-only"](x), ValueError, "out must be writable"),
        (x, np.float32(x), TypeError, "out must have dtype float64"),
        (x, x.tolist(), TypeError, "out must be a NumPy array"),
    ]:
        with pytest.raises(error, match=message):
            log_softmax(source, out=out)
        with pytest.raises(error, match=message):
            log_softmax_grad(source, x.copy(), out=out)
        with pytest.raises(error, match=message):
            log_softmax_grad(x.copy(), source, out=out)
    assert_same_bits(memory, np.arange(20.0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: log_softmax(np.zeros((2, 3)), 2), ValueError, "axis must be from -2 to 1"),
        (lambda: log_softmax(np.zeros((2, 0)), -3), ValueError, "axis must be from -2 to 1"),
        (lambda: log_softmax(1.0, 1), ValueError, "axis must be from -1 to 0"),
        (lambda: log_softmax([1.0], 0.0), TypeError, "axis must be an integer"),
        (lambda: log_softmax(np.zeros(3, np.uint16)), TypeError, "x has .*bfloat16=True"),
        (lambda: log_softmax(np.zeros(3), bfloat16=True), TypeError, "x must be a uint16"),
        (lambda: log_softmax(np.zeros(3), bfloat16="no"), TypeError, "bfloat16 must be True"),
        (lambda: log_softmax([1j]), TypeError, "x must be an array of real numbers"),
        (lambda: log_softmax([[1], [1, 2]]), ValueError, "x must be a rectangular"),
        (lambda: log_softmax_grad([1, 2], [0]), ValueError, "grad_out must have shape"),
        (lambda: log_softmax_grad([1], np.uint16([0])), TypeError, "y has dtype uint16"),
        (lambda: log_softmax_grad([1], None), TypeError, "y must be an array"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "shape", [(9000, 29), (37, 9001), (1, 2000, 150), (9, 100, 333), (2, 50_000, 3)]
)
def test_same_bits_on_any_threads_and_in_any_batch(rng, dtype, shape):
    x, grad_out = rng.standard_normal((2, *shape)).astype(dtype)
    assert_same_on_any_threads(lambda: both(x, grad_out, 1))
    for part in (np.s_[-1:], np.s_[:7], np.s_[1:]):
        want = [result[part] for result in both(x, grad_out, 1)]
        assert_same_bits(both(x[part], grad_out[part], 1), want)
