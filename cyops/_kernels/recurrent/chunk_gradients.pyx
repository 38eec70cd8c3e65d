# Turns a full chunk of deltas and operands into gradients of the weights and of the input.


cdef inline vec gather_strip(const Backward* self, Rows rows, Py_ssize_t strip) noexcept nogil:
    """Copies a strip of the chunk to `delta_strip` and returns its column sums."""
    cdef vec column_sums = splat(0)
    cdef const real* source
    cdef Py_ssize_t k
    for k in range(self.filled):
        source = row_at(rows, k) + strip * LANES
        prefetch_to_l2(source + LINE_REALS)
        store(self.own.delta_strip.data + k * LANES, load(source))
        column_sums = column_sums + load(source)
    return column_sums


cdef inline void add_lanes(real* total, Py_ssize_t count, vec terms) noexcept nogil:
    store_part(total, count, load_up_to(total, count, 0) + terms)


cdef void add_weight_gradients(const Backward* self, Range matrices) noexcept nogil:
    """weights += deltas.T @ operands, a strip at a time, for matrices that have the same deltas."""
    cdef const Weights* first = &self.cell.weights[matrices.start]
    cdef Range strips = direction_share(&self.part, first.packed.strip_count)
    cdef Range rows
    cdef Py_ssize_t strip, index
    cdef vec column_sums
    cdef PackedMatrix operands
    cdef Product product
    cdef Rows space = self.own.delta_strip
    product.a_step = LANES
    product.b = &operands
    for strip in range(strips.start, strips.stop):
        rows = source_rows(first, strip)
        product.rows = rows.stop - rows.start
        column_sums = gather_strip(self, self.shared.deltas[matrices.start], strip)
        for index in range(matrices.start, matrices.stop):
            if self.io.biases[index] != NULL:
                add_lanes(self.io.biases[index] + rows.start, product.rows, column_sums)
            operands = first_rows(&self.shared.counterparts[index], self.filled)
            if index == matrices.start or (
                self.cell.weights[index].gradient_format != first.gradient_format
            ):
                product.a = strip_as_operand(&operands, space.data, row_at(space, 1))
            product.strips = Range(0, operands.strip_count)
            product.c = rows_from(self.io.weights[index], rows.start, 1)
            product.addend = Rows(NULL, 0) if self.is_first_chunk else product.c
            gemm(&product, strip & 1)


cdef void add_peephole_gradient(const Backward* self) noexcept nogil:
    cdef Py_ssize_t units = self.cell.units
    cdef Range strips = direction_share(&self.part, 3 * ceil_div(units, LANES))
    cdef Py_ssize_t strip, unit
    for strip in range(strips.start, strips.stop):
        unit = strip // 3 * LANES
        add_lanes(
            self.io.peepholes + strip % 3 * units + unit, min(<Py_ssize_t>LANES, units - unit),
            gather_strip(self, self.shared.peephole_terms, strip),
        )


cdef void write_input_gradient(const Backward* self) noexcept nogil:
    cdef const PackedMatrix* matrix = &self.shared.transposed[INPUT]
    cdef Range rows = direction_share(&self.part, self.filled)
    cdef Py_ssize_t k, count = rows.stop - rows.start
    cdef Rows deltas = rows_from(self.shared.deltas[INPUT], rows.start, 1)
    multiply(
        self.own.dx, Rows(NULL, 0), as_operand(matrix, deltas, count, self.own.rounded), matrix,
        count, Range(0, matrix.strip_count), False,
    )
    for k in range(rows.start, rows.stop):
        copy_reals(
            row_at(self.io.dx, self.shared.x_rows[k]), row_at(self.own.dx, k - rows.start),
            self.cell.inputs,
        )


cdef void prepare_operands(const Backward* self) noexcept nogil:
    cdef PackedMatrix matrix
    cdef int index
    for index in range(MATRICES):
        matrix = first_rows(&self.shared.counterparts[index], self.filled)
        fill_counterpart(
            &matrix, &self.shared.operands[index], direction_share(&self.part, matrix.strip_count)
        )
    wait_for_direction(self)


cdef void finish_chunk(Backward* self) noexcept nogil:
    # How many matrices have the input's deltas.
    cdef Py_ssize_t sharing = 1 if self.cell.traits.keeps_product_apart else 2
    cdef Py_ssize_t index
    wait_for_direction(self)
    if self.io.weights[INPUT].data != NULL:
        prepare_operands(self)
        add_weight_gradients(self, Range(INPUT, sharing))
        for index in range(sharing, MATRICES):
            add_weight_gradients(self, Range(index, index + 1))
    if self.io.peepholes != NULL:
        add_peephole_gradient(self)
    if self.io.dx.data != NULL:
        write_input_gradient(self)
    wait_for_direction(self)
    self.filled = 0
    self.is_first_chunk = False
