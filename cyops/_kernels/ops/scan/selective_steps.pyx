# The selective scan's forward arithmetic, on one sequence and one panel of channels.
#
# Lanes are channels. A sequence falls into chunks of a few steps. Each of the N orders of the state
# crosses a chunk in registers, between tables that stay in the first cache whatever N is.

cdef enum:
    SELECTIVE_VECTORS = 4 - 2 * VECTOR_FILLS_LINE
    SELECTIVE_PANEL = SELECTIVE_VECTORS * LANES  # channels
    SELECTIVE_CHUNK = 16                         # steps; a multiple of LANES
    SELECTIVE_TABLE = SELECTIVE_CHUNK * SELECTIVE_VECTORS

cdef struct SelectiveArrays:  # the inputs, or their gradients. D, z and delta_bias may be NULL
    Rows u, delta, z  # (rows, channels)
    Rows A            # (channels, N)
    Rows B, C         # (rows, N)
    real* D
    real* delta_bias
    Rows state        # (batch * channels, N): the state, or its gradient, updated in place

cdef struct SelectiveScan:
    const Batch* batch
    Py_ssize_t channels, orders
    bint softplus
    SelectiveArrays inputs
    Rows y       # written by the forward pass
    Rows grad_y  # read by the backward pass

cdef struct SelectivePanel:
    const Sequence* sequence
    Py_ssize_t first, width  # of its channels
    vec* A                   # (N, SELECTIVE_VECTORS), as are all states
    vec* state
    vec D[SELECTIVE_VECTORS]  # these two are zero if they are not given
    vec delta_bias[SELECTIVE_VECTORS]

cdef struct SelectiveChunk:  # tables are (steps, SELECTIVE_VECTORS)
    Py_ssize_t first, steps, size    # of a table, in vectors
    Rows B, C
    vec largest_rate                 # in each lane, and in size
    vec u[SELECTIVE_TABLE]
    vec step_sizes[SELECTIVE_TABLE]  # d
    vec rates[SELECTIVE_TABLE]       # d * log2(e)
    vec drives[SELECTIVE_TABLE]      # d * u
    vec readouts[SELECTIVE_TABLE]    # h @ C + D * u

cdef struct SelectiveTrail:  # of one order, for the backward pass
    vec states[SELECTIVE_TABLE + SELECTIVE_VECTORS]  # before the chunk, and after each step
    vec decays[SELECTIVE_TABLE]


cdef void transpose_rows(
    Rows target, Rows source, Py_ssize_t rows, Py_ssize_t columns
) noexcept nogil:
    """target = source.T, where `source` is (rows, columns)."""
    cdef vec square[LANES]
    cdef Py_ssize_t row, column
    cdef int i
    for row from 0 <= row < rows by LANES:
        for column from 0 <= column < columns by LANES:
            for i in range(LANES):
                square[i] = splat(0)
                if row + i < rows:
                    square[i] = load_up_to(row_at(source, row + i) + column, columns - column, 0)
            transpose(square)
            for i in range(LANES):
                if column + i < columns:
                    store_up_to(row_at(target, column + i) + row, rows - row, square[i])


cdef inline Rows steps_from(
    Rows rows, const Batch* batch, const Sequence* sequence, Py_ssize_t step
) noexcept nogil:
    """A sequence's rows, from that step on."""
    return rows_from(rows, row_of(batch, sequence, step, False), batch.stride)


cdef inline Rows panel_table(vec* table) noexcept nogil:
    return Rows(<real*>table, SELECTIVE_PANEL)


cdef inline void panel_load(
    const SelectiveScan* scan, const SelectivePanel* panel, vec* table, Rows source
) noexcept nogil:
    """The panel's part of a (channels, N) array. Lanes past the last channel are zero."""
    if panel.width < SELECTIVE_PANEL:
        memset(table, 0, scan.orders * SELECTIVE_PANEL * sizeof(real))
    transpose_rows(panel_table(table), rows_from(source, panel.first, 1), panel.width, scan.orders)


cdef inline void panel_store(
    const SelectiveScan* scan, const SelectivePanel* panel, Rows target, vec* table
) noexcept nogil:
    transpose_rows(rows_from(target, panel.first, 1), panel_table(table), scan.orders, panel.width)


cdef inline Rows own_state(
    const SelectiveScan* scan, const SelectivePanel* panel, Rows states
) noexcept nogil:
    return rows_from(states, panel.sequence.slot * scan.channels, 1)


cdef inline Rows chunk_rows(
    const SelectiveScan* scan, const SelectivePanel* panel, const SelectiveChunk* chunk, Rows rows
) noexcept nogil:
    """The chunk's part of a (rows, channels) array."""
    rows = steps_from(rows, scan.batch, panel.sequence, chunk.first)
    return columns_from(rows, panel.first)


cdef inline vec panel_vector(const real* row, int number, Py_ssize_t width) noexcept nogil:
    if width == SELECTIVE_PANEL:
        return load(row + number * LANES)
    return load_up_to(row + number * LANES, max(0, width - number * LANES), 0)


cdef inline void prefetch_panel(Rows rows, Py_ssize_t step) noexcept nogil:
    """Rows lie too far apart for the hardware to foresee. They need not start on a cache line."""
    cdef int i
    for i from 0 <= i < SELECTIVE_PANEL by LINE_REALS:
        prefetch_to_l2(row_at(rows, step) + i)
    prefetch_to_l2(row_at(rows, step) + SELECTIVE_PANEL - 1)


cdef void load_table(
    const SelectiveScan* scan, const SelectivePanel* panel, const SelectiveChunk* chunk,
    vec* table, Rows source, int direction,
) noexcept nogil:
    """`direction`, 1 or -1, says which chunk is next."""
    cdef Rows rows = chunk_rows(scan, panel, chunk, source)
    cdef Py_ssize_t t
    cdef int v
    for t in range(chunk.steps):
        prefetch_panel(rows, t + direction * SELECTIVE_CHUNK)
        for v in range(SELECTIVE_VECTORS):
            table[t * SELECTIVE_VECTORS + v] = panel_vector(row_at(rows, t), v, panel.width)


cdef void store_table(
    const SelectiveScan* scan, const SelectivePanel* panel, const SelectiveChunk* chunk,
    Rows target, const vec* table, int direction,
) noexcept nogil:
    cdef Rows rows = chunk_rows(scan, panel, chunk, target)
    cdef Py_ssize_t t, left
    cdef int v
    for t in range(chunk.steps):
        prefetch_panel(rows, t + direction * SELECTIVE_CHUNK)
        for v in range(SELECTIVE_VECTORS):
            left = panel.width - v * LANES
            if left > 0:
                store_up_to(row_at(rows, t) + v * LANES, left, table[t * SELECTIVE_VECTORS + v])


cdef void open_chunk(
    const SelectiveScan* scan, const SelectivePanel* panel, SelectiveChunk* chunk,
    Py_ssize_t number, int direction,
) noexcept nogil:
    """Fills the tables. A core overlaps more turns of several short loops than of a long one."""
    cdef Range steps = piece(panel.sequence.length, SELECTIVE_CHUNK, number)
    chunk.first, chunk.steps = steps.start, steps.stop - steps.start
    chunk.size = chunk.steps * SELECTIVE_VECTORS
    chunk.B = steps_from(scan.inputs.B, scan.batch, panel.sequence, chunk.first)
    chunk.C = steps_from(scan.inputs.C, scan.batch, panel.sequence, chunk.first)
    load_table(scan, panel, chunk, chunk.u, scan.inputs.u, direction)
    load_table(scan, panel, chunk, chunk.step_sizes, scan.inputs.delta, direction)
    cdef size_t at
    cdef vec d, skipped, largest = splat(0)
    for at in range(chunk.size):
        d = chunk.step_sizes[at] + panel.delta_bias[at % SELECTIVE_VECTORS]
        chunk.step_sizes[at] = d
        if scan.softplus:
            chunk.rates[at] = vexp_nonpositive(-vabs(d))
    for at in range(chunk.size if scan.softplus else 0):
        chunk.step_sizes[at] = softplus_from(chunk.step_sizes[at], chunk.rates[at])
    for at in range(chunk.size):
        chunk.rates[at] = chunk.step_sizes[at] * splat(M_LOG2E)
        chunk.drives[at] = chunk.step_sizes[at] * chunk.u[at]
        skipped = panel.D[at % SELECTIVE_VECTORS] * chunk.u[at]
        chunk.readouts[at] = splat(0) if scan.inputs.D == NULL else skipped
        largest = vmax(vabs(chunk.rates[at]), largest)
    chunk.largest_rate = largest


cdef inline void take_steps(
    const SelectivePanel* panel, SelectiveChunk* chunk, Py_ssize_t n, vec* states,
    bint reads_out, SelectiveTrail* trail, bint is_moderate,
) noexcept nogil:
    cdef const vec* A = panel.A + n * SELECTIVE_VECTORS
    cdef vec h[SELECTIVE_VECTORS]
    cdef vec decay, B, C
    cdef Py_ssize_t t, at
    cdef int v
    for v in range(SELECTIVE_VECTORS):
        h[v] = states[n * SELECTIVE_VECTORS + v]
        if trail != NULL:
            trail.states[v] = h[v]
    for t in range(chunk.steps):
        B = splat(row_at(chunk.B, t)[n])
        C = splat(row_at(chunk.C, t)[n])
        for v in range(SELECTIVE_VECTORS):
            at = t * SELECTIVE_VECTORS + v
            decay = vexp2(chunk.rates[at] * A[v], is_moderate)
            h[v] = madd(decay, h[v], chunk.drives[at] * B)
            if reads_out:
                chunk.readouts[at] = madd(h[v], C, chunk.readouts[at])
            if trail != NULL:
                trail.decays[at] = decay
                trail.states[at + SELECTIVE_VECTORS] = h[v]
    for v in range(SELECTIVE_VECTORS):
        states[n * SELECTIVE_VECTORS + v] = h[v]


cdef inline void cross_chunk(
    const SelectivePanel* panel, SelectiveChunk* chunk, Py_ssize_t n, vec* states,
    bint reads_out, SelectiveTrail* trail,
) noexcept nogil:
    """Takes order `n` of `states` through the chunk. `trail` may be NULL."""
    cdef vec exponent, extremes = splat(0)
    cdef int v
    for v in range(SELECTIVE_VECTORS):
        exponent = chunk.largest_rate * vabs(panel.A[n * SELECTIVE_VECTORS + v])
        extremes = if_less(exponent, splat(EXPONENT_BIAS), extremes, splat(1))
    if first_lane(max_lanes(extremes)) == 0:
        take_steps(panel, chunk, n, states, reads_out, trail, True)
    else:
        take_steps(panel, chunk, n, states, reads_out, trail, False)


cdef void selective_forward(const SelectiveScan* scan, const SelectivePanel* panel) noexcept nogil:
    cdef Rows kept = own_state(scan, panel, scan.inputs.state)
    cdef SelectiveChunk chunk
    cdef vec z[SELECTIVE_TABLE]
    cdef Py_ssize_t number, n, at
    panel_load(scan, panel, panel.state, kept)
    for number in range(ceil_div(panel.sequence.length, SELECTIVE_CHUNK)):
        open_chunk(scan, panel, &chunk, number, 1)
        for n in range(scan.orders):
            cross_chunk(panel, &chunk, n, panel.state, True, NULL)
        if scan.inputs.z.data != NULL:
            load_table(scan, panel, &chunk, z, scan.inputs.z, 1)
            for at in range(chunk.size):
                chunk.readouts[at] = chunk.readouts[at] * (z[at] * vsigmoid(z[at]))
        store_table(scan, panel, &chunk, scan.y, chunk.readouts, 1)
    panel_store(scan, panel, kept, panel.state)
