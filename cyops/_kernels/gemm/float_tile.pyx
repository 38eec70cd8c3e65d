# The micro-kernel for reals: a tile of C = addend + A @ B that stays in registers.
#
# A tile has 1 to TILE_ROWS rows and 1 to `widest_tile(rows)` strips. It reads exactly its own rows
# of A, whole vectors of B and the addend, and writes whole vectors of C. Each element is summed in
# ascending order of depth, and the addend comes last.

cdef enum:
    TILE_ROWS = 4 + REGISTERS // 8  # 6 or 8
    TILE_VECTORS = 6
    NEAR_VECTORS = 8  # how far ahead a tall tile fetches its own strips into the first cache

cdef struct Tile:
    Rows c             # (rows, vectors * LANES)
    Rows addend        # likewise, or NULL data
    Rows a             # (rows, depth)
    Py_ssize_t a_step  # reals from A[i, k] to A[i, k + 1]
    Rows b             # (vectors, depth * LANES)
    Py_ssize_t rows
    Py_ssize_t vectors
    Py_ssize_t depth


cdef inline int widest_tile(int rows) noexcept nogil:
    """The most vectors across a tile of this many rows.

    The registers must hold rows x width sums, a row of B and an element of A.
    """
    return min(TILE_VECTORS, (REGISTERS - 1) // (rows + 1))


cdef inline void tile(const Tile* p, const real* ahead, int rows, int vectors) noexcept nogil:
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
    cdef Rows c = p.c
    cdef real* row
    for i in range(rows):
        row = step_row(&c.data, c.stride)
        for j in range(vectors):
            sums[i][j] = splat(0)
            prefetch(row + j * LANES)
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
            if tall and VECTOR_FILLS_LINE:  # narrower vectors would ask twice for a line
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
    cdef Rows addend = p.addend
    if addend.data != NULL:
        for i in range(rows):
            row = step_row(&addend.data, addend.stride)
            for j in range(vectors):
                sums[i][j] = sums[i][j] + load(row + j * LANES)
    c = p.c
    for i in range(rows):
        row = step_row(&c.data, c.stride)
        for j in range(vectors):
            store(row + j * LANES, sums[i][j])


cdef inline void tile_of_height(const Tile* p, const real* ahead, int rows) noexcept nogil:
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


cdef void any_tile(const Tile* p, const real* ahead) noexcept nogil:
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
