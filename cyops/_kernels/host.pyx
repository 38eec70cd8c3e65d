"""What all kernels share: the CPU, OpenMP and the one memory pool.

Compiled for the baseline, so it is safe to import first. host.pyi describes what Python may call.
"""

include "host/index.pyx"

cdef extern from "host.h" nogil:
    bint HAS_AVX2, HAS_AVXVNNI, HAS_AVX512, HAS_VNNI, HAS_DOTPROD, HAS_OPENMP
    const char* COMPILER_VERSION
    int omp_get_max_threads()
    int omp_get_num_procs()
    void release_workers()

OPENMP = HAS_OPENMP
COMPILER = COMPILER_VERSION.decode()


def instruction_sets():
    """The instruction sets that this CPU and its operating system can run, the widest last."""
    supported = {
        "baseline": True, "avx2": HAS_AVX2, "avxvnni": HAS_AVXVNNI, "avx512": HAS_AVX512,
        "avx512vnni": HAS_VNNI, "dotprod": HAS_DOTPROD,
    }
    return [name for name in supported if supported[name]]


def processor_count():
    """The processors that this process may run on."""
    return omp_get_num_procs()


def openmp_limit():
    """The calling thread's OpenMP setting, which threadpoolctl and PyTorch change."""
    return omp_get_max_threads()


def stop_workers():
    """Ends the calling thread's OpenMP workers. The next parallel call starts new ones."""
    release_workers()
