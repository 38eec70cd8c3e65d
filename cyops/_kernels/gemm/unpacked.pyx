# A product with weights that were never packed, for a call that reads each of them once.
#
# A few strips are packed and used at once, while they are in the first cache. The tiles and their
# order of summation are those of any other product. `row_tile.pyx` is quicker for a few rows.

cdef enum:
    UNPACKED_VECTORS = 2 * DEPTH_RUN  # packed at a time


cdef inline Py_ssize_t panel_width(const PackedMatrix* matrix) noexcept nogil:
    """The width of the space that `with_panel` needs, in reals; 0 for a packed matrix.

    That space would not fit on a small thread's stack.
    """
    return UNPACKED_VECTORS * LANES if matrix.format == UNPACKED_FORMAT else 0


cdef inline PackedMatrix with_panel(const PackedMatrix* matrix, Rows space) noexcept nogil:
    """Returns the matrix, ready for one thread's products.

    If it is unpacked, each product packs one panel at a time into `space`.
    """
    cdef PackedMatrix ready = matrix[0]
    if matrix.format == UNPACKED_FORMAT:
        ready.strips = space
    return ready


cdef void multiply_unpacked(const Product* p) noexcept nogil:
    cdef const Weights* weights = p.b.unpacked
    cdef PackedMatrix panel = first_rows(p.b, 0)
    cdef Product part = p[0]
    part.b = &panel
    cdef Py_ssize_t longest = max(1, min(p.b.depth, <Py_ssize_t>DEPTH_RUN))
    cdef Py_ssize_t width = min(UNPACKED_VECTORS // longest, <Py_ssize_t>TILE_VECTORS)
    cdef Py_ssize_t first, run, strip
    cdef Range terms
    cdef Py_ssize_t done = multiply_in_place(p)
    for first from done <= first < p.strips.stop by width:
        part.strips = Range(0, min(width, p.strips.stop - first))
        part.c = columns_from(p.c, first * LANES)
        part.addend = p.addend if p.addend.data == NULL else columns_from(p.addend, first * LANES)
        for run in range(run_count(p.b)):
            terms = piece(p.b.depth, DEPTH_RUN, run)
            part.a.data = p.a.data + terms.start * p.a_step
            panel.depth = panel.words = terms.stop - terms.start
            panel.strips.stride = panel.depth * LANES
            for strip in range(part.strips.stop):
                fill_from_weights(weights, row_at(panel.strips, strip), first + strip, terms)
            gemm(&part, False)
            part.addend = part.c
