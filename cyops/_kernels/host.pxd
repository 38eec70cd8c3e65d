# What every kernel module shares: the pool of memory, and the threads.

cimport cython

from cyops._kernels.base.system cimport Lock, atomic_llong

ctypedef void (*Task)(void* job, Py_ssize_t index, int thread) noexcept nogil
ctypedef void (*TeamWork)(void* job, int thread, int threads) noexcept nogil

cdef enum:
    # Vector operations, some 25 microseconds' worth, that make it pay to wake one more thread.
    WORK_PER_THREAD = 150000

cdef struct Barrier:
    atomic_llong arrivals  # never reset
    atomic_llong sleepers
    atomic_llong shares_a_core  # the last sleeper and its waker did, so spinning is in vain
    int sleepers_core
    Lock lock
    char own_cache_lines[120]

cdef struct Allocation:
    void* start
    size_t size


@cython.final
cdef class Buffer:
    cdef Allocation allocation
    cdef char* data
    cdef size_t size


cdef inline int useful_threads(int threads, double vector_operations) noexcept nogil:
    return <int>max(1.0, min(<double>threads, vector_operations / <double>WORK_PER_THREAD))


cdef void run_tasks(Task task, void* job, Py_ssize_t count, int threads) noexcept nogil
cdef void run_team(TeamWork work, void* job, int threads) noexcept nogil
cdef void open_barrier(Barrier* barrier) noexcept nogil
cdef void keep_waiting(Barrier* barrier, long long complete) noexcept nogil
cdef void wake_sleepers(Barrier* barrier) noexcept nogil
