# Where some threads of a team meet. Unlike OpenMP's barrier, this can serve a part of the team.

from cyops._kernels.base.system cimport atomic_fetch_add, atomic_load, relax
from cyops._kernels.host cimport Barrier, keep_waiting, wake_sleepers

cdef enum:
    QUICK_SPINS = 100  # before it is worth looking at the clock


cdef inline void wait_for_all(Barrier* barrier, int members) noexcept nogil:
    if members == 1:
        return
    cdef long long arrival = atomic_fetch_add(&barrier.arrivals, 1) + 1
    cdef long long complete = (arrival + members - 1) // members * members
    if arrival == complete:
        if atomic_load(&barrier.sleepers):
            wake_sleepers(barrier)
        return
    for _ in range(QUICK_SPINS):
        if atomic_load(&barrier.arrivals) >= complete:
            return
        relax()
    keep_waiting(barrier, complete)


cdef inline void advance(Barrier* progress) noexcept nogil:
    """Adds one to a barrier that serves as a count of finished work, and wakes its waiters."""
    atomic_fetch_add(&progress.arrivals, 1)
    if atomic_load(&progress.sleepers):
        wake_sleepers(progress)


cdef inline void wait_for_count(Barrier* progress, long long count) noexcept nogil:
    if atomic_load(&progress.arrivals) < count:
        keep_waiting(progress, count)
