# The right side of every product: a matrix of (depth, columns), laid out for the tiles.
#
# Strip j holds columns [j * LANES, (j + 1) * LANES) for the whole depth, so a tile of any width can
# start at any strip, and threads can share a matrix by strips.

cdef enum Format:
    REAL_FORMAT  # a strip is `depth` vectors in a row

cdef struct PackedMatrix:
    Format format
    Py_ssize_t strip_count
    Py_ssize_t depth  # may be lowered in a copy, to multiply by the first rows only
    Rows strips       # a strip for a row


cdef inline PackedMatrix take_matrix(
    Arena* arena, Py_ssize_t strip_count, Py_ssize_t depth
) noexcept nogil:
    """An unfilled matrix of reals."""
    return PackedMatrix(
        REAL_FORMAT, strip_count, depth, take_rows(arena, strip_count, depth * LANES)
    )


cdef inline void set_row(
    const PackedMatrix* matrix, Py_ssize_t k, Range strips, const real* row, Py_ssize_t columns
) noexcept nogil:
    """Some strips of row k of a matrix of reals. The last is filled out with zeros."""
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
    cdef Py_ssize_t k, i, number
    if lane_stride == 1:
        for k in range(depth):
            store(strip + k * LANES, load_up_to(source + k * depth_stride, lanes, 0))
        return
    for number in range(ceil_div(depth, LANES)):
        k = number * LANES
        for i in range(LANES):
            square[i] = splat(0)
            if i < lanes:
                square[i] = load_up_to(source + i * lane_stride + k, depth - k, 0)
        transpose(square)
        for i in range(LANES):
            if k + i < depth:
                store(strip + (k + i) * LANES, square[i])
