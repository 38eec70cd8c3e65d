# The backward driver: one layer of any cell, from its tape, which it leaves as it was.
#
# The steps fill a chunk with the gradients of the products ("deltas") and with their operands.
# When it is full, the crew turns it into gradients of the weights and of the input, in large
# products. Chunks depend on the lengths alone and each thread owns its outputs, so the bits do not
# depend on the threads.

cdef struct BackwardJob:
    const Batch* batch
    int direction_count
    Gradients directions[2]
    Rows x
    int crews
    int barriers      # in each crew
    char* workspaces  # one for each crew, then one for each thread
    size_t crew_size
    size_t thread_size


cdef inline void keep_operand(
    const Backward* run, int index, Py_ssize_t chunk_row, const real* operand
) noexcept nogil:
    cdef Py_ssize_t size = run.cell.matrices[index].depth
    cdef Range blocks = own_blocks(&run.seat, size)
    cdef Py_ssize_t block
    if run.io.weights[index].data != NULL:
        for block in range(blocks.start, blocks.stop):
            store(
                row_at(run.crew.operands[index], block) + chunk_row * LANES,
                load_up_to(operand + block * LANES, size - block * LANES, 0),
            )


cdef inline void clear_filling(const Matrix* matrix, real* deltas, Range blocks) noexcept nogil:
    """An infinite input makes the lanes past the last unit NaN, which a product would spread."""
    cdef Py_ssize_t used = matrix.units - (blocks.stop - 1) * LANES
    cdef Py_ssize_t strip
    cdef real* last
    if used < LANES and blocks.start < blocks.stop:
        for strip in range((blocks.stop - 1) * matrix.gates, blocks.stop * matrix.gates):
            last = deltas + strip * LANES
            store(last, if_less(lane_numbers(), splat(used), load(last), splat(0)))


cdef inline Py_ssize_t chunk_row_of(const Backward* run, Py_ssize_t i) noexcept nogil:
    return run.filled + run.seat.group + i * run.seat.groups


cdef void read_step(const Backward* run, Py_ssize_t active, Py_ssize_t step) noexcept nogil:
    """Adds the step's upstream gradients to the carried ones, and keeps its operands."""
    cdef const Cell* cell = run.cell
    cdef const Sequence* sequence
    cdef real* carried
    cdef Py_ssize_t i, row, chunk_row
    for i in range(active):
        sequence = run.first + i * run.seat.groups
        row = row_of(run.batch, sequence, step, cell.reverse)
        chunk_row = chunk_row_of(run, i)
        carried = row_at(run.own.dh, i)
        add_blocks(
            row_at(run.crew.deltas[SECOND], chunk_row) if is_projected(cell) else carried,
            carried, row_at(run.io.dy, row), run.output_blocks, cell.outputs,
        )
        if run.io.dtrace.data != NULL:
            carried = row_at(run.own.dc, i)
            add_blocks(carried, carried, row_at(run.io.dtrace, row), run.blocks, cell.units)
        keep_operand(run, INPUT, chunk_row, row_at(run.x, row))
        keep_operand(run, HIDDEN, chunk_row, record_of(run.io.tape, sequence, step) + cell.saved_h)
        if run.seat.member == 0:
            run.crew.x_rows[chunk_row] = row


cdef void backward_phase(
    const Backward* run, int phase, Py_ssize_t active, Py_ssize_t step
) noexcept nogil:
    """The elementwise function that makes the deltas of matrix `phase`, and their product."""
    cdef const Cell* cell = run.cell
    cdef bint two_phases = cell.matrices[SECOND].gates > 0
    cdef Py_ssize_t i, chunk_row
    cdef int index
    cdef BackwardRow row
    row.m = run.own.m.data
    for i in range(active):
        chunk_row = chunk_row_of(run, i)
        row.record = record_of(run.io.tape, run.first + i * run.seat.groups, step)
        row.dh = row_at(run.own.dh, i)
        row.dm = row_at(run.own.dm, i) if two_phases else row.dh
        row.dc = row_at(run.own.dc, i)
        row.dp = row_at(run.crew.peephole_terms, chunk_row)
        for index in range(MATRICES):
            row.dz[index] = row_at(run.crew.deltas[index], chunk_row)
        if phase == SECOND and is_projected(cell):
            clear_filling(&cell.matrices[SECOND], row.dz[SECOND], run.output_blocks)
            continue
        cell_backward(cell, phase, &row, run.blocks)
        clear_filling(&cell.matrices[phase], row.dz[phase], run.blocks)
        if phase == HIDDEN and is_gru(cell):
            clear_filling(&cell.matrices[INPUT], row.dz[INPUT], run.blocks)
        if phase == HIDDEN and two_phases:
            keep_operand(run, SECOND, chunk_row, row.m)
    wait_for_group(run)
    multiply(
        run.own.dh if phase == HIDDEN else run.own.dm,
        run.own.dh if phase == HIDDEN and is_gru(cell) else Rows(NULL, 0),
        rows_from(run.crew.deltas[phase], chunk_row_of(run, 0), run.seat.groups),
        run.crew.transposed[phase], active, run.output_blocks if phase == HIDDEN else run.blocks,
        strip_count(&cell.matrices[phase]) * LANES, step & 1,
    )


cdef void backward_bundle(Backward* run, const Sequence* bundle, Py_ssize_t size) noexcept nogil:
    cdef const Cell* cell = run.cell
    cdef const Gradients* io = run.io
    cdef Py_ssize_t count = ceil_div(size - run.seat.group, run.seat.groups)
    cdef Py_ssize_t i, slot, step, active
    run.first = bundle + run.seat.group
    for i in range(count):
        slot = run.first[i * run.seat.groups].slot
        load_blocks(row_at(run.own.dh, i), row_at(io.dh, slot), run.output_blocks, cell.outputs)
        if cell.kind == LSTM:
            load_blocks(row_at(run.own.dc, i), row_at(io.dc, slot), run.blocks, cell.units)

    cdef Py_ssize_t all_active = 0
    for step in range(bundle[0].length - 1, -1, -1):
        while all_active < size and bundle[all_active].length > step:
            all_active += 1
        if run.filled + all_active > GRADIENT_ROWS:
            finish_chunk(run)
        active = ceil_div(all_active - run.seat.group, run.seat.groups)
        read_step(run, active, step)
        if cell.matrices[SECOND].gates:
            backward_phase(run, SECOND, active, step)
        backward_phase(run, HIDDEN, active, step)
        run.filled += all_active

    for i in range(count):
        slot = run.first[i * run.seat.groups].slot
        copy_blocks(row_at(io.dh, slot), row_at(run.own.dh, i), run.output_blocks, cell.outputs)
        if cell.kind == LSTM:
            copy_blocks(row_at(io.dc, slot), row_at(run.own.dc, i), run.blocks, cell.units)


cdef void backward_direction(Backward* run) noexcept nogil:
    cdef const Matrix* matrix
    cdef int index
    for index in range(INPUT if run.io.dx.data != NULL else HIDDEN, MATRICES):
        matrix = &run.cell.matrices[index]
        pack_transposed(
            matrix, run.crew.transposed[index], crew_share(&run.seat, operand_strips(matrix))
        )
    wait_for_crew(run)
    run.filled = 0
    run.is_first_chunk = True
    cdef Py_ssize_t number
    cdef Range bundle
    for number in range(ceil_div(run.batch.count, GRADIENT_ROWS)):
        bundle = piece(run.batch.count, GRADIENT_ROWS, number)
        backward_bundle(run, run.batch.sequences + bundle.start, bundle.stop - bundle.start)
    finish_chunk(run)


cdef void backward_thread(void* given, int thread, int threads) noexcept nogil:
    cdef const BackwardJob* job = <BackwardJob*>given
    cdef Backward run
    run.batch = job.batch
    run.x = job.x
    run.cell = job.directions[0].cell  # both directions have the same sizes
    run.seat = take_seat(run.cell, run.batch, job.direction_count, thread, threads)
    run.blocks = own_blocks(&run.seat, run.cell.units)
    run.output_blocks = own_blocks(&run.seat, run.cell.outputs)

    cdef Arena arena = Arena(<uintptr_t>job.workspaces + run.seat.directions.start * job.crew_size)
    run.crew = crew_space(&arena, &job.directions[0], run.batch, job.barriers)
    arena.next = <uintptr_t>job.workspaces + job.crews * job.crew_size + thread * job.thread_size
    run.own = thread_space(&arena, run.cell, run.batch)

    cdef Py_ssize_t direction
    for direction in range(run.seat.directions.start, run.seat.directions.stop):
        run.io = &job.directions[direction]
        run.cell = run.io.cell
        backward_direction(&run)


def padded_width(Py_ssize_t width):
    """The row length that `run_backward` needs for the gradient of a matrix this wide."""
    return ceil_div(width, LANES) * LANES


def run_backward(
    tuple cells, Schedule schedule, Buffer tape, x, dy, dtrace, dh, dc, Py_ssize_t first_cell,
    list dx, list dweights, int threads,
):
    """The backward pass of `run_forward`, with the same shapes. dh and dc are updated in place.

    For each direction, `dx` has an array or None, and `dweights` has arrays or None in the order
    of PackedCell's arguments. The vectors among them must be zero; the rest is overwritten.
    """
    cdef BackwardJob job
    job.batch = &schedule.batch
    if job.batch.rows == 0:
        return
    job.direction_count = len(cells)
    job.x = rows_of(x)
    cdef Gradients* io
    cdef int index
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
        io.weights[SECOND] = io.weights[HIDDEN] if is_gru(io.cell) else rows_of(weight_hr)
        io.biases[INPUT] = rows_of(bias_ih).data
        io.biases[HIDDEN] = rows_of(bias_hh).data
        io.biases[SECOND] = io.biases[HIDDEN] if is_gru(io.cell) else NULL
        io.peepholes = rows_of(peepholes).data

    io = &job.directions[0]
    threads = useful_threads(threads, 2 * job.direction_count * layer_work(io.cell, job.batch))
    job.crews = min(job.direction_count, threads)
    job.barriers = 1 + threads
    cdef Arena arena = Arena(0)
    crew_space(&arena, io, job.batch, job.barriers)
    job.crew_size = arena.next
    thread_space(&arena, io.cell, job.batch)
    job.thread_size = arena.next - job.crew_size
    cdef Buffer workspaces = Buffer(job.crews * job.crew_size + threads * job.thread_size)
    job.workspaces = workspaces.data
    for index in range(job.crews):
        memset(job.workspaces + index * job.crew_size, 0, job.barriers * sizeof(Barrier))
    with nogil:
        run_team(backward_thread, &job, threads)
