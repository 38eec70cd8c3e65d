# The arithmetic of row convolution: a correlation down each column,
#
#     result[i] = sum over k, in rising order, of taps[k] * signal[i + k]
#
# A tile is some rows of results by one vector of columns. It stays in registers, and each row of
# signal is loaded once for several taps. No sum depends on the tile that it falls into.

cdef enum:
    # Rows in a tile; a short one has half. GCC keeps the sums in registers only if it unrolls the
    # loop over CONV_TILE + CONV_TAPS - 1 rows of signal, and it unrolls at most 16 turns.
    CONV_TILE = 10
    CONV_TAPS = 4  # taps held in registers

# Taps and signal are read in whole vectors, even past `columns`. Nothing past it is written.
cdef struct Correlation:
    Rows result  # (results, columns)
    Rows taps    # (count, columns)
    Rows signal  # (rows, columns): a term past the last row is left out, not made zero
    Py_ssize_t results, count, rows, columns
    bint add     # to what `result` holds
    bint prefetches
    Py_ssize_t ahead[2]  # reals from each result to what is then prefetched


cdef inline void conv_apply_taps(
    vec* sums, int height, Rows* taps, int count, Rows* signal, Py_ssize_t rows
) noexcept nogil:
    """Adds the terms of the next `count` taps, and moves `taps` and `signal` past them."""
    cdef vec held[CONV_TAPS]
    cdef vec value
    cdef real* source = signal.data
    cdef int k, row
    signal.data += count * signal.stride
    for k in range(count):
        held[k] = load_once(step_row(&taps.data, taps.stride))
    for row in range(height + count - 1):
        if row >= rows:
            return
        value = load_once(step_row(&source, signal.stride))
        for k in range(count):
            if 0 <= row - k < height:
                sums[row - k] = madd(held[k], value, sums[row - k])


cdef inline void conv_store(
    const vec* sums, int height, Rows result, Py_ssize_t results, Py_ssize_t lanes, bint add
) noexcept nogil:
    cdef real* row
    cdef int i
    for i in range(height):
        if i >= results:
            return
        row = step_row(&result.data, result.stride)
        store_up_to(row, lanes, load_up_to(row, lanes, 0) + sums[i] if add else sums[i])


cdef inline void conv_prefetch(Rows* rows, int count, const Py_ssize_t* ahead) noexcept nogil:
    """Prefetches ahead of the next `count` rows, and moves `rows` past them."""
    cdef real* row
    for _ in range(count):
        row = step_row(&rows.data, rows.stride)
        prefetch_to_l2(row + ahead[0])
        prefetch_to_l2(row + ahead[1])


cdef inline void conv_tile(int height, Correlation tile, int per_turn) noexcept nogil:
    """The first `height` results of the first vector of columns.

    It prefetches for `per_turn` of them, if any, in each turn: all at once would stall the core.
    """
    cdef vec sums[CONV_TILE]
    cdef Py_ssize_t count = min(tile.count, tile.rows), rows = tile.rows
    cdef Rows fetched = tile.result
    cdef int unfetched = height if per_turn else 0
    cdef int i
    for i in range(height):
        sums[i] = splat(0)
    while count >= CONV_TAPS and rows >= height + CONV_TAPS:
        if 0 < per_turn <= unfetched:
            conv_prefetch(&fetched, per_turn, tile.ahead)
            unfetched -= per_turn
        conv_apply_taps(sums, height, &tile.taps, CONV_TAPS, &tile.signal, height + CONV_TAPS)
        count -= CONV_TAPS
        rows -= CONV_TAPS
    conv_prefetch(&fetched, unfetched, tile.ahead)
    while count >= 3:
        conv_apply_taps(sums, height, &tile.taps, 3, &tile.signal, rows)
        count -= 3
        rows -= 3
    while count > 0:
        conv_apply_taps(sums, height, &tile.taps, 1, &tile.signal, rows)
        count -= 1
        rows -= 1
    if tile.results >= height and tile.columns >= LANES and not tile.add:
        conv_store(sums, height, tile.result, height, LANES, False)
    else:
        conv_store(sums, height, tile.result, tile.results, tile.columns, tile.add)


cdef inline void conv_next_vector(Correlation* rest) noexcept nogil:
    rest.result.data += LANES
    rest.taps.data += LANES
    rest.signal.data += LANES
    rest.columns -= LANES


cdef inline int conv_tiles(int height, Correlation rest) noexcept nogil:
    """Computes the first `height` results of every column, and returns `height`."""
    cdef int per_turn = ceil_div(height, max(1, rest.count // CONV_TAPS))
    while rest.columns > 0:
        if rest.prefetches and (rest.columns - 1) % LINE_REALS < LANES:  # once for a cache line
            conv_tile(height, rest, per_turn)
        else:
            conv_tile(height, rest, 0)
        conv_next_vector(&rest)
    return height


cdef inline void conv_whole_vector(int height, Correlation* rest) noexcept nogil:
    cdef Correlation tile = rest[0]
    tile.columns = LANES
    conv_tile(height, tile, 0)
    conv_next_vector(rest)


cdef inline void conv_plain_tiles(int count, Correlation rest, Rows x, Rows partial) noexcept nogil:
    """Five results of `count` taps, with constant sizes. Unless x is NULL, the same pass adds the
    correlation of its five rows with the signal to `partial`.
    """
    rest.results = 5
    rest.count = count
    rest.rows = 4 + count
    rest.add = False
    cdef Correlation other = rest
    other.result = partial
    other.results = count
    other.taps = x
    other.count = 5
    other.add = True
    # A cache line at a time: the rows of both may be too many for the sets that they fall into.
    while rest.columns >= LINE_REALS:
        for _ in range(LINE_REALS // LANES):
            conv_whole_vector(5, &rest)
        for _ in range(LINE_REALS // LANES if x.data != NULL else 0):
            conv_whole_vector(count, &other)
    while rest.columns > 0:
        conv_tile(5, rest, 0)
        conv_next_vector(&rest)
        if x.data != NULL:
            conv_tile(count, other, 0)
            conv_next_vector(&other)


cdef void correlate_plain(const Correlation* whole, Rows x, Rows partial) noexcept nogil:
    """`conv_plain_tiles` for two to four taps, where checking sizes costs as much as the sums."""
    if whole.count == 2:
        conv_plain_tiles(2, whole[0], x, partial)
    elif whole.count == 3:
        conv_plain_tiles(3, whole[0], x, partial)
    else:
        conv_plain_tiles(4, whole[0], x, partial)


cdef void correlate(const Correlation* whole) noexcept nogil:
    cdef Correlation rest = whole[0]
    cdef int done
    while rest.results > 0:
        if rest.results > CONV_TILE // 2:
            done = conv_tiles(CONV_TILE, rest)
        else:
            done = conv_tiles(CONV_TILE // 2, rest)
        rest.result.data += done * rest.result.stride
        rest.signal.data += done * rest.signal.stride
        rest.results -= done
        rest.rows -= done
