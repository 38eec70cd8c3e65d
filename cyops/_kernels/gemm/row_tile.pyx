# A few rows times weights that are read where they lie, and transposed in registers.
#
# Storing the columns would cost more than using them. A tile's lanes take rows of the weights that
# lie far apart, and the next tile takes the rows after those. So each lane reads one long stretch
# of memory, which the CPU fetches ahead. The order of summation is that of any other product.

cdef enum:
    FEW_ROWS = 3
    ROW_TILE_LANES = 2 * LANES  # with one vector, each multiply-add would wait for the one before
    # Lines 4 KiB apart share a set of the first cache, which holds 8 or 12. At a multiple of this
    # stride, a tile of 16 lanes or more has 16 rows in one set.
    CROWDING_BYTES = 4096 * 16 // ROW_TILE_LANES

cdef struct RowTile:
    real* sums    # (rows, ROW_TILE_LANES), contiguous; written
    Rows a        # (rows, depth)
    Rows weights  # (ROW_TILE_LANES, depth)
    Py_ssize_t depth


cdef inline void add_columns(
    vec* sums, const RowTile* p, int rows, int half, Py_ssize_t first
) noexcept nogil:
    """Adds COLUMNS_AT_ONCE terms to the sums of each row, for one half of the lanes."""
    cdef vec columns[LANES]
    cdef const real* source = row_at(p.weights, half * LANES) + held_offset(first)
    cdef int i, k
    load_columns(columns, source, p.weights.stride)
    for i in range(LANES if VECTOR_FILLS_LINE else 0):
        prefetch(source + i * p.weights.stride + 2 * LINE_REALS)
    for k in range(COLUMNS_AT_ONCE):
        for i in range(rows):
            sums[i] = madd(splat(row_at(p.a, i)[first + k]), columns[k], sums[i])


cdef inline void finish_half(
    vec* sums, const RowTile* p, int rows, int half, Py_ssize_t first
) noexcept nogil:
    """Adds the last few terms, from columns that start earlier, and stores the sums."""
    cdef vec columns[LANES]
    cdef Py_ssize_t start = p.depth - COLUMNS_AT_ONCE  # may lie in the run before
    cdef Py_ssize_t k
    cdef int i
    if first < p.depth:
        load_columns(columns, row_at(p.weights, half * LANES) + start, p.weights.stride)
        for k in range(first, p.depth):
            for i in range(rows):
                sums[i] = madd(splat(row_at(p.a, i)[k]), columns[k - start], sums[i])
    for i in range(rows):
        store(p.sums + i * ROW_TILE_LANES + half * LANES, sums[i])


cdef inline void row_tile(const RowTile* p, int rows) noexcept nogil:
    """sums = a @ weights.T. `rows` is a constant once inlined.

    Where the rows would crowd a few sets of the first cache, half of the lanes lag behind.
    """
    cdef vec leading[FEW_ROWS]
    cdef vec lagging[FEW_ROWS]
    cdef Py_ssize_t whole = p.depth // COLUMNS_AT_ONCE * COLUMNS_AT_ONCE
    cdef bint crowded = p.weights.stride * sizeof(real) % CROWDING_BYTES == 0
    cdef Py_ssize_t lag = min(whole, 4 * LINE_REALS) if crowded else 0
    cdef Py_ssize_t k
    cdef int i
    for i in range(rows):
        leading[i] = lagging[i] = splat(0)
    for k from 0 <= k < lag by COLUMNS_AT_ONCE:
        add_columns(leading, p, rows, 0, k)
    for k from lag <= k < whole by COLUMNS_AT_ONCE:
        add_columns(leading, p, rows, 0, k)
        add_columns(lagging, p, rows, 1, k - lag)
    for k from whole - lag <= k < whole by COLUMNS_AT_ONCE:
        add_columns(lagging, p, rows, 1, k)
    finish_half(leading, p, rows, 0, whole)
    finish_half(lagging, p, rows, 1, whole)


cdef void any_row_tile(const RowTile* p, Py_ssize_t rows) noexcept nogil:
    if rows == 1:
        row_tile(p, 1)
    elif rows == 2:
        row_tile(p, 2)
    else:
        row_tile(p, FEW_ROWS)


cdef void multiply_spaced_units(
    const Product* p, int gate, Py_ssize_t first_unit, Py_ssize_t spacing
) noexcept nogil:
    """Computes one gate's outputs, for a tile of units that are `spacing` apart."""
    cdef const Weights* weights = p.b.unpacked
    cdef Rows source = Rows(<real*>weights.source, weights.output_stride)
    source = rows_from(source, weights.gate_rows[gate] + first_unit, spacing)
    cdef real sums[FEW_ROWS][ROW_TILE_LANES]
    cdef Rows addend = p.addend
    cdef RowTile part
    cdef Range terms
    cdef Py_ssize_t run, lane, column, i
    cdef real total
    for run in range(run_count(p.b)):
        terms = piece(p.b.depth, DEPTH_RUN, run)
        part = RowTile(
            &sums[0][0], columns_from(p.a, terms.start), columns_from(source, terms.start),
            terms.stop - terms.start,
        )
        any_row_tile(&part, p.rows)
        for i in range(p.rows):
            for lane in range(ROW_TILE_LANES):
                column = packed_column(weights, gate, first_unit + lane * spacing)
                total = sums[i][lane]
                if addend.data != NULL:
                    total += row_at(addend, i)[column]
                row_at(p.c, i)[column] = total
        addend = p.c


cdef Py_ssize_t multiply_in_place(const Product* p) noexcept nogil:
    """Multiplies a few rows by weights that are not packed, as far as whole tiles go.

    It returns the first strip that is left to do. `p.strips` must be whole blocks.
    """
    cdef const Weights* weights = p.b.unpacked
    if p.rows > FEW_ROWS or p.b.depth < LANES or p.a_step != 1 or weights.depth_stride != 1:
        return p.strips.start
    cdef Py_ssize_t first = p.strips.start // weights.gates * LANES
    cdef Py_ssize_t stop = min(p.strips.stop // weights.gates * LANES, weights.units)
    cdef Py_ssize_t spacing, unit
    cdef int gate
    while stop - first >= ROW_TILE_LANES:
        spacing = ((stop - first) // ROW_TILE_LANES - 1) | 1  # odd, to spread over the cache's sets
        for gate in range(weights.gates):
            for unit in range(first, first + spacing):
                multiply_spaced_units(p, gate, unit, spacing)
        first += spacing * ROW_TILE_LANES
    return first // LANES * weights.gates


cdef Py_ssize_t multiply_few_outputs(
    Rows c, Rows a, const Weights* weights, Py_ssize_t rows
) noexcept nogil:
    """c = bias + a @ weights.T with the roles changed, so that lanes take rows of `a`.

    It returns the first row that is left to do, and reads the weights' source.
    """
    if weights.units > FEW_ROWS or weights.depth < LANES or weights.depth_stride != 1:
        return 0
    cdef Rows source = Rows(<real*>weights.source, weights.output_stride)
    cdef real sums[FEW_ROWS][ROW_TILE_LANES]
    cdef const real* addend
    cdef real* target
    cdef RowTile part
    cdef Range terms
    cdef Py_ssize_t first, run, lane, unit, done = rows // ROW_TILE_LANES * ROW_TILE_LANES
    for first from 0 <= first < done by ROW_TILE_LANES:
        for run in range(run_count(&weights.packed)):
            terms = piece(weights.depth, DEPTH_RUN, run)
            part = RowTile(
                &sums[0][0], columns_from(source, terms.start),
                columns_from(rows_from(a, first, 1), terms.start), terms.stop - terms.start,
            )
            any_row_tile(&part, weights.units)
            for lane in range(ROW_TILE_LANES):
                target = row_at(c, first + lane)
                addend = target if run else weights.bias.data
                for unit in range(weights.units):
                    target[unit] = sums[unit][lane] + addend[unit] if addend else sums[unit][lane]
    return done
