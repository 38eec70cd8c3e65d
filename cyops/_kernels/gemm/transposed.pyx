# A caller's weights as the right side of the backward product, packed outputs @ source.


cdef inline PackedMatrix take_transposed(Arena* arena, const Weights* weights) noexcept nogil:
    return take_in_format(
        arena, weights.gradient_format, ceil_div(weights.depth, LANES),
        weights.packed.strip_count * LANES,
    )


cdef void fill_transposed(const Weights* weights, Rows target, Range strips) noexcept nogil:
    """Fills some strips of the transposed weights, as reals."""
    cdef Py_ssize_t output_strip, strip, count
    cdef Range rows
    cdef real* square
    for output_strip in range(weights.packed.strip_count):
        rows = source_rows(weights, output_strip)
        for strip in range(strips.start, strips.stop):
            square = row_at(target, strip) + output_strip * LANES * LANES
            fill_strip(
                square,
                weights.source + rows.start * weights.output_stride
                + strip * LANES * weights.depth_stride,
                min(<Py_ssize_t>LANES, weights.depth - strip * LANES), weights.depth_stride,
                rows.stop - rows.start, weights.output_stride,
            )
            for count in range(rows.stop - rows.start, LANES):
                store(square + count * LANES, splat(0))


cdef void pack_transposed(
    const Weights* weights, const PackedMatrix* target, Range strips, real* space
) noexcept nogil:
    """Fills some strips of what `take_transposed` laid out.

    `space` needs the room of 2 * LANES rows for `as_operand`, which holds a strip of reals.
    """
    cdef Py_ssize_t strip
    if not is_integer(target):
        fill_transposed(weights, target.strips, strips)
        return
    for strip in range(strips.start, strips.stop):
        fill_transposed(weights, Rows(space, 0), Range(strip, strip + 1))
        round_strip(target, strip, space)
