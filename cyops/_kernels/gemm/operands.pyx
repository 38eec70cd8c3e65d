# The left side of an integer product: rows of reals, rounded to the format of the right side.
#
# Each row has a scale of its own, so batch mates, chunks and threads change no bit. A NaN or an
# infinity makes its row's scale NaN. A rounded row is its words, and then a RowScale.

cdef struct RowScale:
    float scale         # value = scale * (integer - zero)
    int32_t minus_zero

cdef enum:
    LARGEST_BYTE = 127     # seven bits, so that no instruction set's byte products saturate
    LARGEST_SHORT = 32767
    LARGEST_NORM = 46340   # two vectors of shorts this long have a product below 2 ** 31

cdef double SMALLEST_RANGE = 1e-30  # whose inverse, times the integers' range, is still finite


cdef inline bint span(const real* x, Py_ssize_t count, real* low, real* high) noexcept nogil:
    """Sets the range of a row and zero, and returns whether the row is finite."""
    cdef vec lows[2]
    cdef vec highs[2]
    cdef vec spoilt[2]
    cdef vec v
    cdef Py_ssize_t i
    cdef int half
    for half in range(2):
        lows[half] = highs[half] = spoilt[half] = splat(0)
    for i from 0 <= i < count by 2 * LANES:
        for half in range(2):
            v = load_up_to(x + i + half * LANES, max(count - i - half * LANES, 0), 0)
            lows[half] = vmin(lows[half], v)
            highs[half] = vmax(highs[half], v)
            spoilt[half] = spoilt[half] + (v - v)
    low[0] = -first_lane(max_lanes(-vmin(lows[0], lows[1])))
    high[0] = first_lane(max_lanes(vmax(highs[0], highs[1])))
    return first_lane(sum_lanes(spoilt[0] + spoilt[1])) == 0


cdef inline double norm_of(const real* x, Py_ssize_t count, real factor) noexcept nogil:
    """Of factor * x, to a few millionths at any length."""
    cdef double total = 0
    cdef vec squares, v
    cdef Py_ssize_t first, i
    for first from 0 <= first < count by 64 * LANES:
        squares = splat(0)
        for i from first <= i < min(first + 64 * LANES, count) by LANES:
            v = splat(factor) * load_up_to(x + i, count - i, 0)
            squares = squares + v * v
        total += first_lane(sum_lanes(squares))
    return sqrt(total)


cdef inline RowScale round_to_bytes(
    uint8_t* target, const real* x, Py_ssize_t count, real low, real high
) noexcept nogil:
    """The range is spread over 0 to 127, and zero stays exact."""
    cdef real scale = max((<double>high - low) * (1.0 / <double>LARGEST_BYTE), SMALLEST_RANGE)
    cdef real inverse = 1 / scale
    cdef real rounded_zero = WHOLE_ROUNDER - low * inverse
    cdef vec v
    cdef Py_ssize_t i
    for i from 0 <= i < count by LANES:
        v = madd(load_up_to(x + i, count - i, 0), splat(inverse), splat(rounded_zero))
        store_low_bytes(target + i, clamp(v, WHOLE_ROUNDER, WHOLE_ROUNDER + <real>LARGEST_BYTE))
    return RowScale(scale, <int32_t>(WHOLE_ROUNDER - rounded_zero))


cdef inline RowScale round_to_shorts(
    int16_t* target, const real* x, Py_ssize_t count, real peak
) noexcept nogil:
    """As large as the limits on an element and on the norm allow. By Cauchy and Schwarz, the
    latter keeps a product with any row of weights within 32 bits.
    """
    cdef double bounded_peak = max(peak, SMALLEST_RANGE)
    # Rounding moves an element by at most a half, and at most doubles it.
    cdef double room = max(LARGEST_NORM - 1 - 0.5 * sqrt(count), 0.5 * (LARGEST_NORM - 1))
    # An inverse of the largest peaks would be subnormal, and count as zero.
    cdef real factor = 4 / bounded_peak
    cdef double steps = min(4 * room / norm_of(x, count, factor), <double>LARGEST_SHORT)
    cdef real inverse = steps / bounded_peak
    cdef Py_ssize_t i
    for i from 0 <= i < count by LANES:
        store_low_shorts(
            target + i, madd(load_up_to(x + i, count - i, 0), splat(inverse), splat(WHOLE_ROUNDER))
        )
    return RowScale(1 / inverse, 0)


cdef void round_row(const PackedMatrix* matrix, real* target, const real* x) noexcept nogil:
    cdef real low, high
    cdef RowScale scale = RowScale(NAN, 0)
    if span(x, matrix.depth, &low, &high):
        if matrix.format == BYTE_FORMAT:
            scale = round_to_bytes(<uint8_t*>target, x, matrix.depth, low, high)
        else:
            scale = round_to_shorts(<int16_t*>target, x, matrix.depth, max(-low, high))
    memcpy(target + matrix.words, &scale, sizeof(RowScale))


cdef inline Py_ssize_t rounded_width(const PackedMatrix* matrix) noexcept nogil:
    """The room, in reals, that a row needs for `as_operand`. Its last store is a whole vector's."""
    return matrix.words + LANES + 2 if is_integer(matrix) else 0


cdef inline Rows as_operand(
    const PackedMatrix* matrix, Rows rows, Py_ssize_t count, Rows space
) noexcept nogil:
    """`rows` as a product with `matrix` takes them: themselves, or rounded into `space`."""
    cdef Py_ssize_t i
    if not is_integer(matrix):
        return rows
    for i in range(count):
        round_row(matrix, row_at(space, i), row_at(rows, i))
    return space
