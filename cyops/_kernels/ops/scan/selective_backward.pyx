# The selective scan's backward arithmetic, on one sequence and up to SELECTIVE_WIDTH channels.
#
# A first pass keeps the state before each chunk. From those, the last chunk first, each order of
# the state crosses its chunk again and then goes back along the trail that it has left.

cdef struct SelectiveSums:  # what a task adds to, and its memory
    Rows B, C         # (rows, N): summed over the channels of one part
    vec* A            # (N + 2, SELECTIVE_VECTORS): over its sequences, and then D and delta_bias
    vec* carried      # the gradient of the state
    vec* checkpoints  # a state for each chunk

cdef struct ChunkGradients:
    vec readouts[SELECTIVE_TABLE]
    vec drives[SELECTIVE_TABLE]
    vec step_sizes[SELECTIVE_TABLE]  # through the decays alone
    vec gates[SELECTIVE_TABLE]       # yet to be multiplied by the readouts
    vec B[SELECTIVE_CHUNK]           # of one order, yet to be summed over the lanes
    vec C[SELECTIVE_CHUNK]


cdef void open_gradients(
    const SelectiveScan* scan, const SelectiveChannels* channels, const SelectiveChunk* chunk,
    ChunkGradients* grad,
) noexcept nogil:
    cdef Py_ssize_t at
    cdef vec z, sigmoid
    load_table(scan, channels, chunk, grad.readouts, scan.grad_y, -1)
    for at in range(chunk.size):
        grad.drives[at] = grad.step_sizes[at] = splat(0)
    if scan.inputs.z.data == NULL:
        return
    load_table(scan, channels, chunk, grad.gates, scan.inputs.z, -1)
    for at in range(chunk.size):
        z = grad.gates[at]
        sigmoid = vsigmoid(z)
        grad.gates[at] = grad.readouts[at] * madd(z, direct_slope(SIGMOID, sigmoid), sigmoid)
        grad.readouts[at] = grad.readouts[at] * (z * sigmoid)


cdef inline void cross_chunk_back(
    const SelectiveChannels* channels, const SelectiveChunk* chunk, Py_ssize_t n,
    const SelectiveTrail* trail, ChunkGradients* grad, const SelectiveSums* sums,
) noexcept nogil:
    cdef Py_ssize_t own = n * SELECTIVE_VECTORS, t, at
    cdef vec carried[SELECTIVE_VECTORS]
    cdef vec grad_A[SELECTIVE_VECTORS]
    cdef vec B, C, grad_B, grad_C, grad_h, grad_exponent
    cdef int v
    for v in range(SELECTIVE_VECTORS):
        carried[v] = sums.carried[own + v]
        grad_A[v] = splat(0)
    for t in range(chunk.steps - 1, -1, -1):
        B = splat(row_at(chunk.B, t)[n])
        C = splat(row_at(chunk.C, t)[n])
        grad_B = grad_C = splat(0)
        for v in range(SELECTIVE_VECTORS):
            at = t * SELECTIVE_VECTORS + v
            grad_h = madd(grad.readouts[at], C, carried[v])
            grad_C = madd(grad.readouts[at], trail.states[at + SELECTIVE_VECTORS], grad_C)
            grad_B = madd(grad_h, chunk.drives[at], grad_B)
            grad.drives[at] = madd(grad_h, B, grad.drives[at])
            carried[v] = grad_h * trail.decays[at]
            grad_exponent = carried[v] * trail.states[at]
            grad.step_sizes[at] = madd(grad_exponent, channels.A[own + v], grad.step_sizes[at])
            grad_A[v] = madd(grad_exponent, chunk.step_sizes[at], grad_A[v])
        grad.B[t], grad.C[t] = grad_B, grad_C
    for v in range(SELECTIVE_VECTORS):
        sums.carried[own + v] = carried[v]
        sums.A[own + v] = sums.A[own + v] + grad_A[v]


cdef inline void add_lane_sums(Rows column, const vec* terms, Py_ssize_t steps) noexcept nogil:
    """column[t] += the sum of the lanes of terms[t], which has SELECTIVE_CHUNK vectors."""
    cdef vec square[LANES]
    cdef real totals[SELECTIVE_CHUNK]
    cdef Py_ssize_t t
    cdef int i
    for t from 0 <= t < steps by LANES:
        for i in range(LANES):
            square[i] = terms[t + i]
        transpose(square)
        for i in range(1, LANES):
            square[0] = square[0] + square[i]
        store(totals + t, square[0])
    for t in range(steps):
        row_at(column, t)[0] += totals[t]


cdef void write_gradients(
    const SelectiveScan* scan, const SelectiveChannels* channels, const SelectiveChunk* chunk,
    ChunkGradients* grad, const SelectiveArrays* results, vec* channel_sums,
) noexcept nogil:
    """Turns the tables into those of u, delta and z. `channel_sums` are for D and delta_bias."""
    cdef vec sums[2 * SELECTIVE_VECTORS]
    cdef vec d, grad_d, grad_u
    cdef size_t at, v
    for v in range(2 * SELECTIVE_VECTORS):
        sums[v] = splat(0)
    for at in range(chunk.size):
        v, d = at % SELECTIVE_VECTORS, chunk.step_sizes[at]
        grad_u = grad.drives[at] * d
        grad_d = madd(grad.drives[at], chunk.u[at], grad.step_sizes[at])
        if scan.softplus:  # whose slope is 1 - exp(-d)
            grad_d = grad_d * -vexpm1(-d)
        if scan.inputs.D != NULL:
            grad_u = madd(grad.readouts[at], channels.D[v], grad_u)
        grad.drives[at], grad.step_sizes[at] = grad_u, grad_d
        sums[v] = madd(grad.readouts[at], chunk.u[at], sums[v])
        sums[SELECTIVE_VECTORS + v] = sums[SELECTIVE_VECTORS + v] + grad_d
    for v in range(2 * SELECTIVE_VECTORS):
        channel_sums[v] = channel_sums[v] + sums[v]
    store_table(scan, channels, chunk, results.u, grad.drives, -1)
    store_table(scan, channels, chunk, results.delta, grad.step_sizes, -1)
    if results.z.data != NULL:
        for at in range(chunk.size):
            grad.gates[at] = grad.gates[at] * chunk.readouts[at]
        store_table(scan, channels, chunk, results.z, grad.gates, -1)


cdef void keep_checkpoints(
    const SelectiveScan* scan, const SelectiveChannels* channels, vec* states
) noexcept nogil:
    cdef Py_ssize_t size = scan.orders * SELECTIVE_VECTORS, number, n
    cdef SelectiveChunk chunk
    if scan.inputs.state.data == NULL:
        memset(states, 0, size * sizeof(vec))
    else:
        load_transposed(scan, channels, states, own_state(scan, channels, scan.inputs.state))
    for number in range(ceil_div(channels.sequence.length, SELECTIVE_CHUNK) - 1):
        open_chunk(scan, channels, &chunk, number, 1)
        memcpy(states + size, states, size * sizeof(vec))
        states += size
        for n in range(scan.orders):
            cross_chunk(channels, &chunk, n, states, False, NULL)


cdef void selective_backward(
    const SelectiveScan* scan, const SelectiveChannels* channels, const SelectiveArrays* results,
    const SelectiveSums* sums,
) noexcept nogil:
    cdef Py_ssize_t size = scan.orders * SELECTIVE_VECTORS, number, n
    cdef Rows grad_state = own_state(scan, channels, results.state), grad_B, grad_C
    cdef SelectiveChunk chunk
    cdef SelectiveTrail trail
    cdef ChunkGradients grad
    for n in range(SELECTIVE_CHUNK):
        grad.B[n] = grad.C[n] = splat(0)
    keep_checkpoints(scan, channels, sums.checkpoints)
    load_transposed(scan, channels, sums.carried, grad_state)
    for number in range(ceil_div(channels.sequence.length, SELECTIVE_CHUNK) - 1, -1, -1):
        open_chunk(scan, channels, &chunk, number, -1)
        open_gradients(scan, channels, &chunk, &grad)
        grad_B = steps_from(sums.B, scan.batch, channels.sequence, chunk.first)
        grad_C = steps_from(sums.C, scan.batch, channels.sequence, chunk.first)
        for n in range(scan.orders):
            cross_chunk(channels, &chunk, n, sums.checkpoints + number * size, True, &trail)
            cross_chunk_back(channels, &chunk, n, &trail, &grad, sums)
            add_lane_sums(columns_from(grad_B, n), grad.B, chunk.steps)
            add_lane_sums(columns_from(grad_C, n), grad.C, chunk.steps)
        write_gradients(scan, channels, &chunk, &grad, results, sums.A + size)
    store_transposed(scan, channels, grad_state, sums.carried)
