"""A Keras layer's loop over the steps, on NumPy arrays. Every backend calls these two passes.

Both are pure functions that touch no backend, so a backend may repeat them, drop them or run them
on any thread. Each fills the arrays that it is given first.
"""

from collections.abc import Sequence
from time import perf_counter
from typing import Any, Literal, NamedTuple

import numpy as np

from .._arrays import empty, zeros
from .._checks import Array, clean, shaped
from .._lod import layout_of
from .._process.report import open_reports, record
from .._ragged import rows_of_mask
from .._recurrent.kinds import CellWeights, Formula
from .._recurrent.precision import gains_by_rounding
from .._recurrent.stack import Stack, tape_widths


class _Steps:
    """The steps that the mask leaves on, as a ragged batch in the order in which they are run."""

    def __init__(self, mask: Array, shape: tuple[int, ...], go_backwards: bool) -> None:
        mask = np.broadcast_to(mask, shape[:2])
        self.mask = mask[:, ::-1] if go_backwards else mask
        self.rows = rows_of_mask(mask, backwards=go_backwards)
        self.layout = layout_of((len(self.rows), 1), self.mask.sum(1))
        self.is_whole = len(self.rows) == mask.size
        self.is_in_order = self.is_whole and not go_backwards

    def gather(self, x: Array) -> Array:
        x = clean("x", x, x.dtype).reshape(-1, x.shape[2])
        return x if self.is_in_order else _take(x, self.rows)

    def shown_rows(self, repeats: bool) -> Array:
        """Which row each step of the output shows: its own, or the last before it if `repeats`.

        The rows are the ragged batch's, and then one for each sequence, to show where it has none.
        """
        counts = self.mask.cumsum(1)
        own = self.layout.starts[:-1, None] + counts - 1
        spare = len(self.rows) + np.arange(len(counts))[:, None]
        return np.where(counts > 0 if repeats else self.mask, own, spare).ravel()


def _take(rows: Array, indices: Array) -> Array:
    taken = empty((len(indices), rows.shape[1]), rows.dtype)
    return rows.take(indices, 0, taken, mode="clip")  # which spares NumPy a copy


class Loop(NamedTuple):
    """The options of one layer's loop, and its two passes.

    Its inputs are x (batch, steps, features), the mask, the kernel, the recurrent kernel, the two
    biases and the parts of the state. Its results are those parts, and then y if it is wanted.
    """

    formula: Formula
    units: int
    go_backwards: bool
    return_sequences: bool
    # What a masked step shows: zeros, or the last output, before which come zeros or the state.
    masked_output: Literal["zeros", "last", "state"]
    may_round: bool
    label: str  # for a profile

    def result_shapes(self, batch: Any, steps: Any) -> list[tuple[Any, ...]]:
        parts = 2 if self.formula.cell == "lstm" else 1
        return [(batch, self.units)] * parts + [(batch, steps, self.units)] * self.return_sequences

    def tape_size(self, rows: int) -> int:
        """The size of a tape that has room for up to `rows` unmasked steps."""
        return rows * tape_widths([self.formula], 1, self.units, self.units)[0]

    def forward(self, results: Sequence[Array], tape: Array | None, inputs: Sequence[Any]) -> None:
        start, (x, mask, *rest) = perf_counter(), inputs
        steps = _Steps(mask, x.shape, self.go_backwards)
        stack = self._stack(x, steps, rest, unpacked=False)
        state = self._state("initial_state", results, rest[4:])
        if tape is None:
            y = stack.forward(steps.gather(x), steps.layout, *state)
        else:
            y, _ = stack.forward_with_tape(steps.gather(x), steps.layout, *state, tape=tape)
        if self.return_sequences:
            self._show(results[-1].reshape(-1, self.units), y, steps, rest[4])
        self._report(x, steps, start, 1)

    def _show(self, output: Array, y: Array, steps: _Steps, first_h: Any) -> None:
        if steps.is_whole:
            output[...] = y
        else:
            spare = first_h if self.masked_output == "state" else np.zeros_like(first_h)
            shown = steps.shown_rows(self.masked_output != "zeros")
            np.concatenate([y, spare]).take(shown, 0, output, mode="clip")

    def backward(
        self,
        gradients: Sequence[Array],
        tape: Array,
        inputs: Sequence[Any],
        upstream: Sequence[Any],
    ) -> None:
        """Fills the `gradients` of all inputs but the mask. The state's values are not read."""
        start, (x, mask, *rest) = perf_counter(), inputs
        steps = _Steps(mask, x.shape, self.go_backwards)
        stack = self._stack(x, steps, rest, unpacked=True)
        rows = len(steps.rows)
        if tape.dtype != x.dtype or tape.size < self.tape_size(rows):
            raise RuntimeError("the tape must be that of the forward pass, but it has changed")
        grad_shown = zeros((rows + len(x), self.units), x.dtype)
        if self.return_sequences:
            grad_y = shaped("the gradient", upstream[-1], x.dtype, (*x.shape[:2], self.units))
            self._collect(grad_shown, grad_y.reshape(-1, self.units), steps)
        grad_state = self._state("the state's gradient", gradients[5:], upstream)
        tape = clean("tape", tape, x.dtype)
        grad_x, (cell,) = stack.backward(
            steps.gather(x), steps.layout, tape, grad_shown[:rows], *grad_state
        )
        if self.masked_output == "state":
            gradients[5][...] += grad_shown[rows:]
        if not steps.is_whole:
            gradients[0].fill(0)
        gradients[0].reshape(-1, x.shape[2])[... if steps.is_in_order else steps.rows] = grad_x
        for target, gradient in zip(gradients[1:5], cell[:4], strict=True):
            target[...] = np.asarray(gradient).T
        self._report(x, steps, start, 0)

    def _report(self, x: Array, steps: _Steps, start: float, calls: int) -> None:
        if open_reports:
            rounds = x.dtype == np.float32 and self._rounds(steps)
            record(self.label, True, "int16" if rounds else x.dtype.name, start, calls)

    def _rounds(self, steps: _Steps) -> bool:
        return self.may_round and gains_by_rounding(self.units, steps.layout)

    def new_outputs(self, inputs: Sequence[Array], keeps_tape: bool) -> list[Array]:
        """`forward`'s results in new arrays, and then its tape, which is empty if none is kept."""
        x, mask = inputs[:2]
        rows = int(np.count_nonzero(np.broadcast_to(mask, x.shape[:2]))) if keeps_tape else 0
        results = [empty(shape, x.dtype) for shape in self.result_shapes(*x.shape[:2])]
        tape = empty((self.tape_size(rows),), x.dtype)
        self.forward(results, tape if keeps_tape else None, inputs)
        return [*results, tape]

    def _collect(self, grad_shown: Array, grad_y: Array, steps: _Steps) -> None:
        """Sums into each row of `grad_shown` the gradients of all the steps that show that row."""
        is_on = steps.mask.ravel()
        grad_y.compress(is_on, 0, grad_shown[: len(steps.rows)])
        if self.masked_output != "zeros" and not steps.is_whole:
            shown, firsts = np.unique(steps.shown_rows(True)[~is_on], return_index=True)
            order = firsts.argsort()  # the steps that repeat one row lie together
            grad_shown[shown[order]] += np.add.reduceat(grad_y[~is_on], firsts[order])

    def _stack(self, x: Array, steps: _Steps, weights: Sequence[Any], unpacked: bool) -> Stack:
        width = len(self.formula.gate_order) * self.units
        shapes = [(x.shape[2], width), (self.units, width), (width,), (width,)]
        names = ("kernel", "recurrent_kernel", "bias", "bias")
        cell = [
            shaped(name, weight, x.dtype, shape).T
            for name, weight, shape in zip(names, weights, shapes, strict=False)
        ]
        rounds = self._rounds(steps)
        return Stack([self.formula], [CellWeights(*cell)], unpacked=unpacked, rounds=rounds)

    def _state(self, name: str, targets: Sequence[Array], given: Sequence[Any]) -> tuple[Any, Any]:
        """Copies h and c into `targets`, and returns those as the stack takes them."""
        parts: list[Any] = [None, None]
        for index in range(2 if self.formula.cell == "lstm" else 1):
            target = targets[index]
            target[...] = shaped(name, given[index], target.dtype, target.shape)
            parts[index] = target[None]
        return parts[0], parts[1]


def refuse_second_derivative(*_: Any) -> Any:
    raise RuntimeError(
        "cyops.keras has only first derivatives, and on PyTorch no create_graph or vectorised "
        "backward pass; for those, call cyops.keras.revert or cyops.disable, whichever applies"
    )
