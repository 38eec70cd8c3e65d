# What Python may call in a kernel module. Unless it is said otherwise, an array is C-contiguous,
# aligned, of the module's dtype and only read. `threads` is the most that a call may use.

from collections.abc import Sequence
from typing import Any, Protocol

from .._activations import Activation
from .._cells.routine import Routine
from .._checks import Array
from .._dense.convolution import Windows
from .._lod import Indices, Layout
from .._quantized import Matrix
from .._recurrent.kinds import CellWeights, Formula

# The CRF's emissions (..., tags), transitions, start and end. Its paths are ragged, and its results
# are not written for empty sequences or padding.
_Scores = Sequence[Array]
_Selective = tuple[Array | None, ...]  # with the fields of `SelectiveScanGradients`

class PackedCell:
    """Immutable. The backward pass reads `weights`, whose matrices may be in Fortran order."""

class PackedDense:
    """Immutable. `weight` is (outputs, taps * channels), in C or Fortran order."""

    def __init__(
        self, weight: Matrix, bias: Matrix | None, activation: Activation, *, threads: int
    ) -> None: ...

class Schedule:
    """A layout's sequences in working order. Sequence n has its state in row n, or `slots[n]`."""

    has_padding: bool
    rows: int
    def __init__(self, layout: Layout, slots: Indices | None = None) -> None: ...

class Kernels(Protocol):
    VECTOR_BITS: int
    CELL_OPCODES: tuple[str, ...]
    AS_REAL: int
    AS_FLOAT16: int
    AS_BFLOAT16: int

    shorts_are_faster: bool

    def input_factors(self, matrix: Array) -> Array | None: ...
    def pack_layers(
        self,
        directions: Sequence[Formula],
        weights: Sequence[CellWeights],
        unpacked: bool,
        rounds: bool,
        threads: int,
    ) -> list[tuple[PackedCell, ...]]: ...
    def run_forward(
        self,
        layers: list[tuple[PackedCell, ...]],  # each has a cell for each direction
        schedule: Schedule,
        *,
        x: Array,  # (..., inputs)
        # An array of (..., directions * outputs) for each layer. All but its padding is written.
        # A one-way layer's output may be its input.
        outputs: list[Array],
        h: Array,  # (cells, slots, outputs): updated in place
        c: Array | None,  # (cells, slots, units): likewise
        trace: Array | None,  # (cells, rows, units): gets c at every step, or else h
        tape: Array | None,  # starts with (cells, schedule.rows, `record_size`): written
        threads: int,
    ) -> None:
        """Runs all the layers or, on an error, none."""

    def run_backward(
        self,
        cells: tuple[PackedCell, ...],
        schedule: Schedule,
        *,
        tape: Array,
        x: Array,
        dy: Array | None,
        dtrace: Array | None,
        dh: Array,  # of the final state, replaced by that of the initial one
        dc: Array | None,  # likewise
        first_cell: int,  # where this layer's part of those three, and of the tape, starts
        dx: list[Array | None],  # written, for each direction
        need_weights: bool,
        threads: int,
    ) -> list[CellWeights]:
        """The gradients of one layer, in `run_forward`'s shapes. None leaves one out.

        Returns those of each direction's weights, if they are needed.
        """

    def padded_width(self, width: int) -> int: ...
    def record_size(self, formula: Formula, units: int, outputs: int) -> int:
        """The reals in one step's record on the tape, enough for every instruction set."""

    def fill_elman_tape(
        self, packed: PackedCell, schedule: Schedule, *, h: Array, trace: Array, tape: Array
    ) -> None:
        """Rebuilds the tape of Elman cells with a direct activation, from initial h and trace."""

    def add_into(self, total: Array, term: Array, *, threads: int) -> None: ...
    def row_conv(
        self,
        signal: Array,
        layout: Layout,
        weight: Array,
        result: Array,  # written, or added to
        *,
        threads: int,
        add_result: bool = False,
        past: int = 0,
        held: int = 0,
        x: Array | None = None,
        grad_weight: Array | None = None,  # written, or added to
        add_grad_weight: bool = False,
    ) -> None: ...
    def crf_loss(
        self, schedule: Schedule, scores: _Scores, path: Indices, *, loss: Array, threads: int
    ) -> None: ...
    def crf_loss_and_grad(
        self,
        schedule: Schedule,
        scores: _Scores,
        path: Indices,
        scales: Array | None,  # (sequences,): the gradient of each loss
        *,
        loss: Array,
        grad_emissions: Array,
        grad_shared: Array,  # (tags + 2, tags): of transitions as (to, from), start and end
        threads: int,
    ) -> None: ...
    def crf_marginals(
        self, schedule: Schedule, scores: _Scores, *, marginals: Array, log_z: Array, threads: int
    ) -> None: ...
    def crf_decode(
        self, schedule: Schedule, scores: _Scores, *, path: Indices, score: Array, threads: int
    ) -> None: ...
    def linear_scan(
        self,
        schedule: Schedule,
        a: Array,
        b: Array,
        state: Array,  # updated
        *,
        y: Array,  # written, but not its padding
        reverse: bool,
        threads: int,
    ) -> None: ...
    def linear_scan_grad(
        self,
        schedule: Schedule,
        grad_y: Array,
        a: Array,
        b: Array,
        state: Array,  # updated
        *,
        grad_a: Array,  # written, but not its padding
        grad_b: Array,  # likewise
        grad_state: Array,  # updated
        reverse: bool,
        threads: int,
    ) -> None: ...
    def selective_scan(
        self, schedule: Schedule, inputs: _Selective, *, y: Array, softplus: bool, threads: int
    ) -> None:
        """Updates the state, which must be given, and writes y but not its padding."""

    def selective_scan_grad(
        self,
        schedule: Schedule,
        grad_y: Array,
        inputs: _Selective,
        *,
        # Written, but not their padding. The state's is updated; those of B and C are added to.
        gradients: _Selective,
        softplus: bool,
        threads: int,
    ) -> None: ...
    def run_dense(
        self,
        layer: PackedDense,
        x: Array,  # (..., channels)
        windows: Windows | None,  # None makes each row of x a window
        y: Array,  # (..., outputs): written, but not its padding
        slopes: Array | None,  # likewise: the activation's
        threads: int,
    ) -> None: ...
    def dense_deltas(
        self, grad_y: Array, slopes: Array, *, deltas: Array, threads: int
    ) -> None: ...
    def add_input_gradient(
        self,
        transposed: PackedDense,  # of (taps * channels, outputs)
        deltas: Array,
        windows: Windows,
        *,
        grad_x: Array,  # added to
        threads: int,
    ) -> None: ...
    def add_dense_gradients(
        self,
        x: Array,
        windows: Windows | None,
        deltas: Array,  # laid out as `run_dense`'s y
        *,
        grad_weight: Array,  # (outputs, `padded_width` of taps * channels): added to
        grad_bias: Array | None,  # added to
        threads: int,
    ) -> None: ...
    def run_cell(
        self,
        routine: Routine,
        schedule: Schedule,
        arrays: list[Array],  # of up to three axes and any strides; the routine may write some
        matrices: list[PackedDense],
        numbers: Array,
        *,
        spaces: tuple[tuple[Array, int], ...],  # the tape and the chunk, each with its rows
        first_step: int,
        steps: int,
        reverse: bool,  # whether a sequence's first step is its last row
        backwards: bool,  # whether the steps are taken from the last
        threads: int,
    ) -> tuple[int, int]: ...  # the rows before those steps, and the rows that they have
    def log_softmax(
        self,
        x: Array,
        y: Array | None,
        out: Array,  # written; may be x or y
        *,
        shape: tuple[int, ...],
        axis: int,
        storage: int,  # of all three: AS_REAL, AS_FLOAT16 or AS_BFLOAT16
        threads: int,
    ) -> None: ...
    def round_to_bfloat16(self, floats: Array, out: Array) -> None: ...
    def widen_bfloat16(self, bits: Array, out: Array) -> None: ...
    def ctc_loss(
        self,
        logits: Array,
        *,
        offsets: Indices,
        labels: Indices,
        label_offsets: Indices,
        blank: int,
        loss: Array,  # written
        grad: Array | None,  # written
        threads: int,
    ) -> None: ...
    def padded_ctc_loss(
        self,
        scores: Array,  # (steps, sequences, classes); only the last axis need be contiguous
        batch: tuple[Indices, Indices, Indices, int],  # lengths, labels, label offsets, blank
        *,
        loss: Array,  # written; NaN where it is not finite, not exact, or a label is the blank
        posteriors: Array | None,  # steps * (sequences + labels) zeros: subtracted from
        threads: int,
    ) -> None: ...
    def padded_ctc_grad(
        self,
        scores: Array,
        batch: tuple[Indices, Indices, Indices, int],
        *,
        posteriors: Array,
        scales: Array,  # the gradient of each loss
        grad: Array,  # written: (exp(scores) - posterior) * scale, and zero in the padding
        threads: int,
    ) -> None: ...
    def ctc_greedy_decode(
        self,
        logits: Array,
        offsets: Indices,
        blank: int,
        *,
        labels: Indices,  # (rows,): written, as are the lengths
        lengths: Indices,
        threads: int,
    ) -> int:
        """Returns how many of the labels count."""

    def ctc_normalisers(self, logits: Array, normalisers: Array, *, threads: int) -> None:
        """Writes float64 (rows, 2): the two terms that a log-softmax takes off each row."""

    def ctc_align(
        self,
        logits: Array,  # float32 or float64; call the float64 module for both
        normalisers: Array,
        *,
        offsets: Indices,
        labels: Indices,
        label_offsets: Indices,
        blank: int,
        start: Indices,  # written, as are the next three
        stop: Indices,
        confidence: Array,
        log_prob: Array,
        threads: int,
    ) -> None: ...

    # For the tests and the benchmark.
    def assign(self, work: dict[str, float], thread: int, threads: int) -> dict[str, Any]: ...
    def bare_product(
        self, a: Array, weight: Matrix, c: Array, *, first_strip: int, backwards: bool
    ) -> None: ...
    def fma_loop(self, repeats: int, factor: float = 0.5) -> int: ...

    # Last, since from here on these names no longer mean the types.
    PackedDense: type[PackedDense]
    Schedule: type[Schedule]
