# system.h, C's atomics and POSIX's locks, as Cython sees them.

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

cdef extern from "<stdatomic.h>" nogil:
    ctypedef long long atomic_llong
    long long atomic_load(atomic_llong* counter)
    long long atomic_fetch_add(atomic_llong* counter, long long amount)
    long long atomic_exchange(atomic_llong* counter, long long value)
    void atomic_store(atomic_llong* counter, long long value)

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_cond_t:
        pass
    int pthread_mutex_init(pthread_mutex_t* lock, void* attributes)
    int pthread_mutex_lock(pthread_mutex_t* lock)
    int pthread_mutex_unlock(pthread_mutex_t* lock)
    int pthread_cond_init(pthread_cond_t* condition, void* attributes)
    int pthread_cond_wait(pthread_cond_t* condition, pthread_mutex_t* lock)
    int pthread_cond_broadcast(pthread_cond_t* condition)
