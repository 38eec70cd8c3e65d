# What every kernel module shares: the pool of memory, and the parallel regions.

cimport cython

ctypedef void (*Task)(void* job, Py_ssize_t index, int thread) noexcept nogil
ctypedef void (*TeamWork)(void* job, int thread, int threads) noexcept nogil

cdef enum:
    # Vector operations, some 25 microseconds' worth, that make it pay to wake one more thread.
    WORK_PER_THREAD = 150000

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
