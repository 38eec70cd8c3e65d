# The only parallel regions. Each thread works in the kernels' floating-point mode.

from cython.parallel cimport parallel, prange, threadid

cdef extern from "host.h" nogil:
    int omp_get_num_threads()

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from "<stdatomic.h>" nogil:
    ctypedef long long atomic_llong
    long long atomic_load(atomic_llong* counter)
    long long atomic_fetch_add(atomic_llong* counter, long long amount)

ctypedef void (*Task)(void* job, Py_ssize_t index, int thread) noexcept nogil
ctypedef void (*TeamWork)(void* job, int thread, int threads) noexcept nogil

cdef enum:
    # Vector operations, some 25 microseconds' worth, that make it pay to wake one more thread.
    WORK_PER_THREAD = 150000
    SPINS_BEFORE_YIELD = 200  # few, as the thread waited for may need this very core

cdef struct Range:
    Py_ssize_t start
    Py_ssize_t stop

cdef struct Barrier:
    atomic_llong arrivals  # zero at first, and never reset
    char own_cache_lines[120]


cdef inline int useful_threads(int threads, double vector_operations) noexcept nogil:
    return <int>max(1.0, min(<double>threads, vector_operations / <double>WORK_PER_THREAD))


cdef inline Range share(Py_ssize_t count, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    """One of `parts` nearly equal pieces of range(count)."""
    return Range(count * part // parts, count * (part + 1) // parts)


cdef inline Range piece(Py_ssize_t count, Py_ssize_t size, Py_ssize_t number) noexcept nogil:
    """One of the pieces of `size` that range(count) falls into; the last may be shorter."""
    return Range(number * size, min(count, (number + 1) * size))


cdef void run_tasks(Task task, void* job, Py_ssize_t count, int threads) noexcept nogil:
    """Runs `count` independent tasks. `thread` is below `threads` and may index a workspace."""
    cdef Py_ssize_t index
    cdef uint64_t mode = get_float_mode()
    if threads == 1 or count <= 1:  # a region costs 2 microseconds even when serial
        set_float_mode(KERNEL_FLOAT_MODE)
        for index in range(count):
            task(job, index, 0)
        set_float_mode(mode)
        return
    with parallel(num_threads=threads):
        mode = get_float_mode()
        set_float_mode(KERNEL_FLOAT_MODE)
        for index in prange(count, schedule="dynamic"):
            task(job, index, threadid())
        set_float_mode(mode)


cdef void run_member(TeamWork work, void* job, int thread, int threads) noexcept nogil:
    cdef uint64_t mode = get_float_mode()
    set_float_mode(KERNEL_FLOAT_MODE)
    work(job, thread, threads)
    set_float_mode(mode)


cdef void run_team(TeamWork work, void* job, int threads) noexcept nogil:
    """Runs `work` on threads that may wait for each other. OpenMP may grant fewer than asked."""
    if threads == 1:
        run_member(work, job, 0, 1)
        return
    with parallel(num_threads=threads):
        run_member(work, job, threadid(), omp_get_num_threads())


cdef inline void wait_for_all(Barrier* barrier, int members) noexcept nogil:
    """Unlike OpenMP's barrier, this can serve a part of the team, and it never goes to sleep."""
    if members == 1:
        return
    cdef long long complete = (atomic_fetch_add(&barrier.arrivals, 1) // members + 1) * members
    cdef int spins = 0
    while atomic_load(&barrier.arrivals) < complete:
        if spins < SPINS_BEFORE_YIELD:
            spins += 1
            relax()
        else:
            sched_yield()
