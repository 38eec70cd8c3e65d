# The gradients of a dense layer's weights: deltas.T @ windows, and the deltas' column sums.
#
# A task owns some outputs and a panel of the windows' columns, and walks all the windows in chunks
# of one size. So a sum has one order, however the tasks are cut.

cdef enum:
    GRADIENT_CHUNK = 256
    GRADIENT_PANEL_STRIPS = 192 // LANES

cdef struct DenseGradientJob:
    Windows windows
    Rows deltas        # (rows, outputs), laid out as the result
    Rows weight        # (outputs, depth filled out to whole vectors)
    real* bias         # (outputs,), or NULL
    Py_ssize_t panels
    Py_ssize_t parts   # of the outputs
    Rows spaces        # a DenseGradientSpace's memory for each thread

cdef struct DenseGradientSpace:
    const real** deltas   # (chunk,): each window's row
    real* window          # (a panel's columns,)
    PackedMatrix windows  # (chunk, a panel's columns)
    real* block           # (chunk, LANES): the deltas of one block of outputs


cdef inline DenseGradientSpace take_gradient_space(Arena* arena) noexcept nogil:
    cdef DenseGradientSpace space
    space.deltas = <const real**>take_bytes(arena, GRADIENT_CHUNK * sizeof(real*))
    space.window = take_rows(arena, 1, (GRADIENT_PANEL_STRIPS + 1) * LANES).data
    space.windows = take_matrix(arena, GRADIENT_PANEL_STRIPS, GRADIENT_CHUNK)
    space.block = take_rows(arena, 1, GRADIENT_CHUNK * LANES).data
    return space


cdef void dense_gradient_task(void* given, Py_ssize_t index, int thread) noexcept nogil:
    cdef const DenseGradientJob* job = <DenseGradientJob*>given
    cdef const Windows* windows = &job.windows
    cdef Arena arena = Arena(<uintptr_t>row_at(job.spaces, thread))
    cdef DenseGradientSpace space = take_gradient_space(&arena)
    cdef Py_ssize_t outputs = job.deltas.stride
    cdef Range blocks = share(ceil_div(outputs, LANES), index % job.parts, job.parts)
    cdef Range panel = share(job.weight.stride // LANES, index // job.parts, job.panels)
    cdef Range columns = Range(
        panel.start * LANES, min(panel.stop * LANES, windows.taps * windows.x.stride)
    )
    cdef WindowCursor at = WindowCursor(0, 0)
    cdef PackedMatrix operands
    cdef Product product
    product.a = Rows(space.block, 1)
    product.a_step = LANES
    product.b = &operands
    product.strips = Range(0, panel.stop - panel.start)
    cdef Py_ssize_t first, row, step, unit
    cdef vec total, delta

    for first from 0 <= first < windows.count by GRADIENT_CHUNK:
        operands = first_rows(&space.windows, min(windows.count - first, <int64_t>GRADIENT_CHUNK))
        for row in range(operands.depth):
            step = seek_window(windows, &at, first + row)
            space.deltas[row] = row_at(job.deltas, row_of_step(&windows.target, at.sequence, step))
            copy_window(space.window, windows, at.sequence, step, columns)
            set_row(&operands, row, product.strips, space.window, columns.stop - columns.start)
        for unit from blocks.start * LANES <= unit < blocks.stop * LANES by LANES:
            product.rows = min(outputs - unit, <Py_ssize_t>LANES)
            total = splat(0)
            for row in range(operands.depth):
                delta = load_up_to(space.deltas[row] + unit, product.rows, 0)
                store(space.block + row * LANES, delta)
                total = total + delta
            product.c = columns_from(rows_from(job.weight, unit, 1), columns.start)
            product.addend = product.c
            gemm(&product, False)
            if job.bias != NULL and panel.start == 0:
                total = total + load_up_to(job.bias + unit, product.rows, 0)
                store_up_to(job.bias + unit, product.rows, total)


cdef struct DeltaJob:
    const real* grad_y
    const real* slopes
    real* deltas
    Py_ssize_t size


cdef void multiply_share(void* given, int thread, int threads) noexcept nogil:
    cdef const DeltaJob* job = <DeltaJob*>given
    cdef Range own = share(job.size, thread, threads)
    cdef Py_ssize_t i
    for i in range(own.start, own.stop):
        job.deltas[i] = job.grad_y[i] * job.slopes[i]


def dense_deltas(grad_y, slopes, *, deltas, int threads):
    """Writes deltas = grad_y * slopes. NumPy would follow the caller's floating-point mode."""
    cdef DeltaJob job = DeltaJob(
        rows_of(grad_y).data, rows_of(slopes).data, rows_of(deltas).data, deltas.size
    )
    with nogil:
        run_team(multiply_share, &job, useful_threads(threads, job.size))


def add_dense_gradients(x, windows, deltas, *, grad_weight, grad_bias, int threads):
    cdef DenseGradientJob job
    describe_windows(&job.windows, x, windows)
    job.deltas = rows_of(deltas)
    job.weight = rows_of(grad_weight)
    job.bias = rows_of(grad_bias).data
    assert job.weight.stride == whole_vectors(job.windows.taps * job.windows.x.stride)
    assert len(grad_weight) == job.deltas.stride
    cdef Py_ssize_t strips = job.weight.stride // LANES
    threads = useful_threads(threads, <double>job.windows.count * job.deltas.stride * strips)
    job.panels = ceil_div(strips, GRADIENT_PANEL_STRIPS)
    job.parts = 1
    while job.panels * job.parts % threads and job.panels * job.parts < 4 * threads:
        job.parts += 1
    job.parts = min(job.parts, ceil_div(job.deltas.stride, LANES))

    cdef Arena arena = Arena(0)
    take_gradient_space(&arena)
    cdef Buffer memory = Buffer(threads * arena.next)
    job.spaces = Rows(<real*>memory.data, arena.next // sizeof(real))
    with nogil:
        run_tasks(dense_gradient_task, &job, job.panels * job.parts, threads)
