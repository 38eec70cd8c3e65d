# The CTC loss of a batch, and its gradient: a softmax of every row, then a lattice per sequence.

from libc.math cimport NAN, isnan

cdef struct CtcJob:
    const real* logits  # (rows, classes)
    Py_ssize_t rows, classes, blank
    const int64_t* offsets
    const int64_t* labels
    const int64_t* label_offsets
    real* peaks         # (rows,): the largest logit
    real* totals        # (rows,): the sum of exp(logit - peak)
    real* loss          # (sequences,)
    real* grad          # like logits, or NULL
    CtcStates* workspace
    Py_ssize_t workspace_size  # of each thread


cdef Py_ssize_t ctc_lay_out(
    CtcLattice* lattice, const CtcJob* job, Py_ssize_t sequence, CtcStates* workspace
) noexcept nogil:
    """Lays out a sequence's lattice and returns the size that it needs of the workspace."""
    cdef Py_ssize_t first = job.offsets[sequence]
    lattice.logits = job.logits + first * job.classes
    lattice.peaks = job.peaks + first
    lattice.labels = job.labels + job.label_offsets[sequence]
    lattice.steps = job.offsets[sequence + 1] - first
    lattice.label_count = job.label_offsets[sequence + 1] - job.label_offsets[sequence]
    lattice.classes = job.classes
    lattice.blank = job.blank
    if lattice.label_count > lattice.steps:
        return 0
    return ctc_place(lattice, job.grad != NULL, workspace)


cdef void ctc_sequence_task(void* argument, Py_ssize_t sequence, int thread) noexcept nogil:
    cdef const CtcJob* job = <CtcJob*>argument
    cdef CtcLattice lattice
    cdef CtcStates* workspace = job.workspace + thread * job.workspace_size
    cdef bint fits = ctc_lay_out(&lattice, job, sequence, workspace) > 0
    cdef Py_ssize_t first = job.offsets[sequence], i
    cdef real* grad = job.grad + first * job.classes if job.grad else NULL
    cdef double loss = 0, product = 1
    for i in range(first, first + lattice.steps):
        product *= job.totals[i]
        if product > 1e250:
            loss += log(product)
            product = 1
    loss += log(product)
    if not isnan(loss):
        loss = loss - ctc_sum_paths(&lattice, grad) if fits else INFINITY
    if loss > 1e15:  # the lattice's exponents are no longer exact, so neither is the gradient
        loss = INFINITY
    job.loss[sequence] = NAN if isnan(loss) else max(loss, 0.0)
    cdef real fill = NAN if isnan(loss) else 0
    if grad and not loss < INFINITY:
        for i in range(lattice.steps * job.classes):
            grad[i] = fill


cdef inline Py_ssize_t ctc_task_rows(Py_ssize_t classes) noexcept nogil:
    return ceil_div(SOFTMAX_TASK, classes)


cdef void ctc_run_rows(
    Task task, void* job, Py_ssize_t rows, Py_ssize_t classes, int threads, double cost_of_vector
) noexcept nogil:
    threads = useful_threads(threads, cost_of_vector * rows * (ceil_div(classes, LANES) + 1))
    run_tasks(task, job, ceil_div(rows, ctc_task_rows(classes)), threads)


cdef void ctc_softmax_task(void* argument, Py_ssize_t index, int thread) noexcept nogil:
    """Each row's peak and total. The gradient starts as the softmax."""
    cdef const CtcJob* job = <CtcJob*>argument
    cdef Range rows = piece(job.rows, ctc_task_rows(job.classes), index)
    cdef Py_ssize_t count = job.classes, group = softmax_group(count), first, stop, row, i
    cdef const real* x
    cdef real* out
    cdef vec peak, scale
    while rows.start < rows.stop:
        first = rows.start
        stop = rows.start = min(first + group, rows.stop)
        for row in range(first, stop):
            job.peaks[row] = first_lane(softmax_peak(job.logits + row * count, count))
        for row in range(first, stop):
            x = job.logits + row * count
            peak = splat(job.peaks[row])
            if job.grad:
                out = job.grad + row * count
                job.totals[row] = softmax_total(SOFTMAX_KEPT, x, out, count, peak)
            else:
                out = <real*>x  # only prefetched
                job.totals[row] = softmax_total(SOFTMAX_EXP, x, out, count, peak)
        for row in range(first, stop if job.grad else first):
            out = job.grad + row * count
            scale = splat(1 / job.totals[row])
            for i from 0 <= i < count by LANES:
                store_up_to(out + i, count - i, load_up_to(out + i, count - i, 0) * scale)


def ctc_loss(
    const real[:, ::1] logits, *, const int64_t[::1] offsets,
    const int64_t[::1] labels, const int64_t[::1] label_offsets, Py_ssize_t blank,
    real[::1] loss, real[:, ::1] grad, int threads,
):
    """Writes each sequence's loss and, unless `grad` is None, the gradient of their sum."""
    cdef CtcJob job
    job.logits = &logits[0, 0]
    job.rows = logits.shape[0]
    job.classes = logits.shape[1]
    job.blank = blank
    job.offsets = &offsets[0]
    job.labels = &labels[0]
    job.label_offsets = &label_offsets[0]
    cdef Buffer by_row = Buffer(2 * job.rows * sizeof(real))
    job.peaks = <real*>by_row.data
    job.totals = job.peaks + job.rows
    job.loss = &loss[0]
    job.grad = NULL if grad is None else &grad[0, 0]

    cdef CtcLattice lattice
    cdef Py_ssize_t sequences = loss.shape[0], sequence, size
    cdef double work = 0
    job.workspace_size = 0
    for sequence in range(sequences):
        size = ctc_lay_out(&lattice, &job, sequence, NULL)
        if size:
            job.workspace_size = max(job.workspace_size, size)
            work += (250.0 if job.grad else 100.0) * lattice.steps * lattice.width
    cdef int aligners = max(1, min(useful_threads(threads, work), sequences))
    cdef Buffer workspace = Buffer(aligners * job.workspace_size * sizeof(CtcStates))
    job.workspace = <CtcStates*>workspace.data
    with nogil:
        ctc_run_rows(ctc_softmax_task, &job, job.rows, job.classes, threads, SOFTMAX_COST)
        run_tasks(ctc_sequence_task, &job, sequences, aligners)
