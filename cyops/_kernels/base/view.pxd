# The memory of a NumPy array.
#
# Calls that can be as short as a few microseconds use this in place of memoryviews, each of which
# costs a third of one. It refuses an array that is not C-contiguous.

from cpython.buffer cimport PyBUF_ND, PyBuffer_Release, PyObject_GetBuffer

cdef struct View:
    char* data             # NULL for None
    Py_ssize_t bytes
    Py_ssize_t width       # of the last axis
    Py_ssize_t plane_size  # elements in the last two axes


cdef inline View view_of(array) except *:
    """Returns an array's memory and sizes, which are valid while the caller holds the array."""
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
