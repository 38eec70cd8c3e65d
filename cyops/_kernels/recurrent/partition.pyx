# Which thread works on which direction, sequences and hidden units. No result depends on this.
#
# A direction's threads form groups, which take the sequences in turn and need not meet at every
# step. A group's members share the hidden units, and meet after each phase.

cdef enum:
    CACHED_WEIGHT_BYTES = 600000  # what stays in a core's own cache from step to step
    WORK_PER_MEETING = 4000       # vector operations that pay for a barrier
    WORK_PER_STRIP = 16           # vector operations of the function after a product
    ROWS_PER_LOAD = 3             # loading a weight costs about as much as multiplying these
    ROWS_PER_PACKING = 7          # and transposing it on the way, as these
    GROUP_ROWS = 8                # a group's rows at each step; twice as many for uncached weights

cdef struct Workload:
    int directions
    Py_ssize_t sequences
    Py_ssize_t blocks     # of hidden units
    double rows_per_step
    double step_work      # vector operations for one row of one step
    double step_bytes     # of the weights that every step reads

cdef struct Assignment:
    Range directions  # empty for a thread with nothing to do
    int group
    int groups
    int member
    int members

cdef struct EveryNth:
    # The indices first, first + stride, and so on.
    Py_ssize_t first
    Py_ssize_t stride
    Py_ssize_t count


cdef inline double work_per_row(const Cell* cell, int first_matrix) noexcept nogil:
    cdef double work = 0
    cdef const PackedMatrix* matrix
    cdef int index
    for index in range(first_matrix, MATRICES):
        matrix = &cell.weights[index].packed
        work += matrix.strip_count * (strip_work(matrix) + WORK_PER_STRIP)
    return work


cdef inline double layer_work(const Cell* cell, const Batch* batch) noexcept nogil:
    """Estimates the vector operations of one direction of a layer."""
    cdef Py_ssize_t rows = max(batch.rows, ROWS_PER_LOAD * batch.sequences[0].length)
    if panel_width(&cell.weights[INPUT].packed):  # the weights are not packed yet
        rows += ROWS_PER_PACKING
    return work_per_row(cell, INPUT) * rows


cdef inline Workload workload_of(
    const Cell* cell, const Batch* batch, int directions
) noexcept nogil:
    cdef double step_work = work_per_row(cell, HIDDEN)
    return Workload(
        directions, batch.count, ceil_div(cell.units, LANES),
        <double>batch.rows / batch.sequences[0].length, step_work, step_work * sizeof(vec),
    )


cpdef Assignment assign(Workload work, int thread, int threads) noexcept nogil:
    """Returns a thread's directions, group and place in that group.

    It is a pure function, so each thread can work out its own part.
    """
    cdef Assignment part = Assignment(Range(0, work.directions), 0, 1, 0, 1)
    if threads == 1:
        return part
    cdef int available = threads // work.directions
    cdef int direction = thread // available

    # Groups never wait for each other, but each reads all the weights: give them enough rows.
    cdef double enough_rows = GROUP_ROWS * (1 if work.step_bytes < CACHED_WEIGHT_BYTES else 2)
    cdef double step_work = work.step_work * max(work.rows_per_step, <double>ROWS_PER_LOAD)
    cdef double useful_members = min(<double>work.blocks, step_work / <double>WORK_PER_MEETING)
    cdef int most_members = <int>max(1.0, min(<double>available, useful_members))
    cdef int wanted_groups = <int>max(1.0, min(<double>available, work.rows_per_step / enough_rows))
    cdef int wanted_members, members, groups
    for wanted_members in range(available // wanted_groups, ceil_div(available, wanted_groups) + 1):
        members = min(wanted_members, most_members)
        groups = <int>min(available // members, work.sequences)
        if groups * members >= part.groups * part.members:
            part.groups = groups
            part.members = members

    part.group = thread % available // part.members
    part.member = thread % available % part.members
    part.directions = Range(direction, direction + 1)
    if direction >= work.directions or part.group >= part.groups:
        part.directions = Range(0, 0)
    return part


cdef int team_size(
    const Cell* cell, const Batch* batch, int directions, int products, int threads
) noexcept nogil:
    """The threads that will have work, if each weight takes part in that many `products`."""
    threads = useful_threads(threads, products * directions * layer_work(cell, batch))
    cdef Assignment part = assign(workload_of(cell, batch, directions), 0, threads)
    return min(threads, directions * part.groups * part.members)


cdef inline Range own_blocks(const Assignment* part, Py_ssize_t units) noexcept nogil:
    return share(ceil_div(units, LANES), part.member, part.members)


cdef inline EveryNth own_sequences(const Assignment* part, Range sequences) noexcept nogil:
    """The sequences of this thread's group. Groups take turns, so each gets long and short ones."""
    cdef Py_ssize_t first = sequences.start + part.group
    return EveryNth(first, part.groups, ceil_div(sequences.stop - first, part.groups))


cdef inline Py_ssize_t nth(EveryNth indices, Py_ssize_t n) noexcept nogil:
    return indices.first + n * indices.stride
