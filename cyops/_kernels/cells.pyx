# The elementwise part of each cell, forward and then backward, for some blocks of one sequence.
#
# `unit` is a block's offset in a row of hidden units; times the number of gates, its offset in a
# row of packed outputs. `usual` is a constant that promises sigmoid gates, tanh elsewhere and
# no peepholes.

cdef struct Upcoming:
    # The rows that the next chunk reads and the next step writes, or any others if there are none.
    const real* x
    Py_ssize_t x_per_block
    const real* y
    const real* trace

cdef struct ForwardRow:
    real* z         # the input product; for LSTM and Elman cells, plus the recurrent one
    const real* zh  # a GRU's recurrent product
    const real* h   # the previous state
    real* c         # an LSTM's cell state, updated in place
    real* out       # the new state, or the operand of the second phase
    real* record    # NULL unless training
    real* y         # also receives the new state, without filling; NULL if a projection follows
    real* trace     # receives an LSTM's c or an Elman cell's h, likewise; may be NULL
    Upcoming upcoming

cdef struct BackwardRow:
    const real* record
    real* dh            # gradient of the new state; a GRU leaves the old one's direct share in it
    const real* dm      # gradient of the second phase's operand, or else of the new state
    real* dc
    real* m             # receives the second phase's operand
    real* dz[MATRICES]  # receive the gradients of the products
    real* dp            # receives this step's terms of the peepholes' gradient, block by block


cdef inline bint is_usual(const Cell* cell) noexcept nogil:
    return (
        cell.gate.direct == SIGMOID and cell.candidate.direct == TANH
        and cell.output.direct == TANH and cell.peepholes.data == NULL
    )


cdef inline vec gate(
    const Cell* cell, bint usual, vec v, real* record, Py_ssize_t offset
) noexcept nogil:
    return activate_and_save(&cell.gate, SIGMOID if usual else cell.gate.direct, v, record, offset)


cdef inline vec candidate(
    const Cell* cell, bint usual, vec v, real* record, Py_ssize_t offset
) noexcept nogil:
    cdef int direct = TANH if usual else cell.candidate.direct
    return activate_and_save(&cell.candidate, direct, v, record, offset)


cdef inline vec recall_gate(const Cell* cell, bint usual, vec kept, vec* slope) noexcept nogil:
    return recall(&cell.gate, SIGMOID if usual else cell.gate.direct, kept, slope)


cdef inline vec recall_candidate(const Cell* cell, bint usual, vec kept, vec* slope) noexcept nogil:
    return recall(&cell.candidate, TANH if usual else cell.candidate.direct, kept, slope)


cdef inline vec peep(
    const Cell* cell, bint usual, int which, Py_ssize_t unit, vec v, vec total
) noexcept nogil:
    """total + peephole * v"""
    if usual or cell.peepholes.data == NULL:
        return total
    return madd(load(row_at(cell.peepholes, which) + unit), v, total)


cdef inline void emit(const Cell* cell, real* result, Py_ssize_t unit, vec v) noexcept nogil:
    """Into a caller's array. Among the arithmetic, a store that misses the cache costs little."""
    if result != NULL:
        store_up_to(result + unit, cell.units - unit, v)


cdef inline void set_state(const Cell* cell, ForwardRow row, Py_ssize_t unit, vec h) noexcept nogil:
    store(row.out + unit, h)
    emit(cell, row.y, unit, h)


cdef inline void elman_forward(
    const Cell* cell, bint usual, ForwardRow row, Py_ssize_t unit
) noexcept nogil:
    cdef vec h = candidate(cell, usual, load(row.z + unit), row.record, unit)
    set_state(cell, row, unit, h)
    emit(cell, row.trace, unit, h)


cdef inline void elman_backward(
    const Cell* cell, bint usual, BackwardRow row, Py_ssize_t unit
) noexcept nogil:
    cdef vec slope
    recall_candidate(cell, usual, load(row.record + unit), &slope)
    store(row.dz[INPUT] + unit, load(row.dh + unit) * slope)


cdef inline void lstm_forward(
    const Cell* cell, bint usual, ForwardRow row, Py_ssize_t unit
) noexcept nogil:
    cdef const real* z = row.z + 4 * unit
    cdef Py_ssize_t saved = 5 * unit
    cdef vec c = load(row.c + unit)
    if row.record != NULL:
        store(row.record + saved + 4 * LANES, c)
    cdef vec i = gate(cell, usual, peep(cell, usual, 0, unit, c, load(z)), row.record, saved)
    cdef vec f = peep(cell, usual, 1, unit, c, load(z + LANES))
    f = gate(cell, usual, f, row.record, saved + LANES)
    cdef vec g = candidate(cell, usual, load(z + 2 * LANES), row.record, saved + 2 * LANES)
    c = madd(f, c, i * g)
    cdef vec o = peep(cell, usual, 2, unit, c, load(z + 3 * LANES))
    o = gate(cell, usual, o, row.record, saved + 3 * LANES)
    store(row.c + unit, c)
    store(row.out + unit, o)


cdef inline void lstm_output(
    const Cell* cell, bint usual, ForwardRow row, Py_ssize_t unit
) noexcept nogil:
    """Ends `lstm_forward`. Apart, their chains are short enough for the CPU to overlap several."""
    cdef vec c = load(row.c + unit)
    cdef vec squashed = activate(&cell.output, TANH if usual else cell.output.direct, c)
    set_state(cell, row, unit, load(row.out + unit) * squashed)
    emit(cell, row.trace, unit, c)


cdef inline void lstm_backward(
    const Cell* cell, bint usual, BackwardRow row, Py_ssize_t unit
) noexcept nogil:
    cdef const real* saved = row.record + 5 * unit
    cdef vec slope_i, slope_f, slope_g, slope_o, slope_c
    cdef vec i = recall_gate(cell, usual, load(saved), &slope_i)
    cdef vec f = recall_gate(cell, usual, load(saved + LANES), &slope_f)
    cdef vec g = recall_candidate(cell, usual, load(saved + 2 * LANES), &slope_g)
    cdef vec o = recall_gate(cell, usual, load(saved + 3 * LANES), &slope_o)
    cdef vec old_c = load(saved + 4 * LANES)
    cdef vec c = madd(f, old_c, i * g)
    cdef int direct = TANH if usual else cell.output.direct
    cdef vec kept_c = c if direct == INDIRECT else activate(&cell.output, direct, c)
    cdef vec squashed = recall(&cell.output, direct, kept_c, &slope_c)

    cdef vec dm = load(row.dm + unit)
    cdef vec dz_o = dm * squashed * slope_o
    cdef vec dc = peep(cell, usual, 2, unit, dz_o, madd(dm * o, slope_c, load(row.dc + unit)))
    cdef vec dz_i = dc * g * slope_i
    cdef vec dz_f = dc * old_c * slope_f
    cdef real* dz = row.dz[INPUT] + 4 * unit
    store(dz, dz_i)
    store(dz + LANES, dz_f)
    store(dz + 2 * LANES, dc * i * slope_g)
    store(dz + 3 * LANES, dz_o)
    dc = peep(cell, usual, 1, unit, dz_f, dc * f)
    store(row.dc + unit, peep(cell, usual, 0, unit, dz_i, dc))
    if is_projected(cell):
        store(row.m + unit, o * squashed)
    if cell.peepholes.data != NULL:
        store(row.dp + 3 * unit, dz_i * old_c)
        store(row.dp + 3 * unit + LANES, dz_f * old_c)
        store(row.dp + 3 * unit + 2 * LANES, dz_o * c)


cdef inline vec gru_blend(const Cell* cell, vec u, vec h, vec n) noexcept nogil:
    if cell.update_keeps_state:
        return madd(u, h, (splat(1) - u) * n)
    return madd(u, n, (splat(1) - u) * h)


cdef inline vec gru_blend_backward(
    const Cell* cell, bint usual, BackwardRow row, Py_ssize_t unit, int gates, int saved_values
) noexcept nogil:
    """Sets the update gate's and the candidate's gradients, and returns the latter."""
    cdef const real* saved = row.record + saved_values * unit
    cdef vec slope_u, slope_n
    cdef vec u = recall_gate(cell, usual, load(saved + LANES), &slope_u)
    cdef vec n = recall_candidate(cell, usual, load(saved + 2 * LANES), &slope_n)
    cdef vec h = load(row.record + cell.saved_h + unit)
    cdef vec dh = load(row.dh + unit)
    cdef bint keeps = cell.update_keeps_state
    cdef vec dz_u = dh * (h - n if keeps else n - h) * slope_u
    cdef vec dz_n = dh * (splat(1) - u if keeps else u) * slope_n
    store(row.dh + unit, dh * (u if keeps else splat(1) - u))
    store(row.dz[INPUT] + 3 * unit + LANES, dz_u)
    store(row.dz[INPUT] + 3 * unit + 2 * LANES, dz_n)
    store(row.dz[HIDDEN] + gates * unit + LANES, dz_u)
    return dz_n


cdef inline void gru_after_forward(
    const Cell* cell, bint usual, ForwardRow row, Py_ssize_t unit
) noexcept nogil:
    cdef const real* z = row.z + 3 * unit
    cdef const real* zh = row.zh + 3 * unit
    cdef Py_ssize_t saved = 4 * unit
    cdef vec r = gate(cell, usual, load(z) + load(zh), row.record, saved)
    cdef vec u = gate(cell, usual, load(z + LANES) + load(zh + LANES), row.record, saved + LANES)
    cdef vec recurrent = load(zh + 2 * LANES)
    cdef vec n = madd(r, recurrent, load(z + 2 * LANES))
    n = candidate(cell, usual, n, row.record, saved + 2 * LANES)
    if row.record != NULL:
        store(row.record + saved + 3 * LANES, recurrent)
    set_state(cell, row, unit, gru_blend(cell, u, load(row.h + unit), n))


cdef inline void gru_after_backward(
    const Cell* cell, bint usual, BackwardRow row, Py_ssize_t unit
) noexcept nogil:
    cdef vec slope_r
    cdef vec r = recall_gate(cell, usual, load(row.record + 4 * unit), &slope_r)
    cdef vec dz_n = gru_blend_backward(cell, usual, row, unit, 3, 4)
    cdef vec dz_r = dz_n * load(row.record + 4 * unit + 3 * LANES) * slope_r
    store(row.dz[INPUT] + 3 * unit, dz_r)
    store(row.dz[HIDDEN] + 3 * unit, dz_r)
    store(row.dz[HIDDEN] + 3 * unit + 2 * LANES, dz_n * r)


cdef inline void gru_reset_forward(
    const Cell* cell, bint usual, ForwardRow row, Py_ssize_t unit
) noexcept nogil:
    """First phase of a reset-before GRU. The update gate waits in z for the second."""
    cdef real* z = row.z + 3 * unit
    cdef const real* zh = row.zh + 2 * unit
    cdef vec r = gate(cell, usual, load(z) + load(zh), row.record, 3 * unit)
    cdef vec u = gate(cell, usual, load(z + LANES) + load(zh + LANES), row.record, 3 * unit + LANES)
    store(z + LANES, u)
    store(row.out + unit, r * load(row.h + unit))


cdef inline void gru_reset_backward(
    const Cell* cell, bint usual, BackwardRow row, Py_ssize_t unit
) noexcept nogil:
    cdef vec slope_r
    cdef vec r = recall_gate(cell, usual, load(row.record + 3 * unit), &slope_r)
    cdef vec h = load(row.record + cell.saved_h + unit)
    cdef vec dm = load(row.dm + unit)
    cdef vec dz_r = dm * h * slope_r
    store(row.dz[INPUT] + 3 * unit, dz_r)
    store(row.dz[HIDDEN] + 2 * unit, dz_r)
    store(row.dh + unit, madd(dm, r, load(row.dh + unit)))
    store(row.m + unit, r * h)


cdef inline void gru_update_forward(
    const Cell* cell, bint usual, ForwardRow row, Py_ssize_t unit
) noexcept nogil:
    """Second phase of a reset-before GRU."""
    cdef const real* z = row.z + 3 * unit
    cdef vec n = load(z + 2 * LANES) + load(row.zh + unit)
    n = candidate(cell, usual, n, row.record, 3 * unit + 2 * LANES)
    set_state(cell, row, unit, gru_blend(cell, load(z + LANES), load(row.h + unit), n))


cdef inline void gru_update_backward(
    const Cell* cell, bint usual, BackwardRow row, Py_ssize_t unit
) noexcept nogil:
    store(row.dz[SECOND] + unit, gru_blend_backward(cell, usual, row, unit, 2, 3))


cdef inline void prefetch_upcoming(Upcoming rows, Py_ssize_t block) noexcept nogil:
    """Among the arithmetic, which hides the wait. All at once, they would stall the core."""
    prefetch_to_l2(rows.x + block * rows.x_per_block)
    prefetch_to_l2(rows.y + block * LANES)
    prefetch_to_l2(rows.trace + block * LANES)


cdef inline void forward_blocks(
    const Cell* cell, bint usual, int phase, ForwardRow row, Range blocks
) noexcept nogil:
    """A loop for each kind, so that its constants stay in registers."""
    cdef Py_ssize_t block
    if cell.kind == LSTM:
        for block in range(blocks.start, blocks.stop):
            prefetch_upcoming(row.upcoming, block)
            lstm_forward(cell, usual, row, block * LANES)
        for block in range(blocks.start, blocks.stop):
            lstm_output(cell, usual, row, block * LANES)
    elif cell.kind == GRU_RESET_AFTER:
        for block in range(blocks.start, blocks.stop):
            prefetch_upcoming(row.upcoming, block)
            gru_after_forward(cell, usual, row, block * LANES)
    elif cell.kind == ELMAN:
        for block in range(blocks.start, blocks.stop):
            prefetch_upcoming(row.upcoming, block)
            elman_forward(cell, usual, row, block * LANES)
    elif phase == HIDDEN:
        for block in range(blocks.start, blocks.stop):
            prefetch_upcoming(row.upcoming, block)
            gru_reset_forward(cell, usual, row, block * LANES)
    else:
        for block in range(blocks.start, blocks.stop):
            gru_update_forward(cell, usual, row, block * LANES)


cdef void cell_forward(
    const Cell* cell, int phase, const ForwardRow* row, Range blocks
) noexcept nogil:
    """What follows the product with the matrix `phase`."""
    if is_usual(cell):
        forward_blocks(cell, True, phase, row[0], blocks)
    else:
        forward_blocks(cell, False, phase, row[0], blocks)


cdef inline void backward_blocks(
    const Cell* cell, bint usual, int phase, BackwardRow row, Range blocks
) noexcept nogil:
    cdef Py_ssize_t block
    for block in range(blocks.start, blocks.stop):
        if cell.kind == LSTM:
            lstm_backward(cell, usual, row, block * LANES)
        elif cell.kind == GRU_RESET_AFTER:
            gru_after_backward(cell, usual, row, block * LANES)
        elif cell.kind == ELMAN:
            elman_backward(cell, usual, row, block * LANES)
        elif phase == HIDDEN:
            gru_reset_backward(cell, usual, row, block * LANES)
        else:
            gru_update_backward(cell, usual, row, block * LANES)


cdef void cell_backward(
    const Cell* cell, int phase, const BackwardRow* row, Range blocks
) noexcept nogil:
    """What precedes the backward product with the matrix `phase`."""
    if is_usual(cell):
        backward_blocks(cell, True, phase, row[0], blocks)
    else:
        backward_blocks(cell, False, phase, row[0], blocks)
