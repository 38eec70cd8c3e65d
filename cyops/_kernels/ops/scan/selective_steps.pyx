# The selective scan's forward arithmetic, on one sequence and up to SELECTIVE_WIDTH channels.
#
# Each lane of a vector holds one channel. A channel's state has N elements, called its orders.
# The sequence is cut into chunks of a few steps, and what all orders need for a chunk is computed
# once, into tables that stay in the first cache whatever N is. Each order then goes through the
# chunk in registers.

cdef enum:
    SELECTIVE_VECTORS = 4 - 2 * VECTOR_FILLS_LINE
    SELECTIVE_WIDTH = SELECTIVE_VECTORS * LANES  # channels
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

cdef struct SelectiveChannels:  # one piece of the channels, in one sequence
    const Sequence* sequence
    Py_ssize_t first, width  # the first channel, and how many there are
    vec* A                   # (N, SELECTIVE_VECTORS), as are all states
    vec* state
    vec D[SELECTIVE_VECTORS]  # these two are zero if they are not given
    vec delta_bias[SELECTIVE_VECTORS]

cdef struct SelectiveChunk:  # tables are (steps, SELECTIVE_VECTORS)
    Py_ssize_t first, steps, size    # `size` counts the vectors of a table
    Rows B, C
    vec largest_rate                 # the largest magnitude in each lane
    vec u[SELECTIVE_TABLE]
    vec step_sizes[SELECTIVE_TABLE]  # d
    vec rates[SELECTIVE_TABLE]       # d * log2(e)
    vec drives[SELECTIVE_TABLE]      # d * u
    vec readouts[SELECTIVE_TABLE]    # h @ C + D * u

cdef struct SelectiveTrail:  # what one order leaves in a chunk, for the backward pass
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


cdef inline Rows table_rows(vec* table) noexcept nogil:
    return Rows(<real*>table, SELECTIVE_WIDTH)


cdef inline void load_transposed(
    const SelectiveScan* scan, const SelectiveChannels* channels, vec* table, Rows source
) noexcept nogil:
    """Loads these channels of a (channels, N) array, transposed. Lanes past the last are zero."""
    if channels.width < SELECTIVE_WIDTH:
        memset(table, 0, scan.orders * SELECTIVE_WIDTH * sizeof(real))
    transpose_rows(
        table_rows(table), rows_from(source, channels.first, 1), channels.width, scan.orders
    )


cdef inline void store_transposed(
    const SelectiveScan* scan, const SelectiveChannels* channels, Rows target, vec* table
) noexcept nogil:
    transpose_rows(
        rows_from(target, channels.first, 1), table_rows(table), scan.orders, channels.width
    )


cdef inline Rows own_state(
    const SelectiveScan* scan, const SelectiveChannels* channels, Rows states
) noexcept nogil:
    return rows_from(states, channels.sequence.slot * scan.channels, 1)


cdef inline Rows chunk_rows(
    const SelectiveScan* scan, const SelectiveChannels* channels, const SelectiveChunk* chunk,
    Rows rows,
) noexcept nogil:
    """The chunk's part of a (rows, channels) array."""
    rows = steps_from(rows, scan.batch, channels.sequence, chunk.first)
    return columns_from(rows, channels.first)


cdef inline vec channel_vector(const real* row, int number, Py_ssize_t width) noexcept nogil:
    if width == SELECTIVE_WIDTH:
        return load(row + number * LANES)
    return load_up_to(row + number * LANES, max(0, width - number * LANES), 0)


cdef inline void prefetch_channels(Rows rows, Py_ssize_t step) noexcept nogil:
    """Prefetches one step of SELECTIVE_WIDTH channels, which need not start on a cache line.

    The rows lie too far apart for the hardware to foresee.
    """
    cdef int i
    for i from 0 <= i < SELECTIVE_WIDTH by LINE_REALS:
        prefetch_to_l2(row_at(rows, step) + i)
    prefetch_to_l2(row_at(rows, step) + SELECTIVE_WIDTH - 1)


cdef void load_table(
    const SelectiveScan* scan, const SelectiveChannels* channels, const SelectiveChunk* chunk,
    vec* table, Rows source, int direction,
) noexcept nogil:
    """Loads a chunk of `source`, and prefetches the next. `direction`, 1 or -1, says which."""
    cdef Rows rows = chunk_rows(scan, channels, chunk, source)
    cdef Py_ssize_t t
    cdef int v
    for t in range(chunk.steps):
        prefetch_channels(rows, t + direction * SELECTIVE_CHUNK)
        for v in range(SELECTIVE_VECTORS):
            table[t * SELECTIVE_VECTORS + v] = channel_vector(row_at(rows, t), v, channels.width)


cdef void store_table(
    const SelectiveScan* scan, const SelectiveChannels* channels, const SelectiveChunk* chunk,
    Rows target, const vec* table, int direction,
) noexcept nogil:
    cdef Rows rows = chunk_rows(scan, channels, chunk, target)
    cdef Py_ssize_t t, left
    cdef int v
    for t in range(chunk.steps):
        prefetch_channels(rows, t + direction * SELECTIVE_CHUNK)
        for v in range(SELECTIVE_VECTORS):
            left = channels.width - v * LANES
            if left > 0:
                store_up_to(row_at(rows, t) + v * LANES, left, table[t * SELECTIVE_VECTORS + v])


cdef void open_chunk(
    const SelectiveScan* scan, const SelectiveChannels* channels, SelectiveChunk* chunk,
    Py_ssize_t number, int direction,
) noexcept nogil:
    """Fills the tables of chunk `number`.

    It uses several short loops, as a core overlaps more of their turns than of one long loop.
    """
    cdef Range steps = piece(channels.sequence.length, SELECTIVE_CHUNK, number)
    chunk.first, chunk.steps = steps.start, steps.stop - steps.start
    chunk.size = chunk.steps * SELECTIVE_VECTORS
    chunk.B = steps_from(scan.inputs.B, scan.batch, channels.sequence, chunk.first)
    chunk.C = steps_from(scan.inputs.C, scan.batch, channels.sequence, chunk.first)
    load_table(scan, channels, chunk, chunk.u, scan.inputs.u, direction)
    load_table(scan, channels, chunk, chunk.step_sizes, scan.inputs.delta, direction)
    cdef size_t at
    cdef vec d, skipped, largest = splat(0)
    for at in range(chunk.size):
        d = chunk.step_sizes[at] + channels.delta_bias[at % SELECTIVE_VECTORS]
        chunk.step_sizes[at] = d
        if scan.softplus:
            chunk.rates[at] = vexp_nonpositive(-vabs(d))
    for at in range(chunk.size if scan.softplus else 0):
        chunk.step_sizes[at] = softplus_from(chunk.step_sizes[at], chunk.rates[at])
    for at in range(chunk.size):
        chunk.rates[at] = chunk.step_sizes[at] * splat(M_LOG2E)
        chunk.drives[at] = chunk.step_sizes[at] * chunk.u[at]
        skipped = channels.D[at % SELECTIVE_VECTORS] * chunk.u[at]
        chunk.readouts[at] = splat(0) if scan.inputs.D == NULL else skipped
        largest = vmax(vabs(chunk.rates[at]), largest)
    chunk.largest_rate = largest


cdef inline void take_steps(
    const SelectiveChannels* channels, SelectiveChunk* chunk, Py_ssize_t n, vec* states,
    bint reads_out, SelectiveTrail* trail, bint is_moderate,
) noexcept nogil:
    cdef const vec* A = channels.A + n * SELECTIVE_VECTORS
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
    const SelectiveChannels* channels, SelectiveChunk* chunk, Py_ssize_t n, vec* states,
    bint reads_out, SelectiveTrail* trail,
) noexcept nogil:
    """Takes order `n` of `states` through the chunk. `trail` may be NULL."""
    cdef vec exponent, extremes = splat(0)
    cdef int v
    for v in range(SELECTIVE_VECTORS):
        exponent = chunk.largest_rate * vabs(channels.A[n * SELECTIVE_VECTORS + v])
        extremes = if_less(exponent, splat(EXPONENT_BIAS), extremes, splat(1))
    if first_lane(max_lanes(extremes)) == 0:
        take_steps(channels, chunk, n, states, reads_out, trail, True)
    else:
        take_steps(channels, chunk, n, states, reads_out, trail, False)


cdef void selective_forward(
    const SelectiveScan* scan, const SelectiveChannels* channels
) noexcept nogil:
    cdef Rows kept = own_state(scan, channels, scan.inputs.state)
    cdef SelectiveChunk chunk
    cdef vec z[SELECTIVE_TABLE]
    cdef Py_ssize_t number, n, at
    load_transposed(scan, channels, channels.state, kept)
    for number in range(ceil_div(channels.sequence.length, SELECTIVE_CHUNK)):
        open_chunk(scan, channels, &chunk, number, 1)
        for n in range(scan.orders):
            cross_chunk(channels, &chunk, n, channels.state, True, NULL)
        if scan.inputs.z.data != NULL:
            load_table(scan, channels, &chunk, z, scan.inputs.z, 1)
            for at in range(chunk.size):
                chunk.readouts[at] = chunk.readouts[at] * (z[at] * vsigmoid(z[at]))
        store_table(scan, channels, &chunk, scan.y, chunk.readouts, 1)
    store_transposed(scan, channels, kept, channels.state)
