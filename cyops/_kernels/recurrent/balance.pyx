# Moves hidden units from slow members of a group to fast ones, between chunks.
#
# Members meet at every step, so the slowest sets the pace. Cores often differ: some share their
# hardware with another virtual machine, and some CPUs have two kinds.


cdef inline void meet(Forward* run) noexcept nogil:
    run.waited += wait_for_all(run.space.barrier, run.part.members)


cdef inline Range weighted_blocks(const Forward* run) noexcept nogil:
    """In proportion to the members' speeds. Each keeps a block, and all round alike."""
    cdef double before = 0, through = 0, total = 0
    cdef int member
    for member in range(run.part.members):
        if member == run.part.member:
            before = total
        total += run.space.speeds[member]
        if member == run.part.member:
            through = total
    cdef double spare = ceil_div(run.cell.units, LANES) - run.part.members
    return Range(
        run.part.member + <Py_ssize_t>(spare * before / total + 0.5),
        run.part.member + 1 + <Py_ssize_t>(spare * through / total + 0.5),
    )


cdef void rebalance(Forward* run, Py_ssize_t rows) noexcept nogil:
    """After a chunk of `rows`. The cell state changes hands through the caller's array."""
    cdef double busy = max(wall_seconds() - run.chunk_start - run.waited, 1e-9)
    cdef double speed = rows * (run.blocks.stop - run.blocks.start) / busy
    run.speed = speed if run.speed == 0 else (run.speed + speed) / 2
    run.space.speeds[run.part.member] = run.speed
    store_cell_state(run)
    meet(run)
    run.blocks = weighted_blocks(run)
    if not run.cell.is_projected:  # `write_step` may read only the h that its member writes
        run.output_blocks = run.blocks
    load_cell_state(run)
