# The entries of the selective scan, and the division of its work.
#
# The channels are cut into pieces of SELECTIVE_WIDTH. The pieces are divided into parts, and the
# sequences into shares. A task runs one part of the channels on one share of the sequences.
#
# In the backward pass, each part has its own sums for the gradients of B and C, and each share has
# its own for those of A, D and delta_bias. These are added in order at the end. So that the bits do
# not change, the parts and shares do not depend on the threads there, nor the parts on the batch.
# These sums and the checkpoints together are smaller than the inputs, rounded up to whole pieces.

cdef enum:
    SELECTIVE_PARTS = 16  # the most parts in the backward pass
    SELECTIVE_TASKS = 32  # enough to occupy the threads in the backward pass
    SELECTIVE_COST = 16   # vector operations for each order of a step

cdef struct SelectiveJob:
    SelectiveScan scan
    SelectiveArrays results  # the gradients
    bint backward
    Py_ssize_t pieces, parts, shares
    Py_ssize_t part_size     # reals in B, padding and all
    real* part_sums          # (parts - 1, 2, part_size): the first part writes to `results`
    vec* share_sums          # (shares, pieces, N + 2, SELECTIVE_VECTORS)
    vec* workspaces          # for each thread: A, a state, and any checkpoints
    Py_ssize_t workspace_size


cdef inline vec* share_sums_of(
    const SelectiveJob* job, Py_ssize_t number, Py_ssize_t piece_number
) noexcept nogil:
    cdef Py_ssize_t size = (job.scan.orders + 2) * SELECTIVE_VECTORS
    return job.share_sums + (number * job.pieces + piece_number) * size


cdef inline void choose_channels(
    const SelectiveScan* scan, SelectiveChannels* channels, Py_ssize_t number
) noexcept nogil:
    channels.first = number * SELECTIVE_WIDTH
    channels.width = min(scan.channels - channels.first, <Py_ssize_t>SELECTIVE_WIDTH)


cdef inline void load_channels(
    const SelectiveChannels* channels, vec* vectors, const real* source
) noexcept nogil:
    memset(vectors, 0, SELECTIVE_WIDTH * sizeof(real))
    if source != NULL:
        copy_reals(<real*>vectors, source + channels.first, channels.width)


cdef void selective_task(void* given, Py_ssize_t task, int thread) noexcept nogil:
    cdef const SelectiveJob* job = <SelectiveJob*>given
    cdef const SelectiveScan* scan = &job.scan
    cdef Py_ssize_t size = scan.orders * SELECTIVE_VECTORS, part = task % job.parts, number, n
    cdef Range pieces = share(job.pieces, part, job.parts)
    cdef SelectiveChannels channels
    channels.A = job.workspaces + thread * job.workspace_size
    channels.state = channels.A + size
    cdef SelectiveSums sums = SelectiveSums(
        job.results.B, job.results.C, NULL, channels.state, NULL
    )
    sums.checkpoints = channels.state + size
    if job.backward and part > 0:
        sums.B.data = job.part_sums + (part - 1) * 2 * job.part_size
        sums.C.data = sums.B.data + job.part_size
    for n from task // job.parts <= n < scan.batch.count by job.shares:
        channels.sequence = scan.batch.sequences + n
        for number in range(pieces.start, pieces.stop):
            choose_channels(scan, &channels, number)
            load_transposed(scan, &channels, channels.A, scan.inputs.A)
            load_channels(&channels, channels.D, scan.inputs.D)
            load_channels(&channels, channels.delta_bias, scan.inputs.delta_bias)
            if job.backward:
                sums.A = share_sums_of(job, task // job.parts, number)
                selective_backward(scan, &channels, &job.results, &sums)
            else:
                selective_forward(scan, &channels)


cdef inline void add_in_order(
    real* total, const real* terms, Py_ssize_t count, Py_ssize_t stride, Range own
) noexcept nogil:
    cdef Py_ssize_t term, i
    for term in range(count):
        for i in range(own.start, own.stop):
            total[i] += terms[term * stride + i]


cdef void selective_add_sums(void* given, int thread, int threads) noexcept nogil:
    cdef const SelectiveJob* job = <SelectiveJob*>given
    cdef const SelectiveArrays* results = &job.results
    cdef Py_ssize_t size = job.part_size, orders = job.scan.orders, number
    cdef Range own = share(size, thread, threads)
    add_in_order(results.B.data, job.part_sums, job.parts - 1, 2 * size, own)
    add_in_order(results.C.data, job.part_sums + size, job.parts - 1, 2 * size, own)

    cdef SelectiveChannels channels
    cdef real* total
    size = (orders + 2) * SELECTIVE_WIDTH
    own = share(job.pieces, thread, threads)
    for number in range(own.start, own.stop):
        choose_channels(&job.scan, &channels, number)
        total = <real*>share_sums_of(job, 0, number)
        add_in_order(
            total, total + job.pieces * size, job.shares - 1, job.pieces * size, Range(0, size)
        )
        store_transposed(&job.scan, &channels, results.A, <vec*>total)
        total += orders * SELECTIVE_WIDTH
        if results.D != NULL:
            copy_reals(results.D + channels.first, total, channels.width)
        if results.delta_bias != NULL:
            copy_reals(results.delta_bias + channels.first, total + SELECTIVE_WIDTH, channels.width)


cdef int selective_divide(SelectiveJob* job, int threads) noexcept:
    """Sets the parts and shares, and returns the threads to use."""
    cdef const Batch* batch = job.scan.batch
    cdef Py_ssize_t channels = job.scan.channels, orders = job.scan.orders
    cdef Py_ssize_t longest = batch.sequences[0].length
    job.pieces = ceil_div(channels, SELECTIVE_WIDTH)
    cdef double work = <double>batch.rows * job.pieces * SELECTIVE_VECTORS * (orders + 4)
    threads = useful_threads(threads, work * SELECTIVE_COST * (3 if job.backward else 1))
    if not job.backward:
        job.shares = batch.count
        job.parts = min(job.pieces, ceil_div(4 * threads * longest, batch.rows))
        return min(threads, job.shares * job.parts)

    cdef Py_ssize_t affordable = 1 + channels // (2 * orders + 1)
    job.parts = 1
    while 2 * job.parts <= min(job.pieces, affordable, <Py_ssize_t>SELECTIVE_PARTS):
        job.parts *= 2
    job.shares = min(batch.count, SELECTIVE_TASKS // job.parts, 1 + batch.rows // (2 * orders + 4))
    affordable = 1 + batch.rows * channels // (longest * (2 * orders + 1))  # sets of checkpoints
    return min(threads, job.shares * job.parts, affordable)


cdef size_t selective_place(SelectiveJob* job, int threads, char* memory) noexcept:
    """Lays out the workspace and returns its end, which without `memory` is its size."""
    cdef Arena arena = Arena(<uintptr_t>memory)
    cdef Py_ssize_t orders = job.scan.orders, states = 2
    if job.backward:
        states += ceil_div(job.scan.batch.sequences[0].length, SELECTIVE_CHUNK)
        job.part_sums = <real*>take_bytes(
            &arena, (job.parts - 1) * 2 * job.part_size * sizeof(real)
        )
        job.share_sums = <vec*>take_bytes(
            &arena, job.shares * job.pieces * (orders + 2) * SELECTIVE_WIDTH * sizeof(real)
        )
    job.workspace_size = states * orders * SELECTIVE_VECTORS
    job.workspaces = <vec*>take_bytes(&arena, threads * job.workspace_size * sizeof(vec))
    return arena.next


cdef SelectiveArrays selective_arrays(arrays) except *:
    u, delta, A, B, C, D, z, delta_bias, state = arrays
    return SelectiveArrays(
        rows_of(u), rows_of(delta), rows_of(z), rows_of(A), rows_of(B), rows_of(C),
        rows_of(D).data, rows_of(delta_bias).data, rows_of(state),
    )


cdef SelectiveJob selective_job(Schedule schedule, inputs, bint softplus) except *:
    cdef SelectiveJob job
    memset(&job, 0, sizeof(job))
    job.scan.batch = &schedule.batch
    job.scan.inputs = selective_arrays(inputs)
    job.scan.channels, job.scan.orders = job.scan.inputs.u.stride, job.scan.inputs.A.stride
    job.scan.softplus = softplus
    return job


cdef selective_run(SelectiveJob* job, int threads):
    if job.scan.batch.rows == 0 or job.scan.channels == 0:
        return
    threads = selective_divide(job, threads)
    cdef Buffer memory = Buffer(selective_place(job, threads, NULL))
    selective_place(job, threads, memory.data)
    with nogil:
        memset(memory.data, 0, <char*>job.workspaces - memory.data)
        run_tasks(selective_task, job, job.shares * job.parts, threads)
        if job.backward:
            threads = useful_threads(threads, <char*>job.workspaces - memory.data >> 2)
            run_team(selective_add_sums, job, threads)


def selective_scan(Schedule schedule, inputs, *, y, bint softplus, int threads):
    cdef SelectiveJob job = selective_job(schedule, inputs, softplus)
    job.scan.y = rows_of(y)
    selective_run(&job, threads)


def selective_scan_grad(
    Schedule schedule, grad_y, inputs, *, gradients, bint softplus, int threads
):
    cdef SelectiveJob job = selective_job(schedule, inputs, softplus)
    job.backward = True
    job.scan.grad_y = rows_of(grad_y)
    job.results = selective_arrays(gradients)
    job.part_size = inputs.B.size
    selective_run(&job, threads)
