# The backward driver: one layer of any cell, from its tape, which it leaves as it was.
#
# The steps fill a chunk with the gradients of the products ("deltas") and with their operands.
# When it is full, the direction's threads turn it into gradients of the weights and of the input,
# in large products. Chunks depend on the lengths alone and each thread owns its outputs, so the
# bits do not depend on the threads.

cdef struct BackwardJob:
    const Batch* batch
    int direction_count
    Gradients directions[2]
    Rows x
    int direction_spaces
    int barriers      # in each of those
    char* workspaces  # those, then one for each thread
    size_t direction_size
    size_t thread_size


cdef inline void keep_operand(
    const Backward* run, int index, Py_ssize_t chunk_row, const real* operand
) noexcept nogil:
    cdef Py_ssize_t size = run.cell.weights[index].depth
    if run.io.weights[index].data != NULL:
        set_row(&run.shared.operands[index], chunk_row, own_blocks(&run.part, size), operand, size)


cdef inline void clear_filling(const Weights* weights, real* deltas, Range blocks) noexcept nogil:
    """An infinite input makes the lanes past the last unit NaN, which a product would spread."""
    cdef Py_ssize_t used = weights.units - (blocks.stop - 1) * LANES
    cdef Py_ssize_t strip
    cdef real* last
    if used < LANES and blocks.start < blocks.stop:
        for strip in range((blocks.stop - 1) * weights.gates, blocks.stop * weights.gates):
            last = deltas + strip * LANES
            store(last, if_less(lane_numbers(), splat(used), load(last), splat(0)))


cdef void read_step(const Backward* run, EveryNth active, Py_ssize_t step) noexcept nogil:
    """Adds the step's upstream gradients to the carried ones, and keeps its operands.

    `active` has the row of the chunk for each sequence that takes this step.
    """
    cdef const Cell* cell = run.cell
    cdef const Sequence* sequence
    cdef real* carried
    cdef Py_ssize_t i, row, chunk_row
    for i in range(active.count):
        sequence = backward_sequence(run, i)
        row = row_of(run.batch, sequence, step, cell.reverse)
        chunk_row = nth(active, i)
        carried = row_at(run.own.dh, i)
        add_blocks(
            row_at(run.shared.deltas[SECOND], chunk_row) if cell.is_projected else carried,
            carried, row_at(run.io.dy, row), run.output_blocks, cell.outputs,
        )
        if run.io.dtrace.data != NULL:
            carried = row_at(run.own.dc, i)
            add_blocks(carried, carried, row_at(run.io.dtrace, row), run.blocks, cell.units)
        keep_operand(run, INPUT, chunk_row, row_at(run.x, row))
        keep_operand(run, HIDDEN, chunk_row, record_of(run.io.tape, sequence, step) + cell.saved_h)
        if run.part.member == 0:
            run.shared.x_rows[chunk_row] = row


cdef void backward_phase(
    const Backward* run, int phase, EveryNth active, Py_ssize_t step
) noexcept nogil:
    """The elementwise function that makes the deltas of matrix `phase`, and their product."""
    cdef const Cell* cell = run.cell
    cdef bint two_phases = has_two_phases(cell)
    cdef Py_ssize_t i, chunk_row
    cdef int index
    cdef BackwardRow row
    row.m = run.own.m.data
    for i in range(active.count):
        chunk_row = nth(active, i)
        row.record = record_of(run.io.tape, backward_sequence(run, i), step)
        row.dh = row_at(run.own.dh, i)
        row.dm = row_at(run.own.dm, i) if two_phases else row.dh
        row.dc = row_at(run.own.dc, i)
        row.dp = row_at(run.shared.peephole_terms, chunk_row)
        for index in range(MATRICES):
            row.dz[index] = row_at(run.shared.deltas[index], chunk_row)
        if phase == SECOND and cell.is_projected:
            clear_filling(&cell.weights[SECOND], row.dz[SECOND], run.output_blocks)
            continue
        cell_backward(cell, phase, &row, run.blocks)
        clear_filling(&cell.weights[phase], row.dz[phase], run.blocks)
        if phase == HIDDEN and cell.traits.keeps_product_apart:
            clear_filling(&cell.weights[INPUT], row.dz[INPUT], run.blocks)
        if phase == HIDDEN and two_phases:
            keep_operand(run, SECOND, chunk_row, row.m)
    wait_for_group(run)
    multiply(
        run.own.dh if phase == HIDDEN else run.own.dm,
        run.own.dh if phase == HIDDEN and cell.traits.carries_h else Rows(NULL, 0),
        rows_from(run.shared.deltas[phase], active.first, active.stride),
        &run.shared.transposed[phase], active.count,
        run.output_blocks if phase == HIDDEN else run.blocks, step & 1,
    )


cdef void backward_subbatch(Backward* run, Range subbatch) noexcept nogil:
    cdef const Cell* cell = run.cell
    cdef const Gradients* io = run.io
    cdef const Sequence* sequences = run.batch.sequences + subbatch.start
    cdef Py_ssize_t size = subbatch.stop - subbatch.start
    cdef Py_ssize_t i, slot, step
    cdef EveryNth active
    run.sequences = own_sequences(&run.part, subbatch)
    for i in range(run.sequences.count):
        slot = backward_sequence(run, i).slot
        load_blocks(row_at(run.own.dh, i), row_at(io.dh, slot), run.output_blocks, cell.outputs)
        if cell.traits.has_cell_state:
            load_blocks(row_at(run.own.dc, i), row_at(io.dc, slot), run.blocks, cell.units)

    cdef Py_ssize_t all_active = 0
    for step in range(sequences[0].length - 1, -1, -1):
        while all_active < size and sequences[all_active].length > step:
            all_active += 1
        if run.filled + all_active > GRADIENT_ROWS:
            finish_chunk(run)
        active = own_sequences(&run.part, Range(run.filled, run.filled + all_active))
        read_step(run, active, step)
        if has_two_phases(cell):
            backward_phase(run, SECOND, active, step)
        backward_phase(run, HIDDEN, active, step)
        run.filled += all_active

    for i in range(run.sequences.count):
        slot = backward_sequence(run, i).slot
        copy_blocks(row_at(io.dh, slot), row_at(run.own.dh, i), run.output_blocks, cell.outputs)
        if cell.traits.has_cell_state:
            copy_blocks(row_at(io.dc, slot), row_at(run.own.dc, i), run.blocks, cell.units)


cdef void backward_direction(Backward* run) noexcept nogil:
    cdef const PackedMatrix* matrix
    cdef int index
    for index in range(INPUT if run.io.dx.data != NULL else HIDDEN, MATRICES):
        matrix = &run.shared.transposed[index]
        pack_transposed(
            &run.cell.weights[index], matrix, direction_share(&run.part, matrix.strip_count)
        )
    wait_for_direction(run)
    run.filled = 0
    run.is_first_chunk = True
    cdef Py_ssize_t number
    for number in range(ceil_div(run.batch.count, GRADIENT_ROWS)):
        backward_subbatch(run, piece(run.batch.count, GRADIENT_ROWS, number))
    finish_chunk(run)


cdef void backward_thread(void* given, int thread, int threads) noexcept nogil:
    cdef const BackwardJob* job = <BackwardJob*>given
    cdef Backward run
    run.batch = job.batch
    run.x = job.x
    run.cell = job.directions[0].cell  # both directions have the same sizes
    run.part = assign(workload_of(run.cell, run.batch, job.direction_count), thread, threads)
    run.blocks = own_blocks(&run.part, run.cell.units)
    run.output_blocks = own_blocks(&run.part, run.cell.outputs)

    cdef Arena arena = Arena(<uintptr_t>job.workspaces)
    arena.next += run.part.directions.start * job.direction_size
    run.shared = direction_space(&arena, &job.directions[0], run.batch, job.barriers)
    arena.next = <uintptr_t>job.workspaces + job.direction_spaces * job.direction_size
    arena.next += thread * job.thread_size
    run.own = thread_space(&arena, run.cell, run.batch)

    cdef Py_ssize_t direction
    for direction in range(run.part.directions.start, run.part.directions.stop):
        run.io = &job.directions[direction]
        run.cell = run.io.cell
        backward_direction(&run)


def padded_width(Py_ssize_t width):
    return whole_vectors(width)


def run_backward(
    tuple cells, Schedule schedule, Buffer tape, *, x, dy, dtrace, dh, dc, Py_ssize_t first_cell,
    list dx, list dweights, int threads,
):
    cdef BackwardJob job
    job.batch = &schedule.batch
    if job.batch.rows == 0:
        return
    job.direction_count = len(cells)
    job.x = rows_of(x)
    cdef Gradients* io
    cdef int index, barrier
    for index in range(job.direction_count):
        weight_ih, weight_hh, bias_ih, bias_hh, weight_hr, peepholes = dweights[index]
        io = &job.directions[index]
        io.cell = &(<PackedCell>cells[index]).cell
        io.tape = tape_rows(tape, io.cell, job.batch, index)
        io.dy = columns_from(rows_of(dy), index * io.cell.outputs)
        io.dtrace = plane(view_of(dtrace), first_cell + index)
        io.dh = plane(view_of(dh), first_cell + index)
        io.dc = plane(view_of(dc), first_cell + index)
        io.dx = rows_of(dx[index])
        io.weights[INPUT] = rows_of(weight_ih)
        io.weights[HIDDEN] = rows_of(weight_hh)
        io.weights[SECOND] = rows_of(weight_hh if io.cell.traits.late_gates else weight_hr)
        io.biases[INPUT] = rows_of(bias_ih).data
        io.biases[HIDDEN] = rows_of(bias_hh).data
        io.biases[SECOND] = io.biases[HIDDEN] if io.cell.traits.late_gates else NULL
        io.peepholes = rows_of(peepholes).data

    io = &job.directions[0]
    threads = team_size(io.cell, job.batch, job.direction_count, 2, threads)
    job.direction_spaces = min(job.direction_count, threads)
    job.barriers = 1 + threads
    cdef Arena arena = Arena(0)
    direction_space(&arena, io, job.batch, job.barriers)
    job.direction_size = arena.next
    thread_space(&arena, io.cell, job.batch)
    job.thread_size = arena.next - job.direction_size
    cdef Buffer workspaces = Buffer(
        job.direction_spaces * job.direction_size + threads * job.thread_size
    )
    job.workspaces = workspaces.data
    for index in range(job.direction_spaces):
        for barrier in range(job.barriers):
            open_barrier(<Barrier*>(job.workspaces + index * job.direction_size) + barrier)
    with nogil:
        run_team(backward_thread, &job, threads)
