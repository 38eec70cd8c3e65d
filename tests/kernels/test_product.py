"""The matrix product by itself, over every shape of tile and across its runs of depth."""

import numpy as np
import pytest
from support import assert_same_bits
from support.products import product

from cyops._kernels import KERNELS

pytestmark = [pytest.mark.kernels, pytest.mark.parametrize("dtype", list(KERNELS), ids=str)]


@pytest.mark.parametrize("depth", [1, 2, 17, 511, 512, 513, 1100])
@pytest.mark.parametrize("order", "CF")
def test_every_small_shape_is_exact_on_whole_numbers(rng, dtype, depth, order):
    lanes = KERNELS[dtype].padded_width(1)
    a, weight = (rng.integers(-9, 10, (n, depth)).astype(dtype) for n in (18, 14 * lanes))
    want = 3 + a.astype(np.int64) @ weight.astype(np.int64).T
    for rows in range(len(a) + 1):
        for columns in [*range(1, lanes), *range(lanes, len(weight), lanes - 1)]:
            got = product(a[:rows], weight[:columns].copy(order), 3, backwards=rows % 2)
            assert np.array_equal(got, want[:rows, :columns]), (rows, columns)


def test_an_element_has_the_same_bits_in_any_tile(rng, dtype):
    lanes = KERNELS[dtype].padded_width(1)
    a, weight = (rng.normal(size=(n, 700)).astype(dtype) for n in (17, 9 * lanes))
    want = product(a, weight)
    for first_row in range(len(a)):
        for strip in range(9):
            got = product(a[first_row:], weight, 0, strip, backwards=strip % 2)
            assert_same_bits(got[:, strip * lanes :], want[first_row:, strip * lanes :])
            assert not got[:, : strip * lanes].any()
