# What the threads of a backward pass work on: their arguments, workspaces and barriers.

cdef enum:
    GRADIENT_ROWS = 256  # in a chunk; also the most sequences in a subbatch

cdef struct Gradients:
    const Cell* cell
    Rows tape               # (rows, record_size): only read
    Rows dy                 # (rows, outputs): this direction's columns; only read
    Rows dtrace             # (rows, units): of the cell state; only read; may have NULL data
    Rows dh                 # (slots, outputs): of the final state, replaced by the initial's
    Rows dc                 # (slots, units): likewise
    Rows dx                 # (rows, inputs): written; NULL data if not wanted
    Rows weights[MATRICES]  # as the source, filled out to vectors; written; NULL if not wanted
    real* biases[MATRICES]  # zero at first, and added to; NULL for none
    real* peepholes         # likewise

cdef struct DirectionSpace:
    # Shared by all threads of a direction. A delta is the gradient of a product.
    Barrier* barriers                  # the direction's, then each group's
    PackedMatrix transposed[MATRICES]  # (packed outputs, depth): the weights
    Rows deltas[MATRICES]              # (chunk, packed outputs)
    PackedMatrix operands[MATRICES]    # (chunk, depth): what the weights multiplied
    PackedMatrix counterparts[MATRICES]  # those, as the gradients' products take them
    Py_ssize_t rounded_width           # the most that a row of deltas needs
    Rows peephole_terms                # (chunk, 3 * units)
    Py_ssize_t* x_rows                 # (chunk,): where each lies in x

cdef struct ThreadSpace:
    Rows dh           # (subbatch, outputs)
    Rows dc           # (subbatch, units)
    Rows dm           # (subbatch, units): of the second phase's operand
    Rows m            # (1, units): that operand
    Rows dx           # (chunk, inputs)
    Rows delta_strip  # (2, (chunk + 2) * LANES): as it is gathered, and as an operand
    Rows rounded      # (chunk or more, rounded_width): deltas as an operand

cdef struct Backward:
    # One thread's view of one subbatch.
    const Batch* batch
    const Gradients* io
    const Cell* cell
    Rows x
    Assignment part
    DirectionSpace shared
    ThreadSpace own
    Range blocks
    Range output_blocks
    EveryNth sequences  # of the batch
    Py_ssize_t filled   # rows in the chunk
    bint is_first_chunk


cdef inline const Sequence* backward_sequence(const Backward* self, Py_ssize_t i) noexcept nogil:
    return self.batch.sequences + nth(self.sequences, i)


cdef DirectionSpace direction_space(
    Arena* arena, const Gradients* io, const Batch* batch, Py_ssize_t barriers
) noexcept nogil:
    cdef const Cell* cell = io.cell
    cdef Py_ssize_t chunk = min(batch.rows, <Py_ssize_t>GRADIENT_ROWS)
    cdef const Weights* weights
    cdef Py_ssize_t width
    cdef int index
    cdef DirectionSpace space
    space.barriers = <Barrier*>take_bytes(arena, barriers * sizeof(Barrier))
    space.rounded_width = 0
    for index in range(MATRICES):
        weights = &cell.weights[index]
        width = weights.packed.strip_count * LANES
        space.operands[index] = take_matrix(arena, ceil_div(weights.depth, LANES), chunk)
        space.counterparts[index] = take_counterpart(arena, &space.operands[index], weights)
        if index != INPUT or io.dx.data != NULL:
            space.transposed[index] = take_transposed(arena, weights)
            space.rounded_width = max(space.rounded_width, rounded_width(&space.transposed[index]))
        if index == HIDDEN and not cell.traits.keeps_product_apart:
            space.deltas[HIDDEN] = space.deltas[INPUT]
        else:
            space.deltas[index] = take_rows(arena, chunk, width)
    width = 0 if cell.peepholes.data == NULL else 3 * whole_vectors(cell.units)
    space.peephole_terms = take_rows(arena, chunk, width)
    space.x_rows = <Py_ssize_t*>take_bytes(arena, chunk * sizeof(Py_ssize_t))
    return space


cdef ThreadSpace thread_space(
    Arena* arena, const Cell* cell, const Batch* batch, Py_ssize_t width
) noexcept nogil:
    cdef Py_ssize_t subbatch = min(batch.count, <Py_ssize_t>GRADIENT_ROWS)
    cdef Py_ssize_t chunk = min(batch.rows, <Py_ssize_t>GRADIENT_ROWS)
    cdef ThreadSpace space
    space.dh = take_rows(arena, subbatch, cell.outputs)
    space.dc = take_rows(arena, subbatch, cell.units)
    space.dm = take_rows(arena, subbatch, cell.units)
    space.m = take_rows(arena, 1, cell.units)
    space.dx = take_rows(arena, chunk, cell.inputs)
    space.delta_strip = take_rows(arena, 2, (chunk + 2) * LANES)
    space.rounded = take_rows(arena, max(chunk, 2 * LANES) if width else 0, width)
    return space


cdef inline Range direction_share(const Assignment* part, Py_ssize_t count) noexcept nogil:
    return share(count, part.member * part.groups + part.group, part.groups * part.members)


cdef inline void wait_for_direction(const Backward* self) noexcept nogil:
    wait_for_all(self.shared.barriers, self.part.groups * self.part.members)


cdef inline void wait_for_group(const Backward* self) noexcept nogil:
    wait_for_all(self.shared.barriers + 1 + self.part.group, self.part.members)
