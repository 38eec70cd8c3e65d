# The plain scan, h = a * h + b, and its gradient.
#
# The channels are cut into pieces, and a task takes one piece down one sequence.
#
# If the rows are narrow, that would leave the core idle, as each step waits for the one before.
# A task then runs several independent chains side by side, in registers. A chain is all of a
# sequence's channels or, if there are three at most, one of them.

cdef enum:
    SCAN_VECTORS = 256  # the most in a task, whose state lies on the stack
    SCAN_CHAINS = 8     # in a task
    SCAN_MOVE = 12      # vector operations that cost as much as a step's loads and stores

cdef enum:  # what a sweep down a sequence computes
    SCAN_Y
    SCAN_GRAD_B  # against the recurrence, carrying the state's gradient
    SCAN_GRAD_A  # after that, carrying the state

cdef struct ScanJob:
    const Batch* batch
    bint reverse, is_narrow
    Py_ssize_t channels, piece_width, pieces
    Rows state, grad_state
    real* a
    real* b
    real* y       # of the forward pass; the rest are of the backward pass
    real* grad_y
    real* grad_a
    real* grad_b


cdef inline vec scan_load(const real* source, Py_ssize_t left) noexcept nogil:
    return splat(source[0]) if left == 1 else load_up_to(source, left, 0)


cdef inline void scan_store(real* target, Py_ssize_t left, vec v) noexcept nogil:
    if left == 1:
        target[0] = first_lane(v)
    else:
        store_up_to(target, left, v)


cdef inline vec scan_step(
    const ScanJob* job, int kind, vec before, Py_ssize_t at, Py_ssize_t left
) noexcept nogil:
    """Writes up to a vector of results, and returns what is carried to the next step."""
    cdef vec a = scan_load(job.a + at, left), result
    if kind == SCAN_GRAD_B:
        result = before + scan_load(job.grad_y + at, left)
        scan_store(job.grad_b + at, left, result)
        return result * a
    result = madd(a, before, scan_load(job.b + at, left))
    if kind == SCAN_GRAD_A:
        scan_store(job.grad_a + at, left, before * scan_load(job.grad_b + at, left))
    else:
        scan_store(job.y + at, left, result)
    return result


cdef inline void scan_sweep(
    const ScanJob* job, int kind, const Sequence* sequence, Range own, Rows states
) noexcept nogil:
    """Takes the channels `own` through one sequence, and updates its row of `states`.

    The last vector ends where `own` does. Repeating some channels is quicker than a mask.
    """
    cdef Py_ssize_t width = own.stop - own.start, step, row, i
    cdef Py_ssize_t whole = (width - 1) // LANES * LANES, last = max(width - LANES, 0)
    cdef bint falls = job.reverse != (kind == SCAN_GRAD_B)
    cdef vec vectors[SCAN_VECTORS]
    cdef real* carried = <real*>vectors
    cdef real* kept = row_at(states, sequence.slot) + own.start
    cdef vec tail = load_up_to(kept + last, width - last, 0)
    copy_reals(carried, kept, whole)
    for step in range(sequence.length):
        row = row_of(job.batch, sequence, step, falls) * job.channels + own.start
        if falls:  # addresses that only fall, which the hardware can foresee
            tail = scan_step(job, kind, tail, row + last, width - last)
            for i from whole - LANES >= i >= 0 by LANES:
                store(carried + i, scan_step(job, kind, load(carried + i), row + i, LANES))
        else:
            for i from 0 <= i < whole by LANES:
                store(carried + i, scan_step(job, kind, load(carried + i), row + i, LANES))
            tail = scan_step(job, kind, tail, row + last, width - last)
    copy_reals(kept, carried, whole)
    store_up_to(kept + last, width - last, tail)


cdef inline void scan_chains(
    const ScanJob* job, int kind, Py_ssize_t task, Rows states, Py_ssize_t width
) noexcept nogil:
    """Runs a task's chains side by side, and updates their part of `states`.

    The chains are numbered channel by channel within each sequence.
    """
    cdef bint falls = job.reverse != (kind == SCAN_GRAD_B)
    cdef Py_ssize_t stride = (-1 if falls else 1) * job.batch.stride * job.channels
    cdef Range own = piece(job.batch.count * job.pieces, SCAN_CHAINS, task)
    cdef Py_ssize_t step, number, channel
    cdef Py_ssize_t[SCAN_CHAINS] starts, lengths
    cdef real* kept[SCAN_CHAINS]
    cdef vec carried[SCAN_CHAINS]
    cdef const Sequence* sequence
    cdef int i
    for i in range(SCAN_CHAINS):
        number = min(own.start + i, own.stop - 1)
        sequence = job.batch.sequences + number // job.pieces
        channel = number % job.pieces
        lengths[i] = sequence.length if own.start + i < own.stop else 0
        starts[i] = row_of(job.batch, sequence, 0, falls) * job.channels + channel
        kept[i] = row_at(states, sequence.slot) + channel
        carried[i] = scan_load(kept[i], width)
    for step in range(lengths[0]):
        for i in range(SCAN_CHAINS):
            if step < lengths[i]:
                carried[i] = scan_step(job, kind, carried[i], starts[i] + step * stride, width)
    for i in range(SCAN_CHAINS):
        if lengths[i]:
            scan_store(kept[i], width, carried[i])


cdef inline void scan_part(
    const ScanJob* job, int kind, Py_ssize_t task, Rows states
) noexcept nogil:
    cdef Range own
    if not job.is_narrow:
        own = piece(job.channels, job.piece_width, task % job.pieces)
        scan_sweep(job, kind, job.batch.sequences + task // job.pieces, own, states)
    elif job.piece_width == 1:
        scan_chains(job, kind, task, states, 1)
    else:
        scan_chains(job, kind, task, states, job.channels)


cdef void scan_task(void* given, Py_ssize_t task, int _thread) noexcept nogil:
    cdef ScanJob job = (<ScanJob*>given)[0]
    if job.grad_y == NULL:
        scan_part(&job, SCAN_Y, task, job.state)
    else:
        scan_part(&job, SCAN_GRAD_B, task, job.grad_state)
        scan_part(&job, SCAN_GRAD_A, task, job.state)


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
    # Wide pieces read memory faster, but the longest sequence must not hold up the rest.
    cdef Py_ssize_t pieces = max(
        ceil_div(job.channels, SCAN_VECTORS * LANES),
        ceil_div(threads * job.batch.sequences[0].length, job.batch.rows),
    )
    job.piece_width = ceil_div(ceil_div(job.channels, pieces), LINE_REALS) * LINE_REALS
    job.is_narrow = job.channels <= max(LANES, 3)
    if job.is_narrow:
        job.piece_width = 1 if job.channels <= 3 else LANES
    job.pieces = ceil_div(job.channels, job.piece_width)
    cdef Py_ssize_t tasks = job.batch.count * job.pieces
    if job.is_narrow:
        tasks = ceil_div(tasks, SCAN_CHAINS)
    with nogil:
        run_tasks(scan_task, job, tasks, threads)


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
