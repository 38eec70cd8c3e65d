# What the threads of a backward pass work on: their arguments, workspaces and barriers.

cdef enum:
    GRADIENT_ROWS = 256  # in a chunk; also the most sequences in a bundle

cdef struct Gradients:
    const Cell* cell
    Rows tape
    Rows dy                  # this direction's columns
    Rows dtrace              # optional, of an LSTM's c on every row
    Rows dh                  # a row for each slot: of the final state, replaced by the initial's
    Rows dc
    Rows dx                  # NULL data if not wanted
    Rows weights[MATRICES]   # rows as in the source, filled out to vectors; NULL if not wanted
    real* biases[MATRICES]   # zero at first; NULL for none
    real* peepholes

cdef struct CrewSpace:
    Barrier* barriers          # the crew's, then each group's
    Rows transposed[MATRICES]  # strips of the weights
    Rows deltas[MATRICES]      # a row for each row of the chunk
    Rows operands[MATRICES]    # strips as deep as the chunk
    Rows peephole_terms
    Py_ssize_t* x_rows

cdef struct ThreadSpace:
    Rows dh
    Rows dc
    Rows dm
    Rows m
    Rows dx
    Rows delta_strip

cdef struct Backward:
    # One thread's view of one bundle. Its i-th sequence is `first[i * seat.groups]`.
    const Batch* batch
    const Gradients* io
    const Cell* cell
    Rows x
    Seat seat
    CrewSpace crew
    ThreadSpace own
    Range blocks
    Range output_blocks
    const Sequence* first
    Py_ssize_t filled  # rows in the chunk
    bint is_first_chunk


cdef inline Py_ssize_t operand_strips(const Matrix* matrix) noexcept nogil:
    return ceil_div(matrix.depth, LANES)


cdef CrewSpace crew_space(
    Arena* arena, const Gradients* io, const Batch* batch, Py_ssize_t barriers
) noexcept nogil:
    cdef const Cell* cell = io.cell
    cdef Py_ssize_t chunk = min(batch.rows, <Py_ssize_t>GRADIENT_ROWS)
    cdef Py_ssize_t width, strips
    cdef int index
    cdef CrewSpace space
    space.barriers = <Barrier*>take_bytes(arena, barriers * sizeof(Barrier))
    for index in range(MATRICES):
        width = strip_count(&cell.matrices[index]) * LANES
        strips = operand_strips(&cell.matrices[index])
        space.operands[index] = take_rows(arena, strips, chunk * LANES)
        if index == INPUT and io.dx.data == NULL:
            strips = 0
        space.transposed[index] = take_rows(arena, strips, width * LANES)
        if index == HIDDEN and not is_gru(cell):
            space.deltas[HIDDEN] = space.deltas[INPUT]
        else:
            space.deltas[index] = take_rows(arena, chunk, width)
    width = 0 if cell.peepholes.data == NULL else 3 * ceil_div(cell.units, LANES) * LANES
    space.peephole_terms = take_rows(arena, chunk, width)
    space.x_rows = <Py_ssize_t*>take_bytes(arena, chunk * sizeof(Py_ssize_t))
    return space


cdef ThreadSpace thread_space(Arena* arena, const Cell* cell, const Batch* batch) noexcept nogil:
    cdef Py_ssize_t bundle = min(batch.count, <Py_ssize_t>GRADIENT_ROWS)
    cdef Py_ssize_t chunk = min(batch.rows, <Py_ssize_t>GRADIENT_ROWS)
    cdef ThreadSpace space
    space.dh = take_rows(arena, bundle, cell.outputs)
    space.dc = take_rows(arena, bundle, cell.units)
    space.dm = take_rows(arena, bundle, cell.units)
    space.m = take_rows(arena, 1, cell.units)
    space.dx = take_rows(arena, chunk, cell.inputs)
    space.delta_strip = take_rows(arena, 1, chunk * LANES)
    return space


cdef inline Range crew_share(const Seat* seat, Py_ssize_t count) noexcept nogil:
    return share(count, seat.member * seat.groups + seat.group, seat.groups * seat.members)


cdef inline void wait_for_crew(const Backward* run) noexcept nogil:
    wait_for_all(run.crew.barriers, run.seat.groups * run.seat.members)


cdef inline void wait_for_group(const Backward* run) noexcept nogil:
    wait_for_all(run.crew.barriers + 1 + run.seat.group, run.seat.members)
