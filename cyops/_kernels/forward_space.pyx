# What the threads of a forward pass work on: their arguments, workspaces and sequences.

cdef enum:
    CHUNK_ROWS = 128  # also the most sequences in a bundle

cdef struct Direction:
    const Cell* cell
    Rows y     # this direction's columns
    Rows h     # a row for each slot, updated in place
    Rows c     # NULL data unless LSTM
    Rows tape  # NULL data unless training
    Rows trace

cdef struct ForwardJob:
    const Batch* batch
    int direction_count
    Direction directions[2]
    Rows x
    char* workspaces
    size_t workspace_size

cdef struct ForwardSpace:
    # A group shares the first three, in its first member's workspace.
    Barrier* barrier
    Rows h[2]  # a step reads one and writes the other
    Rows m     # operand of the second phase
    Rows x
    Rows z
    Rows zh
    Rows c

cdef struct Forward:
    # One thread's view of one bundle. Its i-th sequence is `first[i * seat.groups]`.
    const Batch* batch
    const Direction* io
    const Cell* cell
    Rows x
    Seat seat
    ForwardSpace space
    Range blocks         # of the hidden units
    Range output_blocks  # of h
    const Sequence* first
    Py_ssize_t chunk_steps
    Py_ssize_t x_per_block  # reals of an input row that each block prefetches
    bint starts_at_zero  # so that the first recurrent product is known to be zero


cdef ForwardSpace forward_space(Arena* arena, const Cell* cell, const Batch* batch) noexcept nogil:
    cdef Py_ssize_t bundle = min(batch.count, <Py_ssize_t>CHUNK_ROWS)
    cdef Py_ssize_t chunk = min(batch.rows, <Py_ssize_t>CHUNK_ROWS)
    cdef Py_ssize_t width = strip_count(&cell.matrices[INPUT]) * LANES
    cdef ForwardSpace space
    space.barrier = <Barrier*>take_bytes(arena, sizeof(Barrier))
    space.h[0] = take_rows(arena, bundle, cell.outputs)
    space.h[1] = take_rows(arena, bundle, cell.outputs)
    space.m = take_rows(arena, bundle, cell.units)
    space.x = take_rows(arena, chunk, cell.inputs)
    space.z = take_rows(arena, chunk, width)
    space.zh = take_rows(arena, bundle, width if is_gru(cell) else 0)
    space.c = take_rows(arena, bundle, cell.units)
    return space


cdef inline const Sequence* member_of(const Forward* run, Py_ssize_t i) noexcept nogil:
    return run.first + i * run.seat.groups


cdef inline real* y_of(
    const Forward* run, const Sequence* sequence, Py_ssize_t step
) noexcept nogil:
    return row_at(run.io.y, row_of(run.batch, sequence, step, run.cell.reverse))


cdef inline real* trace_of(
    const Forward* run, const Sequence* sequence, Py_ssize_t step
) noexcept nogil:
    """The trace gets an LSTM's c on the row of its input, or an Elman cell's h in step order."""
    if run.io.trace.data == NULL:
        return NULL
    cdef bint reverse = run.cell.reverse and run.cell.kind == LSTM
    return row_at(run.io.trace, row_of(run.batch, sequence, step, reverse))


cdef inline Py_ssize_t still_active(
    const Forward* run, Py_ssize_t active, Py_ssize_t step
) noexcept nogil:
    while active > 0 and member_of(run, active - 1).length <= step:
        active -= 1
    return active
