# The plain scan, h = a * h + b, and its gradient. A task is one sequence by a panel of channels.

cdef enum:
    SCAN_VECTORS = 256  # the most in a task, whose state lies on the stack
    SCAN_MOVE = 12      # vector operations that cost as much as a step's loads and stores

cdef enum:  # what a sweep down a sequence computes
    SCAN_Y
    SCAN_GRAD_B  # against the recurrence, carrying the state's gradient
    SCAN_GRAD_A  # after that, carrying the state

cdef struct ScanJob:
    const Batch* batch
    bint reverse
    Py_ssize_t channels, panel, panels
    Rows state, grad_state
    real* a
    real* b
    real* y       # of the forward pass; the rest are of the backward pass
    real* grad_y
    real* grad_a
    real* grad_b


cdef inline void scan_vector(
    const ScanJob* job, int kind, real* carried, Py_ssize_t at, Py_ssize_t left
) noexcept nogil:
    cdef vec before = load(carried), a = load_up_to(job.a + at, left, 0), result
    if kind == SCAN_GRAD_B:
        result = before + load_up_to(job.grad_y + at, left, 0)
        store(carried, result * a)
        store_up_to(job.grad_b + at, left, result)
        return
    result = madd(a, before, load_up_to(job.b + at, left, 0))
    store(carried, result)
    if kind == SCAN_GRAD_A:
        store_up_to(job.grad_a + at, left, before * load_up_to(job.grad_b + at, left, 0))
    else:
        store_up_to(job.y + at, left, result)


cdef inline void scan_sweep(
    const ScanJob* job, int kind, const Sequence* sequence, Range own, Rows states
) noexcept nogil:
    """Updates the sequence's row of `states`."""
    cdef Py_ssize_t width = own.stop - own.start, whole = width // LANES * LANES, step, row, i
    cdef bint falls = job.reverse != (kind == SCAN_GRAD_B)
    cdef vec vectors[SCAN_VECTORS]
    cdef real* carried = <real*>vectors
    cdef real* kept = row_at(states, sequence.slot) + own.start
    load_blocks(carried, kept, Range(0, ceil_div(width, LANES)), width)
    for step in range(sequence.length):
        row = row_of(job.batch, sequence, step, falls) * job.channels + own.start
        if whole < width:
            scan_vector(job, kind, carried + whole, row + whole, width - whole)
        if falls:  # addresses that only fall, which the hardware can foresee
            for i from whole - LANES >= i >= 0 by LANES:
                scan_vector(job, kind, carried + i, row + i, LANES)
        else:
            for i from 0 <= i < whole by LANES:
                scan_vector(job, kind, carried + i, row + i, LANES)
    copy_reals(kept, carried, width)


cdef void scan_task(void* given, Py_ssize_t task, int _thread) noexcept nogil:
    cdef ScanJob job = (<ScanJob*>given)[0]
    cdef const Sequence* sequence = job.batch.sequences + task // job.panels
    cdef Range own = piece(job.channels, job.panel, task % job.panels)
    if job.grad_y == NULL:
        scan_sweep(&job, SCAN_Y, sequence, own, job.state)
    else:
        scan_sweep(&job, SCAN_GRAD_B, sequence, own, job.grad_state)
        scan_sweep(&job, SCAN_GRAD_A, sequence, own, job.state)


cdef ScanJob scan_job(Schedule schedule, a, b, state, bint reverse) except *:
    cdef ScanJob job
    memset(&job, 0, sizeof(job))
    job.batch = &schedule.batch
    job.reverse = reverse
    job.a, job.b, job.state = rows_of(a).data, rows_of(b).data, rows_of(state)
    job.channels = job.state.stride
    return job


cdef void scan_run(ScanJob* job, int sweeps, int threads) noexcept:
    if job.batch.rows == 0 or job.channels == 0:
        return
    cdef double work = <double>job.batch.rows * ceil_div(job.channels, LANES) * SCAN_MOVE
    threads = useful_threads(threads, sweeps * work)
    # Panels are wide, for the memory's sake, but the longest sequence must not hold up the rest.
    cdef Py_ssize_t panels = max(
        ceil_div(job.channels, SCAN_VECTORS * LANES),
        ceil_div(threads * job.batch.sequences[0].length, job.batch.rows),
    )
    job.panel = ceil_div(ceil_div(job.channels, panels), LINE_REALS) * LINE_REALS
    job.panels = ceil_div(job.channels, job.panel)
    with nogil:
        run_tasks(scan_task, job, job.batch.count * job.panels, threads)


def linear_scan(Schedule schedule, a, b, state, *, y, bint reverse, int threads):
    cdef ScanJob job = scan_job(schedule, a, b, state, reverse)
    job.y = rows_of(y).data
    scan_run(&job, 1, threads)


def linear_scan_grad(
    Schedule schedule, grad_y, a, b, state, *, grad_a, grad_b, grad_state, bint reverse, int threads
):
    cdef ScanJob job = scan_job(schedule, a, b, state, reverse)
    job.grad_y, job.grad_state = rows_of(grad_y).data, rows_of(grad_state)
    job.grad_a, job.grad_b = rows_of(grad_a).data, rows_of(grad_b).data
    scan_run(&job, 2, threads)
