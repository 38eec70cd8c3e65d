# The LSTM cell. Its projection, if any, is a second product with no function after it.

cdef enum:  # where a block's products, and its record, have each value
    LSTM_INPUT = 0
    LSTM_FORGET = LANES
    LSTM_CANDIDATE = 2 * LANES
    LSTM_OUTPUT = 3 * LANES
    LSTM_OLD_C = 4 * LANES  # in the record only
    LSTM_GATES = 4
    LSTM_SAVED = 5


cdef inline Traits lstm_traits() noexcept:
    return Traits(
        gates=LSTM_GATES, late_gates=0, saved_per_block=LSTM_SAVED, has_cell_state=True,
        keeps_product_apart=False, carries_h=False,
    )


cdef inline vec peep(
    const Cell* cell, bint defaults, int which, Py_ssize_t unit, vec v, vec total
) noexcept nogil:
    """total + peephole * v"""
    if defaults or cell.peepholes.data == NULL:
        return total
    return madd(load(row_at(cell.peepholes, which) + unit), v, total)


cdef inline void lstm_gates(
    const Cell* cell, bint defaults, ForwardRow row, Py_ssize_t unit
) noexcept nogil:
    """Updates c, and leaves the output gate in `out`."""
    cdef const real* z = row.z + LSTM_GATES * unit
    cdef Py_ssize_t saved = LSTM_SAVED * unit
    cdef vec c = load(row.c + unit)
    if row.record != NULL:
        store(row.record + saved + LSTM_OLD_C, c)
    cdef vec i = peep(cell, defaults, 0, unit, c, load(z + LSTM_INPUT))
    i = gate(cell, defaults, i, row.record, saved + LSTM_INPUT)
    cdef vec f = peep(cell, defaults, 1, unit, c, load(z + LSTM_FORGET))
    f = gate(cell, defaults, f, row.record, saved + LSTM_FORGET)
    cdef vec g = load(z + LSTM_CANDIDATE)
    g = candidate(cell, defaults, g, row.record, saved + LSTM_CANDIDATE)
    c = madd(f, c, i * g)
    cdef vec o = peep(cell, defaults, 2, unit, c, load(z + LSTM_OUTPUT))
    o = gate(cell, defaults, o, row.record, saved + LSTM_OUTPUT)
    store(row.c + unit, c)
    store(row.out + unit, o)


cdef inline void lstm_output(
    const Cell* cell, bint defaults, ForwardRow row, Py_ssize_t unit
) noexcept nogil:
    cdef vec c = load(row.c + unit)
    cdef vec squashed = activate(&cell.output, TANH if defaults else cell.output.direct, c)
    set_state(cell, row, unit, load(row.out + unit) * squashed)
    emit(cell, row.trace, unit, c)


cdef inline void lstm_forward(
    const Cell* cell, bint defaults, const ForwardRow* rows, int count, Range blocks
) noexcept nogil:
    """Applies the LSTM's function to some rows.

    It takes two loops, whose chains of operations are short enough for the CPU to overlap several.
    """
    cdef Py_ssize_t block
    cdef ForwardRow row
    for row in rows[:count]:
        for block in range(blocks.start, blocks.stop):
            prefetch_upcoming(row.upcoming, block)
            lstm_gates(cell, defaults, row, block * LANES)
    for row in rows[:count]:
        for block in range(blocks.start, blocks.stop):
            lstm_output(cell, defaults, row, block * LANES)


cdef inline void lstm_block_backward(
    const Cell* cell, bint defaults, BackwardRow row, Py_ssize_t unit
) noexcept nogil:
    cdef const real* saved = row.record + LSTM_SAVED * unit
    cdef vec slope_i, slope_f, slope_g, slope_o, slope_c
    cdef vec i = saved_gate(cell, defaults, saved + LSTM_INPUT, &slope_i)
    cdef vec f = saved_gate(cell, defaults, saved + LSTM_FORGET, &slope_f)
    cdef vec g = saved_candidate(cell, defaults, saved + LSTM_CANDIDATE, &slope_g)
    cdef vec o = saved_gate(cell, defaults, saved + LSTM_OUTPUT, &slope_o)
    cdef vec old_c = load(saved + LSTM_OLD_C)
    cdef vec c = madd(f, old_c, i * g)
    cdef int direct = TANH if defaults else cell.output.direct
    cdef vec kept_c = c if direct == INDIRECT else activate(&cell.output, direct, c)
    cdef vec squashed = from_saved(&cell.output, direct, kept_c, &slope_c)

    cdef vec dm = load(row.dm + unit)
    cdef vec dz_o = dm * squashed * slope_o
    cdef vec dc = peep(cell, defaults, 2, unit, dz_o, madd(dm * o, slope_c, load(row.dc + unit)))
    cdef vec dz_i = dc * g * slope_i
    cdef vec dz_f = dc * old_c * slope_f
    cdef real* dz = row.dz[INPUT] + LSTM_GATES * unit
    store(dz + LSTM_INPUT, dz_i)
    store(dz + LSTM_FORGET, dz_f)
    store(dz + LSTM_CANDIDATE, dc * i * slope_g)
    store(dz + LSTM_OUTPUT, dz_o)
    dc = peep(cell, defaults, 1, unit, dz_f, dc * f)
    store(row.dc + unit, peep(cell, defaults, 0, unit, dz_i, dc))
    if cell.is_projected:
        store(row.m + unit, o * squashed)
    if cell.peepholes.data != NULL:
        store(row.dp + 3 * unit, dz_i * old_c)
        store(row.dp + 3 * unit + LANES, dz_f * old_c)
        store(row.dp + 3 * unit + 2 * LANES, dz_o * c)


cdef inline void lstm_backward(
    const Cell* cell, bint defaults, BackwardRow row, Range blocks
) noexcept nogil:
    cdef Py_ssize_t block
    for block in range(blocks.start, blocks.stop):
        lstm_block_backward(cell, defaults, row, block * LANES)
