"""The matrix product by itself."""

import numpy as np

from cyops._kernels import KERNELS


def product(a, weight, start=0, first_strip=0, backwards=False):
    """start + a @ weight.T. The row after the result must be left alone."""
    kernels = KERNELS[a.dtype]
    c = np.full((len(a) + 1, kernels.padded_width(weight.shape[0])), start, a.dtype)
    kernels.bare_product(a, weight, c, first_strip=first_strip, backwards=backwards)
    assert (c[-1] == start).all()
    return c[:-1, : weight.shape[0]]
