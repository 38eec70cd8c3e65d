# Aligned memory for packed weights, workspaces, tapes and results.
#
# Large allocations are kept for reuse: malloc hands them back to the system, and faulting their
# pages in again can take a quarter of a training step. These spares never add up to more than
# MOST_SPARE_BYTES, or than twice the most that was in use at once. They give way when a request
# here is refused, but not when one of NumPy's is.

from libc.stdint cimport uintptr_t
from libc.stdlib cimport free, malloc
from libc.string cimport memmove

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo

from cyops._kernels.base.system cimport CACHE_LINE, allocate_large

cdef enum:
    SMALLEST_SPARE = 128 << 10  # malloc itself keeps smaller allocations
    MOST_SPARE_BYTES = 256 << 20
    MOST_SPARES = 64

# Freed allocations, the oldest first. The GIL guards them.
cdef Allocation spares[MOST_SPARES]
cdef int spare_count = 0
cdef size_t spare_bytes = 0
cdef size_t bytes_in_use = 0
cdef size_t spare_limit = 0


cdef Allocation remove_spare(int index) noexcept:
    global spare_count, spare_bytes
    cdef Allocation found = spares[index]
    spare_count -= 1
    spare_bytes -= found.size
    memmove(&spares[index], &spares[index + 1], (spare_count - index) * sizeof(Allocation))
    return found


cdef Allocation acquire(size_t size) noexcept:
    """Returns a spare allocation that is not much too large, or else a new one.

    Its pointer is NULL if memory has run out.
    """
    global bytes_in_use, spare_limit
    if size < SMALLEST_SPARE:
        return Allocation(malloc(size), size)
    cdef int index
    cdef int best = -1
    for index in range(spare_count):
        if size <= spares[index].size <= size + size // 2:
            if best < 0 or spares[index].size <= spares[best].size:
                best = index
    cdef Allocation found = remove_spare(best) if best >= 0 else Allocation(NULL, size)
    if best < 0:
        found.start = allocate_large(size)
    while found.start == NULL and spare_count > 0:
        free(remove_spare(0).start)
        found.start = allocate_large(size)
    if found.start == NULL:
        return Allocation(NULL, 0)
    bytes_in_use += found.size
    spare_limit = min(max(spare_limit, 2 * bytes_in_use), <size_t>MOST_SPARE_BYTES)
    return found


cdef void release(Allocation freed) noexcept:
    global spare_count, spare_bytes, bytes_in_use
    if freed.size >= SMALLEST_SPARE:
        bytes_in_use -= freed.size
    if not SMALLEST_SPARE <= freed.size <= spare_limit:
        free(freed.start)
        return
    while spare_count == MOST_SPARES or spare_bytes + freed.size > spare_limit:
        free(remove_spare(0).start)
    spares[spare_count] = freed
    spare_count += 1
    spare_bytes += freed.size


@cython.final
cdef class Buffer:
    """Uninitialised memory that starts on a cache line."""

    def __cinit__(self, size_t size):
        self.allocation = acquire(size + CACHE_LINE)
        if self.allocation.start == NULL:
            raise MemoryError(f"cannot allocate {size} bytes")
        self.data = <char*>self.allocation.start + -<uintptr_t>self.allocation.start % CACHE_LINE
        self.size = size

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, False, flags)

    def __dealloc__(self):
        release(self.allocation)
