# A list of instructions over some steps of a batch. Tiles are independent, so no thread waits.
#
# Code that carries a state takes a tile of sequences through all those steps. Code that carries
# none takes any rows as a tile, so that its products are tall even if the batch is small.

cdef struct CellJob:
    CellTile tile            # what all tiles share
    const Batch* batch
    const Instruction* code
    Range opening, body, closing  # of the code: before a tile's steps, for each, and after them
    Range steps
    const Py_ssize_t* step_rows  # for each of those steps and their end, the rows before it
    Py_ssize_t tape_row          # of the first step
    Py_ssize_t count, tiles      # the sequences or rows, and the tiles that they make
    bint reverse, backwards
    Rows registers               # for each thread


cdef inline void place_row(
    CellTile* tile, const CellJob* job, Py_ssize_t row, Py_ssize_t sequence, Py_ssize_t step
) noexcept nogil:
    cdef const Sequence* own = job.batch.sequences + sequence
    tile.times[row] = own.length - 1 - step if job.reverse else step
    tile.slots[row] = own.slot


cdef inline void seek_rows(CellTile* tile, const CellJob* job, Py_ssize_t first) noexcept nogil:
    tile.first_rows[<int>IN_CHUNK] = first
    tile.first_rows[<int>ON_TAPE] = job.tape_row + first


cdef void seek_step(CellTile* tile, const CellJob* job, Range own, Py_ssize_t step) noexcept nogil:
    """Points the tile at one step of its `own` sequences, without those that have ended."""
    cdef const Py_ssize_t* before = job.step_rows + (step - job.steps.start)
    cdef Py_ssize_t row
    tile.rows = min(own.stop, before[1] - before[0]) - own.start
    tile.is_odd_step = step % 2
    seek_rows(tile, job, before[0] + own.start)
    for row in range(tile.rows):
        place_row(tile, job, row, own.start + row, step)


cdef void sequences_task(void* given, Py_ssize_t task, int thread) noexcept nogil:
    cdef const CellJob* job = <CellJob*>given
    cdef CellTile tile = job.tile
    cdef Range own = share(job.count, task, job.tiles)
    cdef Py_ssize_t step, first = job.steps.start
    cdef Py_ssize_t stop = min(job.steps.stop, job.batch.sequences[own.start].length)
    tile.starts[<int>IN_REGISTERS] = row_at(job.registers, thread)
    seek_step(&tile, job, own, first)
    run_instructions(&tile, job.code, job.opening)
    for step in range(first, stop):
        seek_step(&tile, job, own, first + stop - 1 - step if job.backwards else step)
        run_instructions(&tile, job.code, job.body)
    seek_step(&tile, job, own, first)
    run_instructions(&tile, job.code, job.closing)


cdef void rows_task(void* given, Py_ssize_t task, int thread) noexcept nogil:
    cdef const CellJob* job = <CellJob*>given
    cdef CellTile tile = job.tile
    cdef Range own = share(job.count, task, job.tiles)
    cdef Py_ssize_t row, step = 0
    tile.starts[<int>IN_REGISTERS] = row_at(job.registers, thread)
    tile.rows = own.stop - own.start
    seek_rows(&tile, job, own.start)
    for row in range(own.start, own.stop):
        while job.step_rows[step + 1] <= row:
            step += 1
        place_row(&tile, job, row - own.start, row - job.step_rows[step], job.steps.start + step)
    run_instructions(&tile, job.code, Range(job.opening.start, job.body.stop))


cdef UserArray user_array(array) except *:
    cdef UserArray found = UserArray(NULL, [0, 0, 0])
    cdef Py_buffer buffer
    cdef int axis
    if array is not None:
        PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)
        found.data = <real*>buffer.buf
        for axis in range(max(0, buffer.ndim - 3), buffer.ndim):
            found.strides[3 - buffer.ndim + axis] = buffer.strides[axis] // <int>sizeof(real)
        PyBuffer_Release(&buffer)
        assert buffer.ndim <= 3 and buffer.itemsize == sizeof(real)
    return found


cdef Py_ssize_t count_rows(const Batch* batch, Range steps, Py_ssize_t* step_rows) noexcept:
    """Fills `step_rows`, and returns the number of rows before the first of the steps."""
    cdef Py_ssize_t step, number, earlier = 0, active = batch.count
    for number in range(batch.count):
        earlier += min(batch.sequences[number].length, steps.start)
    step_rows[0] = 0
    for step in range(steps.stop - steps.start):
        while active and batch.sequences[active - 1].length <= steps.start + step:
            active -= 1
        step_rows[step + 1] = step_rows[step] + active
    return earlier


def run_cell(
    routine, Schedule schedule, list arrays, list matrices, numbers, *, tuple spaces,
    Py_ssize_t first_step, Py_ssize_t steps, bint reverse, bint backwards, int threads,
):
    cdef CellJob job
    cdef Py_ssize_t index, body, closing, width, most_rows
    cdef double work
    cdef bint carries
    code, body, closing, carries, width, most_rows, work = <tuple>routine
    memset(&job, 0, sizeof(job))
    job.batch, job.reverse, job.backwards = &schedule.batch, reverse, backwards
    job.code = <Instruction*>view_of(code).data
    job.opening, job.body = Range(0, body), Range(body, closing)
    job.closing = Range(closing, len(code))
    job.steps = Range(first_step, first_step + steps)

    cdef Buffer counts = Buffer((steps + 1) * sizeof(Py_ssize_t))
    job.step_rows = <Py_ssize_t*>counts.data
    job.tape_row = count_rows(job.batch, job.steps, <Py_ssize_t*>counts.data)
    cdef Py_ssize_t rows = job.step_rows[steps]
    if rows == 0:
        return job.tape_row, 0

    cdef Buffer described = Buffer(len(arrays) * sizeof(UserArray))
    cdef Buffer packed = Buffer(len(matrices) * sizeof(PackedMatrix*))
    for index in range(len(arrays)):
        (<UserArray*>described.data)[index] = user_array(arrays[index])
    job.tile.matrices = <const PackedMatrix**>packed.data
    for index in range(len(matrices)):
        job.tile.matrices[index] = &(<PackedDense?>matrices[index]).weights.packed
    job.tile.arrays, job.tile.numbers = <UserArray*>described.data, rows_of(numbers).data
    for index in range(ON_TAPE, CELL_SPACES):
        memory, job.tile.capacities[index] = <tuple>spaces[index - ON_TAPE]
        job.tile.starts[index] = rows_of(memory).data

    job.count = job.step_rows[1] if carries else rows
    threads = min(useful_threads(threads, rows * work / LANES), job.count)
    job.tiles = ceil_div(job.count, min(most_rows, <Py_ssize_t>MOST_CELL_ROWS))
    job.tiles = min(ceil_div(job.tiles, threads) * threads, job.count)
    # So that each value starts on a cache line, unless the tile is short.
    cdef Py_ssize_t capacity = ceil_div(job.count, job.tiles)
    capacity = capacity if capacity < LINE_REALS else ceil_div(capacity, LINE_REALS) * LINE_REALS
    job.tile.capacities[<int>IN_REGISTERS] = capacity
    cdef Arena arena = Arena(0)
    job.registers = take_rows(&arena, threads, width * capacity + LANES)
    cdef Buffer registers = Buffer(arena.next)
    job.registers.data = <real*>registers.data
    with nogil:
        run_tasks(sequences_task if carries else rows_task, &job, job.tiles, threads)
    return job.tape_row, rows
