# A call of the CRF, and what one thread holds of it: a few sequences that share their products.

cdef enum:
    CRF_GROUP = 8  # the most sequences in a group

cdef struct CrfJob:
    const Batch* batch
    CrfScores scores
    bint best            # whether it looks for the best path, and not the sum of all
    Rows emissions       # (rows, tags)
    int64_t* path        # ragged: the best path, which is written; or the given tags; or NULL
    const real* scales   # (sequences,): the gradient of each loss; NULL for ones
    real* results        # (sequences,): the best score, or the loss of given tags, or else log Z
    Rows marginals       # like emissions; with given tags, their gradient. May have NULL data
    real* gradients      # (tags + 2, tags): of transitions as (to, from), start and end; or NULL
    # Each task's own `gradients`. The tasks do not depend on the threads, so nor does their sum.
    double* partial_sums
    Py_ssize_t group_size
    Py_ssize_t group_rows  # of the first group, which has the longest sequences
    Py_ssize_t tasks
    char* workspaces
    size_t workspace_size

cdef struct CrfGroup:
    const Sequence* sequences  # longest first
    int count
    Py_ssize_t rows
    double log_z[CRF_GROUP]
    # These three have a row for each step of each sequence, in the order of time.
    Rows logs            # of the forward probabilities, less their largest
    Rows sums            # what reached each tag from the step before; going back, marginals over it
    PackedMatrix before  # the forward probabilities of the step before, for the gradient
    # These have a row for each sequence.
    Rows now             # the forward probabilities; from its end and going back, the marginals
    Rows returned        # what the product sends back to the step before
    Rows mended          # what the sums that were too small send back
    real* shares         # one row
    Rows pairs           # (to, from): the gradient of the weights
    double* gradients    # the task's partial sums, or NULL


cdef void crf_place_group(CrfGroup* group, const CrfJob* job, Arena* arena) noexcept nogil:
    cdef Py_ssize_t tags = job.scores.tags, width = whole_vectors(tags)
    group.logs = take_rows(arena, job.group_rows, width)
    group.sums = take_rows(arena, job.group_rows, width)
    group.now = take_rows(arena, CRF_GROUP, width)
    group.returned = take_rows(arena, CRF_GROUP, width)
    group.mended = take_rows(arena, CRF_GROUP, width)
    group.shares = take_rows(arena, 1, width).data
    if job.gradients != NULL:
        group.before = take_matrix(arena, width // LANES, job.group_rows)
        group.pairs = take_rows(arena, tags, width)


cdef inline int crf_active(const CrfGroup* group, Py_ssize_t step) noexcept nogil:
    """How many of the group's sequences have this step."""
    cdef int active = group.count
    while active > 0 and group.sequences[active - 1].length <= step:
        active -= 1
    return active


cdef inline real* crf_row(
    const CrfJob* job, Rows rows, const Sequence* sequence, Py_ssize_t step
) noexcept nogil:
    """The row of a sequence's step, in one of the caller's arrays."""
    return row_at(rows, row_of(job.batch, sequence, step, False))


cdef double crf_path_score(const CrfJob* job, const Sequence* sequence) noexcept nogil:
    cdef const CrfScores* scores = &job.scores
    cdef const int64_t* path = job.path + sequence.first_record
    cdef double score = <double>scores.start[path[0]] + scores.end[path[sequence.length - 1]]
    cdef Py_ssize_t step
    for step in range(sequence.length):
        score += crf_row(job, job.emissions, sequence, step)[path[step]]
        if step > 0:
            score += scores.transitions[path[step - 1] * scores.tags + path[step]]
    return score
