# Joins the two directions' gradients of their input, in the kernels' floating-point mode.

cdef struct Addition:
    real* total
    const real* term
    Py_ssize_t size


cdef void add_share(void* given, int thread, int threads) noexcept nogil:
    cdef const Addition* job = <Addition*>given
    cdef Range own = share(job.size, thread, threads)
    cdef Py_ssize_t i
    for i in range(own.start, own.stop):
        job.total[i] += job.term[i]


def add_into(total, term, *, int threads):
    cdef Addition job = Addition(rows_of(total).data, rows_of(term).data, total.size)
    with nogil:
        run_team(add_share, &job, useful_threads(threads, job.size))
