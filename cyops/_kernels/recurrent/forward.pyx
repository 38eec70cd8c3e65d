# The forward driver: one layer of any cell over any batch, in one or two directions.
#
# A group takes its sequences a subbatch at a time. It projects the inputs of a few steps in one
# product, and then runs those steps. So the workspace does not grow with the batch or its lengths,
# and a one-way layer may write its output over its input.

cdef enum:
    # A step goes over its units in passes, so that a product meets its gates while in the cache.
    PASS_STRIPS = 24
    PASS_VECTORS = 576  # few rows take a multiple of PASS_STRIPS, up to this much in all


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
        rows.y = rows.trace = y_of(run, sequence, step + 1)
        if run.io.trace.data != NULL:
            rows.trace = trace_of(run, sequence, step + 1)
    return rows


cdef void forward_phase(
    const Forward* run, int phase, Rows operand, Rows z, Rows out, Py_ssize_t active,
    Py_ssize_t step,
) noexcept nogil:
    """A recurrent product and the elementwise function after it."""
    cdef const Weights* weights = &run.cell.weights[phase]
    cdef bint apart = run.cell.traits.keeps_product_apart
    cdef Rows product = run.space.zh if apart else z
    cdef Rows addend = weights.bias if apart else z
    cdef Py_ssize_t width = PASS_STRIPS // weights.gates * max(
        1, PASS_VECTORS // (PASS_STRIPS * active)
    )
    cdef Py_ssize_t passes = ceil_div(run.blocks.stop - run.blocks.start, width)
    cdef bint backwards = step & 1
    cdef PackedMatrix matrix = weights.packed
    if step == 0 and phase == HIDDEN and run.starts_at_zero:
        matrix = first_rows(&matrix, 0)
    operand = as_operand(&matrix, operand, active, run.space.rounded)
    cdef Py_ssize_t index, i
    cdef Range blocks
    cdef const Sequence* sequence
    cdef real* y
    cdef ForwardRow row
    for index in range(passes):
        blocks.start = run.blocks.start + (passes - 1 - index if backwards else index) * width
        blocks.stop = min(blocks.start + width, run.blocks.stop)
        multiply(product, addend, operand, &matrix, active, strips_of(weights, blocks), backwards)
        for i in range(active):
            sequence = forward_sequence(run, i)
            y = NULL if run.cell.is_projected else y_of(run, sequence, step)
            row = ForwardRow(
                row_at(z, i), row_at(product, i), row_at(run.space.h[step & 1], i),
                row_at(run.space.c, i), row_at(out, i), record_of(run.io.tape, sequence, step),
                y, trace_of(run, sequence, step), upcoming_rows(run, sequence, step),
            )
            cell_forward(run.cell, phase, &row, blocks)


cdef void write_step(const Forward* run, Py_ssize_t active, Py_ssize_t step) noexcept nogil:
    """What the cell does not write itself: a projected output, and the tape's previous state."""
    cdef const Cell* cell = run.cell
    cdef const Sequence* sequence
    cdef Py_ssize_t i
    for i in range(active):
        sequence = forward_sequence(run, i)
        if cell.is_projected:
            copy_blocks(
                y_of(run, sequence, step), row_at(run.space.h[1 - (step & 1)], i),
                run.output_blocks, cell.outputs,
            )
        if run.io.tape.data != NULL:
            load_blocks(
                record_of(run.io.tape, sequence, step) + cell.saved_h,
                row_at(run.space.h[step & 1], i), run.output_blocks, cell.outputs,
            )


cdef void forward_step(
    const Forward* run, Rows z, Py_ssize_t active, Py_ssize_t step
) noexcept nogil:
    cdef const Weights* second = &run.cell.weights[SECOND]
    cdef Rows h = run.space.h[step & 1]
    cdef Rows new_h = run.space.h[1 - (step & 1)]
    cdef Rows m = run.space.m
    cdef Py_ssize_t i
    forward_phase(run, HIDDEN, h, z, m if has_two_phases(run.cell) else new_h, active, step)
    if has_two_phases(run.cell):
        meet(run)
        if run.cell.is_projected:
            m = as_operand(&second.packed, m, active, run.space.rounded)
            multiply(new_h, second.bias, m, &second.packed, active, run.output_blocks, step & 1)
        else:
            forward_phase(run, SECOND, m, z, new_h, active, step)
    meet(run)
    if run.part.members > 1:  # all at once, where the product would wait for each line in turn
        for i in range(min(active, <Py_ssize_t>TILE_ROWS)):
            prefetch_blocks(row_at(new_h, i), Range(0, ceil_div(run.cell.outputs, LANES)))
    if run.cell.is_projected or run.io.tape.data != NULL:
        write_step(run, active, step)


cdef void forward_subbatch(Forward* run) noexcept nogil:
    cdef Py_ssize_t count = run.sequences.count
    cdef const Cell* cell = run.cell
    cdef const Direction* io = run.io
    cdef const Sequence* sequence
    cdef Py_ssize_t i
    run.starts_at_zero = cell.has_finite_recurrence
    for i in range(count):
        sequence = forward_sequence(run, i)
        if run.starts_at_zero:
            run.starts_at_zero = all_zero(row_at(io.h, sequence.slot), cell.outputs)
        load_blocks(
            row_at(run.space.h[0], i), row_at(io.h, sequence.slot), run.output_blocks, cell.outputs
        )
        if cell.traits.has_cell_state:
            load_blocks(
                row_at(run.space.c, i), row_at(io.c, sequence.slot), run.blocks, cell.units
            )

    cdef Py_ssize_t active = count
    cdef Py_ssize_t step = 0
    cdef Py_ssize_t rows, done, first
    while active > 0:
        rows = project_chunk(run, active, step)
        meet(run)  # h is whole and x may be overwritten
        done = 0
        while done < rows:
            first = step_in_chunk(cell, rows, done, active)
            forward_step(run, rows_from(run.space.z, first, 1), active, step)
            done += active
            step += 1
            active = still_active(run, active, step)

    for i in range(count):
        sequence = forward_sequence(run, i)
        copy_blocks(
            row_at(io.h, sequence.slot), row_at(run.space.h[sequence.length & 1], i),
            run.output_blocks, cell.outputs,
        )
        if cell.traits.has_cell_state:
            copy_blocks(
                row_at(io.c, sequence.slot), row_at(run.space.c, i), run.blocks, cell.units
            )


cdef void forward_thread(void* given, int thread, int threads) noexcept nogil:
    cdef const ForwardJob* job = <ForwardJob*>given
    cdef Forward run
    run.batch = job.batch
    run.x = job.x
    run.cell = job.directions[0].cell  # both directions have the same sizes
    run.part = assign(workload_of(run.cell, run.batch, job.direction_count), thread, threads)
    run.blocks = own_blocks(&run.part, run.cell.units)
    run.output_blocks = own_blocks(&run.part, run.cell.outputs)
    run.x_per_block = run.cell.inputs // ceil_div(run.cell.units, LANES)

    cdef Arena arena = Arena(<uintptr_t>job.workspaces + thread * job.workspace_size)
    run.space = forward_space(&arena, run.cell, run.batch)
    arena.next = <uintptr_t>job.workspaces + (thread - run.part.member) * job.workspace_size
    cdef ForwardSpace shared = forward_space(&arena, run.cell, run.batch)
    run.space.barrier = shared.barrier
    run.space.h = shared.h
    run.space.m = shared.m

    cdef EveryNth own = own_sequences(&run.part, Range(0, run.batch.count))
    cdef Py_ssize_t direction, number
    cdef Range subbatch
    for direction in range(run.part.directions.start, run.part.directions.stop):
        run.io = &job.directions[direction]
        run.cell = run.io.cell
        for number in range(ceil_div(own.count, CHUNK_ROWS)):
            subbatch = piece(own.count, CHUNK_ROWS, number)
            run.sequences = EveryNth(
                nth(own, subbatch.start), own.stride, subbatch.stop - subbatch.start
            )
            forward_subbatch(&run)
