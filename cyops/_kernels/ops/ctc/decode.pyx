# What CTC decoders need of each row: its likeliest class, or the terms of its log-softmax.

from libc.math cimport log

cdef struct CtcDecodeJob:
    const real* logits   # (rows, classes)
    Py_ssize_t rows, classes
    int64_t* best        # (rows,)
    double* normalisers  # (rows, 2)


cdef inline vec ctc_rank(const real* logits, Py_ssize_t left) noexcept nogil:
    return vmin(load_up_to(logits, left, -INFINITY), splat(INFINITY))  # NaN ranks as inf


cdef void ctc_best_task(void* argument, Py_ssize_t index, int thread) noexcept nogil:
    cdef const CtcDecodeJob* job = <CtcDecodeJob*>argument
    cdef Range rows = piece(job.rows, ctc_task_rows(job.classes), index)
    cdef Py_ssize_t count = job.classes, row, i
    cdef const real* x
    cdef vec peak, found  # found: minus the first lane that holds the peak
    cdef vec lanes = lane_numbers()
    for row in range(rows.start, rows.stop):
        x = job.logits + row * count
        peak = splat(-INFINITY)
        for i from 0 <= i < count by LANES:
            peak = vmax(peak, ctc_rank(x + i, count - i))
        peak = max_lanes(peak)
        for i from 0 <= i < count by LANES:
            found = max_lanes(if_less(ctc_rank(x + i, count - i), peak, splat(-LANES), -lanes))
            if first_lane(found) > -LANES:
                job.best[row] = i - <Py_ssize_t>first_lane(found)
                break


def ctc_best_classes(const real[:, ::1] logits, int64_t[::1] best, *, int threads):
    """Writes the first class with each row's largest logit."""
    cdef CtcDecodeJob job
    job.logits = &logits[0, 0]
    job.rows = logits.shape[0]
    job.classes = logits.shape[1]
    job.best = &best[0]
    with nogil:
        ctc_run_rows(ctc_best_task, &job, job.rows, job.classes, threads, 8)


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
