# The gradient of a convolution's input: deltas @ weight gives that of each window, which is then
# added to the rows that the window read. Its lanes run along a window, however few the channels.
#
# A row gets its terms in the order of the windows. Each thread takes a share of the windows, and
# owns the rows from where its first one starts. It repeats the earlier windows that reach those.

cdef struct SpreadJob:
    Windows windows              # whose x is the gradient, and starts as zeros
    const PackedMatrix* weights  # (outputs, taps * channels)
    Rows deltas                  # (rows, outputs), laid out as the result
    Rows spaces                  # a SpreadSpace's memory for each thread

cdef struct SpreadSpace:
    Rows deltas    # (chunk, outputs)
    Rows products  # (chunk, a pass's columns)

cdef struct Place:  # a row of one sequence
    Py_ssize_t sequence
    Py_ssize_t row


cdef inline SpreadSpace take_spread_space(Arena* arena, const SpreadJob* job) noexcept nogil:
    cdef Py_ssize_t rows = min(job.windows.count, <int64_t>DENSE_CHUNK_BANDS * TILE_ROWS)
    cdef Py_ssize_t strips = min(job.weights.strip_count, <Py_ssize_t>DENSE_PASS_STRIPS)
    cdef Rows deltas = take_rows(arena, rows, job.deltas.stride)
    return SpreadSpace(deltas, take_rows(arena, rows, (strips + 1) * LANES))


cdef inline void add_window(
    const Windows* windows, Py_ssize_t sequence, Py_ssize_t step, Range rows, const real* terms,
    Range columns,
) noexcept nogil:
    """Adds some columns of a window's gradient to those of its rows that are among `rows`."""
    cdef Py_ssize_t channels = windows.x.stride
    cdef Py_ssize_t tap = columns.start // channels, channel = columns.start % channels
    cdef Py_ssize_t row = step * windows.stride + tap * windows.dilation - windows.before
    cdef Py_ssize_t left = columns.stop - columns.start, taps, count, i
    cdef bint adjacent = windows.dilation == 1 and windows.source.stride == 1
    cdef real* target
    cdef vec total
    while left > 0 and row < rows.stop:
        taps = 1
        if adjacent:
            taps = min((rows.start if row < rows.start else rows.stop) - row, windows.taps)
        count = min(taps * channels - channel, left)
        if row >= rows.start:
            target = row_at(windows.x, row_of_step(&windows.source, sequence, row)) + channel
            for i from 0 <= i < count by LANES:
                total = load_up_to(target + i, count - i, 0) + load(terms + i)
                store_up_to(target + i, count - i, total)
        terms += count
        left -= count
        row += taps * windows.dilation
        channel = 0


cdef inline Place first_owned(const Windows* windows, Py_ssize_t number) noexcept nogil:
    """The first input row that belongs to the thread whose share starts at window `number`."""
    if number == windows.count:
        return Place(-1, 0)
    cdef WindowCursor at = WindowCursor(0, 0)
    cdef Py_ssize_t step = seek_window(windows, &at, number)
    return Place(at.sequence, max(0, step * windows.stride - windows.before))


cdef void spread_share(void* given, int thread, int threads) noexcept nogil:
    cdef const SpreadJob* job = <SpreadJob*>given
    cdef const Windows* windows = &job.windows
    cdef Arena arena = Arena(<uintptr_t>row_at(job.spaces, thread))
    cdef SpreadSpace space = take_spread_space(&arena, job)
    cdef Range own = share(windows.count, thread, threads), strips, columns, rows
    if own.start == own.stop:
        return
    cdef Place low = first_owned(windows, own.start), high = first_owned(windows, own.stop)
    cdef WindowCursor at = WindowCursor(0, 0)
    cdef Py_ssize_t reach = (windows.taps - 1) * windows.dilation // windows.stride
    cdef Py_ssize_t start = own.start - min(reach, seek_window(windows, &at, own.start))
    cdef Py_ssize_t chunk = DENSE_CHUNK_BANDS * TILE_ROWS, first, count, n, step, number
    for first from start <= first < own.stop by chunk:
        count = min(chunk, own.stop - first)
        for n in range(count):
            step = seek_window(windows, &at, first + n)
            copy_reals(
                row_at(space.deltas, n),
                row_at(job.deltas, row_of_step(&windows.target, at.sequence, step)),
                job.deltas.stride,
            )
        # The last columns come first: for any one row, they belong to the earliest windows.
        for number in range(ceil_div(job.weights.strip_count, DENSE_PASS_STRIPS) - 1, -1, -1):
            strips = piece(job.weights.strip_count, DENSE_PASS_STRIPS, number)
            columns = piece(windows.taps * windows.x.stride, DENSE_PASS_STRIPS * LANES, number)
            multiply(
                columns_from(space.products, -columns.start), Rows(NULL, 0), space.deltas,
                job.weights, count, strips, False,
            )
            for n in range(count):
                step = seek_window(windows, &at, first + n)
                rows = Range(0, windows.source.lengths[at.sequence])
                if at.sequence == low.sequence:
                    rows.start = low.row
                if at.sequence == high.sequence:
                    rows.stop = min(rows.stop, high.row)
                add_window(windows, at.sequence, step, rows, row_at(space.products, n), columns)


def add_input_gradient(PackedDense transposed, deltas, windows, *, grad_x, int threads):
    cdef SpreadJob job
    describe_windows(&job.windows, grad_x, windows)
    job.weights = &transposed.weights.packed
    job.deltas = rows_of(deltas)
    assert transposed.weights.units == job.windows.taps * job.windows.x.stride
    assert transposed.weights.depth == job.deltas.stride
    cdef double work = <double>job.windows.count * job.weights.strip_count * (job.weights.depth + 8)
    threads = useful_threads(threads, work)

    cdef Arena arena = Arena(0)
    take_spread_space(&arena, &job)
    cdef Buffer memory = Buffer(threads * arena.next)
    job.spaces = Rows(<real*>memory.data, arena.next // sizeof(real))
    with nogil:
        run_team(spread_share, &job, threads)
