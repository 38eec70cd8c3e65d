# What the forward pass keeps for the backward one: a record for each step of each direction.

cdef enum:
    MOST_LANES = 16  # of any instruction set


cdef inline real* record_of(Rows tape, const Sequence* sequence, Py_ssize_t step) noexcept nogil:
    return NULL if tape.data == NULL else row_at(tape, sequence.first_record + step)


cdef inline Rows tape_rows(View tape, const Cell* cell, const Batch* batch, Py_ssize_t number):
    """The records of cell `number` of a stack. All cells of a stack have records of one size."""
    if tape.data == NULL:
        return Rows(NULL, 0)
    return Rows(<real*>tape.data + number * batch.rows * cell.record_size, cell.record_size)


def record_size(formula, Py_ssize_t units, Py_ssize_t outputs):
    cdef Cell cell
    set_kind(&cell, formula)
    set_sizes(
        &cell, ceil_div(units, MOST_LANES) * MOST_LANES, ceil_div(outputs, MOST_LANES) * MOST_LANES
    )
    return cell.record_size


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


def fill_elman_tape(PackedCell packed, Schedule schedule, *, h, trace, tape):
    cdef Rows records, initial, states
    for number in range(len(h)):
        records = tape_rows(view_of(tape), &packed.cell, &schedule.batch, number)
        initial = plane(view_of(h), number)
        states = plane(view_of(trace), number)
        with nogil:
            replay_elman(&packed.cell, &schedule.batch, records, initial, states)
