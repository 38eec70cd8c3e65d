# The right side of every product: a matrix of (depth, columns), laid out for the tiles.
#
# Strip j holds columns [j * LANES, (j + 1) * LANES) for the whole depth, so a tile of any width can
# start at any strip, and threads can share a matrix by strips.

cdef enum Format:
    REAL_FORMAT      # a strip is `depth` vectors in a row
    UNPACKED_FORMAT  # each product packs a few strips at a time, from the caller's array
    # Float32 modules only. A word holds consecutive numbers of one column, filled out with zeros.
    # A strip is cut into vectors of WORD_LANES columns, and each has all its words in a row.
    SHORT_FORMAT
    BYTE_FORMAT

cdef enum:
    DEPTH_RUN = 512  # words that are summed before they join the total
    # Words of bytes whose products are summed in 16 bits, which saves a third of the
    # multiplications. _quantized.py scales the weights so that those sums fit.
    CHAIN_WORDS = 4

cdef struct PackedMatrix:
    Format format
    Py_ssize_t strip_count
    Py_ssize_t depth
    Py_ssize_t words      # of a column; a real counts as one
    Rows strips           # a vector of columns for a row
    float* scales         # (columns,), for integers
    int32_t* column_sums  # (runs, columns), for bytes
    const Weights* unpacked
    const real* factors   # (depth,): for integers, what the left side is multiplied by; may be NULL


cdef inline bint is_integer(const PackedMatrix* matrix) noexcept nogil:
    return REAL_BITS == 32 and matrix.format in (SHORT_FORMAT, BYTE_FORMAT)


cdef inline Py_ssize_t run_count(const PackedMatrix* matrix) noexcept nogil:
    return max(1, ceil_div(matrix.words, DEPTH_RUN))


cdef inline double strip_work(const PackedMatrix* matrix) noexcept nogil:
    """What a row times a strip costs, in multiply-adds of vectors."""
    return 1.3 * matrix.words if is_integer(matrix) else matrix.words


cdef inline PackedMatrix of_reals(
    Py_ssize_t strip_count, Py_ssize_t depth, Rows strips
) noexcept nogil:
    return PackedMatrix(REAL_FORMAT, strip_count, depth, depth, strips, NULL, NULL, NULL, NULL)


cdef inline PackedMatrix take_matrix(
    Arena* arena, Py_ssize_t strip_count, Py_ssize_t depth
) noexcept nogil:
    """Allocates a matrix of reals, without filling it."""
    return of_reals(strip_count, depth, take_rows(arena, strip_count, depth * LANES))


cdef inline PackedMatrix take_in_format(
    Arena* arena, Format format, Py_ssize_t strip_count, Py_ssize_t depth
) noexcept nogil:
    """Allocates a matrix of any format, without filling it. An unpacked one needs no memory."""
    if format == REAL_FORMAT:
        return take_matrix(arena, strip_count, depth)
    cdef PackedMatrix matrix = of_reals(strip_count, depth, Rows(NULL, 0))
    cdef Py_ssize_t columns = strip_count * LANES
    matrix.format = format
    if not is_integer(&matrix):
        return matrix
    matrix.words = ceil_div(depth, 2)
    if format == BYTE_FORMAT:
        matrix.words = ceil_div(depth, 4 * CHAIN_WORDS) * CHAIN_WORDS
    matrix.strips = take_rows(arena, columns // WORD_LANES, matrix.words * WORD_LANES)
    matrix.scales = <float*>take_bytes(arena, columns * sizeof(float))
    matrix.column_sums = <int32_t*>take_bytes(arena, run_count(&matrix) * columns * sizeof(int32_t))
    return matrix


cdef inline PackedMatrix first_rows(const PackedMatrix* matrix, Py_ssize_t depth) noexcept nogil:
    """A view of the first `depth` rows of a matrix of reals or shorts.

    With a depth of zero, the matrix may have any format.
    """
    cdef PackedMatrix part = of_reals(matrix.strip_count, depth, matrix.strips)
    if depth and is_integer(matrix):
        part = matrix[0]
        part.depth = depth
        part.words = ceil_div(depth, 2)
    return part


cdef inline void set_row(
    const PackedMatrix* matrix, Py_ssize_t k, Range strips, const real* row, Py_ssize_t columns
) noexcept nogil:
    """Writes some strips of row k of a matrix of reals. The last is filled out with zeros."""
    cdef Py_ssize_t strip
    for strip in range(strips.start, strips.stop):
        store(
            row_at(matrix.strips, strip) + k * LANES,
            load_up_to(row + strip * LANES, columns - strip * LANES, 0),
        )


cdef void fill_strip(
    real* strip, const real* source, Py_ssize_t lanes, Py_ssize_t lane_stride, Py_ssize_t depth,
    Py_ssize_t depth_stride,
) noexcept nogil:
    """strip[k, lane] = source[k * depth_stride + lane * lane_stride]; one stride must be 1."""
    cdef vec square[LANES]
    cdef Py_ssize_t k, i
    if lane_stride == 1:
        for k in range(depth):
            store(strip + k * LANES, load_up_to(source + k * depth_stride, lanes, 0))
        return
    cdef Py_ssize_t done = depth // COLUMNS_AT_ONCE * COLUMNS_AT_ONCE if lanes == LANES else 0
    for k from 0 <= k < done by COLUMNS_AT_ONCE:
        load_columns(square, source + k, lane_stride)
        for i in range(COLUMNS_AT_ONCE):
            store(strip + (k + i) * LANES, square[i])
    for k from done <= k < depth by LANES:
        for i in range(LANES):
            square[i] = splat(0)
            if i < lanes:
                square[i] = load_up_to(source + i * lane_stride + k, depth - k, 0)
        transpose(square)
        for i in range(LANES):
            if k + i < depth:
                store(strip + (k + i) * LANES, square[i])
