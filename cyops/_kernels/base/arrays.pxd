# NumPy arrays as rows of reals.

from cyops._kernels.base.rows cimport Rows
from cyops._kernels.base.vector cimport real
from cyops._kernels.base.view cimport View, view_of


cdef inline Rows rows_of(array) except *:
    """Views an array as rows. All axes but the last count as rows."""
    cdef View view = view_of(array)
    return Rows(<real*>view.data, view.width)


cdef inline Rows plane(View view, Py_ssize_t index) noexcept:
    """array[index] of a 3-D array."""
    if view.data == NULL:
        return Rows(NULL, 0)
    return Rows(<real*>view.data + index * view.plane_size, view.width)
