# The CRF's marginals and gradients, by undoing the forward pass.
#
# Each tag hands its marginal back to the tags of the step before, in the shares that they had in
# its sum. All those numbers are probabilities, so what underflows does not matter.


cdef inline void crf_add_row(
    double* total, const real* row, real scale, Py_ssize_t tags
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(tags):
        total[i] += <double>scale * row[i]


cdef inline void crf_write_marginals(
    real* target, real* marginals, real scale, Py_ssize_t tags
) noexcept nogil:
    """Rescales a step's marginals to sum to 1, and writes them out.

    Without that, rounding errors would add up along a sequence.
    """
    cdef vec v, total = splat(0)
    cdef Py_ssize_t i
    for i from 0 <= i < tags by LANES:
        total = total + load(marginals + i)
    total = sum_lanes(total)
    total = if_less(splat(0), total, splat(1) / total, splat(0))
    for i from 0 <= i < tags by LANES:
        v = load(marginals + i) * total
        store(marginals + i, v)
        store_up_to(target + i, tags - i, v * splat(scale))


cdef void crf_return_mended(
    const CrfScores* scores, const CrfGroup* group, int n, const real* sums,
    const real* earlier_logs, real scale,
) noexcept nogil:
    """Sends marginals back through the sums that the forward pass made again from logarithms.

    The terms' shares in such a sum come from the logarithms too.
    """
    cdef Py_ssize_t tags = scores.tags, tag, i
    cdef real* mended = row_at(group.mended, n)
    cdef real marginal
    for tag in range(tags):
        marginal = row_at(group.now, n)[tag]
        if sums[tag] < 0 < marginal:
            crf_softmax(group.shares, earlier_logs, row_at(scores.incoming, tag), tags)
            for i from 0 <= i < tags by LANES:
                store(mended + i, madd(splat(marginal), load(group.shares + i), load(mended + i)))
            if group.gradients != NULL:
                crf_add_row(group.gradients + tag * tags, group.shares, scale * marginal, tags)


cdef void crf_step_back(
    const CrfScores* scores, const CrfGroup* group, Py_ssize_t first, Rows earlier_logs, int active,
    const real* scales,
) noexcept nogil:
    """Turns the marginals of the step whose rows start at `first` into those of the one before."""
    cdef Rows sums = rows_from(group.sums, first, 1)
    cdef Py_ssize_t tags = scores.tags, i
    cdef vec v, least = splat(1)
    cdef int n
    for n in range(active):
        for i from 0 <= i < tags by LANES:
            least = vmin(least, load(row_at(sums, n) + i))
            store(row_at(group.mended, n) + i, splat(0))
    for n in range(active if first_lane(max_lanes(-least)) > 0 else 0):
        crf_return_mended(scores, group, n, row_at(sums, n), row_at(earlier_logs, n), scales[n])
    for n in range(active):
        for i from 0 <= i < tags by LANES:
            v = load(row_at(sums, n) + i)
            v = if_less(v, splat(0), splat(0), load(row_at(group.now, n) + i) / v)
            store(row_at(sums, n) + i, v)
    multiply(
        group.returned, Rows(NULL, 0), sums, &scores.backward, active,
        Range(0, scores.backward.strip_count), False,
    )
    for n in range(active):
        for i from 0 <= i < tags by LANES:
            v = vexp_nonpositive(load(row_at(earlier_logs, n) + i))
            if group.gradients != NULL:
                store(
                    row_at(group.before.strips, i // LANES) + (first + n - group.count) * LANES,
                    v * splat(scales[n]),
                )
            v = madd(v, load(row_at(group.returned, n) + i), load(row_at(group.mended, n) + i))
            store(row_at(group.now, n) + i, v)


cdef void crf_add_pairs(const CrfScores* scores, const CrfGroup* group) noexcept nogil:
    """Adds up how often each transition is expected, in one product over all steps but the first.
    """
    cdef Py_ssize_t tags = scores.tags, tag, i
    cdef PackedMatrix before = first_rows(&group.before, group.rows - group.count)
    cdef Product product = Product(
        group.pairs, Rows(NULL, 0), Rows(row_at(group.sums, group.count), 1), group.sums.stride,
        &before, tags, Range(0, before.strip_count),
    )
    gemm(&product, False)
    cdef real* pairs
    for tag in range(tags):
        pairs = row_at(group.pairs, tag)
        for i from 0 <= i < tags by LANES:
            store(pairs + i, load(pairs + i) * load(row_at(scores.weights, tag) + i))
        crf_add_row(group.gradients + tag * tags, pairs, 1, tags)


cdef void crf_subtract_path(
    const CrfJob* job, const Sequence* sequence, double* gradients, real scale
) noexcept nogil:
    cdef Py_ssize_t tags = job.scores.tags, step
    cdef const int64_t* path = job.path + sequence.first_record
    gradients[tags * tags + path[0]] -= scale
    gradients[(tags + 1) * tags + path[sequence.length - 1]] -= scale
    for step in range(sequence.length):
        crf_row(job, job.marginals, sequence, step)[path[step]] -= scale
        if step > 0:
            gradients[path[step] * tags + path[step - 1]] -= scale


cdef void crf_backward(const CrfJob* job, const CrfGroup* group) noexcept nogil:
    """Computes a group's marginals and gradients, from the last step to the first.

    A sequence whose result is not finite has no marginals, and adds to no shared gradient.
    """
    cdef const CrfScores* scores = &job.scores
    cdef Py_ssize_t tags = scores.tags, step, slot, first = group.rows
    cdef real scales[CRF_GROUP]
    cdef int n, active
    for n in range(group.count):
        slot = group.sequences[n].slot
        scales[n] = 1 if job.scales == NULL else job.scales[slot]
        if not isfinite(group.log_z[n]):
            scales[n] = 0
            memset(row_at(group.now, n), 0, whole_vectors(tags) * sizeof(real))
        if group.gradients != NULL:
            crf_add_row(group.gradients + (tags + 1) * tags, row_at(group.now, n), scales[n], tags)
    for step in range(group.sequences[0].length - 1, -1, -1):
        active = crf_active(group, step)
        first -= active
        for n in range(active):
            crf_write_marginals(
                crf_row(job, job.marginals, group.sequences + n, step), row_at(group.now, n),
                NAN if isnan(group.log_z[n]) else scales[n], tags,
            )
        if step > 0:
            crf_step_back(
                scores, group, first, rows_from(group.logs, first - crf_active(group, step - 1), 1),
                active, scales,
            )
    if group.gradients == NULL:
        return
    crf_add_pairs(scores, group)
    for n in range(group.count):
        crf_add_row(group.gradients + tags * tags, row_at(group.now, n), scales[n], tags)
        crf_subtract_path(job, group.sequences + n, group.gradients, scales[n])
