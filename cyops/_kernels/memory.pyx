# Aligned memory for packed weights, workspaces and tapes.

from libc.stdint cimport uintptr_t
from libc.stdlib cimport free, malloc

cimport cython

cdef enum:
    CACHE_LINE = 64
    LINE_REALS = CACHE_LINE * 8 // REAL_BITS

cdef struct Rows:
    real* data
    Py_ssize_t stride  # reals from one row to the next

cdef struct Arena:
    uintptr_t next  # starts at 0 for a dry run, which then ends at the size needed


@cython.final
cdef class Buffer:
    """Uninitialised memory that starts on a cache line."""

    cdef void* allocation
    cdef char* data

    def __cinit__(self, size_t size):
        self.allocation = malloc(size + CACHE_LINE)
        if self.allocation == NULL:
            raise MemoryError(f"cannot allocate {size} bytes")
        self.data = <char*>self.allocation + -<uintptr_t>self.allocation % CACHE_LINE

    def __dealloc__(self):
        free(self.allocation)


cdef inline real* row_at(Rows rows, Py_ssize_t index) noexcept nogil:
    return rows.data + index * rows.stride


cdef inline Rows rows_from(Rows rows, Py_ssize_t first, Py_ssize_t step) noexcept nogil:
    """rows[first::step]"""
    return Rows(row_at(rows, first), rows.stride * step)


cdef inline void* take_bytes(Arena* arena, size_t size) noexcept nogil:
    cdef void* start = <void*>arena.next
    arena.next += ceil_div(size, CACHE_LINE) * CACHE_LINE
    return start


cdef inline Rows take_rows(Arena* arena, Py_ssize_t count, Py_ssize_t width) noexcept nogil:
    """Rows an odd number of cache lines apart, so that they spread over the cache's sets."""
    cdef Py_ssize_t stride = (ceil_div(width, LINE_REALS) | 1) * LINE_REALS
    return Rows(<real*>take_bytes(arena, count * stride * sizeof(real)), stride)
