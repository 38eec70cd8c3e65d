# Where some threads of a team meet.

from cyops._kernels.base.system cimport (
    atomic_fetch_add, atomic_llong, atomic_load, relax, sched_yield,
)

cdef enum:
    SPINS_BEFORE_YIELD = 200  # few, as the thread waited for may need this very core

cdef struct Barrier:
    atomic_llong arrivals  # zero at first, and never reset
    char own_cache_lines[120]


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
