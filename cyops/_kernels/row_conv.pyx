# Row convolution and its gradients. Each is a correlation down one column of vectors, a strip:
#
#     result[i] = sum over k, in rising order, of taps[k] * signal[i + k]
#
#     result         signal                    taps
#     out            x                         weight
#     grad_x         grad_out, last row first  weight
#     grad_weight    grad_out, last row first  x, last row first
#
# A task takes a band of rows by a panel of strips. It copies a chunk of rows at a time into
# contiguous strips, because rows at their own stride are unaligned and collide in the cache.

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc

cdef extern from * nogil:
    void conv_unroll "_Pragma(\"GCC unroll 32\") //"()

cdef enum:
    CONV_TILE = 5    # tiles are 1, 2 or 4 times this many results
    CONV_TAPS = 4    # taps held in registers
    CONV_BANDS = 16  # at most

cdef struct ConvBand:
    Py_ssize_t sequence  # where it begins
    Py_ssize_t step
    Py_ssize_t rows

cdef struct ConvJob:
    const real* signal
    const real* weight
    const real* x        # NULL in the forward pass
    real* result
    real* grad_weight
    const int64_t* lengths
    const int64_t* starts
    Py_ssize_t stride    # reals from one step to the next
    Py_ssize_t width
    Py_ssize_t context
    bint add_result
    bint add_grad_weight
    Py_ssize_t chunk     # rows
    Py_ssize_t pitch     # vectors from one copied strip to the next
    Py_ssize_t strips
    Py_ssize_t panels
    Py_ssize_t band_count
    ConvBand bands[CONV_BANDS]
    vec* partial         # (bands, strips, context): each band's share of grad_weight
    vec* scratch         # (threads, scratch_size)
    Py_ssize_t scratch_size


cdef inline void conv_apply_taps(
    vec* sums, int height, const vec* taps, int count, const vec* signal, Py_ssize_t rows
) noexcept nogil:
    """Loads each row once for all `count` taps. Terms past the last row are left out, not zero."""
    cdef vec held[CONV_TAPS]
    cdef vec value
    cdef int k, row = 0
    for k in range(count):
        held[k] = taps[k]
    conv_unroll()
    while row < height + count - 1:
        if row >= rows:
            return
        value = signal[row]
        for k in range(count):
            if 0 <= row - k < height:
                sums[row - k] = madd(held[k], value, sums[row - k])
        row += 1


cdef inline int conv_tile(
    int height, vec* result, Py_ssize_t results, bint add,
    const vec* taps, Py_ssize_t count, const vec* signal, Py_ssize_t rows,
) noexcept nogil:
    cdef vec sums[4 * CONV_TILE]
    cdef Py_ssize_t k = 0
    cdef int i = 0
    conv_unroll()
    while i < height:
        sums[i] = splat(0)
        i += 1
    count = min(count, rows)
    while k + CONV_TAPS <= count and k + height + CONV_TAPS - 1 <= rows:
        conv_apply_taps(sums, height, taps + k, CONV_TAPS, signal + k, height + CONV_TAPS)
        k += CONV_TAPS
    while k + CONV_TAPS <= count:
        conv_apply_taps(sums, height, taps + k, CONV_TAPS, signal + k, rows - k)
        k += CONV_TAPS
    while k < count:
        conv_apply_taps(sums, height, taps + k, 1, signal + k, rows - k)
        k += 1
    i = 0
    conv_unroll()
    while i < height:
        if i >= results:
            break
        result[i] = result[i] + sums[i] if add else sums[i]
        i += 1
    return height


cdef void conv_strip(
    vec* result, Py_ssize_t results, bint add,
    const vec* taps, Py_ssize_t count, const vec* signal, Py_ssize_t rows,
) noexcept nogil:
    """The correlation of `count` taps with `rows` of signal. `result` may be `signal`."""
    cdef int done
    while results > 0:
        if REGISTERS == 32 and results > 3 * CONV_TILE:
            done = conv_tile(4 * CONV_TILE, result, results, add, taps, count, signal, rows)
        elif results > CONV_TILE:
            done = conv_tile(2 * CONV_TILE, result, results, add, taps, count, signal, rows)
        else:
            done = conv_tile(CONV_TILE, result, results, add, taps, count, signal, rows)
        result += done
        signal += done
        results -= done
        rows -= done


cdef void conv_gather(
    vec* strips, Py_ssize_t pitch,
    const real* source, Py_ssize_t stride, Py_ssize_t rows, Py_ssize_t columns,
) noexcept nogil:
    cdef Py_ssize_t row, strip, whole = columns // LANES, rest = columns % LANES
    cdef const real* line
    for row in range(rows):
        line = source + row * stride
        for strip in range(whole):
            strips[strip * pitch + row] = load(line + strip * LANES)
        if rest:
            strips[whole * pitch + row] = load_part(line + whole * LANES, rest, splat(0))


cdef void conv_scatter(
    const vec* strips, Py_ssize_t pitch,
    real* target, Py_ssize_t stride, Py_ssize_t rows, Py_ssize_t columns, bint add,
) noexcept nogil:
    cdef Py_ssize_t row, strip, whole = columns // LANES, rest = columns % LANES
    cdef real* line
    cdef vec value
    for row in range(rows):
        line = target + row * stride
        for strip in range(whole):
            value = strips[strip * pitch + row]
            store(line, load(line) + value if add else value)
            line += LANES
        if rest:
            value = strips[whole * pitch + row]
            store_part(line, rest, load_part(line, rest, value) + value if add else value)


cdef void conv_task(void* shared, Py_ssize_t index, int thread) noexcept nogil:
    cdef const ConvJob* job = <ConvJob*>shared
    cdef ConvBand band = job.bands[index // job.panels]
    cdef Range panel = share(job.strips, index % job.panels, job.panels)
    cdef Py_ssize_t strips = panel.stop - panel.start, first = panel.start * LANES
    cdef Py_ssize_t columns = min(strips * LANES, job.width - first)
    cdef Py_ssize_t context = job.context, pitch = job.pitch
    cdef Py_ssize_t stride = -job.stride if job.x else job.stride
    cdef vec* signal = job.scratch + thread * job.scratch_size
    cdef vec* weight = signal + strips * pitch
    cdef vec* x = weight + strips * context
    cdef vec* partial = NULL
    cdef vec* column
    cdef Py_ssize_t left, results, rows, at, strip, i

    conv_gather(weight, context, job.weight + first, job.width, context, columns)
    if job.x:
        partial = job.partial + (index // job.panels * job.strips + panel.start) * context
        for i in range(strips * context):
            partial[i] = splat(0)
    while band.rows > 0:
        left = job.lengths[band.sequence] - band.step
        if left == 0:
            band.sequence += 1
            band.step = 0
            continue
        results = min(job.chunk, left, band.rows)
        rows = min(results + context - 1, left)
        at = job.starts[band.sequence] * job.width + first
        at += (left - 1 if job.x else band.step) * job.stride
        conv_gather(signal, pitch, job.signal + at, stride, rows, columns)
        if job.x:
            conv_gather(x, job.chunk + 1, job.x + at, stride, results, columns)
        for strip in range(strips):
            column = signal + strip * pitch
            if job.x:
                conv_strip(
                    partial + strip * context, min(context, rows), True,
                    x + strip * (job.chunk + 1), results, column, rows,
                )
            conv_strip(column, results, False, weight + strip * context, context, column, rows)
        conv_scatter(signal, pitch, job.result + at, stride, results, columns, job.add_result)
        band.step += results
        band.rows -= results


cdef void conv_sum_bands(void* shared, Py_ssize_t index, int thread) noexcept nogil:
    """Finishes one panel of grad_weight, adding the bands in order."""
    cdef const ConvJob* job = <ConvJob*>shared
    cdef Range panel = share(job.strips, index, job.panels)
    cdef Py_ssize_t band, i, first = panel.start * LANES
    cdef vec* total = job.partial + panel.start * job.context
    for band in range(1, job.band_count):
        for i in range((panel.stop - panel.start) * job.context):
            total[i] = total[i] + total[band * job.strips * job.context + i]
    conv_scatter(
        total, job.context, job.grad_weight + first, job.width, job.context,
        min(panel.stop * LANES, job.width) - first, job.add_grad_weight,
    )


cdef void conv_cut_bands(ConvJob* job, Py_ssize_t rows) noexcept nogil:
    cdef Py_ssize_t band, sequence = 0, before = 0
    cdef Range part
    for band in range(job.band_count):
        part = share(rows, band, job.band_count)
        while before < part.start and before + job.lengths[sequence] <= part.start:
            before += job.lengths[sequence]
            sequence += 1
        job.bands[band] = ConvBand(sequence, part.start - before, part.stop - part.start)


cdef void* conv_data(array) except? NULL:
    """The memory of a contiguous array, for a fraction of the cost of a memoryview."""
    cdef Py_buffer view
    if array is None:
        return NULL
    PyObject_GetBuffer(array, &view, PyBUF_SIMPLE)
    cdef void* data = view.buf
    PyBuffer_Release(&view)
    return data


def row_conv(
    signal, layout, weight, result, bint add_result, int threads,
    Py_ssize_t held=0, x=None, grad_weight=None, bint add_grad_weight=False,
):
    """The forward pass, or with `x` and `grad_weight` the backward pass. Padding is not touched.

    The last `held` rows of the batch are read, but have no row in `result`.
    """
    cdef ConvJob job
    lengths = layout.lengths
    job.context, job.width = weight.shape
    job.signal = <real*>conv_data(signal)
    job.weight = <real*>conv_data(weight)
    job.x = <real*>conv_data(x)
    job.result = <real*>conv_data(result)
    job.grad_weight = <real*>conv_data(grad_weight)
    job.lengths = <int64_t*>conv_data(lengths)
    job.starts = <int64_t*>conv_data(layout.starts)
    job.stride = <Py_ssize_t>layout.stride * job.width
    job.add_result = add_result
    job.add_grad_weight = add_grad_weight
    if job.width == 0:
        return
    cdef Py_ssize_t n, rows = -held
    for n in range(len(lengths)):
        rows += job.lengths[n]

    # Chunks and bands fix the order of grad_weight's sum, so they must not depend on `threads`.
    job.strips = ceil_div(job.width, LANES)
    job.chunk = min(rows, 80)
    job.pitch = (job.chunk + job.context) | 1
    job.panels = ceil_div(job.strips, 16)
    job.band_count = max(1, min(ceil_div(CONV_BANDS, job.panels), rows // (60 + job.context)))
    conv_cut_bands(&job, rows)

    cdef Py_ssize_t passes = 2 if job.x else 1, tasks = job.band_count * job.panels
    threads = useful_threads(threads, <double>rows * job.strips * (job.context + 12) * passes)
    threads = min(threads, tasks)
    job.scratch_size = (2 * job.pitch + 1) * ceil_div(job.strips, job.panels)
    cdef Py_ssize_t partial_size = job.band_count * job.strips * job.context if job.x else 0
    cdef void* memory = malloc((threads * job.scratch_size + partial_size + 1) * sizeof(vec))
    if memory == NULL:
        raise MemoryError(f"no memory for the workspace of a weight of shape {weight.shape}")
    job.scratch = <vec*>((<size_t>memory // sizeof(vec) + 1) * sizeof(vec))
    job.partial = job.scratch + threads * job.scratch_size
    with nogil:
        run_tasks(conv_task, &job, tasks, threads)
        if job.x:
            run_tasks(conv_sum_bands, &job, job.panels, useful_threads(threads, 4 * partial_size))
    free(memory)
