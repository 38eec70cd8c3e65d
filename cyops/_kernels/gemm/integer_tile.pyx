# The micro-kernel for integers. As that for reals, but A and B hold words, and a vector has
# WORD_LANES columns. A run's sum is exact. It is then scaled, and the addend comes last.

cdef enum:
    INTEGER_ROWS = 6
    INTEGER_VECTORS = 4

cdef struct Scaling:
    Py_ssize_t row_scale        # reals from a row of the tile's A to its RowScale
    const float* scales         # of the tile's columns
    const int32_t* column_sums  # of B over this run, which A's zero has been multiplied by too

cdef real NO_ADDEND[INTEGER_VECTORS * WORD_LANES]  # zeros


cdef inline int widest_integer_tile(int rows, bint of_bytes) noexcept nogil:
    """The most vectors across an integer tile of this many rows.

    The registers must hold rows x width chains, a row of B, a word of A and a product. Narrow
    chains also have their sums, which get any registers beyond the first 16.
    """
    cdef int registers = 16 if of_bytes and NARROW_CHAINS else WORD_REGISTERS
    return min(INTEGER_VECTORS, (registers - 2) // (rows + 1))


cdef inline void add_word(
    chain* chains, bint of_bytes, const real* a_k, const real* b_k, const Py_ssize_t* a_offsets,
    const Py_ssize_t* b_offsets, int rows, int vectors,
) noexcept nogil:
    """Adds the products of one word of depth to all the chains of a tile."""
    cdef words b[INTEGER_VECTORS]
    cdef words a
    cdef chain* sums
    cdef int i, j
    for j in range(vectors):
        b[j] = load_words(b_k + b_offsets[j])
        if rows > 1:
            b[j] = held_words(b[j])
    for i in range(rows):
        a = splat_word(a_k + a_offsets[i])
        for j in range(vectors):
            sums = chains + i * vectors + j
            sums[0] = add_bytes(sums[0], a, b[j]) if of_bytes else add_shorts(sums[0], a, b[j])


cdef inline words zero_correction(const Scaling* scaling, const real* a, int vector) noexcept nogil:
    """The term that removes the zero point of a row of bytes from that row's sums."""
    cdef words minus_zero = splat_word(a + scaling.row_scale + 1)
    return minus_zero * load_words(scaling.column_sums + vector * WORD_LANES)


cdef inline void integer_tile(
    const Tile* p, const Scaling* scaling, const real* ahead, bint of_bytes, int rows, int vectors
) noexcept nogil:
    """The micro-kernel for integers. The last three arguments are constants once inlined."""
    if vectors > widest_integer_tile(rows, of_bytes):
        return
    cdef chain chains[INTEGER_ROWS * INTEGER_VECTORS]
    cdef words sums[INTEGER_ROWS * INTEGER_VECTORS]
    cdef Py_ssize_t a_offsets[INTEGER_ROWS]
    cdef Py_ssize_t b_offsets[INTEGER_VECTORS]
    cdef int i, j, word
    cdef bint narrow = of_bytes and NARROW_CHAINS
    cdef words total
    hold_offsets(a_offsets, rows, p.a.stride)
    hold_offsets(b_offsets, vectors, p.b.stride)
    cdef real* a_k = p.a.data
    cdef Py_ssize_t a_step = 1 if of_bytes else p.a_step
    cdef real* b_k = p.b.data
    cdef const real* end = b_k + p.depth * WORD_LANES
    cdef Py_ssize_t far = held_offset(ahead - b_k)
    for i in range(rows):
        prefetch(row_at(p.c, i))
        for j in range(vectors):
            chains[i * vectors + j] = empty_chain()
            if narrow:
                sums[i * vectors + j] = zero_correction(scaling, a_k + a_offsets[i], j)
    while b_k < end:
        for word in range(CHAIN_WORDS if narrow else 1):
            if rows > 3 and word % 2 == 0:
                prefetch_to_l2(b_k + far)
            add_word(chains, of_bytes, a_k, b_k, a_offsets, b_offsets, rows, vectors)
            step_row(&a_k, a_step)
            step_row(&b_k, WORD_LANES)
        for i in range(rows * vectors if narrow else 0):
            sums[i] = sums[i] + sum_of_bytes(chains[i])
            chains[i] = empty_chain()
    cdef Tile tile = p[0]
    cdef Scaling scaled = scaling[0]
    if tile.addend.data == NULL:
        tile.addend = Rows(&NO_ADDEND[0], 0)
    for i in range(rows):
        for j in range(vectors):
            if narrow:
                total = sums[i * vectors + j]
            elif of_bytes:
                total = sum_of_bytes(chains[i * vectors + j])
                total = total + zero_correction(&scaled, row_at(tile.a, i), j)
            else:
                total = sum_of_shorts(chains[i * vectors + j])
            store_scaled(
                row_at(tile.c, i) + j * WORD_LANES, total, row_at(tile.a, i)[scaled.row_scale],
                scaled.scales + j * WORD_LANES, row_at(tile.addend, i) + j * WORD_LANES,
            )


cdef inline void integer_tile_of_height(
    const Tile* p, const Scaling* scaling, const real* ahead, bint of_bytes, int rows
) noexcept nogil:
    if p.vectors == 1:
        integer_tile(p, scaling, ahead, of_bytes, rows, 1)
    elif p.vectors == 2:
        integer_tile(p, scaling, ahead, of_bytes, rows, 2)
    elif p.vectors == 3:
        integer_tile(p, scaling, ahead, of_bytes, rows, 3)
    else:
        integer_tile(p, scaling, ahead, of_bytes, rows, 4)


cdef inline void integer_tile_of_format(
    const Tile* p, const Scaling* scaling, const real* ahead, bint of_bytes
) noexcept nogil:
    if p.rows == 1:
        integer_tile_of_height(p, scaling, ahead, of_bytes, 1)
    elif p.rows == 2:
        integer_tile_of_height(p, scaling, ahead, of_bytes, 2)
    elif p.rows == 3:
        integer_tile_of_height(p, scaling, ahead, of_bytes, 3)
    elif p.rows == 4:
        integer_tile_of_height(p, scaling, ahead, of_bytes, 4)
    elif p.rows == 5:
        integer_tile_of_height(p, scaling, ahead, of_bytes, 5)
    else:
        integer_tile_of_height(p, scaling, ahead, of_bytes, 6)


cdef void any_byte_tile(const Tile* p, const Scaling* scaling, const real* ahead) noexcept nogil:
    integer_tile_of_format(p, scaling, ahead, True)


cdef void any_short_tile(const Tile* p, const Scaling* scaling, const real* ahead) noexcept nogil:
    integer_tile_of_format(p, scaling, ahead, False)
