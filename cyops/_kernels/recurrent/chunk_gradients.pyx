# Turns a full chunk of deltas and operands into gradients of the weights and of the input.


cdef inline vec gather_strip(const Backward* run, Rows rows, Py_ssize_t strip) noexcept nogil:
    """Copies a strip of the chunk to `delta_strip` and returns its column sums."""
    cdef vec column_sums = splat(0)
    cdef const real* source
    cdef Py_ssize_t k
    for k in range(run.filled):
        source = row_at(rows, k) + strip * LANES
        prefetch_to_l2(source + LINE_REALS)
        store(run.own.delta_strip.data + k * LANES, load(source))
        column_sums = column_sums + load(source)
    return column_sums


cdef inline void add_lanes(real* total, Py_ssize_t count, vec terms) noexcept nogil:
    store_part(total, count, load_up_to(total, count, 0) + terms)


cdef void add_weight_gradients(const Backward* run, Range matrices) noexcept nogil:
    """weights += deltas.T @ operands, a strip at a time, for matrices that have the same deltas."""
    cdef const Weights* first = &run.cell.weights[matrices.start]
    cdef Range strips = direction_share(&run.part, first.packed.strip_count)
    cdef Range rows
    cdef Py_ssize_t strip, index
    cdef vec column_sums
    cdef PackedMatrix operands
    cdef Product product
    product.a = Rows(run.own.delta_strip.data, 1)
    product.a_step = LANES
    product.b = &operands
    for strip in range(strips.start, strips.stop):
        rows = source_rows(first, strip)
        product.rows = rows.stop - rows.start
        column_sums = gather_strip(run, run.shared.deltas[matrices.start], strip)
        for index in range(matrices.start, matrices.stop):
            if run.io.biases[index] != NULL:
                add_lanes(run.io.biases[index] + rows.start, product.rows, column_sums)
            operands = first_rows(&run.shared.operands[index], run.filled)
            product.strips = Range(0, operands.strip_count)
            product.c = rows_from(run.io.weights[index], rows.start, 1)
            product.addend = Rows(NULL, 0) if run.is_first_chunk else product.c
            gemm(&product, strip & 1)


cdef void add_peephole_gradient(const Backward* run) noexcept nogil:
    cdef Py_ssize_t units = run.cell.units
    cdef Range strips = direction_share(&run.part, 3 * ceil_div(units, LANES))
    cdef Py_ssize_t strip, unit
    for strip in range(strips.start, strips.stop):
        unit = strip // 3 * LANES
        add_lanes(
            run.io.peepholes + strip % 3 * units + unit, min(<Py_ssize_t>LANES, units - unit),
            gather_strip(run, run.shared.peephole_terms, strip),
        )


cdef void write_input_gradient(const Backward* run) noexcept nogil:
    cdef const PackedMatrix* matrix = &run.shared.transposed[INPUT]
    cdef Range rows = direction_share(&run.part, run.filled)
    cdef Py_ssize_t k
    multiply(
        run.own.dx, Rows(NULL, 0), rows_from(run.shared.deltas[INPUT], rows.start, 1), matrix,
        rows.stop - rows.start, Range(0, matrix.strip_count), False,
    )
    for k in range(rows.start, rows.stop):
        copy_reals(
            row_at(run.io.dx, run.shared.x_rows[k]), row_at(run.own.dx, k - rows.start),
            run.cell.inputs,
        )


cdef void finish_chunk(Backward* run) noexcept nogil:
    # How many matrices have the input's deltas.
    cdef Py_ssize_t sharing = 1 if run.cell.traits.keeps_product_apart else 2
    cdef Py_ssize_t index
    wait_for_direction(run)
    if run.io.weights[INPUT].data != NULL:
        add_weight_gradients(run, Range(INPUT, sharing))
        for index in range(sharing, MATRICES):
            add_weight_gradients(run, Range(index, index + 1))
    if run.io.peepholes != NULL:
        add_peephole_gradient(run)
    if run.io.dx.data != NULL:
        write_input_gradient(run)
    wait_for_direction(run)
    run.filled = 0
    run.is_first_chunk = False
