# Rows of reals, how a workspace is cut into them, and moves of their blocks of LANES units.

from libc.stdint cimport uintptr_t

from cyops._kernels.base.ranges cimport Range, ceil_div
from cyops._kernels.base.system cimport CACHE_LINE
from cyops._kernels.base.vector cimport *

cdef enum:
    LINE_REALS = CACHE_LINE * 8 // REAL_BITS

cdef struct Rows:
    real* data
    Py_ssize_t stride  # reals from one row to the next

cdef struct Arena:
    uintptr_t next  # starts at 0 for a dry run, which then ends at the size needed


cdef inline real* row_at(Rows rows, Py_ssize_t index) noexcept nogil:
    return rows.data + index * rows.stride


cdef inline Rows rows_from(Rows rows, Py_ssize_t first, Py_ssize_t step) noexcept nogil:
    """rows[first::step]"""
    return Rows(row_at(rows, first), rows.stride * step)


cdef inline Rows columns_from(Rows rows, Py_ssize_t first) noexcept nogil:
    """rows[:, first:]"""
    return Rows(rows.data + first, rows.stride)


cdef inline void hold_offsets(Py_ssize_t* offsets, int count, Py_ssize_t stride) noexcept nogil:
    """Fills in the offsets of `count` rows, which a hot loop then keeps in registers."""
    cdef int i
    offsets[0] = 0
    for i in range(1, count):
        offsets[i] = held_row_offset(offsets, i, count, stride)


cdef inline void* take_bytes(Arena* arena, size_t size) noexcept nogil:
    cdef void* start = <void*>arena.next
    arena.next += ceil_div(size, CACHE_LINE) * CACHE_LINE
    return start


cdef inline Rows take_rows(Arena* arena, Py_ssize_t count, Py_ssize_t width) noexcept nogil:
    """Allocates rows an odd number of cache lines apart, to spread them over the cache's sets."""
    cdef Py_ssize_t stride = (ceil_div(width, LINE_REALS) | 1) * LINE_REALS
    return Rows(<real*>take_bytes(arena, count * stride * sizeof(real)), stride)


cdef inline void copy_blocks(
    real* target, const real* source, Range blocks, Py_ssize_t units
) noexcept nogil:
    """Copies some blocks of a row of `units` reals, and nothing past the row's end."""
    cdef Py_ssize_t first = blocks.start * LANES
    if first < units:
        copy_reals(target + first, source + first, min(blocks.stop * LANES, units) - first)


cdef inline void load_blocks(
    real* target, const real* source, Range blocks, Py_ssize_t units
) noexcept nogil:
    """As `copy_blocks`, into a workspace: the last block is filled out with zeros."""
    cdef Py_ssize_t block
    cdef Py_ssize_t whole = min(blocks.stop, units // LANES)
    for block in range(blocks.start, whole):
        store(target + block * LANES, load(source + block * LANES))
    if blocks.start <= whole < blocks.stop:
        store(target + whole * LANES, load_part(source + whole * LANES, units % LANES, splat(0)))


cdef inline void prefetch_blocks(const real* row, Range blocks) noexcept nogil:
    cdef Py_ssize_t line
    for line in range(ceil_div((blocks.stop - blocks.start) * LANES, LINE_REALS)):
        prefetch_to_l2(row + blocks.start * LANES + line * LINE_REALS)


cdef inline void add_blocks(
    real* total, const real* a, const real* b, Range blocks, Py_ssize_t units
) noexcept nogil:
    """total = a + b, where only b is not filled out to whole blocks."""
    cdef Py_ssize_t block, unit
    for block in range(blocks.start, blocks.stop):
        unit = block * LANES
        store(total + unit, load(a + unit) + load_up_to(b + unit, units - unit, 0))
