# The CRF's forward pass, over all paths or for the best one, and the way back along that.
#
# Each step's scores are kept as logarithms, which have any range. Their sum over the transitions is
# taken on probabilities, as one matrix product. Its terms can underflow, which shows only in a sum
# that is itself tiny. Such a sum is mended: taken again from the logarithms, and kept as its own
# logarithm, which its sign tells from the others.

cdef real CRF_LEAST_SUM = 1e-24 if REAL_BITS == 32 else 1e-270


cdef void crf_sum_step(
    const CrfScores* scores, const CrfGroup* group, Rows sums, Rows earlier_logs, int active
) noexcept nogil:
    cdef Py_ssize_t tags = scores.tags, tag
    cdef vec least = splat(1)
    cdef int n
    multiply(
        sums, Rows(NULL, 0), group.now, &scores.forward, active,
        Range(0, scores.forward.strip_count), False,
    )
    for n in range(active):
        for tag from 0 <= tag < tags by LANES:
            least = vmin(least, load(row_at(sums, n) + tag))
    if -first_lane(max_lanes(-least)) >= CRF_LEAST_SUM:
        return
    for n in range(active):
        for tag in range(tags):
            if row_at(sums, n)[tag] < CRF_LEAST_SUM:
                row_at(sums, n)[tag] = crf_softmax(
                    group.shares, row_at(earlier_logs, n), row_at(scores.incoming, tag), tags
                )


cdef inline void crf_best_step(
    const CrfScores* scores, real* sums, const real* earlier_logs
) noexcept nogil:
    """For each tag, finds the best score of a transition into it from `earlier_logs`.

    It keeps four chains of maxima, which hide each other's delay.
    """
    cdef Py_ssize_t tags = scores.tags, strip, tag
    cdef const real* weights
    cdef vec best[4]
    cdef int k
    for strip in range(scores.forward.strip_count):
        weights = row_at(scores.forward.strips, strip)
        for k in range(4):
            best[k] = splat(-INFINITY)
        for tag from 0 <= tag < tags - 3 by 4:
            for k in range(4):
                best[k] = vmax(
                    best[k], splat(earlier_logs[tag + k]) + load(weights + (tag + k) * LANES)
                )
        for tag in range(tags - tags % 4, tags):
            best[0] = vmax(best[0], splat(earlier_logs[tag]) + load(weights + tag * LANES))
        store(sums + strip * LANES, vmax(vmax(best[0], best[1]), vmax(best[2], best[3])))


cdef inline real crf_emit(
    const CrfScores* scores, bint best, real* logs, const real* sums, const real* emissions
) noexcept nogil:
    """Sets a row of logs, and returns their peak. The first step has no sums."""
    cdef Py_ssize_t tags = scores.tags, i
    cdef vec v, peaks = splat(-INFINITY)
    for i from 0 <= i < tags by LANES:
        if sums == NULL:
            v = load_up_to(scores.start + i, tags - i, -INFINITY)
        else:
            v = load(sums + i)
            v = (v if best else if_less(v, splat(0), v, vlog(v))) + load(scores.peaks + i)
        v = v + load_up_to(emissions + i, tags - i, 0)
        peaks = vmax(peaks, nan_as_infinity(v))
        store(logs + i, v)
    return crf_peak(peaks, tags)


cdef inline void crf_rescale(
    real* logs, real* probabilities, real peak, Py_ssize_t tags, bint best
) noexcept nogil:
    """Subtracts the peak from a row of logs and, unless `best`, writes their exponentials.

    A peak that is not finite settles the sequence's result. The row is then set to zeros, so that
    the remaining steps run harmlessly.
    """
    cdef Py_ssize_t i
    cdef vec v
    for i from 0 <= i < tags by LANES:
        if isfinite(peak):
            v = load(logs + i) - splat(peak)
        else:
            v = if_less(lane_numbers(), splat(tags - i), splat(0), splat(-INFINITY))
        store(logs + i, v)
        if not best:
            store(probabilities + i, vexp_nonpositive(v))


cdef inline void crf_forward(
    const CrfJob* job, const CrfScores* scores, CrfGroup* group, bint best
) noexcept nogil:
    """Sets `log_z`, and `now` to the last step's marginals. For the best path, `log_z` only tells
    whether there is one.
    """
    cdef Rows logs = group.logs, sums = group.sums, earlier_logs
    cdef real peaks[CRF_GROUP]
    cdef Py_ssize_t step
    cdef int n, active
    for n in range(group.count):
        group.log_z[n] = 0
    for step in range(group.sequences[0].length):
        active = crf_active(group, step)
        if step > 0 and best:
            for n in range(active):
                crf_best_step(scores, row_at(sums, n), row_at(earlier_logs, n))
        elif step > 0:
            crf_sum_step(scores, group, sums, earlier_logs, active)
        for n in range(active):
            peaks[n] = crf_emit(
                scores, best, row_at(logs, n), row_at(sums, n) if step > 0 else NULL,
                crf_row(job, job.emissions, group.sequences + n, step),
            )
        for n in range(active):
            crf_rescale(row_at(logs, n), row_at(group.now, n), peaks[n], scores.tags, best)
            group.log_z[n] += peaks[n]
        for n in range(crf_active(group, step + 1), active):
            group.log_z[n] += crf_softmax(
                row_at(group.now, n), row_at(logs, n), scores.end, scores.tags
            )
        earlier_logs = logs
        logs = rows_from(logs, active, 1)
        sums = rows_from(sums, active, 1)


cdef inline void crf_trace_back(
    const CrfJob* job, const CrfScores* scores, const CrfGroup* group
) noexcept nogil:
    """Finds each tag from the next, which costs less than noting all choices on the way forward."""
    cdef Py_ssize_t step, first = group.rows
    cdef const real* onward
    cdef int64_t* tag
    cdef int n, active
    for step in range(group.sequences[0].length - 1, -1, -1):
        active = crf_active(group, step)
        first -= active
        for n in range(active):
            tag = job.path + group.sequences[n].first_record + step
            tag[0] = -1
            if isfinite(group.log_z[n]):
                onward = scores.end
                if step + 1 < group.sequences[n].length:
                    onward = row_at(scores.incoming, tag[1])
                tag[0] = crf_argmax(row_at(group.logs, first + n), onward, scores.tags)


cdef void crf_best_paths(const CrfJob* job, CrfGroup* group) noexcept nogil:
    """Finds the best path of each sequence of a group.

    The branches are alike, but in the first the compiler knows that a row fits one vector, and
    drops the loops over vectors.
    """
    cdef CrfScores scores = job.scores
    if 0 < scores.tags <= LANES:
        scores.forward.strip_count = 1
        crf_forward(job, &scores, group, True)
        crf_trace_back(job, &scores, group)
    else:
        crf_forward(job, &scores, group, True)
        crf_trace_back(job, &scores, group)
