# The slow side of a barrier: spin for longer than a wake-up takes, and then sleep.
#
# Yielding instead would hand a whole time slice to any busy process, at every step. Spinning for
# good would keep the core from a late thread that needs it.

cdef double SPIN_SECONDS = 100e-6


cdef void open_barrier(Barrier* barrier) noexcept nogil:
    atomic_store(&barrier.arrivals, 0)
    atomic_store(&barrier.sleepers, 0)
    atomic_store(&barrier.shares_a_core, False)
    lock_init(&barrier.lock)


cdef void keep_waiting(Barrier* barrier, long long complete) noexcept nogil:
    cdef double start = wall_seconds()
    cdef double spun = 0
    cdef double patience = 0 if atomic_load(&barrier.shares_a_core) else SPIN_SECONDS
    while atomic_load(&barrier.arrivals) < complete and spun < patience:
        relax()
        spun = wall_seconds() - start
    this_thread.waited += min(spun, SPIN_SECONDS)
    if atomic_load(&barrier.arrivals) >= complete:
        return
    cdef double used = cpu_seconds()
    lock_acquire(&barrier.lock)
    barrier.sleepers_core = current_core()
    atomic_fetch_add(&barrier.sleepers, 1)
    while atomic_load(&barrier.arrivals) < complete:
        lock_sleep(&barrier.lock)
    atomic_fetch_add(&barrier.sleepers, -1)
    lock_release(&barrier.lock)
    this_thread.waited += cpu_seconds() - used


cdef void wake_sleepers(Barrier* barrier) noexcept nogil:
    cdef double used = cpu_seconds()
    lock_acquire(&barrier.lock)
    atomic_store(&barrier.shares_a_core, 0 <= barrier.sleepers_core == current_core())
    lock_release(&barrier.lock)
    lock_wake_all(&barrier.lock)
    this_thread.waited += cpu_seconds() - used
