# Packs weights that Python has quantised.


cdef void pack_integer_column(
    const PackedMatrix* matrix, Py_ssize_t column, const char* source, float scale
) noexcept nogil:
    """Packs a row of `matrix.depth` integers as one column. The matrix must be zero at first."""
    cdef Py_ssize_t size = matrix.depth * (1 if matrix.format == BYTE_FORMAT else 2)
    cdef real* target = row_at(matrix.strips, column // WORD_LANES) + column % WORD_LANES
    cdef Py_ssize_t word, k
    for word in range(size // 4):
        memcpy(target + word * WORD_LANES, source + 4 * word, 4)
    memcpy(target + size // 4 * WORD_LANES, source + size // 4 * 4, size % 4)
    matrix.scales[column] = scale
    cdef int32_t* sums = matrix.column_sums + column
    for k in range(matrix.depth if matrix.format == BYTE_FORMAT else 0):
        sums[k // (4 * DEPTH_RUN) * matrix.strip_count * LANES] += (<const int8_t*>source)[k]


cdef void fill_integer_strip(
    const PackedMatrix* matrix, Py_ssize_t strip, const char* source, const float* scales,
    Range rows,
) noexcept nogil:
    """Packs some `rows` of a row-major array as a strip. The columns past them are zero."""
    cdef Py_ssize_t row_bytes = matrix.depth * (1 if matrix.format == BYTE_FORMAT else 2)
    cdef Py_ssize_t first = strip * LANES
    cdef Py_ssize_t run, row
    cdef size_t strip_bytes = LANES // WORD_LANES * matrix.strips.stride * sizeof(real)
    memset(row_at(matrix.strips, first // WORD_LANES), 0, strip_bytes)
    memset(matrix.scales + first, 0, LANES * sizeof(float))
    for run in range(run_count(matrix)):
        memset(matrix.column_sums + run * matrix.strip_count * LANES + first, 0, LANES * 4)
    for row in range(rows.start, rows.stop):
        pack_integer_column(matrix, first + row - rows.start, source + row * row_bytes, scales[row])
