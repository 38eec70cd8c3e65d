"""A stack of packed cells. Every recurrent operator and layer runs on it, once checked."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._arrays import empty, zeros
from .._checks import Array
from .._kernels import KERNELS
from .._lod import Indices, Layout
from .._quantized import Matrix, real_dtype
from .._threads import get_num_threads
from .kinds import CellWeights, Formula

if TYPE_CHECKING:
    from .._kernels.host import Buffer
    from .._kernels.kernels import Schedule


class Tape(NamedTuple):
    """What the backward pass needs. It only reads this, so it can run more than once."""

    schedule: "Schedule"
    inputs: list[Array]  # of each layer
    records: list["Buffer | None"]


class Stack:
    """Layers of one or two directions, packed once and then immutable.

    All arrays are C-contiguous, aligned and of the weights' dtype. `x` is 2-D or 3-D. The states
    `h` and `c` (None unless LSTM) are (cells, sequences, size), and are updated in place.
    """

    def __init__(
        self,
        directions: Sequence[Formula],
        weights: Sequence[CellWeights],
        *,
        single_step: bool = False,
    ) -> None:
        """`weights` runs layer by layer, then by direction, and must not change afterwards.

        With `single_step`, each product packs float weights as it goes. That has the same bits, and
        is quicker if the stack runs over only one step.
        """
        self.weights = weights
        self.dtype = real_dtype(weights[0].weight_hh)
        self._kernels = KERNELS[self.dtype]
        self._directions = count = len(directions)
        self.width = count * weights[0].weight_hh.shape[1]
        threads = get_num_threads()
        cells = [
            self._kernels.PackedCell(
                directions[k % count], cell, threads=threads, single_step=single_step
            )
            for k, cell in enumerate(weights)
        ]
        self._layers = [(k, tuple(cells[k : k + count])) for k in range(0, len(cells), count)]

    def forward(
        self,
        x: Array,
        layout: Layout,
        h: Array,
        c: Array | None,
        trace: Array | None = None,
        slots: Indices | None = None,
    ) -> Array:
        """The output. `trace`, (cells, rows, units), gets an LSTM's c or an Elman cell's h.

        `slots` gives each sequence's row in the states, if not its own number.
        """
        kernels = self._kernels
        schedule = kernels.Schedule(layout, slots)
        y = self._new_output(x, schedule)
        target = spare = y  # a one-way layer works in place
        if self._directions == 2 and len(self._layers) > 1:
            spare = empty(y.shape, self.dtype)
            if len(self._layers) % 2 == 0:
                target, spare = spare, target
        threads = get_num_threads()
        for first, cells in self._layers:
            kernels.run_forward(
                cells,
                schedule,
                x=x,
                y=target,
                h=h,
                c=c,
                trace=trace,
                first_cell=first,
                training=False,
                threads=threads,
            )
            x, target, spare = target, spare, target
        return y

    def forward_with_tape(
        self, x: Array, layout: Layout, h: Array, c: Array | None
    ) -> tuple[Array, Tape]:
        """As `forward`. The tape refers to `x`, which must not change, but not to the results."""
        schedule = self._kernels.Schedule(layout)
        tape = Tape(schedule, [], [])
        threads = get_num_threads()
        for first, cells in self._layers:
            y = self._new_output(x, schedule)
            tape.inputs.append(x)
            tape.records.append(
                self._kernels.run_forward(
                    cells,
                    schedule,
                    x=x,
                    y=y,
                    h=h,
                    c=c,
                    trace=None,
                    first_cell=first,
                    training=True,
                    threads=threads,
                )
            )
            x = y
        return y, tape

    def elman_tape(self, inputs: list[Array], layout: Layout, h: Array, trace: Array) -> Tape:
        """The tape of a finished run, from each layer's input, the initial h and the trace."""
        schedule = self._kernels.Schedule(layout)
        records: list[Buffer | None] = [
            self._kernels.elman_tape(cells, schedule, h=h, trace=trace, first_cell=first)
            for first, cells in self._layers
        ]
        return Tape(schedule, inputs, records)

    def backward(
        self,
        tape: Tape,
        grad_y: Array,
        grad_h: Array,
        grad_c: Array | None,
        grad_trace: Array | None = None,
        *,
        need_x: bool = True,
        need_weights: bool = True,
    ) -> tuple[Any, list[CellWeights]]:
        """The gradients of x (None unless needed) and of the weights (empty unless needed).

        `grad_h` and `grad_c` come in for the final state and leave for the initial one.
        """
        upstream: Array | None = grad_y
        grad_weights: list[CellWeights] = []
        threads = get_num_threads()
        layers = list(zip(self._layers, tape.inputs, tape.records, strict=True))
        for (first, cells), x, records in reversed(layers):
            weights = self.weights[first : first + len(cells)]
            allocate = zeros if tape.schedule.has_padding else empty
            parts = [allocate(x.shape, self.dtype) if need_x or first else None for _ in cells]
            padded = [
                [self._new_gradient(w, tape.schedule.rows) if need_weights else None for w in cell]
                for cell in weights
            ]
            self._kernels.run_backward(
                cells,
                tape.schedule,
                records,
                x=x,
                dy=upstream,
                dtrace=grad_trace,
                dh=grad_h,
                dc=grad_c,
                first_cell=first,
                dx=parts,
                dweights=padded,
                threads=threads,
            )
            upstream = parts[0]
            for other_direction in parts[1:]:
                if upstream is not None and other_direction is not None:
                    self._kernels.add_into(upstream, other_direction, threads=threads)
            if need_weights:
                grad_weights[:0] = map(_trimmed, padded, weights)
        return upstream, grad_weights

    def _new_output(self, x: Array, schedule: "Schedule") -> Array:
        """The kernels write no padding, which must be zero."""
        shape = (len(x), self.width) if x.ndim == 2 else (len(x), x.shape[1], self.width)
        return zeros(shape, self.dtype) if schedule.has_padding else empty(shape, self.dtype)

    def _new_gradient(self, weight: Matrix | None, rows: int) -> Array | None:
        if weight is None:
            return None
        if len(weight.shape) == 1:
            return np.zeros(weight.shape, self.dtype)
        shape = (weight.shape[0], self._kernels.padded_width(weight.shape[1]))
        return (empty if rows else zeros)(shape, self.dtype)


def _trimmed(padded: Sequence[Any], weights: CellWeights) -> CellWeights:
    return CellWeights._make(
        None if weight is None else np.ascontiguousarray(gradient[..., : weight.shape[-1]])
        for gradient, weight in zip(padded, weights, strict=True)
    )
