# Linear and Conv1d: y = activation(windows @ weight.T + bias).
#
# A task is a chunk of windows and a part of the strips. It multiplies a pass of strips at a time,
# and applies the activation while that product is in the cache.

cdef enum:
    DENSE_CHUNK_BANDS = 96 // TILE_ROWS  # so many rows leave room in the second cache
    DENSE_PASS_STRIPS = 24               # a multiple of every tile's width but five
    FETCH_ROWS = 9  # fetching a strip from the last cache takes as long as this many rows' sums
    CACHE_WAY_BYTES = 4096  # rows this far apart compete for one set of the first cache


@cython.final
cdef class PackedDense:
    cdef Weights weights
    cdef Activation activation
    cdef Buffer memory
    cdef object source  # which `multiply_few_outputs` reads

    def __init__(self, weight, bias, tuple activation, *, int threads):
        assert bias is None or bias.shape == weight.shape[:1]
        cdef const real* biases = rows_of(bias).data
        cdef Arena arena = Arena(0)
        self.weights = describe_weights(weight, weight.shape[0], (0,))
        self.source = weight
        self.activation = make_activation(activation, INFINITY)
        place_weights(&self.weights, &arena, biases != NULL)
        self.memory = Buffer(arena.next)
        arena.next = <uintptr_t>self.memory.data
        place_weights(&self.weights, &arena, biases != NULL)
        with nogil:
            pack_weights(&self.weights, biases, NULL, False, threads)


cdef struct DenseJob:
    const Weights* weights
    const Activation* activation
    Windows windows
    Rows y       # (rows, outputs)
    Rows slopes  # likewise, or NULL data
    Py_ssize_t chunks
    Py_ssize_t parts
    Py_ssize_t chunk_rows  # the most
    bint may_copy          # windows to the workspace
    bint must_copy
    Rows spaces            # a DenseSpace's memory for each thread

cdef struct DenseSpace:
    WindowCursor* cursor  # first, and kept from task to task
    Py_ssize_t* y_rows    # (chunk,)
    Rows windows          # (chunk, depth)
    Rows rounded          # (chunk, rounded_width)
    Rows z                # (chunk, a pass's columns)


cdef inline DenseSpace take_dense_space(Arena* arena, const DenseJob* job) noexcept nogil:
    cdef const PackedMatrix* matrix = &job.weights.packed
    cdef Py_ssize_t rows = job.chunk_rows
    cdef DenseSpace space
    space.cursor = <WindowCursor*>take_bytes(arena, sizeof(WindowCursor))
    space.y_rows = <Py_ssize_t*>take_bytes(arena, rows * sizeof(Py_ssize_t))
    space.windows = take_rows(arena, rows * job.may_copy, matrix.depth + LANES)
    space.rounded = take_rows(arena, 0 if reads_in_place(matrix) else rows, rounded_width(matrix))
    space.z = take_rows(arena, rows, min(matrix.strip_count, <Py_ssize_t>DENSE_PASS_STRIPS) * LANES)
    return space


cdef inline void activate_row(
    real* y, const real* z, Py_ssize_t count, const Activation* f, int direct
) noexcept nogil:
    cdef Py_ssize_t i
    for i from 0 <= i < count by LANES:
        store_up_to(y + i, count - i, activate(f, direct, load(z + i)))


cdef void finish_pass(
    const DenseJob* job, const Py_ssize_t* y_rows, Rows sums, Py_ssize_t rows, Range strips
) noexcept nogil:
    """Writes some strips of y and of the slopes. `sums` may be those very rows of y."""
    cdef const Activation* f = job.activation
    cdef Py_ssize_t first = strips.start * LANES
    cdef Py_ssize_t count = min(strips.stop * LANES, job.weights.units) - first
    cdef Py_ssize_t row, i
    cdef real* y
    cdef const real* z
    cdef vec slope
    for row in range(rows):
        y = row_at(job.y, y_rows[row]) + first
        z = row_at(sums, row) + first
        if job.slopes.data != NULL:
            for i from 0 <= i < count by LANES:
                evaluate(f, load(z + i), &slope)
                store_up_to(row_at(job.slopes, y_rows[row]) + first + i, count - i, slope)
        if f.direct == IDENTITY:
            if y != z:
                activate_row(y, z, count, f, IDENTITY)
        elif f.direct == RELU:
            activate_row(y, z, count, f, RELU)
        else:
            activate_row(y, z, count, f, f.direct)


cdef void dense_task(void* given, Py_ssize_t index, int thread) noexcept nogil:
    cdef const DenseJob* job = <DenseJob*>given
    cdef const Windows* windows = &job.windows
    cdef const PackedMatrix* matrix = &job.weights.packed
    cdef Arena arena = Arena(<uintptr_t>row_at(job.spaces, thread))
    cdef DenseSpace space = take_dense_space(&arena, job)
    cdef Range bands = share(ceil_div(windows.count, TILE_ROWS), index // job.parts, job.chunks)
    cdef Range chunk = Range(bands.start * TILE_ROWS, min(bands.stop * TILE_ROWS, windows.count))
    cdef Py_ssize_t rows = chunk.stop - chunk.start
    cdef Py_ssize_t row, step, first

    cdef Rows operand = Rows(NULL, 0)
    if not job.must_copy:
        operand = windows_in_place(windows, space.cursor, chunk)
    cdef bint y_is_unbroken = True
    for row in range(rows):
        step = seek_window(windows, space.cursor, chunk.start + row)
        space.y_rows[row] = row_of_step(&windows.target, space.cursor.sequence, step)
        y_is_unbroken &= space.y_rows[row] == space.y_rows[0] + row
        if operand.data == NULL:
            copy_window(
                row_at(space.windows, row), windows, space.cursor.sequence, step,
                Range(0, matrix.depth),
            )
    if operand.data == NULL:
        operand = space.windows
    operand = as_operand(matrix, operand, rows, space.rounded)

    cdef Range part = share(matrix.strip_count, index % job.parts, job.parts)
    cdef Range strips
    cdef Rows sums
    for first from part.start <= first < part.stop by DENSE_PASS_STRIPS:
        strips = Range(first, min(first + DENSE_PASS_STRIPS, part.stop))
        if y_is_unbroken and strips.stop * LANES <= job.weights.units:  # tiles write whole vectors
            sums = rows_from(job.y, space.y_rows[0], 1)
        else:
            sums = columns_from(space.z, -first * LANES)
        row = multiply_few_outputs(sums, operand, job.weights, rows)
        multiply(
            rows_from(sums, row, 1), job.weights.bias, rows_from(operand, row, 1), matrix,
            rows - row, strips, False,
        )
        finish_pass(job, space.y_rows, sums, rows, strips)


cdef inline bint gains_by_copying(const DenseJob* job) noexcept nogil:
    """Whether a tile's rows of x would evict each other, for many strips."""
    cdef const PackedMatrix* matrix = &job.weights.packed
    return (
        job.windows.x.stride * job.windows.stride * sizeof(real) % CACHE_WAY_BYTES == 0
        and job.windows.count >= TILE_ROWS and matrix.strip_count >= DENSE_PASS_STRIPS
        and reads_in_place(matrix)
    )


cdef inline int divide_dense(DenseJob* job, int threads) noexcept nogil:
    """Threads share the rows if there are enough, and otherwise the strips. Returns how many."""
    cdef const PackedMatrix* matrix = &job.weights.packed
    cdef Py_ssize_t bands = ceil_div(job.windows.count, TILE_ROWS)
    threads = useful_threads(
        threads, (job.windows.count + FETCH_ROWS) * strip_work(matrix) * matrix.strip_count
    )
    cdef Py_ssize_t chunks = ceil_div(bands, DENSE_CHUNK_BANDS)
    job.parts = max(1, min(threads // chunks, matrix.strip_count))
    cdef Py_ssize_t at_once = threads // job.parts
    job.chunks = min(ceil_div(chunks, at_once) * at_once, bands)
    job.chunk_rows = min(ceil_div(bands, job.chunks) * TILE_ROWS, job.windows.count)
    return min(threads, job.chunks * job.parts)


def run_dense(PackedDense layer, x, windows, y, slopes, int threads):
    cdef DenseJob job
    describe_windows(&job.windows, x, windows)
    if job.windows.count == 0:
        return
    job.weights = &layer.weights
    job.activation = &layer.activation
    job.y = rows_of(y)
    job.slopes = rows_of(slopes)
    job.must_copy = gains_by_copying(&job)
    job.may_copy = job.must_copy or windows is not None
    assert job.windows.taps * job.windows.x.stride == layer.weights.depth
    assert job.y.stride == layer.weights.units
    threads = divide_dense(&job, threads)

    cdef Arena arena = Arena(0)
    take_dense_space(&arena, &job)
    cdef Buffer memory = Buffer(threads * arena.next)
    job.spaces = Rows(<real*>memory.data, arena.next // sizeof(real))
    cdef int thread
    for thread in range(threads):
        memset(row_at(job.spaces, thread), 0, sizeof(WindowCursor))
    with nogil:
        run_tasks(dense_task, &job, job.chunks * job.parts, threads)
