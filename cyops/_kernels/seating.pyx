# Which thread works on which direction, sequences and hidden units.

cdef struct Seat:
    # The threads of a direction are a crew. It has `groups` groups that take every groups-th
    # sequence and need not meet. A group's `members` share its hidden units and meet at each phase.
    Range directions  # empty for a thread with nothing to do
    int group
    int groups
    int member
    int members

cdef enum:
    CACHED_WEIGHT_BYTES = 600000  # what stays in a core's own cache from step to step
    WORK_PER_MEETING = 4000       # vector operations that pay for a barrier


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
    cdef Seat seat = Seat(Range(0, directions), 0, 1, 0, 1)
    if threads == 1:
        return seat
    cdef int crew = threads // directions
    cdef int direction = thread // crew

    # Groups never wait for each other, but each reads all the weights: give them enough rows.
    cdef double rows = rows_per_step(batch)
    cdef double step_work = work_per_row(cell, HIDDEN)
    cdef double enough_rows = 8 if step_work * sizeof(vec) < CACHED_WEIGHT_BYTES else 16
    cdef double useful_members = min(
        <double>ceil_div(cell.units, LANES), step_work * max(rows, 3.0) / <double>WORK_PER_MEETING
    )
    cdef int most_members = <int>max(1.0, min(<double>crew, useful_members))
    cdef int wanted_groups = <int>max(1.0, min(<double>crew, rows / enough_rows))
    cdef int members, groups
    for members in range(crew // wanted_groups, ceil_div(crew, wanted_groups) + 1):
        groups = <int>min(crew // min(members, most_members), batch.count)
        if groups * min(members, most_members) >= seat.groups * seat.members:
            seat.groups = groups
            seat.members = min(members, most_members)

    seat.group = thread % crew // seat.members
    seat.member = thread % crew % seat.members
    seat.directions = Range(direction, direction + 1)
    if direction >= directions or seat.group >= seat.groups:
        seat.directions = Range(0, 0)
    return seat


cdef inline Range own_blocks(const Seat* seat, Py_ssize_t units) noexcept nogil:
    return share(ceil_div(units, LANES), seat.member, seat.members)
