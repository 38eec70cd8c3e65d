# One instruction on a tile of rows. Each row is one step of one sequence.
#
# No row's result depends on another row, or on whether the rows are run as one flat loop.

cdef enum:
    MOST_CELL_ROWS = 256  # in a tile

cdef enum:  # where a value lies
    IN_REGISTERS  # the thread's own
    ON_TAPE       # with a row for each step of each sequence, in time order
    IN_CHUNK      # likewise, for the steps of one call
    CELL_SPACES

cdef struct CellPlace:  # as Python's `Place`
    int64_t space
    int64_t offset  # the reals before it, for each row that its space has
    int64_t stride  # 0 if all rows share one
    int64_t column

cdef struct Instruction:
    int64_t opcode
    int64_t width    # of the target, but of the first operand for STORE, SUM and LARGEST
    int64_t index    # of the array, number or matrix
    int64_t is_flat  # no operand has gaps between its rows; for PRODUCT, it has no addend
    CellPlace target
    CellPlace operands[3]

cdef struct UserArray:  # (steps, sequences, features); an axis that it lacks has a stride of 0
    real* data
    Py_ssize_t strides[3]

cdef struct CellTile:
    const UserArray* arrays
    const PackedMatrix** matrices
    const real* numbers
    real* starts[CELL_SPACES]
    Py_ssize_t capacities[CELL_SPACES]  # in rows
    Py_ssize_t first_rows[CELL_SPACES]
    Py_ssize_t rows
    bint is_odd_step
    Py_ssize_t times[MOST_CELL_ROWS]  # where each row lies in a user's array
    Py_ssize_t slots[MOST_CELL_ROWS]


cdef inline Rows rows_at(const CellTile* tile, const CellPlace* place) noexcept nogil:
    cdef Py_ssize_t start = place.offset * tile.capacities[place.space] + place.column
    start += tile.first_rows[place.space] * place.stride
    return Rows(tile.starts[place.space] + start, place.stride)


cdef inline void each_element(
    Opcode opcode, Rows target, const Rows* operands, Py_ssize_t rows, Py_ssize_t width
) noexcept nogil:
    """Applies an opcode to some rows. It may read a vector too far; each space has room for it."""
    cdef Rows a = operands[0], b = operands[1], c = operands[2]
    cdef Py_ssize_t i, whole = width - width % LANES
    cdef vec result
    for _ in range(rows):
        for i from 0 <= i < whole by LANES:
            result = element_result(opcode, load(a.data + i), load(b.data + i), load(c.data + i))
            store(target.data + i, result)
        if whole < width:
            result = element_result(
                opcode, load(a.data + whole), load(b.data + whole), load(c.data + whole)
            )
            store_part(target.data + whole, width - whole, result)
        target.data += target.stride
        a.data += a.stride
        b.data += b.stride
        c.data += c.stride


cdef inline bint try_opcodes(
    Opcode opcode, int first, Rows target, const Rows* operands, Py_ssize_t rows, Py_ssize_t width
) noexcept nogil:
    """Runs the opcode if it is among the four from `first`. As a constant, it gets its own loop."""
    if opcode == first:
        each_element(<Opcode>first, target, operands, rows, width)
    elif opcode == first + 1:
        each_element(<Opcode>(first + 1), target, operands, rows, width)
    elif opcode == first + 2:
        each_element(<Opcode>(first + 2), target, operands, rows, width)
    elif opcode == first + 3:
        each_element(<Opcode>(first + 3), target, operands, rows, width)
    else:
        return False
    return True


cdef inline bint run_elements(
    Opcode opcode, Rows target, const Rows* operands, Py_ssize_t rows, Py_ssize_t width
) noexcept nogil:
    """Runs any of the elementwise opcodes, which are those before OP_FILL."""
    return (
        try_opcodes(opcode, 0, target, operands, rows, width)
        or try_opcodes(opcode, 4, target, operands, rows, width)
        or try_opcodes(opcode, 8, target, operands, rows, width)
        or try_opcodes(opcode, 12, target, operands, rows, width)
        or try_opcodes(opcode, 16, target, operands, rows, width)
        or try_opcodes(opcode, 20, target, operands, rows, width)
    )


cdef inline void fill_row(real* row, Py_ssize_t width, real value) noexcept nogil:
    cdef Py_ssize_t i
    for i from 0 <= i < width by LANES:
        store_up_to(row + i, width - i, splat(value))


cdef inline real fold_row(const real* row, Py_ssize_t width, bint sums) noexcept nogil:
    """The row's sum, or its largest element."""
    cdef real nothing = 0 if sums else -INFINITY
    cdef vec total = splat(nothing), part
    cdef Py_ssize_t i
    for i from 0 <= i < width by LANES:
        part = load_up_to(row + i, width - i, nothing)
        total = total + part if sums else vmax(part, total)
    return first_lane(sum_lanes(total) if sums else max_lanes(total))


cdef inline void move_rows(
    const CellTile* tile, const UserArray* array, Rows own, Py_ssize_t rows, Py_ssize_t width,
    bint loads,
) noexcept nogil:
    """Copies the tile's rows from a user's array if it `loads`, and otherwise to that array."""
    cdef Py_ssize_t row, i, gap = array.strides[2]
    cdef Py_ssize_t time_stride = array.strides[0], slot_stride = array.strides[1]
    cdef real* theirs
    cdef real* ours
    for row in range(rows):
        theirs = array.data + tile.times[row] * time_stride + tile.slots[row] * slot_stride
        ours = row_at(own, row)
        if width == 1:
            (ours if loads else theirs)[0] = (theirs if loads else ours)[0]
        elif gap == 1:
            copy_reals(ours if loads else theirs, theirs if loads else ours, width)
        elif loads:
            for i in range(width):
                ours[i] = theirs[i * gap]
        else:
            for i in range(width):
                theirs[i * gap] = ours[i]


cdef inline void run_instruction(const CellTile* tile, const Instruction* now) noexcept nogil:
    cdef Opcode opcode = <Opcode>now.opcode
    cdef Rows target = rows_at(tile, &now.target)
    cdef Rows operands[3]
    cdef Py_ssize_t row, rows = tile.rows if target.stride else 1, width = now.width
    cdef const PackedMatrix* matrix
    for row in range(3):
        operands[row] = rows_at(tile, &now.operands[row])
    if opcode < OP_FILL:
        if now.is_flat:
            rows, width = 1, rows * width
        if opcode == OP_COPY and width == 1:
            for row in range(rows):
                row_at(target, row)[0] = row_at(operands[0], row)[0]
        else:
            run_elements(opcode, target, operands, rows, width)
    elif opcode == OP_PRODUCT:
        matrix = tile.matrices[now.index]
        multiply(
            target, Rows(NULL, 0) if now.is_flat else operands[1], operands[0], matrix, rows,
            Range(0, matrix.strip_count), tile.is_odd_step,
        )
    elif opcode == OP_LOAD:
        move_rows(tile, tile.arrays + now.index, target, rows, width, True)
    elif opcode == OP_STORE:
        move_rows(tile, tile.arrays + now.index, operands[0], tile.rows, width, False)
    elif opcode == OP_FILL:
        for row in range(rows):
            fill_row(row_at(target, row), width, tile.numbers[now.index])
    elif opcode == OP_SPREAD:
        for row in range(rows):
            fill_row(row_at(target, row), width, row_at(operands[0], row)[0])
    else:
        for row in range(rows):
            row_at(target, row)[0] = fold_row(row_at(operands[0], row), width, opcode == OP_SUM)


cdef void run_instructions(const CellTile* tile, const Instruction* code, Range own) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(own.start, own.stop):
        run_instruction(tile, code + index)
