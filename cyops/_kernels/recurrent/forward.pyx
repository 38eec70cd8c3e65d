# The forward driver: one layer of any cell over any batch, in one or two directions.
#
# A group takes its sequences a subbatch at a time. It projects the inputs of a few steps in one
# product, and then runs those steps. So the workspace does not grow with the batch or its lengths,
# and a one-way layer may write its output over its input.

cdef enum:
    # A step goes over its units in passes, so that a product meets its gates while in the cache.
    PASS_STRIPS = 24
    PASS_VECTORS = 576  # few rows take a multiple of PASS_STRIPS, up to this much in all
    ROWS_AT_ONCE = 8


cdef inline Py_ssize_t rows_ahead(
    const Forward* self, Py_ssize_t step, Py_ssize_t steps
) noexcept nogil:
    """The distance in rows from a step to a later one, for prefetching.

    It is exact only for the longest sequence.
    """
    cdef const Sequence* longest = self.batch.sequences
    cdef Py_ssize_t later = min(step + steps, longest.length - 1)
    cdef bint reverse = self.cell.reverse
    return row_of(self.batch, longest, later, reverse) - row_of(self.batch, longest, step, reverse)


cdef void finish_rows(
    const Forward* self, int phase, Rows z, Rows product, Rows out, Py_ssize_t active,
    Py_ssize_t step, Range blocks,
) noexcept nogil:
    """Applies the cell's function to a step's products.

    It takes a few rows at a time, as one small row would leave the CPU waiting.
    """
    cdef Batch batch = self.batch[0]
    cdef Direction io = self.io[0]
    cdef bint reverse = self.cell.reverse, is_projected = self.cell.is_projected
    cdef Rows h = self.space.h[step & 1], c = self.space.c
    cdef Rows next_x = rows_from(self.x, rows_ahead(self, step, self.chunk_steps), 1)
    cdef Rows next_y = rows_from(io.y, rows_ahead(self, step, 1), 1)
    cdef ForwardRow rows[ROWS_AT_ONCE]
    cdef const Sequence* sequence
    cdef Py_ssize_t first, i, row
    cdef real* y
    cdef int count
    for first from 0 <= first < active by ROWS_AT_ONCE:
        count = min(active - first, <Py_ssize_t>ROWS_AT_ONCE)
        for i in range(first, first + count):
            sequence = forward_sequence(self, i)
            row = row_of(&batch, sequence, step, reverse)
            y = NULL if is_projected else row_at(io.y, row)
            rows[i - first] = ForwardRow(
                row_at(z, i), row_at(product, i), row_at(h, i), row_at(c, i), row_at(out, i),
                record_of(io.tape, sequence, step), y, trace_of(self, sequence, step),
                Upcoming(row_at(next_x, row), self.x_per_block, row_at(next_y, row)),
            )
        cell_forward(self.cell, phase, rows, count, blocks)


cdef void forward_phase(
    const Forward* self, int phase, Rows operand, Rows z, Rows out, Py_ssize_t active,
    Py_ssize_t step,
) noexcept nogil:
    """A recurrent product and the elementwise function after it."""
    cdef const Weights* weights = &self.cell.weights[phase]
    cdef bint apart = self.cell.traits.keeps_product_apart
    cdef Rows product = self.space.zh if apart else z
    cdef Rows addend = weights.bias if apart else z
    cdef Py_ssize_t width = PASS_STRIPS // weights.gates * max(
        1, PASS_VECTORS // (PASS_STRIPS * active)
    )
    cdef Py_ssize_t passes = ceil_div(self.blocks.stop - self.blocks.start, width)
    cdef bint backwards = step & 1
    cdef PackedMatrix matrix = with_panel(&weights.packed, self.space.panel)
    cdef const Weights* joined = &self.cell.weights[INPUT]
    if phase == HIDDEN and self.cell.is_joined:
        matrix = first_rows(&joined.packed, joined.depth + weights.depth)
        operand = columns_from(operand, -joined.depth)
        addend = joined.bias
    elif step == 0 and phase == HIDDEN and self.starts_at_zero:
        matrix = first_rows(&matrix, 0)
    operand = as_operand(&matrix, operand, active, self.space.operand)
    cdef Py_ssize_t index
    cdef Range blocks
    for index in range(passes):
        blocks.start = self.blocks.start + (passes - 1 - index if backwards else index) * width
        blocks.stop = min(blocks.start + width, self.blocks.stop)
        multiply(product, addend, operand, &matrix, active, strips_of(weights, blocks), backwards)
        finish_rows(self, phase, z, product, out, active, step, blocks)


cdef void write_step(const Forward* self, Py_ssize_t active, Py_ssize_t step) noexcept nogil:
    """Writes what the cell's function does not: a projected output, and the tape's previous h."""
    cdef const Cell* cell = self.cell
    cdef const Sequence* sequence
    cdef Py_ssize_t i
    for i in range(active):
        sequence = forward_sequence(self, i)
        if cell.is_projected:
            copy_blocks(
                y_of(self, sequence, step), row_at(self.space.h[1 - (step & 1)], i),
                self.output_blocks, cell.outputs,
            )
        if self.io.tape.data != NULL:
            load_blocks(
                record_of(self.io.tape, sequence, step) + cell.saved_h,
                row_at(self.space.h[step & 1], i), self.output_blocks, cell.outputs,
            )


cdef void forward_step(
    const Forward* self, Rows z, Py_ssize_t active, Py_ssize_t step
) noexcept nogil:
    cdef const Weights* second = &self.cell.weights[SECOND]
    cdef PackedMatrix projection = with_panel(&second.packed, self.space.panel)
    cdef Rows h = self.space.h[step & 1]
    cdef Rows new_h = self.space.h[1 - (step & 1)]
    cdef Rows m = self.space.m
    cdef Py_ssize_t i
    forward_phase(self, HIDDEN, h, z, m if has_two_phases(self.cell) else new_h, active, step)
    if has_two_phases(self.cell):
        meet(self)
        if self.cell.is_projected:
            m = as_operand(&projection, m, active, self.space.operand)
            multiply(new_h, second.bias, m, &projection, active, self.output_blocks, step & 1)
        else:
            forward_phase(self, SECOND, m, z, new_h, active, step)
    meet(self)
    if self.part.members > 1:  # all at once, where the product would wait for each line in turn
        for i in range(min(active, <Py_ssize_t>TILE_ROWS)):
            prefetch_blocks(row_at(new_h, i), Range(0, ceil_div(self.cell.outputs, LANES)))
    if self.cell.is_projected or self.io.tape.data != NULL:
        write_step(self, active, step)


cdef void forward_subbatch(Forward* self) noexcept nogil:
    cdef Py_ssize_t count = self.sequences.count
    cdef const Cell* cell = self.cell
    cdef const Direction* io = self.io
    cdef const Sequence* sequence
    cdef Py_ssize_t i
    self.starts_at_zero = cell.has_finite_recurrence
    for i in range(count):
        sequence = forward_sequence(self, i)
        if self.starts_at_zero:
            self.starts_at_zero = all_zero(row_at(io.h, sequence.slot), cell.outputs)
        load_blocks(
            row_at(self.space.h[0], i), row_at(io.h, sequence.slot), self.output_blocks,
            cell.outputs,
        )
        if cell.traits.has_cell_state:
            load_blocks(
                row_at(self.space.c, i), row_at(io.c, sequence.slot), self.blocks, cell.units
            )

    cdef Py_ssize_t active = count
    cdef Py_ssize_t step = 0
    cdef Py_ssize_t rows, done, first
    while active > 0:
        if cell.is_joined:
            rows = join_inputs(self, active, step)
        else:
            rows = project_chunk(self, active, step)
        meet(self)  # h is whole and x may be overwritten
        done = 0
        while done < rows:
            first = step_in_chunk(cell, rows, done, active)
            forward_step(self, rows_from(self.space.z, first, 1), active, step)
            done += active
            step += 1
            active = still_active(self, active, step)

    for i in range(count):
        sequence = forward_sequence(self, i)
        copy_blocks(
            row_at(io.h, sequence.slot), row_at(self.space.h[sequence.length & 1], i),
            self.output_blocks, cell.outputs,
        )
        if cell.traits.has_cell_state:
            copy_blocks(
                row_at(io.c, sequence.slot), row_at(self.space.c, i), self.blocks, cell.units
            )


cdef void forward_thread(void* given, int thread, int threads) noexcept nogil:
    cdef const ForwardJob* job = <ForwardJob*>given
    cdef Forward self
    self.batch = job.batch
    self.x = job.x
    self.cell = job.directions[0].cell  # both directions have the same sizes
    self.part = assign(workload_of(self.cell, self.batch, job.direction_count), thread, threads)
    self.blocks = own_blocks(&self.part, self.cell.units)
    self.output_blocks = own_blocks(&self.part, self.cell.outputs)
    self.x_per_block = self.cell.inputs // ceil_div(self.cell.units, LANES)

    cdef Arena arena = Arena(<uintptr_t>job.workspaces + thread * job.workspace_size)
    self.space = forward_space(&arena, self.cell, self.batch)
    arena.next = <uintptr_t>job.workspaces + (thread - self.part.member) * job.workspace_size
    cdef ForwardSpace shared = forward_space(&arena, self.cell, self.batch)
    self.space.barrier = shared.barrier
    self.space.h = shared.h
    self.space.m = shared.m

    cdef EveryNth own = own_sequences(&self.part, Range(0, self.batch.count))
    cdef Py_ssize_t direction, number
    cdef Range subbatch
    for direction in range(self.part.directions.start, self.part.directions.stop):
        self.io = &job.directions[direction]
        self.cell = self.io.cell
        for number in range(ceil_div(own.count, CHUNK_ROWS)):
            subbatch = piece(own.count, CHUNK_ROWS, number)
            self.sequences = EveryNth(
                nth(own, subbatch.start), own.stride, subbatch.stop - subbatch.start
            )
            forward_subbatch(&self)
