/* What the CPU, the compiler and OpenMP offer. Without OpenMP there is one thread. */
#pragma once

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
