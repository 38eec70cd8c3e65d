# A linear-chain CRF's transitions, in the forms that its passes read, and sums over a row of tags.
#
# A row of the workspace is filled out to whole vectors: logarithms with -inf, probabilities with 0.

from libc.math cimport isfinite

cdef struct CrfScores:
    Py_ssize_t tags
    const real* transitions  # (from, to); this and the next two are the caller's
    const real* start
    const real* end
    # Each tag's best transition in, or 0 for the best path. NaN if one is NaN or +inf.
    real* peaks
    Rows incoming            # (to, from): the transitions less those; 0 where a peak is not finite
    Rows weights             # (to, from): their exponentials, or themselves for the best path
    PackedMatrix forward     # (from, to): the weights
    PackedMatrix backward    # (to, from): likewise


cdef inline vec nan_as_infinity(vec v) noexcept nogil:
    """Replaces NaN with +inf, so that a maximum cannot pass over it."""
    return if_less(v, splat(INFINITY), v, splat(INFINITY))


cdef inline real crf_peak(vec peaks, Py_ssize_t tags) noexcept nogil:
    """Returns the largest lane, or NaN if that is +inf."""
    cdef real peak = max_of_first(peaks, tags)
    return peak if peak < INFINITY else NAN


cdef void crf_place_scores(CrfScores* scores, Arena* arena) noexcept nogil:
    cdef Py_ssize_t tags = scores.tags, width = whole_vectors(tags)
    scores.peaks = take_rows(arena, 1, width).data
    scores.incoming = take_rows(arena, tags, width)
    scores.weights = take_rows(arena, width, width)
    scores.forward = take_matrix(arena, width // LANES, tags)
    scores.backward = take_matrix(arena, width // LANES, tags)


cdef void crf_fill_tag(const CrfScores* scores, Py_ssize_t tag, bint best) noexcept nogil:
    cdef Py_ssize_t tags = scores.tags, i
    cdef real* incoming = row_at(scores.incoming, tag)
    cdef vec v, peaks = splat(-INFINITY)
    for i in range(tags):
        incoming[i] = scores.transitions[i * tags + tag]
    for i from 0 <= i < tags by LANES:
        peaks = vmax(peaks, nan_as_infinity(load_up_to(incoming + i, tags - i, -INFINITY)))
    cdef real peak = crf_peak(peaks, tags)
    if not isfinite(peak):  # the peak alone says so, and the sums stay harmless
        memset(incoming, 0, tags * sizeof(real))
    elif best:
        peak = 0
    scores.peaks[tag] = peak
    for i from 0 <= i < tags by LANES:
        v = load_up_to(incoming + i, tags - i, -INFINITY) - splat(peak if isfinite(peak) else 0)
        store(incoming + i, v)
        store(row_at(scores.weights, tag) + i, v if best else vexp_nonpositive(v))


cdef void crf_fill_scores(const CrfScores* scores, bint best) noexcept nogil:
    cdef Py_ssize_t tags = scores.tags, tag, i
    cdef Range strips = Range(0, scores.forward.strip_count)
    cdef Rows weights = scores.weights
    for tag in range(tags):
        crf_fill_tag(scores, tag, best)
        set_row(&scores.backward, tag, strips, row_at(weights, tag), tags)
    for tag in range(tags, whole_vectors(tags)):
        scores.peaks[tag] = -INFINITY
        for i in range(tags):
            row_at(weights, tag)[i] = 1
    for i in range(strips.stop):
        fill_strip(
            row_at(scores.forward.strips, i), row_at(weights, i * LANES), LANES, weights.stride,
            tags, 1,
        )


cdef double crf_softmax(
    real* shares, const real* logs, const real* scores, Py_ssize_t tags
) noexcept nogil:
    """Writes softmax(logs + scores) to `shares`, and returns the log-sum-exp.

    If that is not finite, the shares are 0.
    """
    cdef vec v, peaks = splat(-INFINITY), total = splat(0)
    cdef Py_ssize_t i
    for i from 0 <= i < tags by LANES:
        v = load(logs + i) + load_up_to(scores + i, tags - i, -INFINITY)
        peaks = vmax(peaks, nan_as_infinity(v))
        store(shares + i, v)
    cdef real peak = crf_peak(peaks, tags)
    if not isfinite(peak):
        memset(shares, 0, whole_vectors(tags) * sizeof(real))
        return peak
    for i from 0 <= i < tags by LANES:
        v = vexp_nonpositive(load(shares + i) - splat(peak))
        total = total + v
        store(shares + i, v)
    total = sum_lanes(total)
    for i from 0 <= i < tags by LANES:
        store(shares + i, load(shares + i) / total)
    return peak + log(first_lane(total))


cdef inline Py_ssize_t crf_argmax(
    const real* logs, const real* scores, Py_ssize_t tags
) noexcept nogil:
    """The tag for which logs + scores is largest. The lowest tag wins a tie."""
    cdef vec v, best = splat(-INFINITY), place = splat(0)
    cdef Py_ssize_t i
    for i from 0 <= i < tags by LANES:
        v = load(logs + i) + load_up_to(scores + i, tags - i, -INFINITY)
        place = if_less(best, v, lane_numbers() + splat(i), place)
        best = vmax(best, v)
    return place_of_max(best, place, tags)
