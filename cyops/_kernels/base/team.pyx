# The only parallel regions. Each thread works in the kernels' floating-point mode.

from cython.parallel cimport parallel, prange, threadid
from libc.stdint cimport uint64_t

from cyops._kernels.base.system cimport *

cdef extern from "host.h" nogil:
    int omp_get_num_threads()

# The most threads that have worked together since `largest_team` was last asked.
cdef atomic_llong most_threads = 1


def largest_team():
    return atomic_exchange(&most_threads, 1)


cdef void note_team(int thread) noexcept nogil:
    if thread == 0 and omp_get_num_threads() > atomic_load(&most_threads):
        atomic_exchange(&most_threads, omp_get_num_threads())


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
        note_team(threadid())
        mode = get_float_mode()
        set_float_mode(KERNEL_FLOAT_MODE)
        for index in prange(count, schedule="dynamic"):
            task(job, index, threadid())
        set_float_mode(mode)


cdef void run_thread(TeamWork work, void* job, int thread, int threads) noexcept nogil:
    cdef uint64_t mode = get_float_mode()
    set_float_mode(KERNEL_FLOAT_MODE)
    work(job, thread, threads)
    set_float_mode(mode)


cdef void run_team(TeamWork work, void* job, int threads) noexcept nogil:
    """Runs `work` on threads that may wait for each other. OpenMP may grant fewer than asked."""
    if threads == 1:
        run_thread(work, job, 0, 1)
        return
    with parallel(num_threads=threads):
        note_team(threadid())
        run_thread(work, job, threadid(), omp_get_num_threads())
