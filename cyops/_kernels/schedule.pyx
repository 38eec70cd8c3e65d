# Which row holds each step of each sequence, and which thread works on what.

from libc.stdint cimport int64_t
from libc.stdlib cimport qsort

cdef struct Sequence:
    Py_ssize_t length
    Py_ssize_t start         # the row of time 0
    Py_ssize_t slot          # its row in the state
    Py_ssize_t first_record  # on the tape, where a sequence's steps lie together

cdef struct Batch:
    const Sequence* sequences  # those with rows, longest first, so the active ones are a prefix
    Py_ssize_t count
    Py_ssize_t rows
    Py_ssize_t stride
    const int64_t* step_rows   # replaces the stride unless NULL

cdef struct Seat:
    # The threads of a direction are a crew. It has `groups` groups that take every groups-th
    # sequence and need not meet. A group's `members` share its hidden units and meet at each phase.
    Range directions  # empty for a thread with nothing to do
    int first_thread  # of the crew
    int group
    int groups
    int member
    int members

cdef enum:
    CACHED_WEIGHT_BYTES = 600000  # what stays in a core's own cache from step to step
    WORK_PER_MEETING = 4000       # vector operations that pay for a barrier


cdef int longest_first(const void* left, const void* right) noexcept nogil:
    cdef const Sequence* a = <const Sequence*>left
    cdef const Sequence* b = <const Sequence*>right
    if a.length != b.length:
        return -1 if a.length > b.length else 1
    return (a.slot > b.slot) - (a.slot < b.slot)


@cython.final
cdef class Schedule:
    """A layout's sequences in working order. Sequence n has the state in row n, or `slots[n]`."""

    cdef Batch batch
    cdef Buffer memory
    cdef object step_rows
    cdef readonly bint has_padding

    def __cinit__(self, layout, slots=None):
        cdef const int64_t* lengths = <int64_t*>view_of(layout.lengths).data
        cdef const int64_t* starts = <int64_t*>view_of(layout.starts).data
        cdef const int64_t* slot_of = <int64_t*>view_of(slots).data
        cdef Py_ssize_t given = len(layout.lengths)
        self.memory = Buffer(given * sizeof(Sequence))
        cdef Sequence* sequences = <Sequence*>self.memory.data
        cdef Py_ssize_t n
        cdef Py_ssize_t count = 0
        cdef Py_ssize_t rows = 0
        for n in range(given):
            if lengths[n] > 0:
                sequences[count] = Sequence(
                    lengths[n], starts[n], n if slots is None else slot_of[n], rows
                )
                rows += lengths[n]
                count += 1
        qsort(sequences, count, sizeof(Sequence), longest_first)
        self.step_rows = layout.step_rows
        self.batch = Batch(
            sequences, count, rows, layout.stride, <int64_t*>view_of(self.step_rows).data
        )
        self.has_padding = layout.has_padding

    @property
    def rows(self):
        return self.batch.rows


cdef inline Py_ssize_t row_of(
    const Batch* batch, const Sequence* sequence, Py_ssize_t step, bint reverse
) noexcept nogil:
    """The row of a sequence's `step`-th processed step."""
    cdef Py_ssize_t time = sequence.length - 1 - step if reverse else step
    if batch.step_rows != NULL:
        return sequence.start + batch.step_rows[time]
    return sequence.start + time * batch.stride


cdef inline double work_per_row(const Cell* cell, int first_matrix) noexcept nogil:
    cdef double work = 0
    cdef int index
    for index in range(first_matrix, MATRICES):
        work += strip_count(&cell.matrices[index]) * (cell.matrices[index].depth + 16)
    return work


cdef inline double rows_per_step(const Batch* batch) noexcept nogil:
    return <double>batch.rows / batch.sequences[0].length


cdef inline double layer_work(const Cell* cell, const Batch* batch) noexcept nogil:
    """Vector operations for one direction. Loading a weight costs about as much as three rows."""
    return work_per_row(cell, INPUT) * max(batch.rows, 3 * batch.sequences[0].length)


cdef Seat take_seat(
    const Cell* cell, const Batch* batch, int directions, int thread, int threads
) noexcept nogil:
    """Results do not depend on the seating, only the time does."""
    cdef Seat seat = Seat(Range(0, directions), 0, 0, 1, 0, 1)
    if threads == 1:
        return seat
    cdef int crew = threads // directions
    cdef int direction = thread // crew
    seat.first_thread = direction * crew

    # Groups never wait for each other, but each reads all the weights: give them enough rows.
    cdef double rows = rows_per_step(batch)
    cdef double step_work = work_per_row(cell, HIDDEN)
    cdef double enough_rows = 8 if step_work * sizeof(vec) < CACHED_WEIGHT_BYTES else 16
    cdef double useful_members = min(
        <double>ceil_div(cell.units, LANES), step_work * max(rows, 3.0) / <double>WORK_PER_MEETING
    )
    seat.groups = <int>max(1.0, min(<double>crew, rows / enough_rows))
    seat.members = <int>max(1.0, min(<double>ceil_div(crew, seat.groups), useful_members))
    seat.groups = <int>min(crew // seat.members, batch.count)

    seat.group = (thread - seat.first_thread) // seat.members
    seat.member = (thread - seat.first_thread) % seat.members
    seat.directions = Range(direction, direction + 1)
    if direction >= directions or seat.group >= seat.groups:
        seat.directions = Range(0, 0)
    return seat


cdef inline Range own_blocks(const Seat* seat, Py_ssize_t units) noexcept nogil:
    return share(ceil_div(units, LANES), seat.member, seat.members)


cdef inline void copy_blocks(
    real* target, const real* source, Range blocks, Py_ssize_t units
) noexcept nogil:
    """Some blocks of a row of `units`, without the filling of the last."""
    cdef Py_ssize_t first = blocks.start * LANES
    if first < units:
        copy_reals(target + first, source + first, min(blocks.stop * LANES, units) - first)


cdef inline void load_blocks(
    real* target, const real* source, Range blocks, Py_ssize_t units
) noexcept nogil:
    """As `copy_blocks`, into a workspace: the last block is filled out with zeros."""
    cdef Py_ssize_t block, unit
    for block in range(blocks.start, blocks.stop):
        unit = block * LANES
        store(target + unit, load_up_to(source + unit, units - unit, 0))


cdef inline void prefetch_blocks(const real* row, Range blocks) noexcept nogil:
    cdef Py_ssize_t line
    for line in range(ceil_div((blocks.stop - blocks.start) * LANES, LINE_REALS)):
        prefetch_to_l2(row + blocks.start * LANES + line * LINE_REALS)
