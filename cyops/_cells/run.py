"""A program over a padded batch, forwards and backwards, a chunk of steps at a time."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._activations import IDENTITY
from .._arrays import empty, new_rows, zeros
from .._checks import Array
from .._kernels import KERNELS
from .._lod import Layout
from .._threads import get_num_threads
from .plan import Plan, backward_plan, forward_plan
from .program import Program
from .routine import ON_TAPE, VECTOR, Place

_CHUNK_REALS, _LEAST_CHUNK_ROWS, _MOST_CHUNK_ROWS = 1 << 17, 256, 1 << 13
_MOST_CHUNK_STEPS = 1 << 14  # for a plan that has nothing in the chunk's memory


class Job(NamedTuple):
    """A program and its data. The arrays are checked and of one dtype, but may have any strides."""

    program: Program
    arrays: Sequence[Array]
    numbers: Sequence[float]
    layout: Layout  # only its lengths count
    steps: int  # with the padding
    reverse: bool = False
    batch_first: bool = False  # the order in memory of the results, whose axes start with the steps

    def new_steps(self, width: int) -> Array:
        batch, dtype = len(self.layout.lengths), self.arrays[0].dtype
        shape = (batch, self.steps, width) if self.batch_first else (self.steps, batch, width)
        array = new_rows(shape, dtype, self.layout.has_padding)
        return array.swapaxes(0, 1) if self.batch_first else array


class _Space(NamedTuple):
    """The memory of the tape or the chunk. Each value's rows lie together, from a cache line on."""

    memory: Array
    rows: int

    def rows_of(self, place: Place, first: int, count: int) -> Array:
        start = place.offset * self.rows + first * place.stride
        return self.memory[start : start + count * place.stride].reshape(count, place.stride)


def _space(rows: int, width: int, dtype: np.dtype, memory: Array | None = None) -> _Space:
    """Makes a `_Space`, with spare room at its end, as the kernel may read one vector too far."""
    rows += -rows % VECTOR
    shape = (rows * width + VECTOR,)
    if memory is not None and memory.shape != shape:
        raise RuntimeError("the tape must be that of the forward pass, but it has changed")
    return _Space(empty(shape, dtype) if memory is None else memory, rows)


def _as_dtype(numbers: Any, dtype: np.dtype) -> Array:
    with np.errstate(all="ignore"):  # what is too large becomes infinite
        return np.array(numbers, dtype)


def _packed(kernels: Any, matrix: Array, is_transposed: bool, threads: int) -> Any:
    matrix = matrix if matrix.itemsize in matrix.strides else matrix.copy()
    return kernels.PackedDense(
        matrix.T if is_transposed else matrix, None, IDENTITY, threads=threads
    )


def _run(
    job: Job, plan: Plan, schedule: Any, own: dict[Any, Array], tape: _Space, backwards: bool
) -> Iterator[tuple[_Space, int, int]]:
    """Runs the plan's routines on one chunk of steps after another.

    After each chunk it yields the chunk's memory, its first row on the tape, and its number of
    rows. `own` has the arrays that take the place of the job's, or come beside them.
    """
    dtype, threads, batch = job.arrays[0].dtype, get_num_threads(), len(job.layout.lengths)
    kernels = KERNELS[dtype]
    arrays = [own[key] if key in own else job.arrays[key] for key in plan.arrays]
    matrices = [_packed(kernels, job.arrays[n], flag, threads) for n, flag in plan.matrices]
    given = [job.numbers[key] if kind == "number" else key for kind, _, _, key in plan.numbers]
    numbers = _as_dtype(given, dtype)
    steps = _MOST_CHUNK_STEPS
    if plan.chunk_width or plan.products or len(plan.routines) > 1:
        rows = _CHUNK_REALS // max(plan.chunk_width, 1)
        steps = -(-min(max(rows, _LEAST_CHUNK_ROWS), _MOST_CHUNK_ROWS) // max(batch, 1))
    steps = max(1, min(steps, job.steps))
    chunk = _space(steps * batch, plan.chunk_width, dtype)
    firsts = range(0, job.steps, steps)
    for first in (reversed(firsts) if backwards else firsts) if plan.routines else ():
        for routine in plan.routines:
            tape_row, rows = kernels.run_cell(
                routine, schedule, arrays, matrices, numbers, spaces=(tape, chunk),
                first_step=first, steps=steps, reverse=job.reverse, backwards=backwards,
                threads=threads,
            )  # fmt: skip
        yield chunk, tape_row, rows


def forward(job: Job, needed: frozenset[int] = frozenset()) -> tuple[list[Array], Array]:
    """The final states and the outputs, and a tape for the gradients of the `needed` arrays."""
    program, dtype = job.program, job.arrays[0].dtype
    plan, nodes = forward_plan(program, needed), program.nodes
    own: dict[Any, Array] = {}
    for state, _ in program.carried:
        own[nodes[state][3]] = job.arrays[nodes[state][3]].copy()
    for index, node in enumerate(program.outputs):
        own["output", index] = job.new_steps(nodes[node][1])
    schedule = KERNELS[dtype].Schedule(job.layout)
    tape = _space(schedule.rows, plan.tape_width, dtype)
    for _ in _run(job, plan, schedule, own, tape, False):
        pass
    return [*own.values()], tape.memory


def backward(
    job: Job, needed: frozenset[int], tape_memory: Array, upstream: Sequence[Array | None]
) -> dict[int, Array]:
    """The gradients of those `needed` arrays that reach a result with an `upstream` gradient."""
    program, dtype, batch = job.program, job.arrays[0].dtype, len(job.layout.lengths)
    kernels, count = KERNELS[dtype], len(program.carried)
    plan = backward_plan(program, needed, tuple([part is not None for part in upstream]))
    schedule = kernels.Schedule(job.layout)
    tape = _space(schedule.rows, plan.tape_width, dtype, tape_memory)
    finals = {program.nodes[s][3]: g for (s, _), g in zip(program.carried, upstream, strict=False)}
    own: dict[Any, Any] = {("grad_output", n): part for n, part in enumerate(upstream[count:])}
    for number, final in finals.items():
        own["is_used", number] = np.full((batch, 1), final is not None, dtype)
    gradients = {}
    for key in [key for key in plan.arrays if type(key) is tuple and key[0] == "grad"]:
        array, final = job.arrays[key[1]], finals.get(key[1])
        width = array.shape[-1]
        gradient = job.new_steps(width) if array.ndim == 3 else zeros((batch, width), dtype)
        if final is not None:
            gradient[...] = final
        own[key] = gradients[key[1]] = gradient
    sums = {
        matrix: zeros((left.stride, kernels.padded_width(right.stride)), dtype)
        for matrix, left, right in plan.products
    }
    for chunk, tape_row, rows in _run(job, plan, schedule, own, tape, True):
        for matrix, *pair in plan.products if rows else ():
            left, right = [
                tape.rows_of(place, tape_row, rows)
                if place.space == ON_TAPE
                else chunk.rows_of(place, 0, rows)
                for place in pair
            ]
            kernels.add_dense_gradients(
                right,
                None,
                left,
                grad_weight=sums[matrix],
                grad_bias=None,
                threads=get_num_threads(),
            )
    with np.errstate(all="ignore"):
        for number in [number for number in gradients if job.arrays[number].ndim == 1]:
            gradients[number] = gradients[number].sum(0, np.float64).astype(dtype)
    for matrix, padded in sums.items():
        gradients[matrix] = np.ascontiguousarray(padded[:, : job.arrays[matrix].shape[1]])
    return {number: gradient for number, gradient in gradients.items() if number in needed}
