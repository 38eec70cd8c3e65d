import ml_dtypes
import numpy as np
import pytest
from support import AWKWARD, assert_same_bits

from cyops import from_bfloat16, to_bfloat16

pytestmark = pytest.mark.kernels

EVERY_VALUE = np.arange(2**16, dtype=np.uint32)


def test_widening_is_exact():
    want = (EVERY_VALUE << 16).view(np.float32)
    bits = EVERY_VALUE.astype(np.uint16)
    for held in (bits, bits.tolist(), bits.view(ml_dtypes.bfloat16), bits.astype(">u2")):
        assert_same_bits(from_bfloat16(held), want)


@pytest.mark.parametrize("low_half", [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
def test_rounds_to_nearest_even_and_keeps_nan(low_half):
    x = (EVERY_VALUE << 16 | low_half).view(np.float32)
    bits, is_nan = to_bfloat16(x), np.isnan(x)
    assert_same_bits(bits[~is_nan], x[~is_nan].astype(ml_dtypes.bfloat16).view(np.uint16))
    assert np.isnan(from_bfloat16(bits[is_nan])).all()


def test_wider_types_are_rounded_once():
    tie, tiny = 1 + 2**-8, 2**-40
    x = np.array([tie - tiny, tie, tie + tiny, tie + 2**-7 - tiny, 1e300, 1e-300, np.inf, np.nan])
    want = np.float32([1, 1, 1 + 2**-7, 1 + 2**-7, np.inf, 0, np.inf, np.nan])
    for sign in (1, -1):
        np.testing.assert_array_equal(from_bfloat16(to_bfloat16(sign * x)), sign * want)
    assert from_bfloat16(to_bfloat16(2**30 + 2**22 + 1)) == 2**30 + 2**23


@pytest.mark.parametrize("layout", AWKWARD)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32])
def test_any_layout(layout, dtype):
    x = np.arange(-6, 6).reshape(3, 4)
    hold = AWKWARD[layout]
    assert_same_bits(from_bfloat16(hold(to_bfloat16(hold(x.astype(dtype))))), np.float32(x))


def test_scalars_and_empty_arrays():
    assert_same_bits(from_bfloat16(to_bfloat16(1.5)), np.float32(1.5))
    assert_same_bits(from_bfloat16(to_bfloat16(np.zeros((0, 3)))), np.zeros((0, 3), np.float32))


def test_bad_input():
    with pytest.raises(TypeError, match="x must be an array of real numbers"):
        to_bfloat16("1.5")
    with pytest.raises(TypeError, match="bits must be uint16 or bfloat16"):
        from_bfloat16([1.5])
    for bits in (-1, 65536):
        with pytest.raises(ValueError, match="bits must lie in 0 to 65535"):
            from_bfloat16([bits])
