# The best of a sequence's alignments, in connectionist temporal classification.
#
# Only the float64 module is called, whatever the logits: float32 cannot tell long paths apart.
# A score is the sum of logit - peak along a path. Positions are those of lattice.pyx.
#
# A first pass keeps one row of scores for each span of steps. Going back, the path's position at
# the end of a span is known, and it moves by at most one a step. So only a window as wide as the
# span is computed again, and memory grows as (steps * labels) ** (2 / 3).

from libc.math cimport NAN, cbrt, exp, isnan

cdef struct AlignStates:  # LANES positions
    vec blank
    vec label

cdef struct AlignJob:
    const void* logits         # (rows, classes)
    bint narrow                # whether they are float32
    const double* normalisers  # (rows, 2)
    Py_ssize_t classes, blank
    const int64_t* offsets
    const int64_t* labels
    const int64_t* label_offsets
    int64_t* start             # like labels
    int64_t* stop
    double* confidence
    double* log_prob           # (sequences,)
    AlignStates* workspace
    Py_ssize_t workspace_size  # of each thread

cdef struct Aligner:  # one sequence
    const AlignJob* job
    Py_ssize_t first_row, steps, first_label, label_count
    Py_ssize_t width          # of a row, in AlignStates
    Py_ssize_t span, window   # the table's steps, and its width
    real* skip                # (width * LANES,): 0 where a label may follow the last at once
    real* emitted             # (width * LANES,): the labels' logits in one step
    AlignStates* checkpoints  # (spans + 1, width): the scores before each span, and at the end
    AlignStates* table        # (span, window): the scores before each step


cdef Py_ssize_t align_lay_out(
    Aligner* a, const AlignJob* job, Py_ssize_t sequence, AlignStates* workspace
) noexcept nogil:
    """Lays out a sequence's tables and returns the size that they need of the workspace."""
    a.job = job
    a.first_row = job.offsets[sequence]
    a.steps = job.offsets[sequence + 1] - a.first_row
    a.first_label = job.label_offsets[sequence]
    a.label_count = job.label_offsets[sequence + 1] - a.first_label
    if a.label_count > a.steps:
        return 0
    a.width = a.label_count // LANES + 1
    a.span = 8 + <Py_ssize_t>cbrt(0.5 * a.steps * a.label_count)
    a.window = min(a.width, a.span // LANES + 2)
    cdef Py_ssize_t spans = ceil_div(a.steps, a.span)
    if workspace:
        a.skip = <real*>workspace
        a.emitted = a.skip + a.width * LANES
        a.checkpoints = workspace + a.width
        a.table = a.checkpoints + (spans + 1) * a.width
    return (spans + 2) * a.width + a.span * a.window


cdef inline double align_logit(const Aligner* a, Py_ssize_t step, Py_ssize_t label) noexcept nogil:
    cdef Py_ssize_t index = (a.first_row + step) * a.job.classes + label
    return (<float*>a.job.logits)[index] if a.job.narrow else (<double*>a.job.logits)[index]


cdef void align_step(
    const Aligner* a, Py_ssize_t step, Range part, const AlignStates* before, AlignStates* after
) noexcept nogil:
    """One step of `part` of a row. `before` and `after` hold just that part, and may be one."""
    cdef const int64_t* labels = a.job.labels + a.first_label
    cdef Py_ssize_t i
    for i in range(part.start * LANES, min(part.stop * LANES, a.label_count)):
        a.emitted[i] = align_logit(a, step, labels[i])
    cdef vec peak = splat(a.job.normalisers[2 * (a.first_row + step)])
    cdef vec blank = splat(align_logit(a, step, a.job.blank)) - peak
    cdef const real* emitted = a.emitted + part.start * LANES
    cdef const real* skip = a.skip + part.start * LANES
    cdef vec below = splat(-INFINITY), previous, arrived
    for i in range(part.stop - part.start):
        previous = previous_lanes(below, before[i].label)
        below = before[i].label
        arrived = vmax(vmax(below, before[i].blank), previous + load(skip + i * LANES))
        after[i].blank = vmax(before[i].blank, previous) + blank
        after[i].label = arrived + (load(emitted + i * LANES) - peak)


cdef inline real align_score(const AlignStates* row, Py_ssize_t state) noexcept nogil:
    """States alternate: 2 i is the blank before label i, and 2 i + 1 is that label."""
    return (<real*>&row[state // (2 * LANES)])[state % 2 * LANES + state // 2 % LANES]


cdef inline Py_ssize_t align_class(const Aligner* a, Py_ssize_t state) noexcept nogil:
    return a.job.labels[a.first_label + state // 2] if state % 2 else a.job.blank


cdef inline Py_ssize_t align_source(
    const Aligner* a, const AlignStates* row, Py_ssize_t first, Py_ssize_t state
) noexcept nogil:
    """The best state to come from, in a row that starts at state `first`.

    Of equals the lowest class wins, as in greedy decoding.
    """
    cdef Py_ssize_t reach = 2 if state % 2 and a.skip[state // 2] == 0 else 1
    cdef Py_ssize_t best = state, source
    cdef real top = align_score(row, state - first), score
    for source in range(max(first, state - reach), state):
        score = align_score(row, source - first)
        if score > top or (score == top and align_class(a, source) < align_class(a, best)):
            best = source
            top = score
    return best


cdef void align_forward(const Aligner* a) noexcept nogil:
    """Fills the checkpoints, where a path from the start can be and still reach the end."""
    cdef const int64_t* labels = a.job.labels + a.first_label
    cdef AlignStates* row = a.checkpoints
    cdef Py_ssize_t i, step
    cdef Range part
    for i in range(a.width * LANES):
        a.skip[i] = 0 if 0 < i < a.label_count and labels[i] != labels[i - 1] else -INFINITY
        a.emitted[i] = -INFINITY
    for i in range(a.width):
        row[i] = AlignStates(splat(-INFINITY), splat(-INFINITY))
    (<real*>row)[0] = 0
    for i in range(ceil_div(a.steps, a.span)):
        memcpy(row + a.width, row, a.width * sizeof(AlignStates))
        row += a.width
        for step in range(i * a.span, min(a.steps, (i + 1) * a.span)):
            part.start = max(0, a.label_count - (a.steps - step) - 1) // LANES
            part.stop = min(a.width, step // LANES + 1)
            align_step(a, step, part, row + part.start, row + part.start)


cdef void align_backward(const Aligner* a, Py_ssize_t state) noexcept nogil:
    """Follows the path back from its last state. Confidences are left as sums."""
    cdef const AlignJob* job = a.job
    cdef const double* normaliser
    cdef AlignStates* row
    cdef Py_ssize_t i, step, label
    cdef Range steps, part
    for i in range(ceil_div(a.steps, a.span) - 1, -1, -1):
        steps = piece(a.steps, a.span, i)
        part = Range(max(0, state // 2 - a.span) // LANES, state // 2 // LANES + 1)
        row = a.table
        memcpy(
            row, a.checkpoints + i * a.width + part.start,
            (part.stop - part.start) * sizeof(AlignStates),
        )
        for step in range(steps.start, steps.stop - 1):
            align_step(a, step, part, row, row + a.window)
            row += a.window
        for step in range(steps.stop - 1, steps.start - 1, -1):
            if state % 2:
                label = a.first_label + state // 2
                normaliser = job.normalisers + 2 * (a.first_row + step)
                job.start[label] = step
                job.stop[label] = max(job.stop[label], step + 1)
                job.confidence[label] += exp(
                    align_logit(a, step, job.labels[label]) - normaliser[0] - normaliser[1]
                )
            state = align_source(a, row, 2 * LANES * part.start, state)
            row -= a.window


cdef void align_task(void* argument, Py_ssize_t sequence, int thread) noexcept nogil:
    cdef const AlignJob* job = <AlignJob*>argument
    cdef Aligner a
    cdef AlignStates* workspace = job.workspace + thread * job.workspace_size
    cdef bint fits = align_lay_out(&a, job, sequence, workspace) > 0
    cdef Py_ssize_t i, state = 0
    cdef double log_totals = 0, score = -INFINITY
    cdef const AlignStates* end
    for i in range(a.first_row, a.first_row + a.steps):
        log_totals += job.normalisers[2 * i + 1]
    for i in range(a.first_label, a.first_label + a.label_count):
        job.start[i] = job.stop[i] = -1
        job.confidence[i] = NAN if isnan(log_totals) else 0
    if fits and not isnan(log_totals):
        align_forward(&a)
        end = a.checkpoints + ceil_div(a.steps, a.span) * a.width
        state = align_source(&a, end, 0, 2 * a.label_count)
        score = align_score(end, state)
    if score < -1e15:  # as in the loss: a class that the labels need is masked
        score = -INFINITY
    else:
        align_backward(&a, state)
        for i in range(a.first_label, a.first_label + a.label_count):
            job.confidence[i] /= job.stop[i] - job.start[i]
    job.log_prob[sequence] = score - log_totals


def ctc_align(
    logits, const double[:, ::1] normalisers, *, const int64_t[::1] offsets,
    const int64_t[::1] labels, const int64_t[::1] label_offsets, Py_ssize_t blank,
    int64_t[::1] start, int64_t[::1] stop, double[::1] confidence, double[::1] log_prob,
    int threads,
):
    """Writes each label's rows and confidence, and each sequence's log-probability."""
    cdef AlignJob job
    job.logits = view_of(logits).data
    job.narrow = logits.itemsize == 4
    job.normalisers = &normalisers[0, 0]
    job.classes = logits.shape[1]
    job.blank = blank
    job.offsets = &offsets[0]
    job.labels = &labels[0]
    job.label_offsets = &label_offsets[0]
    job.start = &start[0]
    job.stop = &stop[0]
    job.confidence = &confidence[0]
    job.log_prob = &log_prob[0]

    cdef Aligner a
    cdef Py_ssize_t sequences = log_prob.shape[0], sequence, size
    cdef double work = 0
    job.workspace_size = 0
    for sequence in range(sequences):
        size = align_lay_out(&a, &job, sequence, NULL)
        if size:
            job.workspace_size = max(job.workspace_size, size)
            work += 30.0 * a.steps * (a.width + a.window + 4)
    threads = max(1, min(useful_threads(threads, work), sequences))
    cdef Buffer workspace = Buffer(threads * job.workspace_size * sizeof(AlignStates))
    job.workspace = <AlignStates*>workspace.data
    with nogil:
        run_tasks(align_task, &job, sequences, threads)
