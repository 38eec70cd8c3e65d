/* What the CPU, the compiler and OpenMP offer. Without OpenMP there is one thread. */
#pragma once

#ifdef __clang__
#define COMPILER_VERSION __VERSION__
#else
#define COMPILER_VERSION "GCC " __VERSION__
#endif

#ifdef AVX_VARIANTS /* setup.py has built them */
#include <cpuid.h>

/* The CPU itself is asked: __builtin_cpu_supports finds nothing on one whose maker the compiler
   does not know. `registers` are the bits of XCR0 for those that the system must save. */
static int cpu_has(unsigned in_ebx, unsigned in_ecx, unsigned registers) {
    const unsigned basic_features = bit_AVX | bit_FMA | bit_OSXSAVE;
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & basic_features) != basic_features) return 0;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    if ((a & registers) != registers) return 0;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return 0;
    return (b & in_ebx) == in_ebx && (c & in_ecx) == in_ecx;
}

#define YMM_REGISTERS 0x06
#ifdef __APPLE__ /* macOS turns the wider ones on at their first use */
#define ZMM_REGISTERS YMM_REGISTERS
#else
#define ZMM_REGISTERS 0xe6
#endif
#define AVX512_FEATURES (bit_AVX2 | bit_AVX512F | bit_AVX512DQ | bit_AVX512BW)
#define HAS_AVX2 cpu_has(bit_AVX2, 0, YMM_REGISTERS)
#define HAS_AVX512 cpu_has(AVX512_FEATURES, 0, ZMM_REGISTERS)
#define HAS_VNNI cpu_has(AVX512_FEATURES, bit_AVX512VNNI, ZMM_REGISTERS)
#else
#define HAS_AVX2 0
#define HAS_AVX512 0
#define HAS_VNNI 0
#endif

#ifdef AVXVNNI_VARIANT /* setup.py has built it */
static int cpu_has_avxvnni(void) {
    unsigned a, b, c, d;
    if (!HAS_AVX2 || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || a < 1) return 0; /* no subleaf 1 */
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1 << 4);
}
#define HAS_AVXVNNI cpu_has_avxvnni()
#else
#define HAS_AVXVNNI 0
#endif

#ifdef DOTPROD_VARIANT /* setup.py has built it. A CPU with sdot has all of Armv8.2 */
#include <sys/auxv.h>
#define HAS_DOTPROD ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0)
#else
#define HAS_DOTPROD 0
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

#if defined(_OPENMP) && defined(_WIN32)
#include <pthread.h>
#include <windows.h>

/* When a thread ends, MinGW may free its thread-local variables before libgomp's destructor reads
   them to stop the workers (GCC bug 80816). So the destructors run from here, before all else. */
static void NTAPI run_destructors(void *module, DWORD reason, void *reserved) {
    if (reason == DLL_THREAD_DETACH) _pthread_cleanup_dest(pthread_self());
}
__attribute__((used, section(".CRT$XLB")))
static const PIMAGE_TLS_CALLBACK FIRST_CALLBACK = run_destructors;
#endif
