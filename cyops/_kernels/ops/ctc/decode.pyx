# What CTC decoders need of each row: its likeliest class, or the terms of its log-softmax.

from libc.math cimport log

cdef enum:
    CTC_RUN = 4 * LANES  # classes

cdef struct CtcDecodeJob:
    const real* logits   # (rows, classes)
    Py_ssize_t rows, classes
    int64_t* best        # (rows,)
    double* normalisers  # (rows, 2)


cdef inline vec ctc_rank(const real* logits, Py_ssize_t left) noexcept nogil:
    return vmin(load_up_to(logits, left, -INFINITY), splat(INFINITY))  # NaN ranks as inf


cdef inline Py_ssize_t ctc_best_of_few(const real* x, Py_ssize_t count) noexcept nogil:
    """The first class of the largest rank. Each lane notes where it first met its own largest."""
    cdef vec best = ctc_rank(x, count), place = lane_numbers(), rank
    cdef Py_ssize_t i
    for i from LANES <= i < count by LANES:
        rank = ctc_rank(x + i, count - i)
        place = if_less(best, rank, lane_numbers() + splat(i), place)
        best = vmax(best, rank)
    return place_of_max(best, place, count)


cdef inline Py_ssize_t ctc_best_run(const real* x, Py_ssize_t runs) noexcept nogil:
    """The first run of CTC_RUN classes that holds the largest rank.

    It notes a place only once for each run.
    """
    cdef vec best = splat(-INFINITY), place = splat(0), rank
    cdef Py_ssize_t run
    cdef int i
    for run in range(runs):
        rank = ctc_rank(x + run * CTC_RUN, LANES)
        for i in range(1, CTC_RUN // LANES):
            rank = vmax(rank, ctc_rank(x + run * CTC_RUN + i * LANES, LANES))
        place = if_less(best, rank, splat(run), place)
        best = vmax(best, rank)
    return place_of_max(best, place, LANES)


cdef void ctc_best_task(void* argument, Py_ssize_t index, int thread) noexcept nogil:
    cdef const CtcDecodeJob* job = <CtcDecodeJob*>argument
    cdef Range rows = piece(job.rows, ctc_task_rows(job.classes), index)
    cdef Py_ssize_t count = job.classes, row, best, other
    cdef Py_ssize_t runs = (count - 1) // CTC_RUN if count > 5 * CTC_RUN else 0
    cdef const real* x
    for row in range(rows.start, rows.stop):
        x = job.logits + row * count
        other = ctc_best_run(x, runs) * CTC_RUN if runs else 0
        best = runs * CTC_RUN + ctc_best_of_few(x + runs * CTC_RUN, count - runs * CTC_RUN)
        if runs:
            other += ctc_best_of_few(x + other, CTC_RUN)
            if first_lane(ctc_rank(x + other, 1)) >= first_lane(ctc_rank(x + best, 1)):
                best = other
        job.best[row] = best


def ctc_greedy_decode(logits, offsets, Py_ssize_t blank, *, labels, lengths, int threads):
    cdef CtcDecodeJob job
    cdef View starts = view_of(offsets)
    cdef const int64_t* offset = <int64_t*>starts.data
    cdef int64_t* length = <int64_t*>view_of(lengths).data
    cdef Rows rows = rows_of(logits)
    job.logits, job.classes = rows.data, rows.stride
    job.rows = offset[starts.width - 1]
    job.best = <int64_t*>view_of(labels).data
    cdef Py_ssize_t kept = 0, n, row, last, label
    with nogil:
        ctc_run_rows(ctc_best_task, &job, job.rows, job.classes, threads, 4)
        for n in range(starts.width - 1):
            length[n], last = -kept, blank
            for row in range(offset[n], offset[n + 1]):
                label = job.best[kept] = job.best[row]
                kept += (label != last) & (label != blank)
                last = label
            length[n] += kept
    return kept


cdef void ctc_normaliser_task(void* argument, Py_ssize_t index, int thread) noexcept nogil:
    cdef const CtcDecodeJob* job = <CtcDecodeJob*>argument
    cdef Range rows = piece(job.rows, ctc_task_rows(job.classes), index)
    cdef Py_ssize_t count = job.classes, row
    cdef real* x
    cdef vec peak
    for row in range(rows.start, rows.stop):
        x = <real*>job.logits + row * count
        peak = softmax_peak(x, count)
        job.normalisers[2 * row] = first_lane(peak)
        job.normalisers[2 * row + 1] = softmax_total(SOFTMAX_EXP, x, x, count, peak)
    for row in range(rows.start, rows.stop):
        job.normalisers[2 * row + 1] = log(job.normalisers[2 * row + 1])


def ctc_normalisers(const real[:, ::1] logits, double[:, ::1] normalisers, *, int threads):
    """Writes each row's peak, and the logarithm of its sum of exp(logit - peak)."""
    cdef CtcDecodeJob job
    job.logits = &logits[0, 0]
    job.rows = logits.shape[0]
    job.classes = logits.shape[1]
    job.normalisers = &normalisers[0, 0]
    with nogil:
        ctc_run_rows(ctc_normaliser_task, &job, job.rows, job.classes, threads, SOFTMAX_COST)
