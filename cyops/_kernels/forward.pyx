# The forward driver: one layer of any cell over any batch, in one or two directions.
#
# A group takes its sequences a bundle at a time. It gathers the inputs of a few steps, projects
# them in one product, and then runs those steps. So the workspace does not grow with the batch or
# its lengths, and a one-way layer may write its output over its input.

cdef enum:
    CHUNK_ROWS = 128  # also the most sequences in a bundle
    # A step goes over its units in passes, so that a product meets its gates while in the cache.
    PASS_STRIPS = 24
    PASS_VECTORS = 576  # few rows take a multiple of PASS_STRIPS, up to this much in all

cdef struct Direction:
    const Cell* cell
    Rows y     # this direction's columns
    Rows h     # a row for each slot, updated in place
    Rows c     # NULL data unless LSTM
    Rows tape  # NULL data unless training
    Rows trace

cdef struct ForwardJob:
    const Batch* batch
    int direction_count
    Direction directions[2]
    Rows x
    char* workspaces
    size_t workspace_size

cdef struct ForwardSpace:
    # A group shares the first three, in its first member's workspace.
    Barrier* barrier
    Rows h[2]  # a step reads one and writes the other
    Rows m     # operand of the second phase
    Rows x
    Rows z
    Rows zh
    Rows c

cdef struct Forward:
    # One thread's view of one bundle. Its i-th sequence is `first[i * seat.groups]`.
    const Batch* batch
    const Direction* io
    const Cell* cell
    Rows x
    Seat seat
    ForwardSpace space
    Range blocks         # of the hidden units
    Range output_blocks  # of h
    const Sequence* first
    Py_ssize_t chunk_steps
    Py_ssize_t x_per_block  # reals of an input row that each block prefetches
    bint starts_at_zero  # so that the first recurrent product is known to be zero


cdef ForwardSpace forward_space(Arena* arena, const Cell* cell, const Batch* batch) noexcept nogil:
    cdef Py_ssize_t bundle = min(batch.count, <Py_ssize_t>CHUNK_ROWS)
    cdef Py_ssize_t chunk = min(batch.rows, <Py_ssize_t>CHUNK_ROWS)
    cdef Py_ssize_t width = strip_count(&cell.matrices[INPUT]) * LANES
    cdef ForwardSpace space
    space.barrier = <Barrier*>take_bytes(arena, sizeof(Barrier))
    space.h[0] = take_rows(arena, bundle, cell.outputs)
    space.h[1] = take_rows(arena, bundle, cell.outputs)
    space.m = take_rows(arena, bundle, cell.units)
    space.x = take_rows(arena, chunk, cell.inputs)
    space.z = take_rows(arena, chunk, width)
    space.zh = take_rows(arena, bundle, width if is_gru(cell) else 0)
    space.c = take_rows(arena, bundle, cell.units)
    return space


cdef inline const Sequence* member_of(const Forward* run, Py_ssize_t i) noexcept nogil:
    return run.first + i * run.seat.groups


cdef inline Py_ssize_t trace_row(
    const Forward* run, const Sequence* sequence, Py_ssize_t step
) noexcept nogil:
    """The trace gets an LSTM's c on the row of its input, or another cell's h in step order."""
    return row_of(run.batch, sequence, step, run.cell.reverse and run.cell.kind == LSTM)


cdef inline Py_ssize_t still_active(
    const Forward* run, Py_ssize_t active, Py_ssize_t step
) noexcept nogil:
    while active > 0 and member_of(run, active - 1).length <= step:
        active -= 1
    return active


cdef inline void apply_matrix(
    const Matrix* matrix, Rows result, Rows addend, Rows operand, Py_ssize_t rows, Range blocks,
    bint backwards,
) noexcept nogil:
    multiply(
        result, addend, operand, matrix.strips, rows, strips_of(matrix, blocks), matrix.depth,
        backwards,
    )


cdef inline Upcoming upcoming_rows(
    const Forward* run, const Sequence* sequence, Py_ssize_t step
) noexcept nogil:
    cdef bint reverse = run.cell.reverse
    cdef const real* cached = run.space.c.data
    cdef Upcoming rows = Upcoming(cached, 0, cached, cached)
    if step + run.chunk_steps < sequence.length:
        rows.x = row_at(run.x, row_of(run.batch, sequence, step + run.chunk_steps, reverse))
        rows.x_per_block = run.x_per_block
    if step + 1 < sequence.length:
        rows.y = rows.trace = row_at(run.io.y, row_of(run.batch, sequence, step + 1, reverse))
        if run.io.trace.data != NULL:
            rows.trace = row_at(run.io.trace, trace_row(run, sequence, step + 1))
    return rows


cdef void forward_phase(
    const Forward* run, int phase, Rows operand, Rows z, Rows out, Py_ssize_t active,
    Py_ssize_t step,
) noexcept nogil:
    """A recurrent product and the elementwise function after it."""
    cdef const Matrix* matrix = &run.cell.matrices[phase]
    cdef Rows product = run.space.zh if is_gru(run.cell) else z
    cdef Rows addend = matrix.bias if is_gru(run.cell) else z
    cdef Py_ssize_t width = PASS_STRIPS // matrix.gates * max(
        1, PASS_VECTORS // (PASS_STRIPS * active)
    )
    cdef Py_ssize_t passes = ceil_div(run.blocks.stop - run.blocks.start, width)
    cdef bint backwards = step & 1
    cdef Py_ssize_t depth = matrix.depth
    if step == 0 and phase == HIDDEN and run.starts_at_zero:
        depth = 0
    cdef Py_ssize_t index, i
    cdef Range blocks
    cdef ForwardRow row
    for index in range(passes):
        blocks.start = run.blocks.start + (passes - 1 - index if backwards else index) * width
        blocks.stop = min(blocks.start + width, run.blocks.stop)
        multiply(
            product, addend, operand, matrix.strips, active, strips_of(matrix, blocks), depth,
            backwards,
        )
        for i in range(active):
            row = ForwardRow(
                row_at(z, i), row_at(product, i), row_at(run.space.h[step & 1], i),
                row_at(run.space.c, i), row_at(out, i),
                record_of(run.io.tape, member_of(run, i), step),
                upcoming_rows(run, member_of(run, i), step),
            )
            cell_forward(run.cell, phase, &row, blocks)


cdef void write_step(const Forward* run, Py_ssize_t active, Py_ssize_t step) noexcept nogil:
    cdef const Cell* cell = run.cell
    cdef const Sequence* sequence
    cdef real* h
    cdef Py_ssize_t i, row
    for i in range(active):
        sequence = member_of(run, i)
        row = row_of(run.batch, sequence, step, cell.reverse)
        h = row_at(run.space.h[1 - (step & 1)], i)
        copy_blocks(row_at(run.io.y, row), h, run.output_blocks, cell.outputs)
        if run.io.tape.data != NULL:
            load_blocks(
                record_of(run.io.tape, sequence, step) + cell.saved_h,
                row_at(run.space.h[step & 1], i), run.output_blocks, cell.outputs,
            )
        if run.io.trace.data != NULL:
            copy_blocks(
                row_at(run.io.trace, trace_row(run, sequence, step)),
                row_at(run.space.c, i) if cell.kind == LSTM else h, run.blocks, cell.units,
            )


cdef void forward_step(
    const Forward* run, Rows z, Py_ssize_t active, Py_ssize_t step
) noexcept nogil:
    cdef const Matrix* second = &run.cell.matrices[SECOND]
    cdef Rows h = run.space.h[step & 1]
    cdef Rows new_h = run.space.h[1 - (step & 1)]
    cdef Rows m = run.space.m
    cdef Py_ssize_t i
    forward_phase(run, HIDDEN, h, z, m if second.gates else new_h, active, step)
    if second.gates:
        wait_for_all(run.space.barrier, run.seat.members)
        if is_projected(run.cell):
            apply_matrix(second, new_h, second.bias, m, active, run.output_blocks, step & 1)
        else:
            forward_phase(run, SECOND, m, z, new_h, active, step)
    wait_for_all(run.space.barrier, run.seat.members)
    if run.seat.members > 1:  # all at once, where the product would wait for each line in turn
        for i in range(min(active, <Py_ssize_t>TILE_ROWS)):
            prefetch_blocks(row_at(new_h, i), Range(0, ceil_div(run.cell.outputs, LANES)))
    write_step(run, active, step)


cdef Py_ssize_t project_chunk(
    const Forward* run, Py_ssize_t active, Py_ssize_t step
) noexcept nogil:
    """Fills z for as many steps as fit, from `step`. Returns the first step left out."""
    cdef const Matrix* matrix = &run.cell.matrices[INPUT]
    cdef Py_ssize_t rows = 0
    cdef Py_ssize_t i, row
    while active > 0 and rows + active <= CHUNK_ROWS:
        for i in range(active):
            row = row_of(run.batch, member_of(run, i), step, run.cell.reverse)
            copy_reals(row_at(run.space.x, rows + i), row_at(run.x, row), matrix.depth)
        rows += active
        step += 1
        active = still_active(run, active, step)
    apply_matrix(matrix, run.space.z, matrix.bias, run.space.x, rows, run.blocks, False)
    return step


cdef void forward_bundle(Forward* run, Py_ssize_t count) noexcept nogil:
    cdef const Cell* cell = run.cell
    cdef const Direction* io = run.io
    cdef const Sequence* sequence
    cdef Py_ssize_t i, chunk_end
    run.starts_at_zero = cell.has_finite_recurrence
    for i in range(count):
        sequence = member_of(run, i)
        if run.starts_at_zero:
            run.starts_at_zero = all_zero(row_at(io.h, sequence.slot), cell.outputs)
        load_blocks(
            row_at(run.space.h[0], i), row_at(io.h, sequence.slot), run.output_blocks, cell.outputs
        )
        if cell.kind == LSTM:
            load_blocks(row_at(run.space.c, i), row_at(io.c, sequence.slot), run.blocks, cell.units)

    cdef Py_ssize_t active = count
    cdef Py_ssize_t step = 0
    cdef Rows z
    while active > 0:
        chunk_end = project_chunk(run, active, step)
        run.chunk_steps = chunk_end - step
        wait_for_all(run.space.barrier, run.seat.members)  # h is whole and x may be overwritten
        z = run.space.z
        while step < chunk_end:
            forward_step(run, z, active, step)
            z.data = row_at(z, active)
            step += 1
            active = still_active(run, active, step)

    for i in range(count):
        sequence = member_of(run, i)
        copy_blocks(
            row_at(io.h, sequence.slot), row_at(run.space.h[sequence.length & 1], i),
            run.output_blocks, cell.outputs,
        )
        if cell.kind == LSTM:
            copy_blocks(row_at(io.c, sequence.slot), row_at(run.space.c, i), run.blocks, cell.units)


cdef void forward_thread(void* given, int thread, int threads) noexcept nogil:
    cdef const ForwardJob* job = <ForwardJob*>given
    cdef Forward run
    run.batch = job.batch
    run.x = job.x
    run.cell = job.directions[0].cell  # both directions have the same sizes
    run.seat = take_seat(run.cell, run.batch, job.direction_count, thread, threads)
    run.blocks = own_blocks(&run.seat, run.cell.units)
    run.output_blocks = own_blocks(&run.seat, run.cell.outputs)
    run.x_per_block = run.cell.inputs // ceil_div(run.cell.units, LANES)

    cdef Arena arena = Arena(<uintptr_t>job.workspaces + thread * job.workspace_size)
    run.space = forward_space(&arena, run.cell, run.batch)
    arena.next = <uintptr_t>job.workspaces + (thread - run.seat.member) * job.workspace_size
    cdef ForwardSpace shared = forward_space(&arena, run.cell, run.batch)
    run.space.barrier = shared.barrier
    run.space.h = shared.h
    run.space.m = shared.m

    cdef Py_ssize_t count = ceil_div(run.batch.count - run.seat.group, run.seat.groups)
    cdef Py_ssize_t direction, number
    cdef Range bundle
    for direction in range(run.seat.directions.start, run.seat.directions.stop):
        run.io = &job.directions[direction]
        run.cell = run.io.cell
        for number in range(ceil_div(count, CHUNK_ROWS)):
            bundle = piece(count, CHUNK_ROWS, number)
            run.first = run.batch.sequences + run.seat.group + bundle.start * run.seat.groups
            forward_bundle(&run, bundle.stop - bundle.start)


def run_forward(
    tuple cells, Schedule schedule, x, y, h, c, trace, Py_ssize_t first_cell, bint training,
    int threads,
):
    """Runs one layer and returns its tape, or None unless training.

    x is (..., inputs) and y (..., directions * outputs). The states h and c, (cells, slots,
    size), are updated in place, and the optional trace is (cells, rows, units); this layer's start
    at `first_cell`.
    """
    cdef ForwardJob job
    job.batch = &schedule.batch
    job.direction_count = len(cells)
    job.x = rows_of(x)
    cdef const Cell* cell = &(<PackedCell>cells[0]).cell
    cdef Buffer tape = new_tape(cell, job.batch, job.direction_count) if training else None
    if job.batch.rows == 0:
        return tape
    cdef int index
    for index in range(job.direction_count):
        job.directions[index] = Direction(
            &(<PackedCell>cells[index]).cell, columns_from(rows_of(y), index * cell.outputs),
            plane(view_of(h), first_cell + index), plane(view_of(c), first_cell + index),
            tape_rows(tape, cell, job.batch, index), plane(view_of(trace), first_cell + index),
        )

    threads = useful_threads(threads, job.direction_count * layer_work(cell, job.batch))
    cdef Arena arena = Arena(0)
    forward_space(&arena, cell, job.batch)
    job.workspace_size = arena.next
    cdef Buffer workspaces = Buffer(threads * job.workspace_size)
    job.workspaces = workspaces.data
    for index in range(threads):
        memset(job.workspaces + index * job.workspace_size, 0, sizeof(Barrier))
    with nogil:
        run_team(forward_thread, &job, threads)
    return tape
