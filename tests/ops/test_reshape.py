import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import AWKWARD, assert_gradients, assert_same_bits, recorded

import cyops


@recorded("reshape")
@pytest.mark.parametrize("inplace", [False, True])
def test_recorded(case, attrs, inplace):
    shape = case["shape_tensor"] if "shape_tensor" in case else attrs["shape"]
    out = cyops.reshape(case["x"], shape, inplace=inplace)
    grad_x = cyops.reshape_grad(case["grad_out"], case["x"].shape, inplace=inplace)
    assert_same_bits([out, grad_x], [case["out"], case["grad_x"]])
    assert np.shares_memory(out, case["x"]) == np.shares_memory(grad_x, case["grad_out"]) == inplace


@given(
    shape=st.lists(st.integers(1, 4), min_size=1, max_size=4),
    dtype=st.sampled_from(["f2", "f8", "i1", "c8", "U3"]),
    held=st.sampled_from(list(AWKWARD)),
)
def test_agrees_with_numpy(shape, dtype, held):
    x = np.arange(np.prod(shape)).astype(dtype).reshape(shape)
    got = cyops.reshape(AWKWARD[held](x), [0, 1, -1])
    np.testing.assert_array_equal(got, x.reshape(shape[0], 1, -1))


def test_gradient(rng):
    x, upstream = rng.normal(size=(2, 6)), rng.normal(size=(4, 3))
    assert_gradients(
        lambda: cyops.reshape(x, [4, -1]), upstream, x, cyops.reshape_grad(upstream, x.shape)
    )


def test_empty_arrays():
    assert cyops.reshape(np.zeros((0, 3)), [0, 3, 5], inplace=True).shape == (0, 3, 5)
    assert cyops.reshape(np.zeros((0, 3)), [-1, 6]).shape == (0, 6)
    assert cyops.reshape_grad(np.zeros((0, 6)), (3, 0)).shape == (3, 0)


@pytest.mark.parametrize(
    ("old", "shape", "message"),
    [
        ((2, 3), [-1, -1], "one -1"),
        ((2, 3), [-2, -3], "no other negative"),
        ((2, 3), [4, -1], "the 6 elements"),
        ((2, 3), [7], "the 6 elements"),
        ((2, 3), [2, 3, 0], "within the 2 axes"),
        ((2, 3), [1.5, 4], "whole numbers"),
        ((2, 3), [2**32, 2**32], "the 6 elements"),
        ((2, 3), [6] + [1] * 70, "NumPy can hold"),
        ((0, 3), [0, 2**62, 2**62], "NumPy can hold"),
        ((0, 3), [3, 0], "the 0 elements"),
        ((0, 3), [0, -1], "empty axis"),
        ((0,), [3, 0], "within the 1 axes"),
    ],
)
def test_bad_shape(old, shape, message):
    with pytest.raises(ValueError, match=f"shape.*{message}"):
        cyops.reshape(np.zeros(old), shape)


def test_in_place_is_a_view_or_an_error():
    x = np.zeros((4, 6))
    assert np.shares_memory(cyops.reshape(x[::2], [2, 2, 3], inplace=True), x)
    with pytest.raises(ValueError, match="x must be viewable"):
        cyops.reshape(x.T, [-1], inplace=True)
    assert np.shares_memory(cyops.reshape(memoryview(x), [-1], inplace=True), x)
    for value in ([1, 2], range(2), 3.0, np.float32(3)):
        with pytest.raises(TypeError, match="x must be an array"):
            cyops.reshape(value, [-1, 1], inplace=True)
    with pytest.raises(ValueError, match="x_shape"):
        cyops.reshape_grad(x, [-1, 6])
