# The search of a batch, a sequence to a task, and that of a stream.

cdef struct SearchJob:
    const Scoring* rules
    LogitRows logits
    const int64_t* offsets
    Py_ssize_t nbest
    BeamState* stream   # the one sequence's beam, or NULL for a new beam for each
    OutcomeList* found  # (sequences,)
    bint* done          # (sequences,): false if memory ran out


cdef bint search_sequence(
    const SearchJob* job, Py_ssize_t sequence, BeamState* beam
) noexcept nogil:
    cdef size_t row_bytes = job.rules.classes * (4 if job.logits.narrow else 8)
    cdef LogitRows row = job.logits
    cdef Py_ssize_t i
    if beam.count == 0 and not start_beam(beam, job.rules):
        return False
    for i in range(job.offsets[sequence], job.offsets[sequence + 1]):
        row.data = job.logits.data + i * row_bytes
        row.normalisers = job.logits.normalisers + 2 * i
        if not search_row(beam, &row):
            return False
    return conclude_beam(beam, job.nbest, job.found + sequence)


cdef void search_task(void* argument, Py_ssize_t sequence, int thread) noexcept nogil:
    cdef const SearchJob* job = <SearchJob*>argument
    cdef BeamState beam
    memset(&beam, 0, sizeof(beam))
    job.done[sequence] = search_sequence(job, sequence, job.stream if job.stream else &beam)
    free_beam(&beam)


@cython.final
cdef class Beam:
    cdef BeamState state

    def copy(self):
        cdef Beam twin = Beam()
        if self.state.count and not copy_beam(&twin.state, &self.state):
            raise MemoryError("the beam search ran out of memory; use a smaller beam")
        return twin

    def __dealloc__(self):
        free_beam(&self.state)


def search(
    Scorer scorer, logits, normalisers, offsets, *, Beam stream, Py_ssize_t nbest, word_type,
    int threads,
):
    cdef Py_ssize_t sequences = len(offsets) - 1, i
    cdef Buffer found = Buffer(sequences * sizeof(OutcomeList))
    cdef Buffer done = Buffer(sequences * sizeof(bint))
    memset(found.data, 0, found.size)
    cdef SearchJob job
    job.rules = &scorer.rules
    job.logits.data = view_of(logits).data
    job.logits.narrow = logits.itemsize == 4
    job.logits.normalisers = <double*>view_of(normalisers).data
    job.offsets = <int64_t*>view_of(offsets).data
    job.nbest = nbest
    job.stream = NULL if stream is None else &stream.state
    job.found = <OutcomeList*>found.data
    job.done = <bint*>done.data
    cdef double work = len(logits) * (100.0 * scorer.rules.beam + 4 * scorer.rules.classes)
    threads = max(1, min(useful_threads(threads, work), sequences))
    with nogil:
        run_tasks(search_task, &job, sequences, threads)
    try:
        for i in range(sequences):
            if not job.done[i]:
                raise MemoryError("the beam search ran out of memory; use a smaller beam")
        return [described_outcomes(job.rules, job.found + i, word_type) for i in range(sequences)]
    finally:
        for i in range(sequences):
            free_outcomes(job.found + i)
