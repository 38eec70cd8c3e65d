/* What the CPU, the system and OpenMP offer. Without OpenMP there is one thread. */
#pragma once
#include <stdlib.h>
#include <sys/mman.h>

#ifdef __clang__
#define COMPILER_VERSION __VERSION__
#else
#define COMPILER_VERSION "GCC " __VERSION__
#endif

#ifdef AVX_VARIANTS /* setup.py has built them */
#define HAS_AVX2 (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#define HAS_AVX512 \
    (HAS_AVX2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
#else
#define HAS_AVX2 0
#define HAS_AVX512 0
#endif

#ifdef _OPENMP
#include <omp.h>
#define HAS_OPENMP 1
#define release_workers() omp_pause_resource_all(omp_pause_soft)
#else
#define HAS_OPENMP 0
#define release_workers() ((void)0)
#define omp_get_max_threads() 1
#define omp_get_num_procs() 1
#define omp_get_num_threads() 1
#endif

/* malloc, on huge pages as far as they fit. They fault in faster and spread evenly over a cache. */
static inline void *allocate_large(size_t size) {
    const size_t huge = 2 << 20;
    void *start;
    if (posix_memalign(&start, size < huge ? 64 : huge, size) != 0) return NULL;
#ifdef MADV_HUGEPAGE
    if (size >= huge) madvise(start, size & -huge, MADV_HUGEPAGE);
#endif
    return start;
}
