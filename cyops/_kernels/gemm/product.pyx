# The one matrix product, C = addend + A @ B, as a loop over tiles.
#
# Each element is summed in one order: ascending, in runs of DEPTH_RUN terms. Its bits therefore do
# not depend on the tile that holds it, on the other rows, or on how threads share the product.

cdef enum:
    DEPTH_RUN = 512

cdef struct Product:
    Rows c             # (rows, B's strips * LANES); only the columns of `strips` are written
    Rows addend        # likewise. It may be C; stride 0 repeats a bias; NULL data adds nothing
    Rows a             # (rows, B's depth)
    Py_ssize_t a_step  # reals from A[i, k] to A[i, k + 1]
    const PackedMatrix* b
    Py_ssize_t rows
    Range strips


cdef void gemm(const Product* p, bint backwards) noexcept nogil:
    """Tiles are of nearly equal size, so that no sliver is left at an edge.

    `backwards` takes the strips from the last. A caller that alternates it finds the end of a B
    that is too large for the cache still there.
    """
    cdef Py_ssize_t vectors = p.strips.stop - p.strips.start
    if p.rows <= 0 or vectors <= 0:
        return
    cdef Py_ssize_t bands = ceil_div(p.rows, TILE_ROWS)
    cdef Py_ssize_t panels = ceil_div(vectors, widest_tile(ceil_div(p.rows, bands)))
    cdef Py_ssize_t height = p.rows // bands, taller = p.rows % bands
    cdef Py_ssize_t width = vectors // panels, wider = vectors % panels
    cdef Py_ssize_t run, band, panel, first, k, ahead
    cdef Range rows, strips
    cdef Rows addend = p.addend
    cdef Tile part = Tile(p.c, addend, p.a, p.a_step, p.b.strips, 0, 0, 0)
    for run in range(max(1, ceil_div(p.b.depth, DEPTH_RUN))):
        k = run * DEPTH_RUN
        part.depth = min(p.b.depth - k, <Py_ssize_t>DEPTH_RUN)
        part.addend.stride = addend.stride
        for panel in range(panels):
            strips = even_piece(panels - 1 - panel if backwards else panel, width, wider)
            first = p.strips.start + strips.start
            part.vectors = strips.stop - strips.start
            part.b.data = row_at(p.b.strips, first) + k * LANES
            for band in range(bands):
                rows = even_piece(band, height, taller)
                part.rows = rows.stop - rows.start
                part.a.data = row_at(p.a, rows.start) + k * p.a_step
                part.c.data = row_at(p.c, rows.start) + first * LANES
                if addend.data != NULL:
                    part.addend.data = row_at(addend, rows.start) + first * LANES
                ahead = 0  # each of the first bands fetches a strip of the next panel
                if bands > 1 and band < part.vectors and panel + 1 < panels:
                    ahead = band - part.vectors if backwards else band + part.vectors
                any_tile(&part, row_at(part.b, ahead))
        addend = p.c


cdef inline void multiply(
    Rows c, Rows addend, Rows a, const PackedMatrix* b, Py_ssize_t rows, Range strips,
    bint backwards,
) noexcept nogil:
    """`gemm`, for a row-major A."""
    cdef Product product = Product(c, addend, a, 1, b, rows, strips)
    gemm(&product, backwards)
