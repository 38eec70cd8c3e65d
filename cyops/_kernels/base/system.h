/* What the kernels need of the operating system, and of the CPU apart from its vectors. */
#pragma once
#include <stdint.h>
#include <stdlib.h>
#include <time.h>
#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#define CACHE_LINE 64

static inline double seconds_on(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}
#define wall_seconds() seconds_on(CLOCK_MONOTONIC)

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#define allocate_large malloc
#define current_core() ((int)GetCurrentProcessorNumber())

/* A thread's CPU clock ticks only every 16 ms here. By the wall clock, a thread that is put aside
 * in the midst of its work seems to work on, so a team's losses can be missed but never imagined. */
#define cpu_seconds wall_seconds

/* No lock is ever destroyed, so it must own nothing. MinGW's POSIX locks own memory and handles. */
typedef struct { SRWLOCK mutex; CONDITION_VARIABLE woken; } Lock;
#define lock_init(lock) (*(lock) = (Lock){SRWLOCK_INIT, CONDITION_VARIABLE_INIT})
#define lock_acquire(lock) AcquireSRWLockExclusive(&(lock)->mutex)
#define lock_release(lock) ReleaseSRWLockExclusive(&(lock)->mutex)
#define lock_sleep(lock) SleepConditionVariableSRW(&(lock)->woken, &(lock)->mutex, INFINITE, 0)
#define lock_wake_all(lock) WakeAllConditionVariable(&(lock)->woken)

#else
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>

/* malloc, on huge pages as far as they fit. They fault in faster and spread evenly over a cache.
 * It starts a page: a little past the start of NumPy's large arrays, a store to a result would be
 * mistaken for one to the next input, as a core first compares only their places in a page. */
static inline void *allocate_large(size_t size) {
    const size_t page = 4096, huge = 2 << 20;
    void *start;
    if (posix_memalign(&start, size < huge ? page : huge, size) != 0) return NULL;
#ifdef MADV_HUGEPAGE
    if (size >= huge) madvise(start, size & -huge, MADV_HUGEPAGE);
#endif
    return start;
}

#define cpu_seconds() seconds_on(CLOCK_THREAD_CPUTIME_ID) /* of the calling thread */

#ifdef __linux__
#define current_core() sched_getcpu()
#else
#define current_core() (-1) /* unknown */
#endif

typedef struct { pthread_mutex_t mutex; pthread_cond_t woken; } Lock;
#define lock_init(lock) \
    (pthread_mutex_init(&(lock)->mutex, NULL), pthread_cond_init(&(lock)->woken, NULL))
#define lock_acquire(lock) pthread_mutex_lock(&(lock)->mutex)
#define lock_release(lock) pthread_mutex_unlock(&(lock)->mutex)
#define lock_sleep(lock) pthread_cond_wait(&(lock)->woken, &(lock)->mutex)
#define lock_wake_all(lock) pthread_cond_broadcast(&(lock)->woken)
#endif

/* Subnormals are a hundred times slower on many CPUs. A thread enters the kernels' own mode (flush
 * them, round to nearest, no traps) and hands back the caller's mode and flags when it leaves. */
#if defined(__SSE2__)
#define KERNEL_FLOAT_MODE 0x9fc0
static inline uint64_t get_float_mode(void) { return _mm_getcsr(); }
static inline void set_float_mode(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
#define KERNEL_FLOAT_MODE (1 << 24)
static inline uint64_t get_float_mode(void) {
    uint64_t control, flags;
    __asm__ volatile("mrs %0, fpcr\n\tmrs %1, fpsr" : "=r"(control), "=r"(flags));
    return flags << 32 | control;
}
static inline void set_float_mode(uint64_t mode) {
    uint64_t control = (uint32_t)mode, flags = mode >> 32;
    __asm__ volatile("msr fpcr, %0\n\tmsr fpsr, %1" ::"r"(control), "r"(flags) : "memory");
}
#else
#define KERNEL_FLOAT_MODE 0
static inline uint64_t get_float_mode(void) { return 0; }
static inline void set_float_mode(uint64_t mode) { (void)mode; }
#endif

/* Tells the core that this thread is only waiting. */
static inline void relax(void) {
#if defined(__SSE2__)
    _mm_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}
