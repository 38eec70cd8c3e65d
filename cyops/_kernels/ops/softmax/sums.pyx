# The maximum of a row and its sum of exponentials, for log_softmax and CTC.
#
# Short runs are summed in vectors and their sums in double, which keeps any length accurate.

cdef enum:
    SOFTMAX_RUN = 32        # vectors that are summed before moving to double
    SOFTMAX_COST = 20       # vector operations for each vector of input
    SOFTMAX_LONG = 1 << 19  # bytes in a row that does not stay in cache
    SOFTMAX_TASK = 16384    # elements in a task, unless one row or tile has more
    SOFTMAX_CACHED = 2048   # elements of short rows that go through each pass together

cdef enum SoftmaxTerm:
    SOFTMAX_PLAIN  # x
    SOFTMAX_EXP    # exp(x - peak)
    SOFTMAX_KEPT   # the same, also written to out


cdef inline vec softmax_peak(const real* x, Py_ssize_t count) noexcept nogil:
    """A row's maximum, in every lane. A NaN may be passed over."""
    cdef vec peak = load_up_to(x, count, -INFINITY)
    cdef Py_ssize_t i = LANES
    while i + 4 * LANES <= count:
        peak = vmax(peak, vmax(
            vmax(load(x + i), load(x + i + LANES)),
            vmax(load(x + i + 2 * LANES), load(x + i + 3 * LANES)),
        ))
        i += 4 * LANES
    while i < count:
        peak = vmax(peak, load(x + min(i, count - LANES)))
        i += LANES
    return max_lanes(peak)


cdef inline vec softmax_add_exp(vec total, vec x, vec* term) noexcept nogil:
    """total + exp(x) for x <= 0. In float32 it is good to 2e-7 of the largest term, exp(0).

    A sum needs no more, which saves a quarter of the work of vexp_nonpositive.
    """
    if REAL_BITS == 64:
        term[0] = vexp_nonpositive(x)
        return total + term[0]
    x = vmax(splat(-EXPONENT_BIAS * M_LN2), x)
    cdef vec rounded = madd(x, splat(M_LOG2E), splat(ROUNDER))
    cdef vec r = madd(rounded - splat(ROUNDER), splat(-M_LN2), x)
    cdef vec series = madd(splat(0.00829031473), r, splat(0.04189793))  # a minimax fit
    series = madd(madd(series, r, splat(0.166676362)), r, splat(0.499991495))
    series = madd(madd(series, r, splat(0.999999707)), r, splat(1))
    term[0] = series * power_of_two(rounded)
    return madd(series, power_of_two(rounded), total)


cdef inline vec softmax_add(
    SoftmaxTerm kind, vec total, const real* x, real* out, Py_ssize_t left, vec peak,
    Py_ssize_t ahead,
) noexcept nogil:
    """Adds one vector of terms. Meanwhile `out` and `x + ahead` come into cache for later."""
    prefetch(x + ahead)
    prefetch(out)
    if kind == SOFTMAX_PLAIN:
        return total + load_up_to(x, left, 0)
    cdef vec term
    total = softmax_add_exp(total, load_up_to(x, left, -INFINITY) - peak, &term)
    if kind == SOFTMAX_KEPT:
        store_up_to(out, left, term)
    return total


cdef inline Py_ssize_t softmax_group(Py_ssize_t count) noexcept nogil:
    """How many rows of `count` elements take each pass together.

    Grouping short rows hides the latency of a pass, and lets them share one logarithm.
    """
    return max(1, min(<Py_ssize_t>LANES, SOFTMAX_CACHED // count))


cdef inline real softmax_total(
    SoftmaxTerm kind, const real* x, real* out, Py_ssize_t count, vec peak
) noexcept nogil:
    """The sum of a row's terms."""
    cdef Py_ssize_t ahead = softmax_group(count) * count
    if count * sizeof(real) > SOFTMAX_LONG:  # what came into cache now would be gone when needed
        ahead = 512  # enough to hide the latency of memory
        out = out if kind == SOFTMAX_KEPT else <real*>x
    cdef double total = 0
    cdef Py_ssize_t i = 0, stop
    cdef vec run
    while i < count:
        stop = min(i + SOFTMAX_RUN * LANES, count)
        run = splat(0)
        while i + LANES <= stop:
            run = softmax_add(kind, run, x + i, out + i, LANES, peak, ahead)
            i += LANES
        if i < stop:
            run = softmax_add(kind, run, x + i, out + i, stop - i, peak, ahead)
            i = stop
        total += first_lane(sum_lanes(run))
    return total
