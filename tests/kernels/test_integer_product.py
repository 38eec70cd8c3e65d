"""The integer products, exactly, and at the limits of their sums."""

import numpy as np
import pytest
from support import assert_same_bits
from support.products import product

from cyops._kernels import FLOAT32
from cyops._quantized import Quantized, as_reals, checked, quantize

pytestmark = [pytest.mark.kernels, pytest.mark.integers]
both_dtypes = pytest.mark.parametrize("dtype", ["int8", "int16"])
LANES = FLOAT32.padded_width(1)
RUN = {"int8": 2048, "int16": 1024}  # terms that are summed as integers


def whole_rows(rng, dtype, rows, depth):
    """Rows that need a scale of exactly 1, and so are their own integers, bar a zero point."""
    if dtype == "int8":
        a = rng.integers(0, 128, (rows, depth))
        a[:, :2] = 0, 127
        return a - rng.integers(0, 128, (rows, 1))
    a = rng.integers(-1, 2, (rows, depth)) * rng.integers(0, int(30000 / depth**0.5), (rows, depth))
    a[np.arange(rows), rng.integers(0, depth, rows)] = 32767
    return a


def exact(a, values):
    """Each run in integer NumPy; the runs then meet in float32."""
    total, run = np.float32(0), RUN[values.dtype.name]
    for k in range(0, a.shape[1], run):
        total = total + (a[:, k : k + run] @ values[:, k : k + run].T.astype(np.int64)).astype("f")
    return total


def unscaled(values):
    matrix = Quantized(values, np.ones(len(values), np.float32))
    return checked("weight", matrix, values.dtype.name, values.shape)


@both_dtypes
@pytest.mark.parametrize("depth", [2, 3, 15, 16, 17, 130, 1025, 4100])
def test_every_small_shape_equals_integer_numpy(rng, dtype, depth):
    a = whole_rows(rng, dtype, 14, depth)
    values = quantize(rng.normal(size=(9 * LANES, depth)).astype(np.float32), dtype).values
    want = exact(a, values)
    for columns in [1, 2, *range(LANES - 1, len(values), LANES - 1), len(values)]:
        weight = unscaled(values[:columns])
        for rows in range(len(a) + 1):
            got = product(a[:rows].astype(np.float32), weight, backwards=rows % 2)
            assert np.array_equal(got, want[:rows, :columns]), (rows, columns)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("depth", [32, 300_000])
def test_the_heaviest_bytes_do_not_saturate(sign, depth):
    chain = np.array([127, 127, 127, 127, 4, 0, 0, 4, *[0] * 8])
    values = sign * np.stack([np.resize(np.roll(chain, 4 * n), depth) for n in range(4)])
    a = np.full((1, depth), 127)
    want = exact(a, values.astype(np.int8))
    assert np.array_equal(product(a.astype(np.float32), unscaled(values.astype(np.int8))), want)


@both_dtypes
@pytest.mark.parametrize("depth", [1, 2, 3, 64, 1000, 300_000])
def test_rows_that_point_the_same_way_do_not_overflow(rng, dtype, depth):
    signs = rng.choice([-1.0, 1.0], depth)
    rows = np.stack([np.ones(depth), -np.ones(depth), signs, rng.normal(size=depth)])
    weight = quantize(rows.astype(np.float32), dtype)
    checked("weight", weight, dtype, rows.shape)
    want = rows @ rows.T
    bound = 0.02 * np.sqrt(np.outer(want.diagonal(), want.diagonal()))
    assert (np.abs(product(rows.astype(np.float32), weight) - want) <= bound).all()


@both_dtypes
@pytest.mark.parametrize("size", [1e-25, 1, 1e25, 3e38])
def test_a_row_of_any_size_keeps_its_precision(rng, dtype, size):
    a = (size * rng.uniform(-1, 1, (5, 40))).astype(np.float32)
    a[:, :2] = size, -size
    weight = quantize(rng.normal(0, 0.01, (9, 40)).astype(np.float32), dtype)
    want = a.astype(np.float64) @ as_reals(weight).T
    error = np.linalg.norm(product(a, weight) - want) / np.linalg.norm(want)
    assert error < {"int8": 0.015, "int16": 1e-4}[dtype]


@both_dtypes
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_row_affects_no_other(rng, dtype, poison):
    a = rng.normal(size=(37, 37)).astype(np.float32) * np.logspace(-9, 9, 37, dtype="f")[:, None]
    a[3] = 0
    weight = quantize(rng.normal(size=(21, 37)).astype(np.float32), dtype)
    want = np.concatenate([product(row[None], weight) for row in a])
    assert not want[3].any()
    for row in range(len(a)):
        spoilt = a.copy()
        spoilt[row, row] = poison
        got = product(spoilt, weight)
        assert np.isnan(got[row]).all()
        assert_same_bits(np.delete(got, row, 0), np.delete(want, row, 0))


@both_dtypes
@pytest.mark.parametrize("depth", [1, 7, 16, 250])
def test_quantising_again_gives_the_same_integers(rng, dtype, depth):
    draws = [rng.normal(size=(99, depth)), rng.uniform(0, 1, (99, depth)), np.zeros((1, depth))]
    first = quantize(np.concatenate(draws).astype(np.float32), dtype)
    again = quantize(as_reals(first), dtype)
    np.testing.assert_allclose(as_reals(again), as_reals(first), rtol=3e-7)


@pytest.mark.parametrize(
    "values",
    [
        np.int8([[127, 127, 0, 0, 5]]),
        np.int8([[0] * 16 + [0, 0, -128, -128] + [0] * 11 + [-3]]),
        np.int16([[32767, 32767, 500]]),
    ],
)
def test_weights_whose_sums_could_overflow_are_refused(values):
    with pytest.raises(ValueError, match="could overflow"):
        unscaled(values)
