# Multiplies the inputs of a chunk of steps by the input weights, in one product, or leaves them to
# the recurrent product.


cdef inline Py_ssize_t step_in_chunk(
    const Cell* cell, Py_ssize_t rows, Py_ssize_t done, Py_ssize_t active
) noexcept nogil:
    """The first row, in a chunk of `rows`, of the step that follows `done` rows.

    A reverse cell's steps lie last to first, so that time-major input is in order either way.
    """
    return rows - done - active if cell.reverse else done


cdef Py_ssize_t project_chunk(Forward* self, Py_ssize_t active, Py_ssize_t step) noexcept nogil:
    """Fills z for as many steps as fit, from `step`, and returns the number of rows."""
    cdef const Weights* weights = &self.cell.weights[INPUT]
    cdef PackedMatrix matrix = with_panel(&weights.packed, self.space.panel)
    cdef Py_ssize_t rows[CHUNK_ROWS]
    cdef Py_ssize_t count = 0
    cdef Py_ssize_t i, first
    self.chunk_steps = 0
    while active > 0 and count + active <= CHUNK_ROWS:
        first = step_in_chunk(self.cell, CHUNK_ROWS, count, active)
        for i in range(active):
            rows[first + i] = row_of(self.batch, forward_sequence(self, i), step, self.cell.reverse)
        count += active
        step += 1
        self.chunk_steps += 1
        active = still_active(self, active, step)
    first = step_in_chunk(self.cell, CHUNK_ROWS, 0, count)
    cdef Rows x = gather_operand(&matrix, self.x, &rows[first], count, self.space.operand)
    multiply(self.space.z, weights.bias, x, &matrix, count, strips_of(weights, self.blocks), False)
    return count


cdef Py_ssize_t join_inputs(Forward* self, Py_ssize_t active, Py_ssize_t step) noexcept nogil:
    """A joined cell's chunk is one step, whose inputs go in front of each h. Returns its rows."""
    cdef Batch batch = self.batch[0]
    cdef Rows x = self.x
    cdef Rows target = columns_from(self.space.h[step & 1], -x.stride)
    cdef bint reverse = self.cell.reverse
    cdef Py_ssize_t i, row
    for i in range(active if self.part.member == 0 else 0):
        row = row_of(&batch, forward_sequence(self, i), step, reverse)
        copy_reals(row_at(target, i), row_at(x, row), x.stride)
    self.chunk_steps = 1
    return active
