# NumPy arrays on the pool's memory, and whether arrays overlap.

import numpy as np

from cyops._kernels.base.view cimport View, view_of

cdef object numpy_empty = np.empty
cdef object ndarray = np.ndarray


cdef inline bint overlap(View a, View b) noexcept:
    return a.data < b.data + b.bytes and b.data < a.data + a.bytes


def any_overlap(first, second, third):
    cdef View a = view_of(first)
    cdef View b = view_of(second)
    cdef View c = view_of(third)
    return overlap(a, b) or overlap(a, c) or overlap(b, c)


def empty(tuple shape, dtype):
    """As `numpy.empty`, but a large array starts on a cache line and reuses freed memory."""
    cdef double size = dtype.itemsize
    for length in shape:
        size *= <double>length
    if SMALLEST_SPARE <= size <= MOST_SPARE_BYTES:
        return ndarray(shape, dtype, Buffer(<size_t>size))
    return numpy_empty(shape, dtype)
