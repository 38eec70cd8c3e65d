# What the forward pass keeps for the backward one: a record for each step of each direction.


cdef inline real* record_of(Rows tape, const Sequence* sequence, Py_ssize_t step) noexcept nogil:
    return NULL if tape.data == NULL else row_at(tape, sequence.first_record + step)


cdef inline Rows tape_rows(Buffer tape, const Cell* cell, const Batch* batch, int direction):
    if tape is None:
        return Rows(NULL, 0)
    return Rows(<real*>tape.data + direction * batch.rows * cell.record_size, cell.record_size)


cdef Buffer new_tape(const Cell* cell, const Batch* batch, int directions):
    return Buffer(directions * batch.rows * cell.record_size * sizeof(real))


def elman_tape(tuple cells, Schedule schedule, h, trace, Py_ssize_t first_cell):
    """The tape of an Elman layer with a direct activation, from its initial h and its trace."""
    cdef const Cell* cell = &(<PackedCell>cells[0]).cell
    cdef const Batch* batch = &schedule.batch
    cdef Buffer tape = new_tape(cell, batch, len(cells))
    cdef Range blocks = Range(0, ceil_div(cell.units, LANES))
    cdef const Sequence* sequence
    cdef const real* state
    cdef real* record
    cdef Rows records, initial, states
    cdef Py_ssize_t direction, n, step
    for direction in range(len(cells)):
        records = tape_rows(tape, cell, batch, direction)
        initial = plane(view_of(h), first_cell + direction)
        states = plane(view_of(trace), first_cell + direction)
        for n in range(batch.count):
            sequence = batch.sequences + n
            state = row_at(initial, sequence.slot)
            for step in range(sequence.length):
                record = record_of(records, sequence, step)
                load_blocks(record + cell.saved_h, state, blocks, cell.units)
                state = row_at(states, row_of(batch, sequence, step, False))
                load_blocks(record, state, blocks, cell.units)
    return tape
