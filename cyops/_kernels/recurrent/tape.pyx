# What the forward pass keeps for the backward one: a record for each step of each direction.


cdef inline real* record_of(Rows tape, const Sequence* sequence, Py_ssize_t step) noexcept nogil:
    return NULL if tape.data == NULL else row_at(tape, sequence.first_record + step)


cdef inline Rows tape_rows(Buffer tape, const Cell* cell, const Batch* batch, int direction):
    if tape is None:
        return Rows(NULL, 0)
    return Rows(<real*>tape.data + direction * batch.rows * cell.record_size, cell.record_size)


cdef Buffer new_tape(const Cell* cell, const Batch* batch, int directions):
    return Buffer(directions * batch.rows * cell.record_size * sizeof(real))


cdef void replay_elman(
    const Cell* cell, const Batch* batch, Rows records, Rows initial, Rows states
) noexcept nogil:
    cdef const Sequence* sequence
    cdef const real* old_h
    cdef const real* h
    cdef Py_ssize_t n, step
    for n in range(batch.count):
        sequence = batch.sequences + n
        h = row_at(initial, sequence.slot)
        for step in range(sequence.length):
            old_h = h
            h = row_at(states, row_of(batch, sequence, step, False))
            elman_record(cell, record_of(records, sequence, step), old_h, h)


def elman_tape(tuple cells, Schedule schedule, *, h, trace, Py_ssize_t first_cell):
    cdef const Cell* cell = &(<PackedCell>cells[0]).cell
    cdef Buffer tape = new_tape(cell, &schedule.batch, len(cells))
    cdef Rows records, initial, states
    for direction in range(len(cells)):
        records = tape_rows(tape, cell, &schedule.batch, direction)
        initial = plane(view_of(h), first_cell + direction)
        states = plane(view_of(trace), first_cell + direction)
        with nogil:
            replay_elman(cell, &schedule.batch, records, initial, states)
    return tape
