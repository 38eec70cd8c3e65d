# log_softmax and its gradient over the middle axis of (outer, count, inner).
#
# With inner = 1 a vector runs along a row; otherwise each lane has a column of its own.

cdef enum:
    SOFTMAX_NARROW = 48  # rows up to this long are transposed
    SOFTMAX_STRIP = 256  # columns in a tile, at most
    SOFTMAX_TALL = 4096

cdef struct SoftmaxJob:
    const void* x  # the input, or the upstream gradient
    const void* y  # NULL, or the forward result when the gradient is wanted
    void* out      # may be x or y
    int storage
    Py_ssize_t outer, count, inner
    Py_ssize_t slabs, strip  # a task's share of outer and of inner
    real* widened            # (threads, 1 or 2, slabs, count, strip), for 16-bit storage

cdef struct SoftmaxTile:
    # To fill the vectors, several narrow rows without gaps may be taken as one line.
    const real* x
    real* out
    Py_ssize_t columns  # of a row
    Py_ssize_t width    # of a line
    Py_ssize_t lines
    Py_ssize_t step     # reals from one line to the next
    Py_ssize_t end      # of the last row
    Py_ssize_t to_next  # tile


cdef inline void softmax_finish(
    bint backward, const real* x, const real* y, real* out, Py_ssize_t i, Py_ssize_t left,
    vec peak, vec total,
) noexcept nogil:
    """Writes one vector of the result. Going forward, `total` is already a logarithm."""
    cdef vec v = load_up_to(x + i, left, 0)
    if backward:
        store_up_to(out + i, left, madd(vexp(load_up_to(y + i, left, 0)), -total, v))
    else:
        store_up_to(out + i, left, (v - peak) - total)


cdef inline void softmax_narrow_totals(
    bint backward, const real* x, Py_ssize_t rows, Py_ssize_t count, real* peaks, real* totals
) noexcept nogil:
    """Finds each row's peak and total. Giving each row a lane spares the folds across lanes."""
    cdef vec[SOFTMAX_NARROW] columns
    cdef vec[LANES] square
    cdef Py_ssize_t row, i
    cdef vec peak = splat(-INFINITY), total = splat(0), term
    for i from 0 <= i < count by LANES:
        for row in range(LANES):
            square[row] = load_part(
                x + min(row, rows - 1) * count + i, min(count - i, <Py_ssize_t>LANES), splat(0)
            )
        transpose(square)
        for row in range(LANES):
            columns[i + row] = square[row]
    for i in range(count):
        peak = vmax(peak, columns[i])
    for i in range(count):
        total = total + columns[i] if backward else softmax_add_exp(total, columns[i] - peak, &term)
    store(peaks, peak)
    store(totals, total)


cdef inline void softmax_rows(
    bint backward, const real* x, const real* y, real* out, Py_ssize_t rows, Py_ssize_t count
) noexcept nogil:
    """Computes the result for one group of rows."""
    cdef real[LANES] peaks, totals
    cdef Py_ssize_t row, i, stop
    cdef vec peak, total
    if count <= SOFTMAX_NARROW:
        softmax_narrow_totals(backward, x, rows, count, peaks, totals)
    else:
        store(peaks, splat(0))
        store(totals, splat(1))
        for row in range(0 if backward else rows):
            peaks[row] = first_lane(softmax_peak(x + row * count, count))
        for row in range(rows):
            totals[row] = softmax_total(
                SOFTMAX_PLAIN if backward else SOFTMAX_EXP,
                x + row * count, out + row * count, count, splat(peaks[row]),
            )
    if not backward:
        store(totals, vlog(load(totals)))
    for row in range(rows):
        peak = splat(peaks[row])
        total = splat(totals[row])
        i = row * count
        stop = i + count
        while i + LANES <= stop:
            softmax_finish(backward, x, y, out, i, LANES, peak, total)
            i += LANES
        if i < stop:
            softmax_finish(backward, x, y, out, i, stop - i, peak, total)


cdef inline void softmax_column_peaks(SoftmaxTile tile, real* peaks) noexcept nogil:
    cdef Py_ssize_t line, at, length, i
    for line in range(tile.lines):
        at = line * tile.step
        length = min(tile.width, tile.end - at)
        i = 0
        while i + LANES <= length:
            store(peaks + i, vmax(load(peaks + i), load(tile.x + at + i)))
            i += LANES
        if i < length:
            store(peaks + i, vmax(
                load(peaks + i), load_part(tile.x + at + i, length - i, splat(-INFINITY))
            ))
    for i in range(tile.width - 1, tile.columns - 1, -1):
        peaks[i - tile.columns] = max(peaks[i - tile.columns], peaks[i])
    for i in range(tile.columns, tile.width):
        peaks[i] = peaks[i - tile.columns]


cdef inline void softmax_column_totals(
    SoftmaxTerm kind, SoftmaxTile tile, const real* peaks, real* totals
) noexcept nogil:
    """Sums the terms of each column. Runs of lines are summed in reals, and the runs in float64."""
    cdef double[SOFTMAX_STRIP] sums
    cdef Py_ssize_t padded = ceil_div(tile.width, LANES) * LANES
    cdef Py_ssize_t line, at, length, i
    for i in range(padded):
        totals[i] = 0
        sums[i] = 0
    for line in range(tile.lines):
        at = line * tile.step
        length = min(tile.width, tile.end - at)
        i = 0
        while i + LANES <= length:
            store(totals + i, softmax_add(
                kind, load(totals + i), tile.x + at + i, tile.out + at + i, LANES,
                load(peaks + i), tile.to_next,
            ))
            i += LANES
        if i < length:
            store(totals + i, softmax_add(
                kind, load(totals + i), tile.x + at + i, tile.out + at + i, length - i,
                load(peaks + i), tile.to_next,
            ))
        if line % SOFTMAX_RUN == SOFTMAX_RUN - 1 or line == tile.lines - 1:
            for i in range(padded):
                sums[i] += totals[i]
                totals[i] = 0
    for i in range(tile.width - 1, tile.columns - 1, -1):
        sums[i - tile.columns] += sums[i]
    for i in range(tile.columns, tile.width):
        sums[i] = sums[i - tile.columns]
    for i in range(padded):
        totals[i] = sums[i]


cdef inline void softmax_columns(
    bint backward, const real* x, const real* y, real* out,
    Py_ssize_t count, Py_ssize_t columns, Py_ssize_t stride, Py_ssize_t abreast,
) noexcept nogil:
    """Computes the result down the columns of a (count, columns) tile. Rows are `stride` apart."""
    cdef SoftmaxTile tile = SoftmaxTile(
        x, out, columns, abreast * columns, ceil_div(count, abreast), abreast * stride,
        count * stride, count * stride if columns == stride else columns,
    )
    cdef real[SOFTMAX_STRIP] peaks, totals
    cdef Py_ssize_t line, at, length, i
    for i in range(ceil_div(tile.width, LANES)):
        store(peaks + i * LANES, splat(-INFINITY))
    if not backward:
        softmax_column_peaks(tile, peaks)
    softmax_column_totals(SOFTMAX_PLAIN if backward else SOFTMAX_EXP, tile, peaks, totals)
    if not backward:
        for i in range(ceil_div(tile.width, LANES)):
            store(totals + i * LANES, vlog(load(totals + i * LANES)))
    for line in range(tile.lines):
        at = line * tile.step
        length = min(tile.width, tile.end - at)
        i = 0
        while i + LANES <= length:
            softmax_finish(backward, x, y, out, at + i, LANES, load(peaks + i), load(totals + i))
            i += LANES
        if i < length:
            softmax_finish(
                backward, x, y, out, at + i, length - i, load(peaks + i), load(totals + i)
            )


cdef inline void softmax_slabs(
    bint backward, const SoftmaxJob* job, const real* x, const real* y, real* out,
    Py_ssize_t slabs, Py_ssize_t width, Py_ssize_t stride,
) noexcept nogil:
    cdef Py_ssize_t count = job.count, slab = 0, at
    cdef Py_ssize_t group = softmax_group(count) if job.inner == 1 else 1
    cdef Py_ssize_t abreast = max(1, min(count // 8, <Py_ssize_t>LANES)) if job.inner < LANES else 1
    while slab < slabs:
        at = slab * count * stride
        if job.inner == 1:
            softmax_rows(backward, x + at, y + at, out + at, min(group, slabs - slab), count)
        else:
            softmax_columns(backward, x + at, y + at, out + at, count, width, stride, abreast)
        slab += group


cdef void softmax_part(
    const SoftmaxJob* job, const real* x, const real* y, real* out,
    Py_ssize_t slabs, Py_ssize_t width, Py_ssize_t stride,
) noexcept nogil:
    """Computes a part of the result, (slabs, count, width), in reals.

    The forward pass does not read `y`.
    """
    if job.y:
        softmax_slabs(True, job, x, y, out, slabs, width, stride)
    else:
        softmax_slabs(False, job, x, y, out, slabs, width, stride)


cdef void softmax_task(void* argument, Py_ssize_t index, int thread) noexcept nogil:
    cdef const SoftmaxJob* job = <SoftmaxJob*>argument
    cdef Py_ssize_t strips = ceil_div(job.inner, job.strip)
    cdef Py_ssize_t slab = index // strips * job.slabs, column = index % strips * job.strip
    cdef Py_ssize_t slabs = min(job.slabs, job.outer - slab)
    cdef Py_ssize_t width = min(job.strip, job.inner - column)
    cdef Py_ssize_t at = slab * job.count * job.inner + column
    if REAL_BITS == 64 or job.storage == AS_REAL:
        softmax_part(
            job, <const real*>job.x + at, <const real*>(job.y if job.y else job.x) + at,
            <real*>job.out + at, slabs, width, job.inner,
        )
        return

    cdef Py_ssize_t size = job.slabs * job.count * job.strip
    cdef real* x = job.widened + thread * (2 * size if job.y else size)
    cdef real* y = x + size
    cdef Py_ssize_t spans = 1 if strips == 1 else slabs * job.count  # each of them contiguous
    cdef Py_ssize_t length = slabs * job.count * width // spans, span, start
    for span in range(spans):
        start = at + span * job.inner
        widen_halves(x + span * length, <const uint16_t*>job.x + start, length, job.storage)
        if job.y:
            widen_halves(y + span * length, <const uint16_t*>job.y + start, length, job.storage)
    softmax_part(job, x, y, x, slabs, width, width)
    for span in range(spans):
        start = at + span * job.inner
        round_to_halves(<uint16_t*>job.out + start, x + span * length, length, job.storage)


def log_softmax(x, y, out, *, tuple shape, Py_ssize_t axis, int storage, int threads):
    """out = log_softmax(x) or, given `y`, its gradient from the upstream x. Not for empty x."""
    cdef SoftmaxJob job
    cdef Py_ssize_t i
    job.outer = job.inner = 1
    job.count = shape[axis] if shape else 1
    for i in range(axis):
        job.outer *= <Py_ssize_t>shape[i]
    for i in range(axis + 1, len(shape)):
        job.inner *= <Py_ssize_t>shape[i]
    job.x = view_of(x).data
    job.y = view_of(y).data
    job.out = view_of(out).data
    job.storage = storage

    cdef Py_ssize_t vectors = (
        ceil_div(job.count, LANES) + 1 if job.inner == 1 else job.count * ceil_div(job.inner, LANES)
    )
    threads = useful_threads(threads, <double>SOFTMAX_COST * job.outer * vectors)
    cdef Py_ssize_t strips = max(ceil_div(job.inner, SOFTMAX_STRIP), ceil_div(threads, job.outer))
    job.strip = min(job.inner, ceil_div(job.inner, strips * LANES) * LANES)
    if storage != AS_REAL and job.count > SOFTMAX_TALL:  # a task widens all of its strip
        job.strip = min(job.strip, <Py_ssize_t>LANES)
    job.slabs = min(job.outer, ceil_div(SOFTMAX_TASK, job.count * job.strip))
    cdef Py_ssize_t tasks = ceil_div(job.outer, job.slabs) * ceil_div(job.inner, job.strip)
    threads = min(threads, tasks)
    cdef Py_ssize_t task_bytes = job.slabs * job.count * job.strip * sizeof(real)
    cdef Buffer widened
    if storage != AS_REAL:
        widened = Buffer(threads * (2 if job.y else 1) * task_bytes)
        job.widened = <real*>widened.data
    with nogil:
        run_tasks(softmax_task, &job, tasks, threads)
