# CTC as PyTorch defines it: on padded scores that are not normalised here.
#
# The loss needs only the scores of a sequence's blank and labels, so the lattice runs on a copy of
# those: the blank in column 0, and label i in column i + 1. The posteriors are kept in that form.
# Only the gradient visits every class, in one pass, once the upstream gradient is known.

from libc.math cimport NAN, fabs, isnan

cdef struct PaddedCtcJob:
    const real* scores  # (steps, sequences, classes), with the two strides below
    Py_ssize_t step_stride, sequence_stride
    Py_ssize_t steps, sequences, classes, blank
    const int64_t* lengths
    const int64_t* labels
    const int64_t* label_offsets
    real* posteriors    # negated; (steps, 1 + its labels) for each sequence in turn; or NULL
    # For the loss:
    real* loss          # (sequences,)
    char* workspace
    size_t workspace_bytes  # of each thread
    # For the gradient:
    const real* scales  # (sequences,)
    real* grad          # (steps, sequences, classes)


cdef inline bint padded_ctc_is_exact(double logarithm) noexcept nogil:
    """Whether a real can hold this logarithm of a probability with an error well below 1."""
    return fabs(logarithm) < (1e6 if REAL_BITS == 32 else 1e15)


cdef inline real* padded_ctc_posteriors(const PaddedCtcJob* job, Py_ssize_t n) noexcept nogil:
    return job.posteriors + job.steps * (n + job.label_offsets[n])


cdef size_t padded_ctc_lay_out(
    CtcLattice* lattice, const PaddedCtcJob* job, Py_ssize_t sequence, char* workspace
) noexcept nogil:
    """Lays out a sequence's lattice and its copies, and returns the bytes that they need."""
    lattice.steps = job.lengths[sequence]
    lattice.label_count = job.label_offsets[sequence + 1] - job.label_offsets[sequence]
    lattice.classes = lattice.label_count + 1
    lattice.blank = 0
    cdef Py_ssize_t tables = ctc_place(lattice, job.posteriors != NULL, <CtcStates*>workspace)
    cdef uintptr_t labels = <uintptr_t>workspace + tables * sizeof(CtcStates)
    cdef uintptr_t peaks = labels + lattice.label_count * sizeof(int64_t)
    cdef uintptr_t logits = peaks + lattice.steps * sizeof(real)
    lattice.labels = <int64_t*>labels
    lattice.peaks = <real*>peaks
    lattice.logits = <real*>logits
    return logits + lattice.steps * lattice.classes * sizeof(real) - <uintptr_t>workspace


cdef double padded_ctc_gather(
    CtcLattice* lattice, const PaddedCtcJob* job, Py_ssize_t sequence
) noexcept nogil:
    """Fills the copies. Returns the sum of the peaks, or NaN if the lattice cannot take them."""
    cdef const int64_t* labels = job.labels + job.label_offsets[sequence]
    cdef int64_t* columns = <int64_t*>lattice.labels
    cdef Py_ssize_t count = lattice.classes, step, i
    for i in range(lattice.label_count):
        if labels[i] == job.blank:
            return NAN
        # A repeat shares its column, which is how the lattice knows it for one.
        columns[i] = columns[i - 1] if i and labels[i] == labels[i - 1] else i + 1

    cdef const real* scores
    cdef real* row
    for step in range(lattice.steps):
        scores = job.scores + step * job.step_stride + sequence * job.sequence_stride
        row = <real*>lattice.logits + step * count
        row[0] = scores[job.blank]
        for i in range(lattice.label_count):
            row[i + 1] = scores[labels[i]]

    cdef double total = 0
    cdef vec faults = splat(0)  # becomes NaN if a score is
    for step in range(lattice.steps):
        row = <real*>lattice.logits + step * count
        (<real*>lattice.peaks)[step] = first_lane(softmax_peak(row, count))
        if not padded_ctc_is_exact(lattice.peaks[step]):
            return NAN
        total += lattice.peaks[step]
        for i from 0 <= i < count by LANES:
            faults = faults + clamp(load_up_to(row + i, count - i, 0), 0, 0)
    return total + first_lane(sum_lanes(faults))


cdef void padded_ctc_loss_task(void* argument, Py_ssize_t sequence, int thread) noexcept nogil:
    cdef const PaddedCtcJob* job = <PaddedCtcJob*>argument
    cdef CtcLattice lattice
    job.loss[sequence] = NAN
    padded_ctc_lay_out(&lattice, job, sequence, job.workspace + thread * job.workspace_bytes)
    cdef double peaks = padded_ctc_gather(&lattice, job, sequence)
    if isnan(peaks):
        return
    cdef real* posteriors = padded_ctc_posteriors(job, sequence) if job.posteriors else NULL
    cdef double paths = ctc_sum_paths(&lattice, posteriors)
    if padded_ctc_is_exact(paths):
        job.loss[sequence] = 0 - (peaks + paths)


cdef void padded_ctc_grad_task(void* argument, Py_ssize_t index, int thread) noexcept nogil:
    cdef const PaddedCtcJob* job = <PaddedCtcJob*>argument
    cdef Range rows = piece(job.steps * job.sequences, ctc_task_rows(job.classes), index)
    cdef Py_ssize_t count = job.classes, row, step, sequence, label_count, i
    cdef const real* scores
    cdef const real* posteriors
    cdef const int64_t* labels
    cdef real* grad
    cdef real scale
    cdef vec root
    for row in range(rows.start, rows.stop):
        step = row // job.sequences
        sequence = row % job.sequences
        grad = job.grad + row * count
        if step >= job.lengths[sequence]:
            for i in range(count):
                grad[i] = 0
            continue
        scores = job.scores + step * job.step_stride + sequence * job.sequence_stride
        scale = job.scales[sequence]
        for i from 0 <= i < count by LANES:
            # Squared, so that it overflows where exp does: vexp stops short of that.
            root = vexp(load_up_to(scores + i, count - i, 0) * splat(0.5))
            store_up_to(grad + i, count - i, root * root * splat(scale))
        labels = job.labels + job.label_offsets[sequence]
        label_count = job.label_offsets[sequence + 1] - job.label_offsets[sequence]
        posteriors = padded_ctc_posteriors(job, sequence) + step * (label_count + 1)
        grad[job.blank] += scale * posteriors[0]
        for i in range(label_count):
            grad[labels[i]] += scale * posteriors[i + 1]


cdef PaddedCtcJob padded_ctc_job(const real[:, :, :] scores, batch, posteriors) except *:
    cdef PaddedCtcJob job
    job.scores = &scores[0, 0, 0]
    job.steps = scores.shape[0]
    job.sequences = scores.shape[1]
    job.classes = scores.shape[2]
    job.step_stride = scores.strides[0] // <Py_ssize_t>sizeof(real)
    job.sequence_stride = scores.strides[1] // <Py_ssize_t>sizeof(real)
    job.lengths = <int64_t*>view_of(batch[0]).data
    job.labels = <int64_t*>view_of(batch[1]).data
    job.label_offsets = <int64_t*>view_of(batch[2]).data
    job.blank = batch[3]
    job.posteriors = <real*>view_of(posteriors).data
    return job


def padded_ctc_loss(scores, batch, *, real[::1] loss, posteriors, int threads):
    cdef PaddedCtcJob job = padded_ctc_job(scores, batch, posteriors)
    cdef CtcLattice lattice
    cdef size_t most_bytes = 0
    cdef double work = 0
    cdef Py_ssize_t sequence
    for sequence in range(job.sequences):
        most_bytes = max(most_bytes, padded_ctc_lay_out(&lattice, &job, sequence, NULL))
        work += (250.0 if job.posteriors else 100.0) * lattice.steps * lattice.width
    threads = max(1, min(useful_threads(threads, work), job.sequences))
    job.workspace_bytes = ceil_div(most_bytes, sizeof(CtcStates)) * sizeof(CtcStates)
    cdef Buffer workspace = Buffer(threads * job.workspace_bytes)
    job.workspace = workspace.data
    job.loss = &loss[0]
    with nogil:
        run_tasks(padded_ctc_loss_task, &job, job.sequences, threads)


def padded_ctc_grad(
    scores, batch, *, posteriors, const real[::1] scales, real[:, :, ::1] grad, int threads
):
    cdef PaddedCtcJob job = padded_ctc_job(scores, batch, posteriors)
    job.scales = &scales[0]
    job.grad = &grad[0, 0, 0]
    cdef Py_ssize_t rows = job.steps * job.sequences
    with nogil:
        ctc_run_rows(padded_ctc_grad_task, &job, rows, job.classes, threads, SOFTMAX_COST)
