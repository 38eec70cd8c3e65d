# Sequence lengths as users hold them, checked in one pass. Python explains what this refuses.

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport INT64_MAX, int32_t, int64_t
from libc.string cimport memcpy

cdef object int64 = np.dtype(np.int64)
cdef object int32 = np.dtype(np.int32)


cdef bint read_list(given, int64_t* lengths, Py_ssize_t count) except -1:
    cdef int overflow
    cdef Py_ssize_t n
    for n in range(count):
        length = given[n]
        if type(length) is not int:
            return False
        lengths[n] = PyLong_AsLongLongAndOverflow(length, &overflow)  # which then gives -1
    return True


cdef bint read_array(given, int64_t* lengths, Py_ssize_t count) except -1:
    dtype = given.dtype
    if dtype is not int64 and dtype is not int32:
        return False
    cdef Py_buffer buffer
    cdef int32_t narrow
    cdef Py_ssize_t n
    PyObject_GetBuffer(given, &buffer, PyBUF_STRIDES)
    for n in range(count):
        if dtype is int64:
            memcpy(lengths + n, <char*>buffer.buf + n * buffer.strides[0], sizeof(int64_t))
        else:
            memcpy(&narrow, <char*>buffer.buf + n * buffer.strides[0], sizeof(int32_t))
            lengths[n] = narrow
    PyBuffer_Release(&buffer)
    return True


def plain_lengths(given):
    cdef bint is_array = type(given) is ndarray and given.ndim == 1
    if not (is_array or type(given) is list or type(given) is tuple):
        return None
    cdef Py_ssize_t count = len(given), n
    lengths_array = numpy_empty(count, int64)
    offsets_array = numpy_empty(count + 1, int64)
    cdef int64_t* lengths = <int64_t*>view_of(lengths_array).data
    cdef int64_t* offsets = <int64_t*>view_of(offsets_array).data
    if not (read_array(given, lengths, count) if is_array else read_list(given, lengths, count)):
        return None
    cdef int64_t longest = 0
    offsets[0] = 0
    for n in range(count):
        if not 0 <= lengths[n] <= INT64_MAX - offsets[n]:
            return None
        offsets[n + 1] = offsets[n] + lengths[n]
        longest = max(longest, lengths[n])
    return lengths_array, offsets_array, offsets[count], longest
