"""A stack of packed cells. Every recurrent operator and layer runs on it, once checked."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._arrays import empty, new_rows
from .._checks import Array
from .._kernels import FLOAT32, kernels_for
from .._lod import Indices, Layout
from .._quantized import real_dtype
from .._threads import get_num_threads
from .kinds import CellWeights, Formula

if TYPE_CHECKING:
    from .._kernels.kernels import Schedule


def tape_widths(
    directions: Sequence[Formula], layers: int, units: int, outputs: int
) -> tuple[int, int]:
    """Returns how many numbers a tape needs for each step, and for each row of x.

    The tape is what the forward pass keeps for the backward pass. For each step of a sequence it
    holds the cells' records. For each row of x, padding included, it holds the outputs of all
    layers but the last. Both widths are the same on every instruction set, because a framework may
    keep them in its cache of compiled graphs.
    """
    record = FLOAT32.record_size(directions[0], units, outputs)
    return layers * len(directions) * record, (layers - 1) * len(directions) * outputs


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
        unpacked: bool = False,
        rounds: bool = False,
    ) -> None:
        """`weights` runs layer by layer, then by direction, and must not change afterwards.

        With `unpacked`, each product packs float weights as it goes. That has the same bits, and
        is quicker if the stack runs over only a few steps, or only backwards.

        With `rounds`, float32 weights and all that they multiply are rounded to 16 bits, in both
        passes. If it is also `unpacked`, it must run only backwards.
        """
        self.weights, self._directions = weights, directions
        self.dtype = real_dtype(weights[0].weight_hh)
        self.width = len(directions) * weights[0].weight_hh.shape[1]
        self._units = weights[0].weight_hh.shape[0] // len(directions[0].gate_order)
        self.kernels = kernels_for(self.dtype, self._units)
        threads, rounds = get_num_threads(), rounds and self.dtype == np.float32
        self.layers = self.kernels.pack_layers(directions, weights, unpacked, rounds, threads)

    def forward(
        self,
        x: Array,
        layout: Layout,
        h: Array,
        c: Array | None,
        trace: Array | None = None,
        slots: Indices | None = None,
    ) -> Array:
        """Runs the stack, updates `h` and `c`, and returns the output.

        If `trace` is given, it is (cells, rows, units), and gets an LSTM's c or an Elman cell's h
        at every step. Sequence n uses row `slots[n]` of the states, or row n without `slots`.
        """
        return self._forward(x, self.kernels.Schedule(layout, slots), h, c, trace, tape=None)

    def forward_with_tape(
        self, x: Array, layout: Layout, h: Array, c: Array | None, *, tape: Array | None = None
    ) -> tuple[Array, Array]:
        """Runs the stack as `forward` does, and returns the output and the tape for `backward`.

        The tape is one flat array, which may be copied or moved. A `tape` that is given must have
        at least the size that `tape_widths` says.
        """
        schedule = self.kernels.Schedule(layout)
        tape = self._new_tape(x, schedule) if tape is None else tape
        return self._forward(x, schedule, h, c, trace=None, tape=tape), tape

    def elman_tape(self, inputs: list[Array], layout: Layout, h: Array, trace: Array) -> Array:
        """Rebuilds a finished call's tape from each layer's input, the initial h and the trace."""
        schedule = self.kernels.Schedule(layout)
        tape = self._new_tape(inputs[0], schedule)
        for place, given in zip(self._upper_inputs(inputs[0], tape), inputs[1:], strict=True):
            place[...] = given
        self.kernels.fill_elman_tape(self.layers[0][0], schedule, h=h, trace=trace, tape=tape)
        return tape

    def backward(
        self,
        x: Array,
        layout: Layout,
        tape: Array,
        grad_y: Array,
        grad_h: Array,
        grad_c: Array | None,
        grad_trace: Array | None = None,
        *,
        need_x: bool = True,
        need_weights: bool = True,
    ) -> tuple[Any, list[CellWeights]]:
        """Returns the gradients of x (None unless needed) and the weights (empty unless needed).

        On entry, `grad_h` and `grad_c` hold the gradients of the final state. They are overwritten
        with those of the initial state. The tape is only read, so this can run more than once.
        """
        schedule = self.kernels.Schedule(layout)
        inputs = [x, *self._upper_inputs(x, tape)]
        upstream: Array | None = grad_y
        grad_weights: list[CellWeights] = []
        threads = get_num_threads()
        for layer in reversed(range(len(self.layers))):
            cells, x = self.layers[layer], inputs[layer]
            parts = [
                new_rows(x.shape, self.dtype, schedule.has_padding) if need_x or layer else None
                for _ in cells
            ]
            grad_weights[:0] = self.kernels.run_backward(
                cells,
                schedule,
                tape=tape,
                x=x,
                dy=upstream,
                dtrace=grad_trace,
                dh=grad_h,
                dc=grad_c,
                first_cell=layer * len(cells),
                dx=parts,
                need_weights=need_weights,
                threads=threads,
            )
            upstream = parts[0]
            for other_direction in parts[1:]:
                if upstream is not None and other_direction is not None:
                    self.kernels.add_into(upstream, other_direction, threads=threads)
        return upstream, grad_weights

    def _forward(
        self, x: Array, schedule: "Schedule", h: Array, c: Array | None, trace: Any, tape: Any
    ) -> Array:
        y = new_rows((*x.shape[:-1], self.width), self.dtype, schedule.has_padding)
        outputs = [y] * len(self.layers)  # a one-way layer works in place
        if tape is not None:
            outputs[:-1] = self._upper_inputs(x, tape)
        elif len(self._directions) == 2 and len(outputs) > 1:
            outputs[-2::-2] = [empty(y.shape, self.dtype)] * (len(outputs) // 2)
        self.kernels.run_forward(
            self.layers,
            schedule,
            x=x,
            outputs=outputs,
            h=h,
            c=c,
            trace=trace,
            tape=tape,
            threads=get_num_threads(),
        )
        return y

    def _new_tape(self, x: Array, schedule: "Schedule") -> Array:
        outputs = self.weights[0].weight_hh.shape[1]
        per_step, per_row = tape_widths(self._directions, len(self.layers), self._units, outputs)
        return empty((schedule.rows * per_step + math.prod(x.shape[:-1]) * per_row,), self.dtype)

    def _upper_inputs(self, x: Array, tape: Array) -> list[Array]:
        """The inputs of all layers but the first, which lie at the tape's end."""
        if len(self.layers) == 1:
            return []
        shape = (len(self.layers) - 1, *x.shape[:-1], self.width)
        return list(tape[len(tape) - math.prod(shape) :].reshape(shape))
