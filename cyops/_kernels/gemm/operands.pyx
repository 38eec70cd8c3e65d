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

cdef struct Summary:  # of a row, in each lane
    vec low
    vec high
    vec total  # of the squares, for shorts; for bytes, zero unless an element is not finite


cdef inline void take_in(Summary* summary, bint of_bytes, vec v) noexcept nogil:
    summary.low = vmin(summary.low, v)
    summary.high = vmax(summary.high, v)
    summary.total = madd(v, splat(0) if of_bytes else v, summary.total)


cdef inline double summarise(
    const real* x, Py_ssize_t count, bint of_bytes, real factor, real* low, real* high
) noexcept nogil:
    """Sets `low` and `high` to the range of factor * x, widened to include zero.

    For shorts it returns the sum of the squares, to a few millionths. For bytes it returns 0 if all
    of x is finite.
    """
    cdef Summary even = Summary(splat(0), splat(0), splat(0))
    cdef Summary odd = even
    cdef double total = 0
    cdef Py_ssize_t i = 0, stop
    while i < count:
        stop = min(i + 64 * LANES, count)
        even.total = odd.total = splat(0)
        while i + 2 * LANES <= stop:
            take_in(&even, of_bytes, splat(factor) * load_once(x + i))
            take_in(&odd, of_bytes, splat(factor) * load_once(x + i + LANES))
            i += 2 * LANES
        while i < stop:
            take_in(&even, of_bytes, splat(factor) * load_up_to(x + i, stop - i, 0))
            i += LANES
        total += first_lane(sum_lanes(even.total + odd.total))
    low[0] = -first_lane(max_lanes(-vmin(even.low, odd.low)))
    high[0] = first_lane(max_lanes(vmax(even.high, odd.high)))
    return total


cdef inline void store_rounded(
    real* target, const real* x, Py_ssize_t count, bint of_bytes, real inverse, real zero
) noexcept nogil:
    """The integers nearest to x * inverse + zero, where `zero` has WHOLE_ROUNDER added."""
    cdef vec largest = splat(WHOLE_ROUNDER + <real>LARGEST_BYTE)
    cdef vec rounded[2]
    cdef Py_ssize_t i = 0
    cdef int half
    while i < count:
        if i + 2 * LANES <= count:
            rounded = [load(x + i), load(x + i + LANES)]
        else:
            rounded[0] = load_up_to(x + i, count - i, 0)
            rounded[1] = load_up_to(x + i + LANES, max(count - i - LANES, 0), 0)
        for half in range(2):
            rounded[half] = madd(rounded[half], splat(inverse), splat(zero))
            if of_bytes:  # the zero is rounded too, which can take the ends a step too far
                rounded[half] = vmax(splat(WHOLE_ROUNDER), vmin(largest, rounded[half]))
        if of_bytes:
            store_low_bytes(<uint8_t*>target + i, rounded[0], rounded[1])
        else:
            store_low_shorts(<int16_t*>target + i, rounded[0], rounded[1])
        i += 2 * LANES


cdef inline RowScale round_to_bytes(real* target, const real* x, Py_ssize_t count) noexcept nogil:
    """Rounds a row to bytes. Its range is spread over 0 to 127, and zero stays exact."""
    cdef real low, high
    if summarise(x, count, True, 1, &low, &high) != 0:
        return RowScale(NAN, 0)
    cdef real scale = max((<double>high - low) * (1.0 / <double>LARGEST_BYTE), SMALLEST_RANGE)
    cdef real inverse = 1 / scale
    cdef real zero = WHOLE_ROUNDER - low * inverse
    store_rounded(target, x, count, True, inverse, zero)
    return RowScale(scale, <int32_t>(WHOLE_ROUNDER - zero))


cdef inline double norm_room(Py_ssize_t count) noexcept nogil:
    """The largest norm that a scaled row may have, so that it is within the limit once rounded.

    Rounding moves an element by at most a half, and at most doubles it.
    """
    return max(LARGEST_NORM - 1 - 0.5 * sqrt(count), 0.5 * (LARGEST_NORM - 1))


cdef inline RowScale round_to_shorts(real* target, const real* x, Py_ssize_t count) noexcept nogil:
    """Rounds a row to shorts, as large as the limits on an element and on the norm allow.

    By Cauchy and Schwarz, the limit on the norm keeps a product with any row of weights within 32
    bits.
    """
    cdef real low, high
    cdef double squares = summarise(x, count, False, 1, &low, &high)
    cdef double peak = max(-low, high, SMALLEST_RANGE)
    cdef real factor = 1
    if not 1e-20 < squares < 1e30:  # some may have been out of range
        factor = 4 / peak  # 1 / peak may be subnormal, and count as zero
        squares = summarise(x, count, False, factor, &low, &high)
        if squares != squares:
            return RowScale(NAN, 0)
    cdef real inverse = min(norm_room(count) * factor / sqrt(squares), LARGEST_SHORT / peak)
    store_rounded(target, x, count, False, inverse, WHOLE_ROUNDER)
    return RowScale(1 / inverse, 0)


cdef void round_row(const PackedMatrix* matrix, real* target, const real* x) noexcept nogil:
    cdef RowScale scale
    cdef Py_ssize_t k
    if matrix.factors != NULL:  # rounding in place is safe, as it writes behind what it has read
        for k from 0 <= k < matrix.depth by LANES:
            store(
                target + k,
                load_up_to(x + k, matrix.depth - k, 0)
                * load_up_to(matrix.factors + k, matrix.depth - k, 0),
            )
        x = target
    if matrix.format == BYTE_FORMAT:
        scale = round_to_bytes(target, x, matrix.depth)
    else:
        scale = round_to_shorts(target, x, matrix.depth)
    memcpy(target + matrix.words, &scale, sizeof(RowScale))


cdef inline Py_ssize_t rounded_width(const PackedMatrix* matrix) noexcept nogil:
    """The room, in reals, that a row needs for `as_operand`. Its last store is of two vectors."""
    if not is_integer(matrix):
        return 0
    return max(matrix.words, matrix.depth if matrix.factors != NULL else 0) + LANES + 2


cdef inline bint reads_in_place(const PackedMatrix* matrix) noexcept nogil:
    """Whether `as_operand` leaves the rows where they are."""
    return not is_integer(matrix)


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


cdef inline Py_ssize_t gathered_width(const PackedMatrix* matrix) noexcept nogil:
    """The room, in reals, that a row needs for `gather_operand`."""
    return rounded_width(matrix) if is_integer(matrix) else matrix.depth


cdef Rows gather_operand(
    const PackedMatrix* matrix, Rows x, const Py_ssize_t* rows, Py_ssize_t count, Rows space
) noexcept nogil:
    """`as_operand` of some rows of x. Reals are copied to `space` unless they are consecutive."""
    cdef Py_ssize_t i = 1
    while i < count and rows[i] == rows[0] + i:
        i += 1
    if i == count:
        return as_operand(matrix, rows_from(x, rows[0], 1), count, space)
    for i in range(count):
        if is_integer(matrix):
            round_row(matrix, row_at(space, i), row_at(x, rows[i]))
        else:
            copy_reals(row_at(space, i), row_at(x, rows[i]), matrix.depth)
    return space
