# The one matrix product: C = addend + A @ B.
#
# B comes in strips. Strip j holds columns [j * LANES, (j + 1) * LANES) as `depth` vectors in a row,
# so a tile of any width can start at any strip. C and the addend have whole vectors in each row.
#
# Each element is summed in one order: ascending, in blocks of DEPTH_BLOCK. Its bits therefore do
# not depend on the tile that holds it, on the other rows, or on how threads share the product.

cdef enum:
    TILE_ROWS = 4 + REGISTERS // 8  # 6 or 8
    TILE_VECTORS = 6
    DEPTH_BLOCK = 512
    NEAR_VECTORS = 8  # how far ahead a tall tile fetches its own strips into the first cache

cdef struct Product:
    Rows c
    Rows addend        # may be C; stride 0 repeats a bias; NULL data adds nothing
    Rows a
    Py_ssize_t a_step  # reals from A[i, k] to A[i, k + 1]
    Rows b             # a strip for a row
    Py_ssize_t rows
    Py_ssize_t vectors
    Py_ssize_t depth


cdef inline int widest_tile(int rows) noexcept nogil:
    """The registers hold rows x width sums, a row of B and an element of A."""
    return min(TILE_VECTORS, (REGISTERS - 1) // (rows + 1))


cdef inline void tile(const Product* p, const real* ahead, int rows, int vectors) noexcept nogil:
    """The micro-kernel. `rows` and `vectors` are constants once inlined, so the loops unroll.

    A tall tile also fetches the strip `ahead` into the cache.
    """
    if rows > TILE_ROWS or vectors > widest_tile(rows):
        return
    cdef vec sums[TILE_ROWS][TILE_VECTORS]
    cdef vec b[TILE_VECTORS]
    cdef vec a
    cdef Py_ssize_t a_offsets[TILE_ROWS]
    cdef Py_ssize_t b_offsets[TILE_VECTORS]
    cdef bint tall = rows >= TILE_ROWS // 2
    cdef int i, j
    for i in range(rows):
        for j in range(vectors):
            sums[i][j] = splat(0)
            prefetch(row_at(p.c, i) + j * LANES)
    hold_offsets(a_offsets, rows, p.a.stride)
    hold_offsets(b_offsets, vectors, p.b.stride)
    cdef real* a_k = p.a.data
    cdef real* b_k = p.b.data
    cdef const real* end = b_k + p.depth * LANES
    cdef Py_ssize_t a_step = p.a_step
    cdef Py_ssize_t far = held_offset(ahead - b_k)
    cdef real* near = b_k + NEAR_VECTORS * LANES
    while b_k < end:
        for j in range(vectors):
            b[j] = load(b_k + b_offsets[j])
            if 1 < rows < 4:
                b[j] = in_register(b[j])
            if tall and LANES == LINE_REALS:  # narrower vectors would ask twice for a line
                prefetch(near + b_offsets[j])
        if tall:
            prefetch_to_l2(b_k + far)
        for i in range(rows):
            a = splat(a_k[a_offsets[i]])
            for j in range(vectors):
                sums[i][j] = madd(a, b[j], sums[i][j])
        step_row(&a_k, a_step)
        step_row(&b_k, LANES)
        step_row(&near, LANES)
    if p.addend.data != NULL:
        for i in range(rows):
            for j in range(vectors):
                sums[i][j] = sums[i][j] + load(row_at(p.addend, i) + j * LANES)
    for i in range(rows):
        for j in range(vectors):
            store(row_at(p.c, i) + j * LANES, sums[i][j])


cdef inline void tile_of_height(const Product* p, const real* ahead, int rows) noexcept nogil:
    if p.vectors == 1:
        tile(p, ahead, rows, 1)
    elif p.vectors == 2:
        tile(p, ahead, rows, 2)
    elif p.vectors == 3:
        tile(p, ahead, rows, 3)
    elif p.vectors == 4:
        tile(p, ahead, rows, 4)
    elif p.vectors == 5:
        tile(p, ahead, rows, 5)
    else:
        tile(p, ahead, rows, 6)


cdef void any_tile(const Product* p, const real* ahead) noexcept nogil:
    if p.rows == 1:
        tile_of_height(p, ahead, 1)
    elif p.rows == 2:
        tile_of_height(p, ahead, 2)
    elif p.rows == 3:
        tile_of_height(p, ahead, 3)
    elif p.rows == 4:
        tile_of_height(p, ahead, 4)
    elif p.rows == 5:
        tile_of_height(p, ahead, 5)
    elif p.rows == 6:
        tile_of_height(p, ahead, 6)
    elif p.rows == 7:
        tile_of_height(p, ahead, 7)
    else:
        tile_of_height(p, ahead, 8)


cdef inline Range even_piece(Py_ssize_t index, Py_ssize_t size, Py_ssize_t extra) noexcept nogil:
    """Consecutive pieces of `size`, the first `extra` of them one longer."""
    cdef Py_ssize_t start = index * size + min(index, extra)
    return Range(start, start + size + (index < extra))


cdef void gemm(const Product* p, bint backwards) noexcept nogil:
    """Tiles are of nearly equal size, so that no sliver is left at an edge.

    `backwards` takes the strips from the last. A caller that alternates it finds the end of a B
    that is too large for the cache still there.
    """
    if p.rows <= 0 or p.vectors <= 0:
        return
    cdef Py_ssize_t bands = ceil_div(p.rows, TILE_ROWS)
    cdef Py_ssize_t panels = ceil_div(p.vectors, widest_tile(ceil_div(p.rows, bands)))
    cdef Py_ssize_t height = p.rows // bands, taller = p.rows % bands
    cdef Py_ssize_t width = p.vectors // panels, wider = p.vectors % panels
    cdef Py_ssize_t block, band, panel, k, ahead
    cdef Range rows, strips
    cdef Rows addend = p.addend
    cdef Product part = p[0]
    for block in range(max(1, ceil_div(p.depth, DEPTH_BLOCK))):
        k = block * DEPTH_BLOCK
        part.depth = min(p.depth - k, <Py_ssize_t>DEPTH_BLOCK)
        part.addend.stride = addend.stride
        for panel in range(panels):
            strips = even_piece(panels - 1 - panel if backwards else panel, width, wider)
            part.vectors = strips.stop - strips.start
            part.b.data = row_at(p.b, strips.start) + k * LANES
            for band in range(bands):
                rows = even_piece(band, height, taller)
                part.rows = rows.stop - rows.start
                part.a.data = row_at(p.a, rows.start) + k * p.a_step
                part.c.data = row_at(p.c, rows.start) + strips.start * LANES
                if addend.data != NULL:
                    part.addend.data = row_at(addend, rows.start) + strips.start * LANES
                ahead = 0  # each of the first bands fetches a strip of the next panel
                if bands > 1 and band < part.vectors and panel + 1 < panels:
                    ahead = band - part.vectors if backwards else band + part.vectors
                any_tile(&part, row_at(part.b, ahead))
        addend = p.c


cdef inline void multiply(
    Rows c, Rows addend, Rows a, Rows b, Py_ssize_t rows, Range strips, Py_ssize_t depth,
    bint backwards,
) noexcept nogil:
    """Some `strips` of the product, for a row-major A."""
    c.data += strips.start * LANES
    if addend.data != NULL:
        addend.data += strips.start * LANES
    cdef Product product = Product(
        c, addend, a, 1, rows_from(b, strips.start, 1), rows, strips.stop - strips.start, depth
    )
    gemm(&product, backwards)
