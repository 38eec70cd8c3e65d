# system.h and C's atomics, as Cython sees them.

from libc.stdint cimport uint64_t

cdef extern from "base/system.h" nogil:
    enum:
        CACHE_LINE
    const uint64_t KERNEL_FLOAT_MODE
    uint64_t get_float_mode()
    void set_float_mode(uint64_t mode)
    void relax()
    double wall_seconds()
    double cpu_seconds()
    int current_core()
    void* allocate_large(size_t size)

    ctypedef struct Lock:
        pass
    void lock_init(Lock* lock)
    void lock_acquire(Lock* lock)
    void lock_release(Lock* lock)
    void lock_sleep(Lock* lock)  # releases it meanwhile, and may wake for no reason
    void lock_wake_all(Lock* lock)

cdef extern from "<stdatomic.h>" nogil:
    ctypedef long long atomic_llong
    long long atomic_load(atomic_llong* counter)
    long long atomic_fetch_add(atomic_llong* counter, long long amount)
    long long atomic_exchange(atomic_llong* counter, long long value)
    void atomic_store(atomic_llong* counter, long long value)
