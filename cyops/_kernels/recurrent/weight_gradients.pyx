# The arrays for a cell's weight gradients. Compiled, as Python would be a tenth of a small step.

cdef object new_array, new_zeros
from numpy import zeros as new_zeros

from cyops._kernels.host import empty as new_array


def padded_width(Py_ssize_t width):
    return whole_vectors(width)


cdef list new_gradients(PackedCell packed, bint needed, bint is_idle):
    """Allocates the weights' gradients, in the order of `CellWeights`.

    Vectors start as zeros, as the driver adds to them. It overwrites the matrices, unless
    `is_idle`.
    """
    cdef list gradients = []
    for weight in packed.weights:
        if weight is None or not needed:
            gradients.append(None)
        elif len(weight.shape) == 1:
            gradients.append(new_zeros(weight.shape, weight.dtype))
        else:
            shape = (weight.shape[0], whole_vectors(weight.shape[1]))
            gradients.append((new_zeros if is_idle else new_array)(shape, weight.dtype))
    return gradients


cdef object trimmed(list gradients, PackedCell packed):
    """Returns the gradients as `CellWeights`, without the columns that fill out their rows."""
    cdef Py_ssize_t index
    for index, weight in enumerate(packed.weights):
        if weight is not None and gradients[index].shape != weight.shape:
            padded = gradients[index]
            gradients[index] = new_array(weight.shape, weight.dtype)
            gradients[index][...] = padded[:, : weight.shape[1]]
    return tuple.__new__(type(packed.weights), gradients)
