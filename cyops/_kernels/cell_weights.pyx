# One direction of one layer: its formula and its packed weights.

from libc.string cimport memset

cdef enum:  # in the order of CELL_KINDS
    ELMAN
    LSTM
    GRU_RESET_AFTER
    GRU_RESET_BEFORE

cdef tuple CELL_KINDS = ("elman", "lstm", "gru_reset_after", "gru_reset_before")

cdef enum:  # the matrices of a cell
    INPUT
    HIDDEN
    SECOND  # after a second phase: an LSTM's projection, or a reset-before GRU's candidate
    MATRICES

cdef struct Cell:
    int kind
    bint reverse
    bint update_keeps_state  # a GRU's update gate weighs the old state, not the candidate
    bint has_finite_recurrence  # so that its product with a zero state is zero
    Activation gate
    Activation candidate
    Activation output        # of an LSTM's cell state
    Matrix matrices[MATRICES]
    Rows peepholes           # input, forget and output; NULL data for none
    Py_ssize_t inputs
    Py_ssize_t units
    Py_ssize_t outputs       # the size of h: the units, unless projected
    # A step's record on the tape: the cell's own values block by block, then the previous h.
    Py_ssize_t saved_h
    Py_ssize_t record_size


cdef inline bint is_gru(const Cell* cell) noexcept nogil:
    return cell.kind == GRU_RESET_AFTER or cell.kind == GRU_RESET_BEFORE


cdef inline bint is_projected(const Cell* cell) noexcept nogil:
    return cell.kind == LSTM and cell.matrices[SECOND].gates > 0


cdef inline int saved_per_block(int kind) noexcept nogil:
    """The gates, then an LSTM's previous c or a reset-after GRU's recurrent candidate."""
    return 1 if kind == ELMAN else 5 if kind == LSTM else 4 if kind == GRU_RESET_AFTER else 3


cdef Matrix describe_matrix(const real[:, :] source, Py_ssize_t units, tuple gate_order):
    cdef Matrix matrix
    cdef int gate
    memset(&matrix, 0, sizeof(Matrix))
    matrix.source = &source[0, 0]
    matrix.output_stride = source.strides[0] // <Py_ssize_t>sizeof(real)
    matrix.depth_stride = source.strides[1] // <Py_ssize_t>sizeof(real)
    matrix.gates = len(gate_order)
    matrix.units = units
    matrix.depth = source.shape[1]
    for gate in range(matrix.gates):
        matrix.gate_rows[gate] = gate_order[gate] * units
    return matrix


cdef void place_weights(Cell* cell, Arena* arena, bint biased, bint peepholes) noexcept:
    cdef Matrix* matrix
    cdef int index
    for index in range(MATRICES):
        matrix = &cell.matrices[index]
        matrix.strips = take_rows(arena, strip_count(matrix), matrix.depth * LANES)
        # A GRU's recurrent product meets the reset gate, so its bias cannot join the input's.
        if biased and matrix.gates and (index == INPUT or is_gru(cell)):
            matrix.bias.data = take_rows(arena, 1, strip_count(matrix) * LANES).data
    if peepholes:
        cell.peepholes = take_rows(arena, 3, cell.units)


@cython.final
cdef class PackedCell:
    """Immutable once built. The backward pass reads the given matrices, which must not change.

    Shapes are PyTorch's, each matrix in C or Fortran order. `gate_order` gives the positions of the
    input, forget, candidate and output gates (LSTM) or of reset, update and candidate (GRU).
    `activations` holds (name, alpha, beta) for the gates, the candidate and the cell state.
    """

    cdef Cell cell
    cdef Buffer memory
    cdef tuple sources

    def __init__(
        self, str kind, tuple gate_order, tuple activations, real clip, bint reverse,
        bint update_keeps_state, weight_ih, weight_hh, const real[::1] bias_ih,
        const real[::1] bias_hh, weight_hr, const real[::1] peepholes, int threads,
    ):
        cdef Cell* cell = &self.cell
        cell.kind = CELL_KINDS.index(kind)
        cell.reverse = reverse
        cell.update_keeps_state = update_keeps_state
        cell.gate = make_activation(activations[0], clip)
        cell.candidate = make_activation(activations[1], clip)
        cell.output = make_activation(activations[2], INFINITY)
        cell.inputs = weight_ih.shape[1]
        cell.units = len(weight_ih) // len(gate_order)
        cell.outputs = weight_hh.shape[1]
        cell.saved_h = saved_per_block(cell.kind) * ceil_div(cell.units, LANES) * LANES
        cell.record_size = cell.saved_h + ceil_div(cell.outputs, LANES) * LANES

        self.sources = weight_ih, weight_hh, weight_hr
        cell.matrices[INPUT] = describe_matrix(weight_ih, cell.units, gate_order)
        if cell.kind == GRU_RESET_BEFORE:
            cell.matrices[SECOND] = describe_matrix(weight_hh, cell.units, gate_order[2:])
            gate_order = gate_order[:2]
        elif weight_hr is not None:
            cell.matrices[SECOND] = describe_matrix(weight_hr, cell.outputs, (0,))
        cell.matrices[HIDDEN] = describe_matrix(weight_hh, cell.units, gate_order)

        cdef Arena arena = Arena(0)
        place_weights(cell, &arena, bias_ih is not None, peepholes is not None)
        self.memory = Buffer(arena.next)
        arena.next = <uintptr_t>self.memory.data
        place_weights(cell, &arena, bias_ih is not None, peepholes is not None)
        cdef const real* input_bias = NULL
        cdef const real* hidden_bias = NULL
        if bias_ih is not None:
            input_bias = &bias_ih[0]
            hidden_bias = &bias_hh[0]
        cdef int index
        cdef atomic_llong infinite_strips = 0
        with nogil:
            if is_gru(cell):
                pack_matrix(&cell.matrices[INPUT], input_bias, NULL, NULL, threads)
            else:
                pack_matrix(&cell.matrices[INPUT], input_bias, hidden_bias, NULL, threads)
            pack_matrix(&cell.matrices[HIDDEN], hidden_bias, NULL, &infinite_strips, threads)
            pack_matrix(&cell.matrices[SECOND], hidden_bias, NULL, NULL, threads)
        cell.has_finite_recurrence = atomic_load(&infinite_strips) == 0
        if peepholes is not None:
            memset(cell.peepholes.data, 0, 3 * cell.peepholes.stride * sizeof(real))
            for index in range(3):
                copy_reals(
                    row_at(cell.peepholes, index), &peepholes[index * cell.units], cell.units
                )
