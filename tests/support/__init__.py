"""What the test files share: recorded vectors, comparisons and awkward inputs."""

import json
import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import cyops
from cyops._kernels import host

TESTS = Path(__file__).parents[1]
SAVED = TESTS / "saved"
THREAD_COUNTS = (1, 2, 3, 7, 16)
TOLERANCE = {np.dtype(np.float32): 2e-5, np.dtype(np.float64): 1e-12}


def recorded(operator):
    """Parametrises a test by `case` (arrays) and `attrs`, over the operator's recorded vectors."""
    cases = []
    for path in sorted(TESTS.glob(f"vectors/{operator}/*.npz")):
        with np.load(path) as file:
            cases.append(pytest.param(dict(file), json.loads(str(file["attrs"])), id=path.stem))
    assert cases, f"no vectors for {operator}"
    return pytest.mark.parametrize(("case", "attrs"), cases)


def assert_close(got, want, tolerance=None):
    """max|got - want| / max(1, max|want|) is within the tolerance; NaN and inf must coincide."""
    got, want = np.asarray(got), np.asarray(want, np.float64)
    assert got.shape == want.shape
    scale = np.abs(want[np.isfinite(want)]).max(initial=1)
    bound = (tolerance or TOLERANCE[got.dtype]) * scale
    np.testing.assert_allclose(got.astype(np.float64), want, rtol=0, atol=bound)


def leaves(result):
    """The arrays in nested tuples, lists and dicts, in order."""
    if isinstance(result, dict):
        result = list(result.values())
    if isinstance(result, (tuple, list)):
        return [leaf for part in result for leaf in leaves(part)]
    return [] if result is None else [np.asarray(result)]


def assert_same_bits(got, want):
    for a, b in zip(leaves(got), leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_array_equal(a, b)
        assert a.tobytes() == b.tobytes()


@contextmanager
def threads(count):
    """That many, even where they are slower than one."""
    before = cyops.get_num_threads()
    cyops.set_num_threads(count)
    host.insist_on_threads(True)
    try:
        yield
    finally:
        cyops.set_num_threads(before)
        host.insist_on_threads(False)


def assert_same_on_any_threads(call, may_run_alone=False):
    """`call` must be large enough for the kernels to spread it: about a millisecond of work."""
    with threads(1):
        want = call()
    for count in THREAD_COUNTS[1:]:
        host.largest_team()
        with threads(count):
            assert_same_bits(call(), want)
        team = host.largest_team()
        assert team <= count
        assert team > 1 or not host.OPENMP or may_run_alone, "it ran on one thread"


def finite_differences(loss, array, step=1e-6):
    """The gradient of `loss()` with respect to the float64 `array`, which it must read."""
    gradient = np.zeros_like(array)
    for index in np.ndindex(array.shape):
        value = array[index]
        array[index] = value + step
        above = loss()
        array[index] = value - step
        gradient[index] = (above - loss()) / (2 * step)
        array[index] = value
    return gradient


def _read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def _unaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


# Ways that users hold an array. Each keeps its values, shape and precision.
AWKWARD = {
    "clean": lambda array: array,
    "read-only": _read_only,
    "strided": lambda array: np.stack([array, array], axis=-1)[..., 0],
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "fortran": lambda array: array.copy(order="F"),
    "unaligned": _unaligned,
    "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder()),
}


def assert_all_close(got, want, tolerance=None):
    for a, b in zip(leaves(got), leaves(want), strict=True):
        assert_close(a, b, tolerance)


def assert_gradients(call, upstream, inputs, gradients):
    """`gradients` are those of sum(call() * upstream) with respect to the float64 `inputs`."""

    def loss():
        return sum(np.vdot(a, b) for a, b in zip(leaves(call()), leaves(upstream), strict=True))

    for array, gradient in zip(leaves(inputs), leaves(gradients), strict=True):
        assert_close(gradient, finite_differences(loss, array), 1e-7)


def run_python(code, check=True, **environment):
    """Runs `code` in a fresh interpreter that has imported nothing, and can import `support`."""
    folders = [Path(cyops.__file__).parents[1], TESTS]
    environment["PYTHONPATH"] = os.pathsep.join(map(str, folders))
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={k: v for k, v in (os.environ | environment).items() if v is not None},
        capture_output=True,
        text=True,
        timeout=600,  # only so that a hang fails
    )
    assert result.returncode == 0 or not check, result.stderr
    return result
