# The product by itself, for its tests.


def bare_product(a, weight, c, *, Py_ssize_t first_strip, bint backwards):
    """c += a @ weight.T, from `first_strip` on. The rows of c are filled out to whole vectors."""
    cdef Weights weights = describe_weights(weight, weight.shape[0], (0,))
    cdef Arena arena = Arena(0)
    place_weights(&weights, &arena, False)
    cdef Buffer memory = Buffer(arena.next)
    arena.next = <uintptr_t>memory.data
    place_weights(&weights, &arena, False)
    pack_weights(&weights, NULL, NULL, False, 1)
    cdef Range strips = Range(first_strip, weights.packed.strip_count)
    cdef Py_ssize_t width = rounded_width(&weights.packed)
    cdef Buffer rounded = Buffer(len(a) * width * sizeof(real))
    cdef Rows space = Rows(<real*>rounded.data, width)
    cdef Rows operand = as_operand(&weights.packed, rows_of(a), len(a), space)
    multiply(rows_of(c), rows_of(c), operand, &weights.packed, len(a), strips, backwards)
