# Row convolution and its gradients, each as a correlation down the columns of a sequence:
#
#     result         signal                    taps
#     out            x                         weight
#     grad_x         grad_out, last row first  weight
#     grad_weight    grad_out, last row first  x, last row first
#
# The batch's rows are divided into spans, and its columns into pieces. A task takes one piece of
# one span. It cuts the span into chunks, each within one sequence, and a chunk into sweeps, which
# are the rows that go through all of the task's columns together.
#
# Rows are read where they lie or, when the cache would serve them badly there, from copies. A row
# whose first taps reach past the end of its sequence is a chunk of its own, without those taps.

cdef enum:
    CONV_SHORT = 8           # a context up to this leaves the time to the memory
    CONV_WIDE = 256          # columns from which a few rows at a time make a worthwhile sweep
    CONV_WINDOW = 192 << 10  # bytes of a piece's weights and of the rows that one sweep uses
    CONV_LARGE = 6 << 20     # bytes of an array that is unlikely to stay in any cache
    CONV_MOVE = 16           # multiply-adds that cost as much as moving a vector to memory and back
    CONV_SPAN = 80           # rows that a span needs, beyond its context, to be worth a task
    CONV_SUMMED = 2048       # rows of grad_weight's sum that one span takes, for its accuracy
    CONV_SPANS = 16          # the most that narrow rows get, to occupy threads
    CONV_SAME_SET = 2048     # bytes between rows that fall into one or two sets of the first cache

cdef struct ConvSpan:
    Py_ssize_t sequence  # where it begins
    Py_ssize_t step
    Py_ssize_t rows

cdef struct ConvScratch:
    Rows weight  # (context, piece_width)
    Rows signal  # (chunk + context, piece_width)
    Rows x       # (chunk, piece_width)

cdef struct ConvJob:
    real* signal
    real* x               # NULL in the forward pass
    bint backward
    real* result
    Py_ssize_t size       # reals in `signal`, and in `x`
    Rows weight           # (context, width)
    Rows grad_weight
    Rows partial          # (spans * context, width): each span's share of grad_weight
    bint add_result, add_grad_weight
    const int64_t* lengths
    const int64_t* starts
    Py_ssize_t stride     # reals from one step to the next
    Py_ssize_t width, context, past
    Py_ssize_t span_count, pieces
    Py_ssize_t piece_width  # columns, in whole vectors
    Py_ssize_t chunk        # rows
    Py_ssize_t sweep        # rows
    bint copies, is_large
    ConvSpan* spans
    ConvScratch* scratch  # one for each thread

cdef struct ConvChunk:  # in the order of the correlation
    Rows signal   # (rows, columns): it looks ahead of the results
    Rows x        # (results, columns)
    Rows result   # (results, columns)
    Rows weight   # (taps, columns)
    Rows partial  # (taps, columns)
    Py_ssize_t rows, results, taps, columns
    bint copies


cdef inline void conv_copy(Rows target, Rows source, Range rows, Py_ssize_t columns) noexcept nogil:
    """Copies some rows, and fills out the last vector of each with zeros."""
    cdef Range vectors = Range(0, ceil_div(columns, LANES))
    cdef Py_ssize_t row
    for row in range(rows.start, rows.stop):
        load_blocks(row_at(target, row), row_at(source, row), vectors, columns)


cdef inline void conv_look_ahead(
    const ConvJob* job, const ConvChunk* chunk, Py_ssize_t* ahead
) noexcept nogil:
    """Sets the two distances, from a row of results, at which to prefetch.

    They lead to the next sweep. In the backward pass the rows of a chunk fall while the chunks
    rise, so they lead to the next chunk.
    """
    cdef Py_ssize_t distance = job.sweep * chunk.result.stride
    cdef const real* newest = row_at(chunk.signal, job.context - 1)
    if job.backward:
        distance = job.chunk * job.stride
        newest = chunk.signal.data
    ahead[0] = newest - chunk.result.data + distance
    ahead[1] = job.x - job.result + distance if job.backward else distance


cdef inline void conv_apply_weight(
    const ConvJob* job, const ConvChunk* chunk, const ConvScratch* scratch
) noexcept nogil:
    """Writes the chunk's results. Copies are made just before use, while the next sweep loads."""
    cdef Correlation sums
    cdef Range sweep = Range(0, 0), fresh = Range(0, 0)
    sums.taps = chunk.weight
    sums.count = chunk.taps
    sums.columns = chunk.columns
    sums.add = job.add_result
    sums.prefetches = job.is_large
    conv_look_ahead(job, chunk, sums.ahead)
    while sweep.stop < chunk.results:
        sweep = Range(sweep.stop, min(sweep.stop + job.sweep, chunk.results))
        fresh = Range(fresh.stop, min(sweep.stop + chunk.taps - 1, chunk.rows))
        if chunk.copies:
            conv_copy(scratch.signal, chunk.signal, fresh, chunk.columns)
            if job.backward:
                conv_copy(scratch.x, chunk.x, sweep, chunk.columns)
        sums.result = rows_from(chunk.result, sweep.start, 1)
        sums.results = sweep.stop - sweep.start
        sums.signal = rows_from(scratch.signal if chunk.copies else chunk.signal, sweep.start, 1)
        sums.rows = fresh.stop - sweep.start
        correlate(&sums)


cdef inline void conv_add_to_partial(
    const ConvJob* job, const ConvChunk* chunk, const ConvScratch* scratch
) noexcept nogil:
    """Follows `conv_apply_weight`, whose copies it uses."""
    cdef Correlation sums
    sums.result = chunk.partial
    sums.results = min(chunk.taps, chunk.rows)
    sums.taps = scratch.x if chunk.copies else chunk.x
    sums.count = chunk.results
    sums.signal = scratch.signal if chunk.copies else chunk.signal
    sums.rows = chunk.rows
    sums.columns = chunk.columns
    sums.add = True
    sums.prefetches = False
    correlate(&sums)


cdef inline bint conv_is_plain(const ConvJob* job, const ConvChunk* chunk) noexcept nogil:
    return (
        2 <= job.context <= CONV_TAPS and chunk.results == CONV_TILE // 2
        and chunk.rows == chunk.results - 1 + job.context
        and not (chunk.copies or job.add_result or job.is_large)
    )


cdef inline void conv_plain_chunk(const ConvChunk* chunk) noexcept nogil:
    """Does `conv_apply_weight` and `conv_add_to_partial` in one pass, with the same sums."""
    cdef Correlation sums
    sums.result = chunk.result
    sums.taps = chunk.weight
    sums.signal = chunk.signal
    sums.count = chunk.taps
    sums.columns = chunk.columns
    correlate_plain(&sums, chunk.x, chunk.partial)


cdef inline Py_ssize_t conv_cut_chunk(
    const ConvJob* job, ConvSpan span, ConvChunk* chunk
) noexcept nogil:
    """Sizes the span's next chunk, and returns the step where its signal starts."""
    cdef Py_ssize_t length = job.lengths[span.sequence], left = length - span.step, origin, skipped
    if job.backward:
        chunk.results = max(1, min(job.chunk, left - job.past, span.rows))
        origin = span.step + chunk.results - 1 + job.past
        skipped = max(0, origin - (length - 1))
        origin -= skipped
    else:
        skipped = max(0, job.past - span.step)
        chunk.results = 1 if skipped else min(job.chunk, left, span.rows)
        origin = span.step - job.past + skipped
    chunk.taps = job.context - skipped
    chunk.rows = min(
        chunk.results + chunk.taps - 1, origin + 1 if job.backward else length - origin
    )
    return origin


cdef void conv_task(void* shared, Py_ssize_t index, int thread) noexcept nogil:
    cdef const ConvJob* job = <ConvJob*>shared
    cdef const ConvScratch* scratch = job.scratch + thread
    cdef ConvSpan span = job.spans[index // job.pieces]
    cdef Range columns = piece(job.width, job.piece_width, index % job.pieces)
    cdef Py_ssize_t stride = -job.stride if job.backward else job.stride
    cdef Py_ssize_t origin, first, start, at, highest, k
    cdef Rows partial = Rows(NULL, 0)
    cdef ConvChunk chunk
    chunk.columns = columns.stop - columns.start
    chunk.x = chunk.partial = partial
    conv_copy(
        scratch.weight, columns_from(job.weight, columns.start), Range(0, job.context),
        chunk.columns,
    )
    if job.backward:
        partial = rows_from(job.partial, index // job.pieces * job.context, 1)
        partial.data += columns.start
        for k in range(job.context):
            memset(row_at(partial, k), 0, chunk.columns * sizeof(real))
    while span.rows > 0:
        if span.step == job.lengths[span.sequence]:
            span.sequence += 1
            span.step = 0
            continue
        origin = conv_cut_chunk(job, span, &chunk)
        first = span.step + chunk.results - 1 if job.backward else span.step
        start = job.starts[span.sequence] * job.width + columns.start
        at = start + origin * job.stride
        chunk.signal = Rows(job.signal + at, stride)
        chunk.result = Rows(job.result + start + first * job.stride, stride)
        chunk.weight = rows_from(scratch.weight, job.context - chunk.taps, 1)
        if job.backward:
            chunk.x = Rows(job.x + start + first * job.stride, stride)
            chunk.partial = rows_from(partial, job.context - chunk.taps, 1)
        # In place, a row's last vector may reach into the next row, but not out of the array.
        highest = max(at, at + (chunk.rows - 1) * stride)
        chunk.copies = job.copies or highest + ceil_div(chunk.columns, LANES) * LANES > job.size
        if conv_is_plain(job, &chunk):
            conv_plain_chunk(&chunk)
        else:
            conv_apply_weight(job, &chunk, scratch)
            if job.backward:
                conv_add_to_partial(job, &chunk, scratch)
        span.step += chunk.results
        span.rows -= chunk.results


cdef void conv_own_tasks(void* shared, int thread, int threads) noexcept nogil:
    """Runs a fixed share of the tasks, so that a core finds its rows in its cache on each call."""
    cdef const ConvJob* job = <ConvJob*>shared
    cdef Range tasks = share(job.span_count * job.pieces, thread, threads)
    cdef Py_ssize_t index
    for index in range(tasks.start, tasks.stop):
        conv_task(shared, index, thread)


cdef void conv_sum_spans(void* shared, Py_ssize_t k, int thread) noexcept nogil:
    """Finishes row `k` of grad_weight, adding the spans in order."""
    cdef const ConvJob* job = <ConvJob*>shared
    cdef Rows shares = rows_from(job.partial, k, job.context)
    cdef real* target = row_at(job.grad_weight, k)
    cdef Py_ssize_t i, span, left
    cdef vec total
    for i from 0 <= i < job.width by LANES:
        left = job.width - i
        total = load_up_to(shares.data + i, left, 0)
        for span in range(1, job.span_count):
            total = total + load_up_to(row_at(shares, span) + i, left, 0)
        if job.add_grad_weight:
            total = load_up_to(target + i, left, 0) + total
        store_up_to(target + i, left, total)


cdef int conv_divide(ConvJob* job, Py_ssize_t rows, int threads) noexcept nogil:
    """Divides the work and returns the threads to use."""
    cdef Py_ssize_t context = job.context, strips = ceil_div(job.width, LANES)
    cdef double work = <double>rows * strips * (context + CONV_MOVE)
    threads = useful_threads(threads, 2 * work if job.backward else work)

    # Chunks and spans fix the order of grad_weight's sum, so only the sizes may decide them there.
    # Narrow rows need spans to occupy threads, and long batches need them to keep the sum accurate.
    cdef bint wide = job.width >= CONV_WIDE
    if wide and context <= CONV_SHORT:  # few rows at a time, which the hardware can follow
        job.sweep = CONV_TILE // 2
        job.chunk = job.sweep if context <= CONV_TAPS else CONV_TILE
    else:  # four times the context, as each chunk reads that many rows again, within bounds
        job.chunk = min(max(4 * context, CONV_SPAN), 5 * CONV_SPAN)
        job.chunk -= job.chunk % (2 * CONV_TILE)
        job.sweep = 2 * CONV_TILE if wide else job.chunk
    job.chunk = min(job.chunk, rows)
    cdef Py_ssize_t spans = threads
    if job.backward:
        spans = CONV_SPANS * CONV_WIDE // max(job.width, <Py_ssize_t>CONV_WIDE)
    job.span_count = max(1, min(spans, rows // (CONV_SPAN + context)))
    if job.backward:
        job.span_count = max(job.span_count, rows // (CONV_SUMMED + 16 * context))

    cdef Py_ssize_t window_rows = 2 * (context + 2 * CONV_TILE)
    cdef Py_ssize_t pieces = max(
        ceil_div(strips * window_rows * sizeof(vec), CONV_WINDOW), ceil_div(threads, job.span_count)
    )
    job.piece_width = ceil_div(strips, pieces) * LANES
    job.pieces = ceil_div(job.width, job.piece_width)

    job.copies = context > CONV_SHORT and job.stride * sizeof(real) % CONV_SAME_SET == 0
    job.is_large = rows * job.width * sizeof(real) > CONV_LARGE
    return min(threads, job.span_count * job.pieces)


cdef void conv_cut_spans(ConvJob* job, Py_ssize_t rows) noexcept nogil:
    cdef Py_ssize_t span, sequence = 0, before = 0
    cdef Range part
    for span in range(job.span_count):
        part = share(rows, span, job.span_count)
        while before < part.start and before + job.lengths[sequence] <= part.start:
            before += job.lengths[sequence]
            sequence += 1
        job.spans[span] = ConvSpan(sequence, part.start - before, part.stop - part.start)


cdef size_t conv_place(ConvJob* job, int threads, char* memory) noexcept nogil:
    """Lays out the workspace and returns its end, which without `memory` is its size."""
    cdef Arena arena = Arena(<uintptr_t>memory)
    cdef ConvScratch scratch
    cdef int thread
    job.spans = <ConvSpan*>take_bytes(&arena, job.span_count * sizeof(ConvSpan))
    job.scratch = <ConvScratch*>take_bytes(&arena, threads * sizeof(ConvScratch))
    job.partial = take_rows(&arena, job.span_count * job.context if job.backward else 0, job.width)
    for thread in range(threads):
        scratch.weight = take_rows(&arena, job.context, job.piece_width)
        scratch.signal = take_rows(&arena, job.chunk + job.context, job.piece_width)
        scratch.x = take_rows(&arena, job.chunk if job.backward else 0, job.piece_width)
        if memory:
            job.scratch[thread] = scratch
    return arena.next


def row_conv(
    signal, layout, weight, result, *, int threads, bint add_result=False, Py_ssize_t past=0,
    Py_ssize_t held=0, x=None, grad_weight=None, bint add_grad_weight=False,
):
    """The forward pass, or with `x` and `grad_weight` the backward pass. Padding is not written.

    The last `held` rows of the batch are read, but have no row in `result`.
    """
    cdef ConvJob job
    cdef View rows_in = view_of(signal), taps = view_of(weight), lengths = view_of(layout.lengths)
    job.width = taps.width
    if job.width == 0:
        return
    job.context = taps.plane_size // job.width
    job.past = past
    job.weight = Rows(<real*>taps.data, job.width)
    job.grad_weight = rows_of(grad_weight)
    job.signal = <real*>rows_in.data
    job.size = rows_in.bytes // sizeof(real)
    job.x = <real*>view_of(x).data
    job.backward = x is not None
    job.result = <real*>view_of(result).data
    job.lengths = <int64_t*>lengths.data
    job.starts = <int64_t*>view_of(layout.starts).data
    job.stride = <Py_ssize_t>layout.stride * job.width
    job.add_result = add_result
    job.add_grad_weight = add_grad_weight
    cdef Py_ssize_t n, rows = -held
    for n in range(lengths.width):
        rows += job.lengths[n]
    threads = conv_divide(&job, rows, threads)
    cdef Buffer workspace = Buffer(conv_place(&job, threads, NULL))
    conv_place(&job, threads, workspace.data)
    with nogil:
        conv_cut_spans(&job, rows)
        if job.is_large:  # nothing stays in a cache, so whichever thread is free goes next
            run_tasks(conv_task, &job, job.span_count * job.pieces, threads)
        else:
            run_team(conv_own_tasks, &job, threads)
        if job.backward:
            n = job.span_count * job.context * ceil_div(job.width, LANES)
            run_tasks(conv_sum_spans, &job, job.context, useful_threads(threads, 4.0 * n))
