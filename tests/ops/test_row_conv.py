import ctypes
import mmap
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    AWKWARD,
    assert_all_close,
    assert_close,
    assert_same_bits,
    assert_same_on_any_threads,
    finite_differences,
    recorded,
)

from cyops import LoD, pack, pad, row_conv, row_conv_grad, unpack

pytestmark = pytest.mark.kernels

DTYPES = [np.float32, np.float64]


def twin(grad_out, x, lengths, weight, past=0):
    """The output and both gradients of a ragged batch, in float64."""
    grad_out, x, weight = (np.asarray(array, np.float64) for array in (grad_out, x, weight))
    y, grad_x, grad_weight = np.zeros_like(x), np.zeros_like(x), np.zeros_like(weight)
    for end, length in zip(np.cumsum(lengths), lengths, strict=True):
        for k in range(max(0, past - length + 1), min(len(weight), past + length)):
            later, earlier = max(0, k - past), max(0, past - k)
            now = slice(end - length + earlier, end - later)
            ahead = slice(end - length + later, end - earlier)
            y[now] += weight[k] * x[ahead]
            grad_x[ahead] += weight[k] * grad_out[now]
            grad_weight[k] += np.einsum("td,td->d", grad_out[now], x[ahead])
    return y, grad_x, grad_weight


def both_passes(grad_out, x, lod, weight, **options):
    return row_conv(x, lod, weight, **options), *row_conv_grad(grad_out, x, lod, weight, **options)


def random_case(rng, lengths, width, context, dtype=np.float32):
    grad_out, x = rng.standard_normal((2, sum(lengths), width), dtype)
    return grad_out, x, lengths, rng.standard_normal((context, width), dtype)


@recorded("row_conv")
def test_recorded_vectors(case, attrs):
    lod = case.get("lengths")
    got = both_passes(case["grad_out"], case["x"], lod, case["filter"], batch_first=True)
    assert_all_close(got, (case["out"], case["grad_x"], case["grad_filter"]))


@pytest.mark.parametrize("lod", [[3, 1], [[3, 1]], LoD([0, 3, 0, 1, 0])])
def test_worked_example(lod):
    y = row_conv([[1], [2], [3], [4]], lod, [[1], [10], [100]])
    assert_same_bits(y, np.array([[321.0], [32], [3], [4]]))


@given(
    lengths=st.lists(st.integers(0, 6) | st.integers(0, 250), max_size=5),
    width=st.sampled_from([1, 7, 40, 259, 512]),
    context=st.integers(1, 5) | st.integers(1, 40),
    past=st.integers(0, 39),
    dtype=st.sampled_from(DTYPES),
)
def test_past(lengths, width, context, past, dtype):
    case, past = (
        random_case(np.random.default_rng(0), lengths, width, context, dtype),
        past % context,
    )
    got = both_passes(*case, past=past)
    assert_all_close(got, twin(*case, past))
    grad_out, x = (pad(array, lengths, value=np.nan) for array in case[:2])
    padded = both_passes(grad_out, x, lengths, case[3], past=past)
    assert_same_bits(padded, [pad(got[0], lengths), pad(got[1], lengths), got[2]])


def test_a_causal_convolution_reads_nothing_later():
    y = row_conv([[1], [2], [np.nan], [4]], [3, 1], [[np.inf], [10], [1]], past=2)
    np.testing.assert_array_equal(y.ravel(), [1, 12, np.nan, 4])


def test_past_on_any_threads(rng):
    case = random_case(rng, [900, 3, 1100], 100, 7)
    assert_same_on_any_threads(lambda: both_passes(*case, past=4))


@pytest.mark.parametrize("past", [-1, 3, 1.0, True])
def test_bad_past(past):
    with pytest.raises((TypeError, ValueError), match=r"^past must be"):
        row_conv(np.ones((4, 2)), None, np.ones((3, 2)), past=past)


def test_gradients_match_finite_differences(rng):
    grad_out, x, lengths, weight = random_case(rng, [2, 0, 7, 1], 3, 4, np.float64)
    g = row_conv_grad(grad_out, x, lengths, weight)
    for got, array in ((g.x, x), (g.weight, weight)):
        want = finite_differences(lambda: np.sum(grad_out * row_conv(x, lengths, weight)), array)
        assert_close(got, want, 1e-8)


@pytest.mark.parametrize("context", [2, 3, 19, 65])
@pytest.mark.parametrize("width", [16, 512, 2560])
@pytest.mark.parametrize("rows", [17, 129, 2020])
def test_grid_written_and_accumulated(rng, rows, width, context):
    # Columns repeat, which keeps the twin quick. A prime period matches no vector or panel.
    def widen(array):
        return np.take(array, np.arange(width) % 37, axis=1).astype(np.float32)

    grad_out, x, lengths, weight = random_case(rng, [rows - 12, 1, 11], 37, context)
    want = [widen(array) for array in twin(grad_out, x, lengths, weight)]
    grad_out, x, weight = widen(grad_out), widen(x), widen(weight)
    written = both_passes(grad_out, x, lengths, weight)
    for got, wanted in zip(written, want, strict=True):
        assert np.abs(got - wanted).max() <= 2e-5 * np.abs(wanted).max()

    before = x, grad_out, weight
    totals = [array.copy() for array in before]
    row_conv(x, lengths, weight, out=totals[0], accumulate=True)
    row_conv_grad(grad_out, x, lengths, weight, out=totals[1:], accumulate=True)
    for total, old, new in zip(totals, before, written, strict=True):
        assert np.array_equal(total, old + new)


@given(
    lengths=st.lists(st.integers(0, 25) | st.integers(0, 300), max_size=5),
    width=st.integers(0, 40) | st.sampled_from([333, 530]),
    context=st.integers(0, 30) | st.integers(0, 200),
    dtype=st.sampled_from(DTYPES),
    holders=st.tuples(*[st.sampled_from(sorted(AWKWARD))] * 3),
    batch_first=st.sampled_from([None, False, True]),
)
def test_agrees_with_the_twin(lengths, width, context, dtype, holders, batch_first):
    grad_out, x, _, weight = random_case(np.random.default_rng(0), lengths, width, context, dtype)
    want = list(twin(grad_out, x, lengths, weight))
    if batch_first is not None:
        grad_out, x, *want[:2] = (
            pad(array, lengths, batch_first=batch_first) for array in (grad_out, x, *want[:2])
        )
    grad_out, x, weight = (
        AWKWARD[holder](array) for holder, array in zip(holders, (grad_out, x, weight), strict=True)
    )
    got = both_passes(grad_out, x, LoD(lengths), weight, batch_first=bool(batch_first))
    assert {array.dtype for array in got} == {np.dtype(dtype)}
    assert_all_close(got, want)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_small_length_and_context(rng, dtype):
    for context in range(1, 46):
        case = random_case(rng, list(range(46)), 3, context, dtype)
        assert_all_close(both_passes(*case), twin(*case))


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_no_rows_give_a_zero_weight_gradient(lengths):
    x, out = np.ones((0, 5)), (None, np.ones((3, 5)))
    g = row_conv_grad(x, x, lengths, np.ones((3, 5)), out=out)
    assert_same_bits(g, (x, np.zeros((3, 5))))


def test_weight_gradient_stays_accurate_over_a_million_rows():
    x = np.full((1_000_000, 1), 0.1, np.float32)
    case = x, x, [len(x)], x[:2]
    assert_close(row_conv_grad(*case).weight, twin(*case)[2])


def test_dtype_follows_the_floating_arrays():
    x = np.ones((2, 1), np.float32)
    assert row_conv(x, None, [[1.0]]).dtype == np.float32
    assert row_conv(x.astype(np.int64), None, x).dtype == np.float32
    assert row_conv(x, None, np.ones((1, 1))).dtype == np.float64
    assert row_conv_grad(np.ones((2, 1)), x, None, x).weight.dtype == np.float64


@pytest.mark.parametrize("batch_first", [False, True])
def test_padding_is_never_read(rng, batch_first):
    grad_out, x, lengths, weight = random_case(rng, [4, 0, 130, 1, 77], 21, 6)
    y, grad_x, grad_weight = both_passes(grad_out, x, lengths, weight)
    grad_out, x = (pad(a, lengths, batch_first=batch_first, value=np.nan) for a in (grad_out, x))
    y, grad_x = (pad(a, lengths, batch_first=batch_first) for a in (y, grad_x))
    got = both_passes(grad_out, x, lengths, weight, batch_first=batch_first)
    assert_same_bits(got, (y, grad_x, grad_weight))


def before_a_closed_page(array):
    """A copy that ends where the readable memory does."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    end = ctypes.c_void_p(memory.ctypes.data + size)
    page = ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":  # where 1 is PAGE_NOACCESS
        assert ctypes.windll.kernel32.VirtualProtect(end, page, 1, ctypes.byref(ctypes.c_ulong()))
    else:
        assert ctypes.CDLL(None).mprotect(end, page, 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize("context", [1, 3, 19])
@pytest.mark.parametrize("width", [1, 5, 17, 333])
def test_nothing_past_the_end_of_an_array_is_read(rng, width, context):
    grad_out, x, lengths, weight = random_case(rng, [161, 2, 1], width, context)
    want = both_passes(grad_out, x, lengths, weight)
    grad_out, x, weight = map(before_a_closed_page, (grad_out, x, weight))
    assert_same_bits(both_passes(grad_out, x, lengths, weight), want)


def test_padded_input_without_a_lod_is_full(rng):
    grad_out, x, lengths, weight = random_case(rng, [6, 6, 6], 5, 4)
    grad_out, x = pad(grad_out, lengths), pad(x, lengths)
    want = both_passes(grad_out, x, lengths, weight)
    assert_same_bits(both_passes(grad_out, x, None, weight), want)


@pytest.mark.parametrize("accumulate", [False, True])
def test_out_has_its_padding_zeroed_unless_accumulating(rng, accumulate):
    grad_out, x, lengths, weight = random_case(rng, [3, 0, 9], 19, 4)
    grad_out, x = pad(grad_out, lengths), pad(x, lengths)
    want = both_passes(grad_out, x, lengths, weight)
    outs = [np.full_like(array, 7 if accumulate else np.nan) for array in want]
    y = row_conv(x, lengths, weight, out=outs[0], accumulate=accumulate)
    g = row_conv_grad(grad_out, x, lengths, weight, out=outs[1:], accumulate=accumulate)
    assert y is outs[0] and g.x is outs[1] and g.weight is outs[2]
    assert_same_bits(outs, [array + 7 if accumulate else array for array in want])


@pytest.mark.parametrize("given_one", [0, 1])
def test_a_none_in_out_holds_the_plain_gradient(rng, given_one):
    case = random_case(rng, [5, 2], 19, 3)
    want, out = list(row_conv_grad(*case)), [None, None]
    out[given_one] = np.ones_like(want[given_one])
    want[given_one] += 1
    assert_same_bits(row_conv_grad(*case, out=out, accumulate=True), want)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("argument", [0, 1, 3], ids=["grad_out", "x", "weight"])
def test_nan_and_inf_reach_only_what_the_formula_says(rng, argument, poison):
    clean_case = random_case(rng, [3, 22, 1, 6], 18, 25)
    for row in range(len(clean_case[argument])):
        case = list(clean_case)
        case[argument] = case[argument].copy()
        case[argument][row, row % 18] = poison
        assert_all_close(both_passes(*case), twin(*case))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "context"), [(5, 65), (333, 3), (1100, 19)])
def test_same_bits_on_any_threads(rng, dtype, width, context):
    case = random_case(rng, [1_000_000 // width, 0, 3, 411], width, context, dtype)
    assert_same_on_any_threads(lambda: both_passes(*case))


@pytest.mark.parametrize("context", [2, 19, 90])
def test_same_bits_alone_as_in_a_batch(rng, context):
    grad_out, x, lengths, weight = random_case(rng, [700, 1, 0, 33, 250, 19], 45, context)
    alone = [
        both_passes(*pair, None, weight)[:2]
        for pair in zip(unpack(grad_out, lengths), unpack(x, lengths), strict=True)
    ]
    want = [pack(parts)[0] for parts in zip(*alone, strict=True)]
    assert_same_bits(both_passes(grad_out, x, lengths, weight)[:2], want)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones(4)}, ValueError, r"x must be ragged.*\(4,\)"),
        ({"x": np.ones((4, 2), complex)}, TypeError, "x must be an array of real numbers"),
        ({"weight": None}, TypeError, "weight must be an array of real numbers, got None"),
        ({"weight": np.ones((2, 3))}, ValueError, r"weight must.*2 features.*\(2, 3\)"),
        ({"weight": np.ones(2)}, ValueError, r"weight must have shape.*\(2,\)"),
        ({"weight": np.ones((3, 2, 1))}, ValueError, r"weight must have shape.*\(3, 2, 1\)"),
        ({"lod": LoD([3, 2])}, ValueError, "lod must sum to the 4 rows"),
        ({"lod": [3, 2]}, ValueError, "lod must sum to the 4 rows"),
        ({"lod": [5, -1]}, ValueError, "lod must not hold negative"),
        ({"lod": [0, 3, 4]}, ValueError, "LoD.from_offsets"),
        ({"x": np.ones((2, 2, 2))}, ValueError, "lod must not exceed the 2 padded steps"),
        ({"batch_first": "no"}, TypeError, "batch_first must be True or False"),
        ({"accumulate": "no"}, TypeError, "accumulate must be True or False"),
        ({"accumulate": True}, ValueError, "accumulate=True needs an out"),
    ],
)
def test_bad_input(change, error, message):
    arguments = {"x": np.ones((4, 2)), "lod": LoD([3, 1]), "weight": np.ones((3, 2))} | change
    with pytest.raises(error, match=message):
        row_conv(**arguments)
    with pytest.raises(error, match=message):
        row_conv_grad(np.ones((4, 2)), **arguments)


def test_bad_gradient_arguments():
    x = np.ones((2, 2))
    with pytest.raises(ValueError, match=r"grad_out must have shape.*\(2, 2\), got \(1, 2\)"):
        row_conv_grad(x[:1], x, None, x)
    with pytest.raises(TypeError, match="out must be a pair"):
        row_conv_grad(x, x, None, x, out=x.copy())
    with pytest.raises(ValueError, match="out must be a pair"):
        row_conv_grad(x, x, None, x, out=(None,))
    with pytest.raises(ValueError, match=r"out\[1\] must not overlap out\[0\]"):
        row_conv_grad(x, x, None, x, out=(x.copy(),) * 2)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (np.ndarray.tolist, TypeError, "must be a NumPy array"),
        (np.float32, TypeError, "must have dtype float64"),
        (lambda array: array[1:], ValueError, "must have shape"),
        (AWKWARD["read-only"], ValueError, "must be writable"),
        (AWKWARD["strided"], ValueError, "must be C-contiguous"),
        (AWKWARD["unaligned"], ValueError, "must be C-contiguous and aligned"),
    ],
)
def test_a_bad_out_raises_before_anything_is_written(spoil, error, message):
    x, weight, good = np.ones((4, 2, 2)), np.ones((3, 2)), np.full((4, 2, 2), 7.0)
    with pytest.raises(error, match=f"out {message}"):
        row_conv(x, [4, 1], weight, out=spoil(x.copy()))
    with pytest.raises(error, match=rf"out\[1\] {message}"):
        row_conv_grad(x, x, [4, 1], weight, out=(good, spoil(weight.copy())))
    assert (good == 7).all()


@pytest.mark.parametrize("view", [np.asarray, np.flipud], ids=["same", "copied on entry"])
@pytest.mark.parametrize("name", ["grad_out", "x", "weight"])
def test_out_must_not_overlap_an_input(name, view):
    out = np.full((3, 2), 7.0)
    arguments = {key: np.ones((3, 2)) for key in ("grad_out", "x", "weight")} | {name: view(out)}
    for pair in ((out, None), (None, out)):
        with pytest.raises(ValueError, match=f"must not overlap {name}"):
            row_conv_grad(**arguments, lod=None, out=pair)
    if name != "grad_out":
        with pytest.raises(ValueError, match=f"out must not overlap {name}"):
            row_conv(arguments["x"], None, arguments["weight"], out=out)
    assert (out == 7).all()


def test_a_request_too_large_for_memory():
    with pytest.raises(MemoryError):
        row_conv(np.broadcast_to(1.0, (2**50, 2)), None, np.ones((3, 2)))
