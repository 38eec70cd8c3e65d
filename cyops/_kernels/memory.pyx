# Aligned memory for packed weights, workspaces, tapes and results.
#
# Large blocks are kept for reuse: malloc hands them back to the system, and faulting their pages in
# again can take a quarter of a training step. Spare blocks never add up to more than
# MOST_SPARE_BYTES, or than twice the most that was in use at once.

from libc.stdint cimport uintptr_t
from libc.stdlib cimport free, malloc
from libc.string cimport memmove

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo

cdef extern from "host.h" nogil:
    void* allocate_large(size_t size)

cdef enum:
    CACHE_LINE = 64
    SMALLEST_SPARE = 128 << 10  # malloc itself keeps smaller blocks
    MOST_SPARE_BYTES = 256 << 20
    MOST_SPARE_BLOCKS = 64

cdef struct Block:
    void* start
    size_t size

# Freed blocks, the oldest first. The GIL guards them.
cdef Block spare_blocks[MOST_SPARE_BLOCKS]
cdef int spare_count = 0
cdef size_t spare_bytes = 0
cdef size_t bytes_in_use = 0
cdef size_t spare_limit = 0


cdef Block remove_spare(int index) noexcept:
    global spare_count, spare_bytes
    cdef Block block = spare_blocks[index]
    spare_count -= 1
    spare_bytes -= block.size
    memmove(&spare_blocks[index], &spare_blocks[index + 1], (spare_count - index) * sizeof(Block))
    return block


cdef Block acquire(size_t size) noexcept:
    """A spare block that is not much too large, or else a new one. NULL if memory has run out."""
    global bytes_in_use, spare_limit
    if size < SMALLEST_SPARE:
        return Block(malloc(size), size)
    cdef int index
    cdef int best = -1
    for index in range(spare_count):
        if size <= spare_blocks[index].size <= size + size // 2:
            if best < 0 or spare_blocks[index].size <= spare_blocks[best].size:
                best = index
    cdef Block block = Block(allocate_large(size), size) if best < 0 else remove_spare(best)
    while block.start == NULL and spare_count > 0:
        free(remove_spare(0).start)
        block.start = allocate_large(size)
    if block.start == NULL:
        return Block(NULL, 0)
    bytes_in_use += block.size
    spare_limit = min(max(spare_limit, 2 * bytes_in_use), <size_t>MOST_SPARE_BYTES)
    return block


cdef void release(Block block) noexcept:
    global spare_count, spare_bytes, bytes_in_use
    if block.size >= SMALLEST_SPARE:
        bytes_in_use -= block.size
    if not SMALLEST_SPARE <= block.size <= spare_limit:
        free(block.start)
        return
    while spare_count == MOST_SPARE_BLOCKS or spare_bytes + block.size > spare_limit:
        free(remove_spare(0).start)
    spare_blocks[spare_count] = block
    spare_count += 1
    spare_bytes += block.size


@cython.final
cdef class Buffer:
    """Uninitialised memory that starts on a cache line."""

    cdef Block block
    cdef char* data
    cdef size_t size

    def __cinit__(self, size_t size):
        self.block = acquire(size + CACHE_LINE)
        if self.block.start == NULL:
            raise MemoryError(f"cannot allocate {size} bytes")
        self.data = <char*>self.block.start + -<uintptr_t>self.block.start % CACHE_LINE
        self.size = size

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, False, flags)

    def __dealloc__(self):
        release(self.block)
