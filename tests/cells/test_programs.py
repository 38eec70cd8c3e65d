"""Programs, their derivatives and their kernel, without a framework."""

import tracemalloc
from itertools import product

import numpy as np
import pytest
from support import assert_all_close, assert_close, assert_same_bits, assert_same_on_any_threads
from support.cells import both_passes, function, plain_forward, random_job

from cyops._cells import run
from cyops._cells.operations import OPERATIONS
from cyops._cells.plan import forward_plan
from cyops._cells.program import Builder
from cyops._lod import padded_layout

pytestmark = pytest.mark.kernels

LENGTHS = [2, 4, 0, 4, 1]


@pytest.mark.parametrize("seed", range(60))
def test_results_and_gradients_of_random_programs(seed, rng):
    job = random_job(seed, LENGTHS)
    assert_all_close(run.forward(job)[0], plain_forward(job))
    needed = frozenset(n for n in range(len(job.arrays)) if seed % 2 or rng.random() < 0.5)
    results, tape = run.forward(job, needed)
    assert_same_bits(results, run.forward(job)[0])
    upstream = [rng.normal(size=x.shape) if rng.random() < 0.8 else None for x in results]
    gradients = run.backward(job, needed, tape, upstream)
    assert gradients.keys() <= needed

    def loss(number, change):
        arrays = [x + change if n == number else x for n, x in enumerate(job.arrays)]
        pairs = zip(run.forward(job._replace(arrays=arrays))[0], upstream, strict=True)
        return sum(np.vdot(x, g) for x, g in pairs if g is not None)

    for number in needed:
        direction = rng.normal(size=job.arrays[number].shape)
        slope = (loss(number, 1e-6 * direction) - loss(number, -1e-6 * direction)) / 2e-6
        assert_close((gradients.get(number, 0) * direction).sum(), slope, 1e-6)


def alone(job, sequence):
    kinds = {detail: kind for kind, _, _, detail in job.program.nodes if kind in ("state", "row")}
    own = slice(sequence, sequence + 1)
    arrays = [x[..., own, :] if n in kinds or x.ndim == 3 else x for n, x in enumerate(job.arrays)]
    layout = padded_layout(job.steps, 1, job.layout.lengths[own], False)
    return job._replace(arrays=arrays, layout=layout), {*kinds}


@pytest.mark.parametrize("seed", range(100, 115))
def test_float32_has_the_same_bits_whatever_the_batch_mates_and_chunks(seed, monkeypatch):
    job = random_job(seed, [*LENGTHS, 7] * 4, np.float32)
    results, gradients = both_passes(job)
    assert_all_close(results, plain_forward(job), 1e-4)
    monkeypatch.setattr(run, "_MOST_CHUNK_ROWS", 2)
    monkeypatch.setattr(run, "_MOST_CHUNK_STEPS", 3)
    for sequence in (1, 2, 23):
        single, by_sequence = alone(job, sequence)
        got, own = both_passes(single), slice(sequence, sequence + 1)
        assert_same_bits(got[0], [x[..., own, :] for x in results])
        for number in [n for n, x in gradients.items() if n in by_sequence or x.ndim == 3]:
            assert_same_bits(got[1][number], gradients[number][..., own, :])
    assert_all_close(both_passes(job)[1], gradients, 1e-4)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_threads_change_no_bit(seed):
    job = random_job(seed, [90, 60, 0, 120] * 10, np.float32, widths=(1, 48, 70))
    assert_same_on_any_threads(lambda: both_passes(job))


def test_arrays_may_have_any_strides():
    job = random_job(5, LENGTHS)
    for change in (
        np.asfortranarray,
        lambda x: np.flip(np.flip(np.stack([x, x], -1)).copy())[..., 0],
    ):
        assert_same_bits(
            both_passes(job._replace(arrays=[*map(change, job.arrays)])), both_passes(job)
        )


SPECIAL = [0, 1e-30, 1e-7, 0.3, 0.5, 1, 2, 2.5, 3, 9, 60, 88.5, 709, 1e10, 3e38, np.inf, np.nan]
UNARY = "abs sqrt exp log log1p sigmoid tanh softplus normal_cdf"
BINARY = "add subtract multiply divide maximum minimum less at_most equal power"


@pytest.mark.parametrize("operation", f"{UNARY} {BINARY}".split())
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_function_on_extreme_and_ordinary_numbers(operation, dtype, rng):
    numbers = [*SPECIAL, *np.negative(SPECIAL[1:]), *rng.normal(size=40) * 3]
    operands = np.array([*product(numbers, repeat=1 + (operation in BINARY.split()))], dtype).T
    builder, count = Builder(), operands.shape[1]
    values = [builder.add("input", count, (), number) for number in range(len(operands))]
    program = builder.program([], [builder.apply(operation, *values)])
    job = run.Job(program, operands[:, None, None], [], padded_layout(1, 1, None, False), 1)
    with np.errstate(all="ignore"):
        want = function(operation)(*operands.astype(np.float64)).astype(dtype)
        # These round an exponent, so their error grows with it.
        spread = abs(np.log(abs(want))) if operation in ("power", "normal_cdf") else 0
    got, info = run.forward(job)[0][0].ravel(), np.finfo(dtype)
    is_plain = np.isfinite(want) & (abs(want) > 4 * info.tiny)
    np.testing.assert_allclose(got[~is_plain], want[~is_plain], rtol=0, atol=8 * info.tiny)
    bounds = (8 + 2 * spread) * info.eps * np.where(is_plain, abs(want), 1)
    assert (abs(got[is_plain] - want[is_plain]) <= bounds[is_plain]).all()


def test_every_operation_has_a_kernel():
    assert {entry.kernel for entry in OPERATIONS.values()} <= {
        *run.KERNELS[np.dtype("f")].CELL_OPCODES
    }


def lstm(steps, batch=4, units=16):
    builder, rng = Builder(), np.random.default_rng(0)
    h, c, x = [builder.add(k, units, (), n) for n, k in enumerate(["state", "state", "input"])]
    sums = h.times(4, 4 * units, False, x.times(3, 4 * units, False))
    i, f, g, o = [sums.columns(n * units, (n + 1) * units).apply("sigmoid") for n in range(4)]
    new_c = f * c + i * g
    program = builder.program([(h, o * new_c.apply("tanh")), (c, new_c)], [])
    shapes = [(batch, units)] * 2 + [(1, batch, units)] + [(4 * units, units)] * 2
    arrays = [rng.normal(size=shape) for shape in shapes]
    arrays[2] = np.broadcast_to(arrays[2], (steps, batch, units))
    return run.Job(program, arrays, [], padded_layout(steps, batch, None, False), steps)


def test_the_tape_holds_only_what_needs_a_product():
    assert forward_plan(lstm(1).program, frozenset([3, 4])).tape_width == 6 * 16


def test_inference_needs_no_more_memory_for_more_steps(monkeypatch):
    monkeypatch.setattr(run, "empty", np.empty)  # the pool's memory would not be counted

    def largest_request(steps):
        job = lstm(steps)
        tracemalloc.start()
        run.forward(job)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    largest_request(1)
    assert largest_request(40_000) < 1.1 * largest_request(4_000)
