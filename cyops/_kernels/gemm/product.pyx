# The one matrix product, C = addend + A @ B, as a loop over tiles.
#
# Each element is summed in one order: ascending, in runs of DEPTH_RUN words. Its bits therefore do
# not depend on the tile that holds it, on the other rows, or on how threads share the product.

cdef struct Product:
    Rows c             # (rows, B's strips * LANES); only the columns of `strips` are written
    Rows addend        # likewise. It may be C; stride 0 repeats a bias; NULL data adds nothing
    Rows a             # (rows, B's depth), from `as_operand`
    Py_ssize_t a_step  # reals from A[i, k] to A[i, k + 1]
    const PackedMatrix* b
    Py_ssize_t rows
    Range strips


cdef inline void run_tiles(const Product* p, Format format, bint backwards) noexcept nogil:
    """Cuts a product into bands of rows and panels of columns, and runs the tile of each pair.

    The tiles are of nearly equal size, so that no sliver is left at an edge.
    """
    cdef bint reals = format == REAL_FORMAT
    cdef Py_ssize_t lanes = LANES if reals else WORD_LANES
    cdef Py_ssize_t vectors = (p.strips.stop - p.strips.start) * LANES // lanes
    cdef Py_ssize_t bands = ceil_div(p.rows, TILE_ROWS if reals else INTEGER_ROWS)
    cdef int tallest = ceil_div(p.rows, bands)
    cdef int widest = widest_tile(tallest)
    if not reals:
        widest = widest_integer_tile(tallest, format == BYTE_FORMAT)
    cdef Py_ssize_t panels = ceil_div(vectors, widest)
    cdef Py_ssize_t height = p.rows // bands, taller = p.rows % bands
    cdef Py_ssize_t width = vectors // panels, wider = vectors % panels
    cdef Py_ssize_t run, band, panel, column, k, ahead
    cdef Range rows, own
    cdef Rows addend = p.addend
    cdef Tile part = Tile(p.c, addend, p.a, p.a_step, p.b.strips, 0, 0, 0)
    cdef Scaling scaling
    for run in range(run_count(p.b)):
        k = run * DEPTH_RUN
        part.depth = min(p.b.words - k, <Py_ssize_t>DEPTH_RUN)
        part.addend.stride = addend.stride
        for panel in range(panels):
            own = even_piece(panels - 1 - panel if backwards else panel, width, wider)
            column = p.strips.start * LANES + own.start * lanes
            part.vectors = own.stop - own.start
            part.b.data = row_at(p.b.strips, column // lanes) + k * lanes
            if not reals:
                scaling = Scaling(
                    (p.b.words - k) * p.a_step, p.b.scales + column,
                    p.b.column_sums + run * p.b.strip_count * LANES + column,
                )
            for band in range(bands):
                rows = even_piece(band, height, taller)
                part.rows = rows.stop - rows.start
                part.a.data = row_at(p.a, rows.start) + k * p.a_step
                part.c.data = row_at(p.c, rows.start) + column
                if addend.data != NULL:
                    part.addend.data = row_at(addend, rows.start) + column
                ahead = 0  # each of the first bands fetches a vector of the next panel
                if bands > 1 and band < part.vectors and panel + 1 < panels:
                    ahead = band - part.vectors if backwards else band + part.vectors
                if reals:
                    any_tile(&part, row_at(part.b, ahead))
                elif format == BYTE_FORMAT:
                    any_byte_tile(&part, &scaling, row_at(part.b, ahead))
                else:
                    any_short_tile(&part, &scaling, row_at(part.b, ahead))
        addend = p.c


cdef void gemm(const Product* p, bint backwards) noexcept nogil:
    """Computes the product `p`. With `backwards`, it takes the strips from the last to the first.

    If B is too large for the cache, a caller that alternates `backwards` starts on the end of B
    that is still there.
    """
    if p.rows <= 0 or p.strips.stop <= p.strips.start:
        return
    if p.b.format == UNPACKED_FORMAT:
        multiply_unpacked(p)
    elif not is_integer(p.b):
        run_tiles(p, REAL_FORMAT, backwards)
    elif p.b.format == BYTE_FORMAT:
        run_tiles(p, BYTE_FORMAT, backwards)
    else:
        run_tiles(p, SHORT_FORMAT, backwards)


cdef inline void multiply(
    Rows c, Rows addend, Rows a, const PackedMatrix* b, Py_ssize_t rows, Range strips,
    bint backwards,
) noexcept nogil:
    """`gemm`, for a row-major A."""
    cdef Product product = Product(c, addend, a, 1, b, rows, strips)
    gemm(&product, backwards)
