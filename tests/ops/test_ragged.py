import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import AWKWARD, assert_same_bits

import cyops
from cyops import LoD


@pytest.mark.parametrize(
    "lengths",
    [[2, 0, 3], (2, 0, 3), [[2, 0, 3]], [2.0, 0.0, 3.0], np.uint8([2, 0, 3]), LoD([2, 0, 3])],
)
def test_forms_of_lengths(lengths):
    lod = LoD(lengths)
    assert (lod.lengths.tolist(), lod.offsets.tolist(), len(lod)) == ([2, 0, 3], [0, 2, 2, 5], 3)
    assert lod == LoD.from_offsets([0, 2, 2, 5]) != LoD([2, 3])
    assert hash(lod) == hash(LoD([2, 0, 3]))
    assert repr(lod) == "LoD([2, 0, 3])"


def test_a_lod_cannot_change():
    lengths = np.array([2, 3])
    lod = LoD(lengths)
    lengths[0] = 9
    for each in (lod, copy.deepcopy(lod), pickle.loads(pickle.dumps(lod))):
        assert each.lengths.tolist() == [2, 3]
        for array in (each.lengths, each.offsets):
            with pytest.raises(ValueError, match="read-only"):
                array[0] = 1


@pytest.mark.parametrize(
    ("lod", "error", "message"),
    [
        ([6, -1], ValueError, "negative lengths, got -1"),
        ([2.5, 2.5], ValueError, "whole numbers.*2.5"),
        ([np.nan], ValueError, "whole numbers"),
        ([2, 2], ValueError, "sum to the 5 rows of x, got a sum of 4"),
        ([0, 2, 5], ValueError, "LoD.from_offsets"),
        ([2**62] * 4 + [5], ValueError, r"less than 2\*\*63"),
        ([2**64, 5], ValueError, "fit in int64"),
        (np.uint64([2**64 - 1, 6]), ValueError, "fit in int64"),
        ([[1, 1], [2, 3]], ValueError, "one level"),
        ([[2], [2, 3]], ValueError, "one level"),
        ([[[2, 3]]], ValueError, "one level"),
        (5, TypeError, "sequence"),
        (["2", "3"], TypeError, "integers"),
        ([True] * 5, TypeError, "integers"),
    ],
)
def test_bad_lengths(lod, error, message):
    with pytest.raises(error, match=f"lod must.*{message}"):
        cyops.unpack(np.zeros((5, 2)), lod)


@pytest.mark.parametrize("offsets", [[], [1, 3], [0, 3, 2]])
def test_bad_offsets(offsets):
    with pytest.raises(ValueError, match="offsets must start at 0 and never decrease"):
        LoD.from_offsets(offsets)


@given(
    lengths=st.lists(st.integers(0, 5), min_size=1, max_size=6),
    row_shape=st.sampled_from([(), (3,), (2, 2)]),
    dtype=st.sampled_from([np.float32, np.int16]),
    batch_first=st.booleans(),
    held=st.sampled_from(list(AWKWARD)),
)
def test_round_trips(lengths, row_shape, dtype, batch_first, held):
    rng = np.random.default_rng(0)
    sequences = [rng.integers(0, 99, (n, *row_shape)).astype(dtype) for n in lengths]
    x, lod = cyops.pack(map(AWKWARD[held], sequences))
    assert lod == LoD(lengths)
    assert_same_bits(cyops.unpack(x, lod), sequences)
    assert all(part.base is x for part in cyops.unpack(x, lod))

    want = np.full((len(lengths), max(lengths), *row_shape), -1, dtype)
    for n, sequence in enumerate(sequences):
        want[n, : len(sequence)] = sequence
    padded = cyops.pad(x, lod, batch_first=batch_first, value=-1)
    assert_same_bits(padded, want if batch_first else want.swapaxes(0, 1))
    np.testing.assert_array_equal(
        cyops.unpad(AWKWARD[held](padded), lod, batch_first=batch_first), x
    )


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("dtype", ["f4", ">i2", "U3", "O"])
def test_long_sequences_round_trip(dtype, batch_first):
    x, lengths = np.arange(140).reshape(70, 2).astype(dtype), [40, 0, 30]
    padded = cyops.pad(x, lengths, batch_first=batch_first)
    last = padded[2] if batch_first else padded[:, 2]
    assert last.tolist() == [*x[40:].tolist(), *np.zeros((10, 2), int).astype(dtype).tolist()]
    back = cyops.unpad(padded, lengths, batch_first=batch_first)
    assert (back.dtype, back.tolist()) == (x.dtype, x.tolist())


def test_an_empty_list_is_an_empty_sequence():
    x, lod = cyops.pack([[], np.ones((2, 3), np.float32)])
    assert (x.shape, x.dtype, lod) == ((2, 3), np.float32, LoD([0, 2]))
    assert cyops.pad(np.zeros((0, 3)), []).shape == (0, 0, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cyops.pack([]), "at least one"),
        (lambda: cyops.pack([np.ones((2, 3)), np.ones((2, 4))]), r"arrays\[1\].*\(3,\).*\(4,\)"),
        (lambda: cyops.pack([1, 2]), r"arrays\[0\] must have an axis"),
        (lambda: cyops.unpad(np.ones((2, 3, 1)), [1, 3, 1]), "exceed the 2 padded steps, got 3"),
        (lambda: cyops.unpad(np.ones((2, 3, 1)), [1, 1]), "each of the 3 padded sequences"),
    ],
)
def test_bad_conversions(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("f2", 0.1), ("f4", -np.inf), ("f4", [7, 8]), (ml_dtypes.bfloat16, 0.1), ("c8", 1j),
        ("u1", 255.0), ("?", 0), ("U5", "<pad>"), ("S1", ""), ("O", None), ("m8[s]", 0),
        ("M8[s]", "2020-01-01"), ("U5", False), (np.longdouble, np.finfo(np.longdouble).min),
    ],
)  # fmt: skip
def test_pad_fills_any_dtype(dtype, value):
    x = np.ones((3, 2), dtype)
    want = np.full((2, 2, 2), value, dtype)
    want[0], want[1, 1] = x[:2], x[2]
    assert_same_bits(cyops.pad(x, [1, 2], value=value), want)


@pytest.mark.parametrize(
    ("dtype", "value", "error"),
    [
        ("i8", 0.5, ValueError), ("i8", np.nan, ValueError), ("u1", -1, ValueError),
        ("?", 2, ValueError), ("f2", -1e9, ValueError), ("f4", np.complex64(1j), ValueError),
        ("f4", [1, 2, 3], ValueError), ("U1", "<pad>", ValueError), ("f4", None, TypeError),
        ("f4", "3", TypeError),
    ],
)  # fmt: skip
def test_pad_refuses_a_value_that_it_would_have_to_change(dtype, value, error):
    with pytest.raises(error, match="value must"):
        cyops.pad(np.ones((3, 2), dtype), [1, 2], value=value)


def test_pack_joins_dtypes_of_one_kind_only():
    assert_same_bits(cyops.pack([np.int8([1]), np.float32([0.5])])[0], np.float32([1, 0.5]))
    assert cyops.pack([["a"], ["bc"]])[0].tolist() == ["a", "bc"]
    for arrays in ([[1, 2], ["a"]], [[1.0], np.ones(1, "M8[D]")], [[1.0], [None]], np.array(1)):
        with pytest.raises(TypeError, match="arrays must"):
            cyops.pack(arrays)


def test_a_lod_cannot_be_made_writable():
    lod = cyops.LoD([2, 3])
    for array in (lod.lengths, lod.offsets):
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.setflags(write=True)


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint8, np.longlong])
@pytest.mark.parametrize("held", AWKWARD)
def test_lengths_in_any_array(dtype, held):
    lengths = AWKWARD[held](np.array([3, 0, 200], dtype))
    for form in (lengths, list(lengths), [3, *lengths[1:]]):
        assert LoD(form).offsets.tolist() == [0, 3, 3, 203]


@pytest.mark.parametrize("hold", [list, tuple, np.array])
@pytest.mark.parametrize(
    ("lengths", "error", "message"),
    [
        ([6, -1], ValueError, "lod must not hold negative lengths, got -1"),
        ([2**63 - 1, 2**63 - 1, 7], ValueError, r"lod must sum to less than 2\*\*63"),
        ([2**64 + 5], ValueError, "lod must hold whole numbers that fit in int64"),
        ([True] * 5, TypeError, "lod must hold integers"),
        ([0, 2, 5], ValueError, "got a sum of 7; for offsets use LoD.from_offsets"),
    ],
)
def test_plain_lengths_that_are_wrong_are_explained(hold, lengths, error, message):
    with pytest.raises(error, match=message):
        cyops.row_conv(np.ones((5, 2)), hold(lengths), np.ones((1, 2)))
