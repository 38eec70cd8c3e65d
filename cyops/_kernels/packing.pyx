# Weights in the GEMM's strips. Foreign gate orders and memory layouts end here.
#
# A block is LANES hidden units. Packed outputs run block by block, and gate by gate within a block,
# so all that a unit needs lies together and threads can share a matrix by blocks. The last block is
# filled out with zeros.

cdef struct Matrix:
    # The caller's (outputs, depth) array; gate g owns `units` rows from gate_rows[g].
    const real* source
    Py_ssize_t output_stride
    Py_ssize_t depth_stride
    Py_ssize_t gate_rows[4]
    int gates  # 0 where a cell has no such matrix
    Py_ssize_t units
    Py_ssize_t depth
    Rows strips  # for outputs = inputs @ source.T
    Rows bias    # one packed row; NULL data for none


cdef inline Py_ssize_t strip_count(const Matrix* matrix) noexcept nogil:
    return matrix.gates * ceil_div(matrix.units, LANES)


cdef inline Range strips_of(const Matrix* matrix, Range blocks) noexcept nogil:
    return Range(blocks.start * matrix.gates, blocks.stop * matrix.gates)


cdef inline Range source_rows(const Matrix* matrix, Py_ssize_t strip) noexcept nogil:
    """The rows of the source that a strip's lanes hold."""
    cdef Py_ssize_t unit = strip // matrix.gates * LANES
    cdef Py_ssize_t first = matrix.gate_rows[strip % matrix.gates] + unit
    return Range(first, first + min(<Py_ssize_t>LANES, matrix.units - unit))


cdef bint products_vanish(const real* values, Py_ssize_t count, real factor) noexcept nogil:
    cdef vec most = splat(0)
    cdef vec product
    cdef Py_ssize_t i
    for i in range(ceil_div(count, LANES)):
        product = splat(factor) * load_up_to(values + i * LANES, count - i * LANES, 0)
        most = most + vmax(-product, product)
    return first_lane(sum_lanes(most)) == 0


cdef inline bint all_zero(const real* values, Py_ssize_t count) noexcept nogil:
    return products_vanish(values, count, 1)


cdef inline bint all_finite(const real* values, Py_ssize_t count) noexcept nogil:
    return products_vanish(values, count, 0)


cdef void fill_strip(
    real* strip, const real* source, Py_ssize_t lanes, Py_ssize_t lane_stride, Py_ssize_t depth,
    Py_ssize_t depth_stride,
) noexcept nogil:
    """strip[k, lane] = source[k * depth_stride + lane * lane_stride]; one stride must be 1."""
    cdef vec block[LANES]
    cdef Py_ssize_t k, i, square
    if lane_stride == 1:
        for k in range(depth):
            store(strip + k * LANES, load_up_to(source + k * depth_stride, lanes, 0))
        return
    for square in range(ceil_div(depth, LANES)):
        k = square * LANES
        for i in range(LANES):
            block[i] = splat(0)
            if i < lanes:
                block[i] = load_up_to(source + i * lane_stride + k, depth - k, 0)
        transpose(block)
        for i in range(LANES):
            if k + i < depth:
                store(strip + (k + i) * LANES, block[i])


cdef struct PackJob:
    const Matrix* matrix
    const real* biases[2]  # laid out like the source's rows, to be summed; either may be NULL
    atomic_llong* infinite_strips  # counts those with an infinity or a NaN, unless NULL


cdef void pack_strip(void* given, Py_ssize_t strip, int _thread) noexcept nogil:
    cdef const PackJob* job = <PackJob*>given
    cdef const Matrix* matrix = job.matrix
    cdef Range rows = source_rows(matrix, strip)
    cdef Py_ssize_t lanes = rows.stop - rows.start
    cdef real* packed = row_at(matrix.strips, strip)
    fill_strip(
        packed, matrix.source + rows.start * matrix.output_stride, lanes, matrix.output_stride,
        matrix.depth, matrix.depth_stride,
    )
    if job.infinite_strips != NULL and not all_finite(packed, matrix.depth * LANES):
        atomic_fetch_add(job.infinite_strips, 1)
    cdef vec bias = splat(0)
    cdef int index
    if matrix.bias.data != NULL:
        for index in range(2):
            if job.biases[index] != NULL:
                bias = bias + load_up_to(job.biases[index] + rows.start, lanes, 0)
        store(matrix.bias.data + strip * LANES, bias)


cdef void pack_matrix(
    const Matrix* matrix, const real* bias, const real* other_bias, atomic_llong* infinite_strips,
    int threads,
) noexcept nogil:
    cdef PackJob job = PackJob(matrix, [bias, other_bias], infinite_strips)
    cdef Py_ssize_t strips = strip_count(matrix)
    run_tasks(pack_strip, &job, strips, useful_threads(threads, 16.0 * strips * matrix.depth))


cdef void pack_transposed(const Matrix* matrix, Rows target, Range strips) noexcept nogil:
    """Some strips for the backward product, packed outputs @ source."""
    cdef Py_ssize_t output_strip, strip, count
    cdef Range rows
    cdef real* block
    for output_strip in range(strip_count(matrix)):
        rows = source_rows(matrix, output_strip)
        for strip in range(strips.start, strips.stop):
            block = row_at(target, strip) + output_strip * LANES * LANES
            fill_strip(
                block,
                matrix.source + rows.start * matrix.output_stride
                + strip * LANES * matrix.depth_stride,
                min(<Py_ssize_t>LANES, matrix.depth - strip * LANES), matrix.depth_stride,
                rows.stop - rows.start, matrix.output_stride,
            )
            for count in range(rows.stop - rows.start, LANES):
                store(block + count * LANES, splat(0))


cdef inline void apply_matrix(
    const Matrix* matrix, Rows result, Rows addend, Rows operand, Py_ssize_t rows, Range blocks,
    bint backwards,
) noexcept nogil:
    multiply(
        result, addend, operand, matrix.strips, rows, strips_of(matrix, blocks), matrix.depth,
        backwards,
    )
