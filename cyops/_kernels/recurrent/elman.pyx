# The Elman cell. A block's record is one vector: the candidate, which is the new h.


cdef inline Traits elman_traits() noexcept:
    return Traits(
        gates=1, late_gates=0, saved_per_block=1, has_cell_state=False, keeps_product_apart=False,
        carries_h=False,
    )


cdef inline void elman_forward(
    const Cell* cell, bint defaults, const ForwardRow* rows, int count, Range blocks
) noexcept nogil:
    cdef Py_ssize_t block, unit
    cdef ForwardRow row
    cdef vec h
    for row in rows[:count]:
        for block in range(blocks.start, blocks.stop):
            unit = block * LANES
            prefetch_upcoming(row.upcoming, block)
            h = candidate(cell, defaults, load(row.z + unit), row.record, unit)
            set_state(cell, row, unit, h)
            emit(cell, row.trace, unit, h)


cdef inline void elman_backward(
    const Cell* cell, bint defaults, BackwardRow row, Range blocks
) noexcept nogil:
    cdef Py_ssize_t block, unit
    cdef vec slope
    for block in range(blocks.start, blocks.stop):
        unit = block * LANES
        saved_candidate(cell, defaults, row.record + unit, &slope)
        store(row.dz[INPUT] + unit, load(row.dh + unit) * slope)


cdef inline void elman_record(
    const Cell* cell, real* record, const real* old_h, const real* h
) noexcept nogil:
    """Writes the record that a step with a direct activation would have saved, from its states."""
    cdef Range blocks = Range(0, ceil_div(cell.units, LANES))
    load_blocks(record, h, blocks, cell.units)
    load_blocks(record + cell.saved_h, old_h, blocks, cell.units)
