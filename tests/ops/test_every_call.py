"""The rules that hold for every operator and layer, forward and backward."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import AWKWARD, assert_all_close, assert_close, assert_same_bits, leaves
from support.calls import both_passes, every_call, make_call, ragged_calls

import cyops

pytestmark = pytest.mark.kernels

LENGTHS = [2, 5, 0, 1, 5, 3]


@every_call
@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(0, 5), max_size=12),
    sizes=st.tuples(st.integers(1, 40), st.integers(1, 70)),
    held=st.sampled_from(list(AWKWARD)),
)
def test_gradients_at_any_size_match_a_difference_in_a_random_direction(name, lengths, sizes, held):
    call, rng = make_call(name, lengths, *sizes, np.float64), np.random.default_rng(1)
    results, gradients = both_passes(call, lengths, AWKWARD[held])
    for index, gradient in enumerate(gradients):
        direction = rng.normal(size=call.arrays[index].shape)

        def moved(step, index=index, direction=direction):
            arrays = [*call.arrays]
            arrays[index] = arrays[index] + step * direction
            return call.forward(lengths, *arrays)

        changes = map(np.subtract, moved(1e-8), moved(-1e-8))
        slope = sum(map(np.vdot, results, changes)) / 2e-8
        assert gradient.shape == direction.shape
        assert_close(np.vdot(gradient, direction), slope, 1e-4)
    narrow = both_passes(make_call(name, lengths, *sizes), lengths, AWKWARD[held])
    assert {leaf.dtype for leaf in leaves(narrow)} == {np.dtype(np.float32)}
    assert_all_close(narrow, (results, gradients))


@pytest.fixture(params=[*AWKWARD, "memory-mapped", "buffer", "tensor"])
def hold(request, tmp_path):
    paths = (tmp_path / f"{number}.npy" for number in itertools.count())

    def mapped(array):
        np.save(path := next(paths), array)
        return np.load(path, mmap_mode="r")

    if request.param == "tensor":
        return pytest.importorskip("torch").tensor
    return (AWKWARD | {"memory-mapped": mapped, "buffer": memoryview})[request.param]


@every_call
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_any_kind_of_array_gives_the_same_bits_and_is_left_alone(name, hold, dtype):
    call, given_out = make_call(name, LENGTHS, dtype=dtype), []

    def watched(array):
        given_out.append((hold(array.copy()), array.copy()))
        return given_out[-1][0]

    got = both_passes(call, hold(np.int32(LENGTHS)), watched)
    assert_same_bits(got, both_passes(call, LENGTHS))
    for held, before in given_out:
        np.testing.assert_array_equal(np.asarray(held), before)
        assert not any(np.may_share_memory(held, leaf) for leaf in leaves(got))


@every_call
def test_lists_alone_give_float64(name):
    call = make_call(name, LENGTHS, dtype=np.float64)
    assert_same_bits(both_passes(call, LENGTHS, np.ndarray.tolist), both_passes(call, LENGTHS))


@every_call
@pytest.mark.parametrize("bad", [complex, str, object])
def test_an_array_of_anything_but_real_numbers_is_a_type_error(name, bad):
    call = make_call(name, LENGTHS)
    results = call.forward(LENGTHS, *call.arrays)
    for index, array in enumerate(call.arrays):
        arrays = [*call.arrays[:index], array.astype(bad), *call.arrays[index + 1 :]]
        with pytest.raises(TypeError, match=r"^\S+ must be an array of real numbers"):
            call.forward(LENGTHS, *arrays)
        with pytest.raises(TypeError, match=r"^\S+ must be an array of real numbers"):
            call.backward(results, LENGTHS, *arrays)


@pytest.mark.parametrize(
    "name",
    ["fusion_lstm", "fusion_gru", "rnn", "lstm-projected", "gru", "linear_scan", "selective_scan"],
)
def test_any_wrong_extent_is_a_value_error(name):
    call = make_call(name, LENGTHS)
    results = call.forward(LENGTHS, *call.arrays)
    inputs = [*results, *call.arrays]
    for index, array in enumerate(inputs):
        for axis in range(array.ndim):
            spoiled = [*inputs[:index], np.repeat(array, 2, axis), *inputs[index + 1 :]]
            with pytest.raises(ValueError, match=r"^\S+ must .* got"):
                call.backward(spoiled[: len(results)], LENGTHS, *spoiled[len(results) :])


@ragged_calls
def test_every_form_of_lod(name):
    call = make_call(name, LENGTHS)
    for lod in (cyops.LoD(LENGTHS), [LENGTHS], tuple(LENGTHS), np.float32(LENGTHS)):
        assert_same_bits(both_passes(call, lod), both_passes(call, LENGTHS))


@ragged_calls
@pytest.mark.parametrize(
    "lod", [[6, -1], [2.5, 2.5], [2, 2], [0, 2, 5], [2**62] * 4 + [5], [[1, 1], [2, 3]]]
)
def test_bad_lengths(name, lod):
    call = make_call(name, [2, 3])
    results = call.forward([2, 3], *call.arrays)
    with pytest.raises(ValueError, match=r"^lod must"):
        call.forward(lod, *call.arrays)
    with pytest.raises(ValueError, match=r"^lod must"):
        call.backward(results, lod, *call.arrays)


@ragged_calls
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_number_stays_in_its_own_sequence(name, poison):
    call, others = make_call(name, LENGTHS), np.r_[:2, 7:16]
    (want, *_), (want_gradient, *_) = both_passes(call, LENGTHS)
    call.arrays[0][4] = poison
    (got, *_), (gradient, *_) = both_passes(call, LENGTHS)
    assert not np.isfinite(got).all() or poison == np.inf
    kept = [0, 2, 3, 4, 5] if name in ("ctc", "crf") else others
    assert_same_bits([got[kept], gradient[others]], [want[kept], want_gradient[others]])


@ragged_calls
def test_one_long_sequence_among_many_short_ones_is_never_padded(name):
    """Padded, this would be ten thousand million rows."""
    lengths = [1] * 10**5 + [10**5]
    call = make_call(name, lengths, 1, 1)
    (y, *_), (grad_x, *_) = both_passes(call, lengths)
    alone = make_call(name, [10**5], 1, 1)
    ends = [  # the last sequence's rows and states, and all of any weights
        whole[tuple(slice(-size, None) for size in own.shape)]
        for whole, own in zip(call.arrays, alone.arrays, strict=True)
    ]
    alone = alone._replace(arrays=ends)
    (want, *_), (want_gradient, *_) = both_passes(alone, None)
    assert_same_bits([y[-len(want) :], grad_x[10**5 :]], [want, want_gradient])
