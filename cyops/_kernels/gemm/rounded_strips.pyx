# Rounds strips of reals to shorts in the course of a call. Each lane has a scale of its own.
#
# A lane keeps to the limits of a rounded row, so a strip can be either side of a product. A NaN or
# an infinity makes its lane's scale NaN.


cdef inline vec lane_peaks(const real* strip, Py_ssize_t depth) noexcept nogil:
    cdef vec low = splat(0), high = splat(SMALLEST_RANGE)
    cdef vec first, second
    cdef Py_ssize_t k
    for k from 0 <= k < depth by 2:
        first = load(strip + k * LANES)
        second = load(strip + min(k + 1, depth - 1) * LANES)
        low = vmin(low, vmin(first, second))
        high = vmax(high, vmax(first, second))
    return vmax(-low, high)


cdef inline vec lane_squares(const real* strip, Py_ssize_t depth, vec factors) noexcept nogil:
    """The sums of (factors * strip) ** 2, or a little more: rounding must not hide a term."""
    cdef vec sums[4]
    cdef vec scaled
    cdef Py_ssize_t k, i
    for i in range(4):
        sums[i] = splat(0)
    for k from 0 <= k < depth by 4:
        for i in range(4):
            if k + i < depth:
                scaled = factors * load(strip + (k + i) * LANES)
                sums[i] = madd(scaled, scaled, sums[i])
    return (sums[0] + sums[1] + sums[2] + sums[3]) * splat(1 + depth * 3e-8)


cdef void round_lanes(
    Rows target, Py_ssize_t word_step, void* scales, const real* strip, Py_ssize_t depth
) noexcept nogil:
    """`target` has a row for each WORD_LANES lanes, whose words are `word_step` reals apart."""
    cdef vec peaks = lane_peaks(strip, depth)
    cdef vec factors = splat(4) / peaks  # 1 / peaks may be subnormal, and count as zero
    cdef vec norms = square_root(lane_squares(strip, depth, factors))
    cdef vec inverses = splat(norm_room(depth)) / norms * factors
    inverses = vmin(splat(LARGEST_SHORT) / peaks, inverses)  # in this order, NaN survives
    store(<real*>scales, splat(1) / inverses)
    cdef vec rounder = splat(WHOLE_ROUNDER), second
    cdef Py_ssize_t k
    for k from 0 <= k < depth by 2:
        second = load(strip + (k + 1) * LANES) if k + 1 < depth else splat(0)
        store_short_pairs(
            target.data + k // 2 * word_step, target.stride,
            madd(load(strip + k * LANES), inverses, rounder), madd(second, inverses, rounder),
        )


cdef inline void round_strip(
    const PackedMatrix* matrix, Py_ssize_t strip, const real* reals
) noexcept nogil:
    """Fills one strip of a matrix of shorts."""
    cdef Rows target = rows_from(matrix.strips, strip * LANES // WORD_LANES, 1)
    round_lanes(target, WORD_LANES, matrix.scales + strip * LANES, reals, matrix.depth)


cdef inline PackedMatrix take_counterpart(
    Arena* arena, const PackedMatrix* reals, const Weights* weights
) noexcept nogil:
    """Allocates a matrix of the shape of `reals`, in the format of the weights' gradient.

    If that format is reals, it returns `reals` itself.
    """
    if weights.gradient_format == REAL_FORMAT:
        return reals[0]
    return take_in_format(arena, weights.gradient_format, reals.strip_count, reals.depth)


cdef inline void fill_counterpart(
    const PackedMatrix* matrix, const PackedMatrix* reals, Range strips
) noexcept nogil:
    cdef Py_ssize_t strip
    if is_integer(matrix):
        for strip in range(strips.start, strips.stop):
            round_strip(matrix, strip, row_at(reals.strips, strip))


cdef inline Rows strip_as_operand(
    const PackedMatrix* matrix, real* strip, real* space
) noexcept nogil:
    """The transpose of a strip as the left side of a product with `matrix`, with an `a_step` of
    LANES. `space` needs room for two vectors more than half of the strip.
    """
    if not is_integer(matrix):
        return Rows(strip, 1)
    round_lanes(Rows(space, WORD_LANES), LANES, space + matrix.words * LANES, strip, matrix.depth)
    return Rows(space, 1)
