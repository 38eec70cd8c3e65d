# A product with weights that were never packed, for a call that reads each of them once.
#
# A few strips are packed and used at once, while they are in the first cache. The tiles and their
# order of summation are those of any other product.

cdef enum:
    UNPACKED_VECTORS = 2 * DEPTH_RUN  # packed at a time


cdef inline bint suits_row_tile(const Product* p, Py_ssize_t first, Range strips) noexcept nogil:
    cdef Range rows = source_rows(p.b.unpacked, first)
    cdef Range last = source_rows(p.b.unpacked, first + strips.stop - 1)
    return (
        HAS_FOUR_COLUMNS and p.rows == 1 and p.a_step == 1 and p.b.unpacked.depth_stride == 1
        and strips.stop == 2 and rows.stop - rows.start == last.stop - last.start == LANES
    )


cdef inline void row_tile(
    const Product* p, const Weights* weights, Py_ssize_t first, Range terms
) noexcept nogil:
    """One row by two whole strips. Storing the columns would cost more than using them."""
    cdef vec columns[4]
    cdef vec sums[2]
    cdef const real* sources[2]
    cdef const real* a = p.a.data
    cdef Py_ssize_t stride = weights.output_stride, k
    cdef Py_ssize_t whole = (terms.stop - terms.start) // 4 * 4
    cdef int i, j
    for j in range(2):
        sums[j] = splat(0)
        sources[j] = weights.source + source_rows(weights, first + j).start * stride + terms.start
    for k from 0 <= k < whole by 4:
        for j in range(2):
            load_four_columns(columns, sources[j] + k, stride)
            for i in range(4):
                sums[j] = madd(splat(a[k + i]), columns[i], sums[j])
    cdef vec rest[4]
    for j in range(2):
        fill_from_weights(weights, <real*>rest, first + j, Range(terms.start + whole, terms.stop))
        for k in range(whole, terms.stop - terms.start):
            sums[j] = madd(splat(a[k]), rest[k - whole], sums[j])
        if p.addend.data != NULL:
            sums[j] = sums[j] + load(p.addend.data + j * LANES)
        store(p.c.data + j * LANES, sums[j])


cdef void multiply_unpacked(const Product* p) noexcept nogil:
    cdef const Weights* weights = p.b.unpacked
    cdef vec space[UNPACKED_VECTORS]
    cdef PackedMatrix panel = first_rows(p.b, 0)
    cdef Product part = p[0]
    part.b = &panel
    cdef Py_ssize_t longest = max(1, min(p.b.depth, <Py_ssize_t>DEPTH_RUN))
    cdef Py_ssize_t width = min(UNPACKED_VECTORS // longest, <Py_ssize_t>TILE_VECTORS)
    if HAS_FOUR_COLUMNS and p.rows == 1:
        width = 2
    cdef Py_ssize_t first, run, strip
    cdef Range terms
    for first from p.strips.start <= first < p.strips.stop by width:
        part.strips = Range(0, min(width, p.strips.stop - first))
        part.c = columns_from(p.c, first * LANES)
        part.addend = p.addend if p.addend.data == NULL else columns_from(p.addend, first * LANES)
        for run in range(run_count(p.b)):
            terms = piece(p.b.depth, DEPTH_RUN, run)
            part.a.data = p.a.data + terms.start * p.a_step
            if suits_row_tile(p, first, part.strips):
                row_tile(&part, weights, first, terms)
            else:
                panel.depth = panel.words = terms.stop - terms.start
                panel.strips = Rows(<real*>&space[0], panel.depth * LANES)
                for strip in range(part.strips.stop):
                    fill_from_weights(weights, row_at(panel.strips, strip), first + strip, terms)
                gemm(&part, False)
            part.addend = part.c
