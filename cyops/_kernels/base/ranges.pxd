# Ways to divide a range of integers.

cdef struct Range:
    Py_ssize_t start
    Py_ssize_t stop


cdef inline Py_ssize_t ceil_div(Py_ssize_t count, Py_ssize_t size) noexcept nogil:
    return (count + size - 1) // size


cdef inline Range share(Py_ssize_t count, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    """One of `parts` nearly equal pieces of range(count)."""
    return Range(count * part // parts, count * (part + 1) // parts)


cdef inline Range piece(Py_ssize_t count, Py_ssize_t size, Py_ssize_t number) noexcept nogil:
    """One of the pieces of `size` that range(count) falls into; the last may be shorter."""
    return Range(number * size, min(count, (number + 1) * size))


cdef inline Range even_piece(Py_ssize_t index, Py_ssize_t size, Py_ssize_t extra) noexcept nogil:
    """One of consecutive pieces of `size`, the first `extra` of them one longer."""
    cdef Py_ssize_t start = index * size + min(index, extra)
    return Range(start, start + size + (index < extra))
