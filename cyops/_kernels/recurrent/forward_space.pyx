# What the threads of a forward pass work on: their arguments, workspaces and sequences.

cdef enum:
    CHUNK_ROWS = 128  # also the most sequences in a subbatch

cdef struct Direction:
    const Cell* cell
    Rows y      # (rows, outputs): this direction's columns; written
    Rows h      # (slots, outputs): updated in place
    Rows c      # (slots, units): likewise; NULL data without a cell state
    Rows tape   # (rows, record_size): written; NULL data unless training
    Rows trace  # (rows, units): written; may have NULL data

cdef struct ForwardJob:
    const Batch* batch
    int direction_count
    Direction directions[2]
    Rows x
    int threads
    char* workspaces
    size_t workspace_size

cdef struct ForwardSpace:
    # A group shares the first three, in its first member's workspace.
    Barrier* barrier
    Rows h[2]  # (subbatch, outputs): a step reads one and writes the other; x may lie in front
    Rows m     # (subbatch, units): operand of the second phase
    Rows z     # (chunk, gates * units): the input product
    Rows zh    # (subbatch, gates * units): the recurrent product, if it is kept apart
    Rows c     # (subbatch, units)
    Rows operand  # (chunk, any depth): rows that are gathered or rounded for a product
    Rows panel    # (1, panel_width): a few strips of weights that are not packed

cdef struct Forward:
    # One thread's view of one subbatch.
    const Batch* batch
    const Direction* io
    const Cell* cell
    Rows x
    Assignment part
    ForwardSpace space
    Range blocks         # of the hidden units
    Range output_blocks  # of h
    EveryNth sequences   # of the batch
    Py_ssize_t chunk_steps
    Py_ssize_t x_per_block  # reals of an input row that each block prefetches
    bint starts_at_zero  # so that the first recurrent product is known to be zero


cdef ForwardSpace forward_space(Arena* arena, const Cell* cell, const Batch* batch) noexcept nogil:
    cdef Py_ssize_t subbatch = min(batch.count, <Py_ssize_t>CHUNK_ROWS)
    cdef Py_ssize_t chunk = min(batch.rows, <Py_ssize_t>CHUNK_ROWS)
    cdef Py_ssize_t width = cell.weights[INPUT].packed.strip_count * LANES
    cdef ForwardSpace space
    cdef int index
    space.barrier = <Barrier*>take_bytes(arena, sizeof(Barrier))
    cdef Py_ssize_t front = MOST_JOINED_INPUTS if cell.is_joined else 0
    for index in range(2):
        space.h[index] = columns_from(take_rows(arena, subbatch, front + cell.outputs), front)
    space.m = take_rows(arena, subbatch, cell.units)
    space.z = take_rows(arena, chunk, width)
    space.zh = take_rows(arena, subbatch, width if cell.traits.keeps_product_apart else 0)
    space.c = take_rows(arena, subbatch, cell.units)
    cdef Py_ssize_t panel = 0
    width = gathered_width(&cell.weights[INPUT].packed)
    for index in range(MATRICES):
        panel = max(panel, panel_width(&cell.weights[index].packed))
        width = max(width, rounded_width(&cell.weights[index].packed))
    space.operand = take_rows(arena, chunk, width)
    space.panel = take_rows(arena, 1, panel)
    return space


cdef inline const Sequence* forward_sequence(const Forward* self, Py_ssize_t i) noexcept nogil:
    return self.batch.sequences + nth(self.sequences, i)


cdef inline void meet(const Forward* self) noexcept nogil:
    wait_for_all(self.space.barrier, self.part.members)


cdef inline real* y_of(
    const Forward* self, const Sequence* sequence, Py_ssize_t step
) noexcept nogil:
    return row_at(self.io.y, row_of(self.batch, sequence, step, self.cell.reverse))


cdef inline real* trace_of(
    const Forward* self, const Sequence* sequence, Py_ssize_t step
) noexcept nogil:
    """The row of the trace that this step writes, or NULL if there is no trace.

    A cell state goes on the row of its input. A cell without one traces h, in the order in which
    the steps are run.
    """
    if self.io.trace.data == NULL:
        return NULL
    cdef bint reverse = self.cell.reverse and self.cell.traits.has_cell_state
    return row_at(self.io.trace, row_of(self.batch, sequence, step, reverse))


cdef inline Py_ssize_t still_active(
    const Forward* self, Py_ssize_t active, Py_ssize_t step
) noexcept nogil:
    while active > 0 and forward_sequence(self, active - 1).length <= step:
        active -= 1
    return active
