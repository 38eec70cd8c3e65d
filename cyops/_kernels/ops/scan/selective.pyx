# The entries of the selective scan. A task is a share of the sequences by a band of the panels.
#
# Going back, each band has its own sums for B and C, and each share its own for A, D and
# delta_bias. They are added in order, so the sizes alone decide the bands and shares there, and the
# batch has no say in the bands. With the checkpoints, they are smaller than whole panels' inputs.

cdef enum:
    SELECTIVE_BANDS = 16  # the most, going back
    SELECTIVE_TASKS = 32  # enough to occupy the threads, going back
    SELECTIVE_COST = 16   # vector operations for each order of a step

cdef struct SelectiveJob:
    SelectiveScan scan
    SelectiveArrays results  # the gradients
    bint backward
    Py_ssize_t panels, bands, shares
    Py_ssize_t band_size     # reals in B, padding and all
    real* band_sums          # (bands - 1, 2, band_size): the first band has the results themselves
    vec* share_sums          # (shares, panels, N + 2, SELECTIVE_VECTORS)
    vec* workspaces          # for each thread: A, a state, and any checkpoints
    Py_ssize_t workspace_size


cdef inline vec* share_sums_of(
    const SelectiveJob* job, Py_ssize_t number, Py_ssize_t panel
) noexcept nogil:
    cdef Py_ssize_t size = (job.scan.orders + 2) * SELECTIVE_VECTORS
    return job.share_sums + (number * job.panels + panel) * size


cdef inline void choose_panel(
    const SelectiveScan* scan, SelectivePanel* panel, Py_ssize_t number
) noexcept nogil:
    panel.first = number * SELECTIVE_PANEL
    panel.width = min(scan.channels - panel.first, <Py_ssize_t>SELECTIVE_PANEL)


cdef inline void load_channels(
    const SelectivePanel* panel, vec* vectors, const real* channels
) noexcept nogil:
    memset(vectors, 0, SELECTIVE_PANEL * sizeof(real))
    if channels != NULL:
        copy_reals(<real*>vectors, channels + panel.first, panel.width)


cdef void selective_task(void* given, Py_ssize_t task, int thread) noexcept nogil:
    cdef const SelectiveJob* job = <SelectiveJob*>given
    cdef const SelectiveScan* scan = &job.scan
    cdef Py_ssize_t size = scan.orders * SELECTIVE_VECTORS, band = task % job.bands, number, n
    cdef Range panels = share(job.panels, band, job.bands)
    cdef SelectivePanel panel
    panel.A = job.workspaces + thread * job.workspace_size
    panel.state = panel.A + size
    cdef SelectiveSums sums = SelectiveSums(job.results.B, job.results.C, NULL, panel.state, NULL)
    sums.checkpoints = panel.state + size
    if job.backward and band > 0:
        sums.B.data = job.band_sums + (band - 1) * 2 * job.band_size
        sums.C.data = sums.B.data + job.band_size
    for n from task // job.bands <= n < scan.batch.count by job.shares:
        panel.sequence = scan.batch.sequences + n
        for number in range(panels.start, panels.stop):
            choose_panel(scan, &panel, number)
            panel_load(scan, &panel, panel.A, scan.inputs.A)
            load_channels(&panel, panel.D, scan.inputs.D)
            load_channels(&panel, panel.delta_bias, scan.inputs.delta_bias)
            if job.backward:
                sums.A = share_sums_of(job, task // job.bands, number)
                selective_backward(scan, &panel, &job.results, &sums)
            else:
                selective_forward(scan, &panel)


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
    cdef Py_ssize_t size = job.band_size, orders = job.scan.orders, number
    cdef Range own = share(size, thread, threads)
    add_in_order(results.B.data, job.band_sums, job.bands - 1, 2 * size, own)
    add_in_order(results.C.data, job.band_sums + size, job.bands - 1, 2 * size, own)

    cdef SelectivePanel panel
    cdef real* total
    size = (orders + 2) * SELECTIVE_PANEL
    own = share(job.panels, thread, threads)
    for number in range(own.start, own.stop):
        choose_panel(&job.scan, &panel, number)
        total = <real*>share_sums_of(job, 0, number)
        add_in_order(
            total, total + job.panels * size, job.shares - 1, job.panels * size, Range(0, size)
        )
        panel_store(&job.scan, &panel, results.A, <vec*>total)
        total += orders * SELECTIVE_PANEL
        if results.D != NULL:
            copy_reals(results.D + panel.first, total, panel.width)
        if results.delta_bias != NULL:
            copy_reals(results.delta_bias + panel.first, total + SELECTIVE_PANEL, panel.width)


cdef int selective_divide(SelectiveJob* job, int threads) noexcept:
    """Sets the bands and shares, and returns the threads to use."""
    cdef const Batch* batch = job.scan.batch
    cdef Py_ssize_t channels = job.scan.channels, orders = job.scan.orders
    cdef Py_ssize_t longest = batch.sequences[0].length
    job.panels = ceil_div(channels, SELECTIVE_PANEL)
    cdef double work = <double>batch.rows * job.panels * SELECTIVE_VECTORS * (orders + 4)
    threads = useful_threads(threads, work * SELECTIVE_COST * (3 if job.backward else 1))
    if not job.backward:
        job.shares = batch.count
        job.bands = min(job.panels, ceil_div(4 * threads * longest, batch.rows))
        return min(threads, job.shares * job.bands)

    cdef Py_ssize_t affordable = 1 + channels // (2 * orders + 1)
    job.bands = 1
    while 2 * job.bands <= min(job.panels, affordable, <Py_ssize_t>SELECTIVE_BANDS):
        job.bands *= 2
    job.shares = min(batch.count, SELECTIVE_TASKS // job.bands, 1 + batch.rows // (2 * orders + 4))
    affordable = 1 + batch.rows * channels // (longest * (2 * orders + 1))  # sets of checkpoints
    return min(threads, job.shares * job.bands, affordable)


cdef size_t selective_place(SelectiveJob* job, int threads, char* memory) noexcept:
    """Lays out the workspace and returns its end, which without `memory` is its size."""
    cdef Arena arena = Arena(<uintptr_t>memory)
    cdef Py_ssize_t orders = job.scan.orders, states = 2
    if job.backward:
        states += ceil_div(job.scan.batch.sequences[0].length, SELECTIVE_CHUNK)
        job.band_sums = <real*>take_bytes(
            &arena, (job.bands - 1) * 2 * job.band_size * sizeof(real)
        )
        job.share_sums = <vec*>take_bytes(
            &arena, job.shares * job.panels * (orders + 2) * SELECTIVE_PANEL * sizeof(real)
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
        run_tasks(selective_task, job, job.shares * job.bands, threads)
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
    job.band_size = inputs.B.size
    selective_run(&job, threads)
