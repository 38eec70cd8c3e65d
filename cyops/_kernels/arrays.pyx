# NumPy arrays on their way in and out.
#
# Calls that can be as short as a few microseconds use these in place of memoryviews, each of which
# costs a third of one. They refuse an array that is not C-contiguous.

from cpython.buffer cimport PyBUF_ND, PyBuffer_Release, PyObject_GetBuffer

import numpy as np

cdef object numpy_empty = np.empty
cdef object ndarray = np.ndarray

cdef struct View:
    char* data             # NULL for None
    Py_ssize_t bytes
    Py_ssize_t width       # of the last axis
    Py_ssize_t plane_size  # elements in the last two axes


cdef View view_of(array) except *:
    """Valid for as long as the caller holds the array."""
    cdef View view = View(NULL, 0, 0, 0)
    cdef Py_buffer buffer
    if array is not None:
        PyObject_GetBuffer(array, &buffer, PyBUF_ND)
        view.data = <char*>buffer.buf
        view.bytes = buffer.len
        view.width = buffer.shape[buffer.ndim - 1] if buffer.ndim > 0 else 1
        view.plane_size = view.width * (buffer.shape[buffer.ndim - 2] if buffer.ndim > 1 else 1)
        PyBuffer_Release(&buffer)
    return view


cdef inline Rows rows_of(array) except *:
    """All axes but the last count as rows."""
    cdef View view = view_of(array)
    return Rows(<real*>view.data, view.width)


cdef inline Rows plane(View view, Py_ssize_t index) noexcept:
    """array[index] of a 3-D array."""
    if view.data == NULL:
        return Rows(NULL, 0)
    return Rows(<real*>view.data + index * view.plane_size, view.width)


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
