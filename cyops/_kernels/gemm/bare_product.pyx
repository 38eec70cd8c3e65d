# The product by itself, for its tests.


def bare_product(a, weight, c, *, Py_ssize_t first_strip, bint backwards):
    """c += a @ weight.T, from `first_strip` on. The rows of c are filled out to whole vectors."""
    cdef Weights weights = describe_weights(weight, len(weight), (0,))
    cdef Arena arena = Arena(0)
    place_weights(&weights, &arena, False)
    cdef Buffer memory = Buffer(arena.next)
    arena.next = <uintptr_t>memory.data
    place_weights(&weights, &arena, False)
    pack_weights(&weights, NULL, NULL, False, 1)
    cdef Range strips = Range(first_strip, weights.packed.strip_count)
    multiply(rows_of(c), rows_of(c), rows_of(a), &weights.packed, len(a), strips, backwards)
