# The backward driver: one layer of any cell, from its tape, which it leaves as it was.
#
# The steps fill a chunk with the gradients of the products ("deltas") and with their operands.
# When it is full, the direction's threads turn it into gradients of the weights and of the input,
# in large products. Chunks depend on the lengths alone and each thread owns its outputs, so the
# bits do not depend on the threads.

cdef enum:
    MOST_PREFETCHED_BYTES = 4096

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
    const Backward* self, int index, Py_ssize_t chunk_row, const real* operand
) noexcept nogil:
    cdef Py_ssize_t size = self.cell.weights[index].depth
    cdef Range blocks = own_blocks(&self.part, size)
    if self.io.weights[index].data != NULL:
        set_row(&self.shared.operands[index], chunk_row, blocks, operand, size)


cdef inline void clear_filling(const Weights* weights, real* deltas, Range blocks) noexcept nogil:
    """Zeroes the deltas in the lanes past the last unit.

    An infinite input makes those lanes NaN, which a product would spread.
    """
    cdef Py_ssize_t used = weights.units - (blocks.stop - 1) * LANES
    cdef Py_ssize_t strip
    cdef real* last
    if used < LANES and blocks.start < blocks.stop:
        for strip in range((blocks.stop - 1) * weights.gates, blocks.stop * weights.gates):
            last = deltas + strip * LANES
            store(last, if_less(lane_numbers(), splat(used), load(last), splat(0)))


cdef void read_step(const Backward* self, EveryNth active, Py_ssize_t step) noexcept nogil:
    """Adds the step's upstream gradients to the carried ones, and keeps its operands.

    `active` has the row of the chunk for each sequence that takes this step.
    """
    cdef const Cell* cell = self.cell
    cdef const Sequence* sequence
    cdef real* carried
    cdef Py_ssize_t i, row, chunk_row
    for i in range(active.count):
        sequence = backward_sequence(self, i)
        row = row_of(self.batch, sequence, step, cell.reverse)
        chunk_row = nth(active, i)
        carried = row_at(self.own.dh, i)
        add_blocks(
            row_at(self.shared.deltas[SECOND], chunk_row) if cell.is_projected else carried,
            carried, row_at(self.io.dy, row), self.output_blocks, cell.outputs,
        )
        if self.io.dtrace.data != NULL:
            carried = row_at(self.own.dc, i)
            add_blocks(carried, carried, row_at(self.io.dtrace, row), self.blocks, cell.units)
        keep_operand(self, INPUT, chunk_row, row_at(self.x, row))
        keep_operand(
            self, HIDDEN, chunk_row, record_of(self.io.tape, sequence, step) + cell.saved_h
        )
        if self.part.member == 0:
            self.shared.x_rows[chunk_row] = row


cdef inline void prefetch_step(
    const Backward* self, const Sequence* sequence, Py_ssize_t step
) noexcept nogil:
    """Prefetches what the backward pass reads for one step, if its record is small.

    Small records of many sequences are too scattered for the CPU to fetch them ahead.
    """
    cdef Py_ssize_t size = self.cell.record_size
    cdef Py_ssize_t row = row_of(self.batch, sequence, step, self.cell.reverse)
    if size * sizeof(real) <= MOST_PREFETCHED_BYTES:
        prefetch_blocks(record_of(self.io.tape, sequence, step), Range(0, size // LANES))
        prefetch_blocks(row_at(self.io.dy, row), self.output_blocks)
        prefetch_to_l2(row_at(self.x, row))


cdef void backward_phase(
    const Backward* self, int phase, EveryNth active, Py_ssize_t step
) noexcept nogil:
    """The elementwise function that makes the deltas of matrix `phase`, and their product."""
    cdef const Cell* cell = self.cell
    cdef bint two_phases = has_two_phases(cell)
    cdef Py_ssize_t i, chunk_row
    cdef int index
    cdef BackwardRow row
    row.m = self.own.m.data
    for i in range(active.count):
        chunk_row = nth(active, i)
        row.record = record_of(self.io.tape, backward_sequence(self, i), step)
        if phase == HIDDEN and step > 0:
            prefetch_step(self, backward_sequence(self, i), step - 1)
        row.dh = row_at(self.own.dh, i)
        row.dm = row_at(self.own.dm, i) if two_phases else row.dh
        row.dc = row_at(self.own.dc, i)
        row.dp = row_at(self.shared.peephole_terms, chunk_row)
        for index in range(MATRICES):
            row.dz[index] = row_at(self.shared.deltas[index], chunk_row)
        if phase == SECOND and cell.is_projected:
            clear_filling(&cell.weights[SECOND], row.dz[SECOND], self.output_blocks)
            continue
        cell_backward(cell, phase, &row, self.blocks)
        clear_filling(&cell.weights[phase], row.dz[phase], self.blocks)
        if phase == HIDDEN and cell.traits.keeps_product_apart:
            clear_filling(&cell.weights[INPUT], row.dz[INPUT], self.blocks)
        if phase == HIDDEN and two_phases:
            keep_operand(self, SECOND, chunk_row, row.m)
    wait_for_group(self)
    cdef const PackedMatrix* matrix = &self.shared.transposed[phase]
    cdef Rows deltas = rows_from(self.shared.deltas[phase], active.first, active.stride)
    multiply(
        self.own.dh if phase == HIDDEN else self.own.dm,
        self.own.dh if phase == HIDDEN and cell.traits.carries_h else Rows(NULL, 0),
        as_operand(matrix, deltas, active.count, self.own.rounded), matrix, active.count,
        self.output_blocks if phase == HIDDEN else self.blocks, step & 1,
    )


cdef void backward_subbatch(Backward* self, Range subbatch) noexcept nogil:
    cdef const Cell* cell = self.cell
    cdef const Gradients* io = self.io
    cdef const Sequence* sequences = self.batch.sequences + subbatch.start
    cdef Py_ssize_t size = subbatch.stop - subbatch.start
    cdef Py_ssize_t i, slot, step
    cdef EveryNth active
    self.sequences = own_sequences(&self.part, subbatch)
    for i in range(self.sequences.count):
        slot = backward_sequence(self, i).slot
        load_blocks(row_at(self.own.dh, i), row_at(io.dh, slot), self.output_blocks, cell.outputs)
        if cell.traits.has_cell_state:
            load_blocks(row_at(self.own.dc, i), row_at(io.dc, slot), self.blocks, cell.units)

    cdef Py_ssize_t all_active = 0
    for step in range(sequences[0].length - 1, -1, -1):
        while all_active < size and sequences[all_active].length > step:
            all_active += 1
        if self.filled + all_active > GRADIENT_ROWS:
            finish_chunk(self)
        active = own_sequences(&self.part, Range(self.filled, self.filled + all_active))
        read_step(self, active, step)
        if has_two_phases(cell):
            backward_phase(self, SECOND, active, step)
        backward_phase(self, HIDDEN, active, step)
        self.filled += all_active

    for i in range(self.sequences.count):
        slot = backward_sequence(self, i).slot
        copy_blocks(row_at(io.dh, slot), row_at(self.own.dh, i), self.output_blocks, cell.outputs)
        if cell.traits.has_cell_state:
            copy_blocks(row_at(io.dc, slot), row_at(self.own.dc, i), self.blocks, cell.units)


cdef void backward_direction(Backward* self) noexcept nogil:
    cdef const PackedMatrix* matrix
    cdef int index
    for index in range(INPUT if self.io.dx.data != NULL else HIDDEN, MATRICES):
        matrix = &self.shared.transposed[index]
        pack_transposed(
            &self.cell.weights[index], matrix, direction_share(&self.part, matrix.strip_count),
            self.own.rounded.data,
        )
    wait_for_direction(self)
    self.filled = 0
    self.is_first_chunk = True
    cdef Py_ssize_t number
    for number in range(ceil_div(self.batch.count, GRADIENT_ROWS)):
        backward_subbatch(self, piece(self.batch.count, GRADIENT_ROWS, number))
    finish_chunk(self)


cdef void backward_thread(void* given, int thread, int threads) noexcept nogil:
    cdef const BackwardJob* job = <BackwardJob*>given
    cdef Backward self
    self.batch = job.batch
    self.x = job.x
    self.cell = job.directions[0].cell  # both directions have the same sizes
    self.part = assign(workload_of(self.cell, self.batch, job.direction_count), thread, threads)
    self.blocks = own_blocks(&self.part, self.cell.units)
    self.output_blocks = own_blocks(&self.part, self.cell.outputs)

    cdef Arena arena = Arena(<uintptr_t>job.workspaces)
    arena.next += self.part.directions.start * job.direction_size
    self.shared = direction_space(&arena, &job.directions[0], self.batch, job.barriers)
    arena.next = <uintptr_t>job.workspaces + job.direction_spaces * job.direction_size
    arena.next += thread * job.thread_size
    self.own = thread_space(&arena, self.cell, self.batch, self.shared.rounded_width)

    cdef Py_ssize_t direction
    for direction in range(self.part.directions.start, self.part.directions.stop):
        self.io = &job.directions[direction]
        self.cell = self.io.cell
        backward_direction(&self)


cdef void run_backward_job(BackwardJob* job, int threads) except *:
    cdef const Gradients* io = &job.directions[0]
    threads = team_size(io.cell, job.batch, job.direction_count, 2, threads)
    job.direction_spaces = min(job.direction_count, threads)
    job.barriers = 1 + threads
    cdef Arena arena = Arena(0)
    cdef DirectionSpace shared = direction_space(&arena, io, job.batch, job.barriers)
    job.direction_size = arena.next
    thread_space(&arena, io.cell, job.batch, shared.rounded_width)
    job.thread_size = arena.next - job.direction_size
    cdef Buffer workspaces = Buffer(
        job.direction_spaces * job.direction_size + threads * job.thread_size
    )
    job.workspaces = workspaces.data
    cdef int index, barrier
    for index in range(job.direction_spaces):
        for barrier in range(job.barriers):
            open_barrier(<Barrier*>(job.workspaces + index * job.direction_size) + barrier)
    with nogil:
        run_team(backward_thread, job, threads)


def run_backward(
    tuple cells, Schedule schedule, *, tape, x, dy, dtrace, dh, dc, Py_ssize_t first_cell,
    list dx, bint need_weights, int threads,
):
    cdef BackwardJob job
    job.batch = &schedule.batch
    dweights = [new_gradients(cell, need_weights, job.batch.rows == 0) for cell in cells]
    job.direction_count = len(cells)
    job.x = rows_of(x)
    cdef Gradients* io
    cdef int index
    for index in range(job.direction_count):
        weight_ih, weight_hh, bias_ih, bias_hh, weight_hr, peepholes = dweights[index]
        io = &job.directions[index]
        io.cell = &(<PackedCell>cells[index]).cell
        io.tape = tape_rows(view_of(tape), io.cell, job.batch, first_cell + index)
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
    if job.batch.rows > 0:
        run_backward_job(&job, threads)
    return [trimmed(dweights[index], cells[index]) for index in range(len(cells) * need_weights)]
