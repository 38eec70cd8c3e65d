# Which row holds each step of each sequence.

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
        length_array, start_array, stride, self.has_padding, self.step_rows = <tuple>layout
        cdef View length_view = view_of(length_array)
        cdef const int64_t* lengths = <int64_t*>length_view.data
        cdef const int64_t* starts = <int64_t*>view_of(start_array).data
        cdef const int64_t* slot_of = <int64_t*>view_of(slots).data
        cdef Py_ssize_t given = length_view.width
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
        self.batch = Batch(sequences, count, rows, stride, <int64_t*>view_of(self.step_rows).data)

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


cdef Batch some_steps(
    const Batch* batch, Py_ssize_t first, Py_ssize_t steps, Sequence* sequences
) noexcept nogil:
    """Returns some steps of a batch as a batch of their own, which is built in `sequences`.

    It is valid only for a cell that runs forward.
    """
    cdef Batch part = Batch(sequences, 0, 0, batch.stride, batch.step_rows)
    cdef Sequence* sequence
    if batch.step_rows != NULL:
        part.step_rows += first
    while part.count < batch.count and batch.sequences[part.count].length > first:
        sequence = sequences + part.count
        sequence[0] = batch.sequences[part.count]
        sequence.length = min(sequence.length - first, steps)
        sequence.first_record += first
        if batch.step_rows == NULL:
            sequence.start += first * batch.stride
        part.rows += sequence.length
        part.count += 1
    return part
