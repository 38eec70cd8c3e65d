import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    assert_all_close,
    assert_gradients,
    assert_same_bits,
    assert_same_on_any_threads,
    run_python,
)
from support.memory import measures_memory
from support.scans import BY_ROW, OPTIONAL, selective_case, selective_twin

from cyops import pad, selective_scan, selective_scan_grad

pytestmark = pytest.mark.kernels

both_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def both_passes(case, upstream):
    """The gradients by name, with the results as "y" and "last"."""
    y, last = selective_scan(**case)
    return {"y": y, "last": last} | selective_scan_grad(**upstream, **case)._asdict()


def some_rows(arrays, rows):
    return {k: v[rows] if k in (*BY_ROW, "y", "grad_y") else v for k, v in arrays.items()}


@given(
    lengths=st.lists(st.integers(0, 3) | st.integers(0, 50), max_size=4),
    channels=st.integers(0, 70) | st.just(300),
    orders=st.integers(0, 20) | st.just(67),
    optional=st.sets(st.sampled_from(OPTIONAL)),
    softplus=st.booleans(),
)
def test_it_is_a_plain_loop(lengths, channels, orders, optional, softplus):
    wide, narrow = (
        selective_case(lengths, channels, orders, dtype, optional, softplus)
        for dtype in (np.float64, np.float32)
    )
    got = both_passes(*wide)
    assert_all_close((got["y"], got["last"]), selective_twin(**wide[0]))
    assert_all_close(both_passes(*narrow), got)
    assert {name for name in got if got[name] is None} == {"D", "z", "delta_bias"} - optional

    rng, (case, upstream) = np.random.default_rng(1), wide
    direction = {k: rng.normal(size=v.shape) for k, v in case.items() if k in got}

    def loss(step):
        results = selective_twin(**case | {k: case[k] + step * v for k, v in direction.items()})
        return sum(map(np.vdot, results, upstream.values()))

    slope = sum(np.vdot(got[name], change) for name, change in direction.items())
    assert_all_close(np.float64(slope), (loss(1e-7) - loss(-1e-7)) / 2e-7, 1e-5)


@pytest.mark.parametrize("softplus", [False, True])
def test_gradients_match_finite_differences(softplus):
    case, upstream = selective_case([2, 0, 35], 3, 2, softplus=softplus)
    g = selective_scan_grad(**upstream, **case)
    assert_gradients(lambda: selective_scan(**case), upstream, [case[k] for k in g._fields], g)


@pytest.mark.parametrize("batch_first", [False, True])
def test_padding_is_not_read_and_gives_zeros(batch_first):
    lengths = [3, 0, 37, 20]
    case, upstream = selective_case(lengths, 75, 5, np.float32)

    def padded(arrays, value):
        names = arrays.keys() & {*BY_ROW, "y", "grad_y"}
        options = {"batch_first": batch_first, "value": value}
        return arrays | {name: pad(arrays[name], lengths, **options) for name in names}

    got = both_passes(padded(case, np.nan) | {"batch_first": batch_first}, padded(upstream, np.nan))
    assert_same_bits(got, padded(both_passes(case, upstream), 0))


@both_dtypes
@pytest.mark.parametrize("softplus", [False, True])
@pytest.mark.parametrize("size", [60, 800, 1e6, 1e30])
def test_large_steps(dtype, softplus, size):
    case, upstream = selective_case([20], 5, 3, dtype, softplus=softplus)
    case["delta"][4], case["z"][5], case["z"][6], case["A"][0] = size, -size, 50, 0
    case["delta"][9] = -size if softplus else 0
    with np.errstate(over="ignore"):
        want = selective_twin(**case)
    got = selective_scan(**case)
    for channel in range(5):
        assert_all_close([r[:, channel] for r in got], [r[:, channel] for r in want])
    assert np.isfinite(selective_scan_grad(**upstream, **case).u).all()


@both_dtypes
def test_a_growing_state_overflows_to_infinity(dtype):
    ones = np.ones((3, 1), dtype)
    y, _ = selective_scan(ones, None, [[1], [80], [800]], ones[:1], ones, ones)
    np.testing.assert_allclose(y.ravel(), [1, np.exp(80), np.inf], rtol=1e-5)


@both_dtypes
@pytest.mark.parametrize("name", [*BY_ROW, "A", "D", "delta_bias", "state"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_spread_as_in_a_plain_loop(dtype, name, value):
    case, _ = selective_case([4, 3], 3, 2, dtype)
    case[name][(1,) * case[name].ndim] = value
    with np.errstate(all="ignore"):
        assert_all_close(selective_scan(**case), selective_twin(**case))


def test_a_long_slow_sequence_stays_accurate():
    wide, narrow = (selective_case([30000], 3, 2, dtype) for dtype in (np.float64, np.float32))
    for case, _ in (wide, narrow):
        case["delta_bias"][:] = -5
    assert_all_close(both_passes(*narrow), both_passes(*wide), 1e-4)


@both_dtypes
def test_same_bits_whatever_the_batch_mates(dtype):
    case, upstream = selective_case([40, 23, 1, 100], 200, 5, dtype)
    got = some_rows(both_passes(case, upstream), slice(40, 63))
    case, upstream = some_rows(case, slice(40, 63)), some_rows(upstream, slice(40, 63))
    case |= {"lod": None, "state": case["state"][1:2]}
    alone = both_passes(case, upstream | {"grad_state": upstream["grad_state"][1:2]})
    assert_same_bits([got[k] for k in ("y", *BY_ROW)], [alone[k] for k in ("y", *BY_ROW)])
    assert_same_bits([got["last"][1:2], got["state"][1:2]], [alone["last"], alone["state"]])


@both_dtypes
def test_same_bits_in_chunks(dtype):
    case, upstream = selective_case([70], 200, 5, dtype)
    whole, states = both_passes(case, upstream), [case.pop("state")]
    chunks, case["lod"] = [slice(0, 1), slice(1, 1), slice(1, 22), slice(22, 70)], None
    for rows in chunks:
        y, state = selective_scan(**some_rows(case, rows), state=states[-1])
        assert_same_bits(y, whole["y"][rows])
        states.append(state)
    for rows, before in zip(chunks[::-1], states[-2::-1], strict=True):
        g = selective_scan_grad(**some_rows(upstream, rows), **some_rows(case, rows), state=before)
        assert_same_bits([getattr(g, k) for k in BY_ROW], [whole[k][rows] for k in BY_ROW])
        upstream["grad_state"] = g.state
    assert_same_bits((state, g.state), (whole["last"], whole["state"]))


@pytest.mark.parametrize(("lengths", "channels"), [([300], 333), ([50, 0, 200, 9] * 5, 20)])
@pytest.mark.parametrize("backward", [False, True])
def test_same_bits_on_any_threads(lengths, channels, backward):
    case, upstream = selective_case(lengths, channels, 16, np.float32)
    assert_same_on_any_threads(
        lambda: selective_scan_grad(**upstream, **case) if backward else selective_scan(**case)
    )


@pytest.mark.slow
@measures_memory
@pytest.mark.parametrize(
    "sizes",
    [
        "[4000], 512, 16",
        "[4000], 64, 512",
        "[40] * 100, 256, 64",
        "[4] * 2048, 256, 16",
        "[20000] * 4, 8, 16",
    ],
)
def test_the_backward_pass_needs_less_memory_than_its_inputs(sizes):
    run_python(f"""
        import numpy as np, cyops
        from support import leaves, threads
        from support.memory import peak_growth
        from support.scans import selective_case
        case, upstream = selective_case({sizes}, np.float32, given=())
        kept, upstream = [], {{"grad_y": upstream["grad_y"]}}
        with threads(16):
            peak = peak_growth(lambda: kept.append(cyops.selective_scan_grad(**upstream, **case)))
        inputs, results = (sum(a.nbytes for a in leaves(x)) for x in ([case, upstream], kept))
        assert peak - results < inputs, (peak, results, inputs)
    """)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"A": np.ones((3, 2), complex)}, TypeError, "A must be an array of real numbers"),
        ({"A": np.ones((2, 3))}, ValueError, r"A must have shape \(channels, N\) = \(3, 3\)"),
        ({"A": np.ones(3)}, ValueError, "A must be 2-D"),
        ({"B": np.ones((3, 2))}, ValueError, r"B must have shape .* = \(4, 2\), got \(3, 2\)"),
        ({"C": None}, TypeError, "C must be an array of real numbers, got None"),
        ({"lod": [3]}, ValueError, "lod must sum to the 4 rows of u"),
        ({"delta_softplus": "no"}, TypeError, "delta_softplus must be True or False"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        selective_scan(**selective_case([4], 3, 2)[0] | change)
