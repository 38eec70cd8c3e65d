"""No call reads a mask, so each says that it does not."""

import warnings

import numpy as np
import pytest
from support import assert_same_bits
from support.calls import both_passes, every_call, make_call

import cyops

X = np.ones((3, 2), np.float32)
GRU = cyops.GRU(2, 2, rng=0)


def masked(array):
    array = np.ma.array(array, mask=False, copy=True)
    array.mask.flat[0] = True
    return array


@every_call
def test_each_argument_of_each_pass_warns(name):
    call = make_call(name, [2, 3])
    results = call.forward([2, 3], *call.arrays)
    for index, array in enumerate(call.arrays):
        arrays = [*call.arrays[:index], masked(array), *call.arrays[index + 1 :]]
        with pytest.warns(UserWarning, match="has masked elements"):
            assert_same_bits(call.forward([2, 3], *arrays), results)
        with pytest.warns(UserWarning, match="has masked elements"):
            call.backward(results, [2, 3], *arrays)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("x", lambda: GRU(list(masked(X)))),
        ("x", lambda: GRU([list(masked(X))])),
        ("lod", lambda: GRU(X, masked([1, 2]))),
        ("x", lambda: GRU.step(masked(X), GRU.zero_state(3))),
        ("state", lambda: GRU.step(X, masked(GRU.zero_state(3)))),
        ("streams", lambda: GRU.step(X, GRU.zero_state(3), streams=masked([0, 1, 2]))),
        ("grad_y", lambda: GRU.vjp(X)[2](masked(X))),
        (".*", lambda: GRU.load_state_dict({k: masked(w) for k, w in GRU.state_dict().items()})),
        ("arrays.1.", lambda: cyops.pack([X, masked(X)])),
        ("x", lambda: cyops.unpack(masked(X), [3])),
        ("x", lambda: cyops.pad(masked(X), [3])),
        ("padded", lambda: cyops.unpad(masked(X), [3, 3])),
        ("x", lambda: cyops.reshape(masked(X), [-1])),
        ("x", lambda: cyops.to_bfloat16(masked(X))),
        ("bits", lambda: cyops.from_bfloat16(masked(np.uint16([1])))),
        ("out", lambda: cyops.log_softmax(X, out=masked(X))),
        ("x", lambda: cyops.RowConvStream(X).push(masked(X))),
        ("weight", lambda: cyops.RowConvStream(masked(X))),
        ("labels", lambda: cyops.ctc_loss(X, [3], masked([1]), [1])),
        ("logits", lambda: cyops.ctc_greedy_decode(masked(X), [3])),
    ],
)
def test_the_warning_names_the_argument_and_the_callers_line(name, call):
    with pytest.warns(UserWarning, match=f"^{name} has masked elements") as caught:
        call()
    assert {warning.filename for warning in caught} == {__file__}


@every_call
def test_a_mask_that_hides_nothing_is_harmless(name):
    call = make_call(name, [2, 3])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        got = both_passes(call, [2, 3], lambda array: np.ma.masked_equal(array, -9999))
    assert_same_bits(got, both_passes(call, [2, 3]))
