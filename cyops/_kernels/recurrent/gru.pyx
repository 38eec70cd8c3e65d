# The GRU cell. If the reset gate acts before the recurrent product, the candidate is a late gate:
# the first phase makes reset * h, and the second multiplies that.

cdef enum:  # where a block's products, and its record, have each value
    GRU_RESET = 0
    GRU_UPDATE = LANES
    GRU_CANDIDATE = 2 * LANES
    GRU_RECURRENT = 3 * LANES  # the candidate's recurrent product; only in a reset-after record
    GRU_GATES = 3
    GRU_EARLY_GATES = 2
    GRU_AFTER_SAVED = 4
    GRU_BEFORE_SAVED = 3


cdef inline Traits gru_traits(bint reset_after) noexcept:
    return Traits(
        gates=GRU_GATES, late_gates=0 if reset_after else GRU_GATES - GRU_EARLY_GATES,
        saved_per_block=GRU_AFTER_SAVED if reset_after else GRU_BEFORE_SAVED,
        has_cell_state=False, keeps_product_apart=True, carries_h=True,
    )


cdef inline vec gru_gate(
    const Cell* cell, bint defaults, const real* z, const real* zh, int which, real* record,
    Py_ssize_t saved,
) noexcept nogil:
    return gate(cell, defaults, load(z + which) + load(zh + which), record, saved + which)


cdef inline vec gru_blend(const Cell* cell, vec u, vec h, vec n) noexcept nogil:
    if cell.update_keeps_state:
        return madd(u, h, (splat(1) - u) * n)
    return madd(u, n, (splat(1) - u) * h)


cdef inline vec gru_blend_backward(
    const Cell* cell, bint defaults, BackwardRow row, Py_ssize_t unit, const real* saved, real* dzh
) noexcept nogil:
    """Sets the update gate's and the candidate's gradients, and returns the latter."""
    cdef vec slope_u, slope_n
    cdef vec u = saved_gate(cell, defaults, saved + GRU_UPDATE, &slope_u)
    cdef vec n = saved_candidate(cell, defaults, saved + GRU_CANDIDATE, &slope_n)
    cdef vec h = load(row.record + cell.saved_h + unit)
    cdef vec dh = load(row.dh + unit)
    cdef bint keeps = cell.update_keeps_state
    cdef vec dz_u = dh * (h - n if keeps else n - h) * slope_u
    cdef vec dz_n = dh * (splat(1) - u if keeps else u) * slope_n
    store(row.dh + unit, dh * (u if keeps else splat(1) - u))
    store(row.dz[INPUT] + GRU_GATES * unit + GRU_UPDATE, dz_u)
    store(row.dz[INPUT] + GRU_GATES * unit + GRU_CANDIDATE, dz_n)
    store(dzh + GRU_UPDATE, dz_u)
    return dz_n


cdef inline void gru_after_gates(
    const Cell* cell, bint defaults, ForwardRow row, Py_ssize_t unit
) noexcept nogil:
    """Leaves the update gate and the candidate's input in z."""
    cdef real* z = row.z + GRU_GATES * unit
    cdef const real* zh = row.zh + GRU_GATES * unit
    cdef Py_ssize_t saved = GRU_AFTER_SAVED * unit
    cdef vec r = gru_gate(cell, defaults, z, zh, GRU_RESET, row.record, saved)
    cdef vec recurrent = load(zh + GRU_CANDIDATE)
    store(z + GRU_UPDATE, gru_gate(cell, defaults, z, zh, GRU_UPDATE, row.record, saved))
    store(z + GRU_CANDIDATE, madd(r, recurrent, load(z + GRU_CANDIDATE)))
    if row.record != NULL:
        store(row.record + saved + GRU_RECURRENT, recurrent)


cdef inline void gru_after_output(
    const Cell* cell, bint defaults, ForwardRow row, Py_ssize_t unit
) noexcept nogil:
    cdef const real* z = row.z + GRU_GATES * unit
    cdef vec n = load(z + GRU_CANDIDATE)
    n = candidate(cell, defaults, n, row.record, GRU_AFTER_SAVED * unit + GRU_CANDIDATE)
    set_state(cell, row, unit, gru_blend(cell, load(z + GRU_UPDATE), load(row.h + unit), n))


cdef inline void gru_after_backward(
    const Cell* cell, bint defaults, BackwardRow row, Py_ssize_t unit
) noexcept nogil:
    cdef const real* saved = row.record + GRU_AFTER_SAVED * unit
    cdef real* dzh = row.dz[HIDDEN] + GRU_GATES * unit
    cdef vec slope_r
    cdef vec r = saved_gate(cell, defaults, saved + GRU_RESET, &slope_r)
    cdef vec dz_n = gru_blend_backward(cell, defaults, row, unit, saved, dzh)
    cdef vec dz_r = dz_n * load(saved + GRU_RECURRENT) * slope_r
    store(row.dz[INPUT] + GRU_GATES * unit + GRU_RESET, dz_r)
    store(dzh + GRU_RESET, dz_r)
    store(dzh + GRU_CANDIDATE, dz_n * r)


cdef inline void gru_reset_forward(
    const Cell* cell, bint defaults, ForwardRow row, Py_ssize_t unit
) noexcept nogil:
    """The first of two phases. The update gate waits in z for the second."""
    cdef real* z = row.z + GRU_GATES * unit
    cdef const real* zh = row.zh + GRU_EARLY_GATES * unit
    cdef Py_ssize_t saved = GRU_BEFORE_SAVED * unit
    cdef vec r = gru_gate(cell, defaults, z, zh, GRU_RESET, row.record, saved)
    store(z + GRU_UPDATE, gru_gate(cell, defaults, z, zh, GRU_UPDATE, row.record, saved))
    store(row.out + unit, r * load(row.h + unit))


cdef inline void gru_reset_backward(
    const Cell* cell, bint defaults, BackwardRow row, Py_ssize_t unit
) noexcept nogil:
    cdef vec slope_r
    cdef vec r = saved_gate(
        cell, defaults, row.record + GRU_BEFORE_SAVED * unit + GRU_RESET, &slope_r
    )
    cdef vec h = load(row.record + cell.saved_h + unit)
    cdef vec dm = load(row.dm + unit)
    cdef vec dz_r = dm * h * slope_r
    store(row.dz[INPUT] + GRU_GATES * unit + GRU_RESET, dz_r)
    store(row.dz[HIDDEN] + GRU_EARLY_GATES * unit + GRU_RESET, dz_r)
    store(row.dh + unit, madd(dm, r, load(row.dh + unit)))
    store(row.m + unit, r * h)


cdef inline void gru_update_forward(
    const Cell* cell, bint defaults, ForwardRow row, Py_ssize_t unit
) noexcept nogil:
    """The second of two phases."""
    cdef const real* z = row.z + GRU_GATES * unit
    cdef vec n = load(z + GRU_CANDIDATE) + load(row.zh + unit)
    n = candidate(cell, defaults, n, row.record, GRU_BEFORE_SAVED * unit + GRU_CANDIDATE)
    set_state(cell, row, unit, gru_blend(cell, load(z + GRU_UPDATE), load(row.h + unit), n))


cdef inline void gru_update_backward(
    const Cell* cell, bint defaults, BackwardRow row, Py_ssize_t unit
) noexcept nogil:
    cdef const real* saved = row.record + GRU_BEFORE_SAVED * unit
    cdef real* dzh = row.dz[HIDDEN] + GRU_EARLY_GATES * unit
    store(row.dz[SECOND] + unit, gru_blend_backward(cell, defaults, row, unit, saved, dzh))


cdef inline void gru_forward(
    const Cell* cell, bint defaults, int phase, const ForwardRow* rows, int count, Range blocks
) noexcept nogil:
    """Applies one phase of the GRU to some rows.

    Each function has a loop of its own, so that its constants stay in registers.
    """
    cdef Py_ssize_t block
    cdef ForwardRow row
    if not cell.traits.late_gates:
        for row in rows[:count]:
            for block in range(blocks.start, blocks.stop):
                prefetch_upcoming(row.upcoming, block)
                gru_after_gates(cell, defaults, row, block * LANES)
        for row in rows[:count]:
            for block in range(blocks.start, blocks.stop):
                gru_after_output(cell, defaults, row, block * LANES)
    elif phase == HIDDEN:
        for row in rows[:count]:
            for block in range(blocks.start, blocks.stop):
                prefetch_upcoming(row.upcoming, block)
                gru_reset_forward(cell, defaults, row, block * LANES)
    else:
        for row in rows[:count]:
            for block in range(blocks.start, blocks.stop):
                gru_update_forward(cell, defaults, row, block * LANES)


cdef inline void gru_backward(
    const Cell* cell, bint defaults, int phase, BackwardRow row, Range blocks
) noexcept nogil:
    cdef Py_ssize_t block
    for block in range(blocks.start, blocks.stop):
        if not cell.traits.late_gates:
            gru_after_backward(cell, defaults, row, block * LANES)
        elif phase == HIDDEN:
            gru_reset_backward(cell, defaults, row, block * LANES)
        else:
            gru_update_backward(cell, defaults, row, block * LANES)
