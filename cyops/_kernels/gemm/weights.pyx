# A caller's weights on their way into a packed matrix. Gate orders and memory layouts end here.
#
# Packed outputs run block by block, and gate by gate within a block, so all that a unit needs lies
# together and threads can share a matrix by blocks. The last block is filled out with zeros.

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer

cdef enum:
    LEAST_ROUNDED_DEPTH = 64

cdef struct Weights:
    # The caller's (outputs, depth) array; gate g owns `units` rows from gate_rows[g].
    const real* source  # or integers, in C order
    const float* scales  # (outputs,), for integers
    Py_ssize_t output_stride
    Py_ssize_t depth_stride
    Py_ssize_t gate_rows[4]
    int gates  # 0 for no weights at all
    Py_ssize_t units
    Py_ssize_t depth
    PackedMatrix packed  # for outputs = inputs @ source.T
    Rows bias            # one packed row; NULL data for none
    Format gradient_format  # of the backward products
    int rounders            # threads that round the source as they pack it; 0 if none does
    Rows unrounded          # a strip of reals for each of those


cdef Weights describe_weights(matrix, Py_ssize_t units, tuple gate_order):
    """Describes a `Quantized`, or an array in C or Fortran order, without copying it.

    `gate_order` says where each gate is.
    """
    cdef Weights weights
    cdef Py_buffer source
    cdef Py_ssize_t rows, gate
    memset(&weights, 0, sizeof(Weights))
    weights.gates = len(gate_order)
    weights.units = units
    rows, weights.depth = matrix.shape
    assert weights.gates <= 4
    if isinstance(matrix, tuple):
        assert REAL_BITS == 32 and view_of(matrix.scales).bytes == 4 * rows
        weights.packed.format = BYTE_FORMAT if matrix.values.itemsize == 1 else SHORT_FORMAT
        weights.source = <real*>view_of(matrix.values).data
        weights.scales = <float*>view_of(matrix.scales).data
        assert matrix.factors is None or view_of(matrix.factors).bytes == 4 * weights.depth
        weights.packed.factors = rows_of(matrix.factors).data
    else:
        PyObject_GetBuffer(matrix, &source, PyBUF_STRIDES)
        assert source.itemsize == sizeof(real)
        weights.source = <real*>source.buf
        weights.output_stride = source.strides[0] // <Py_ssize_t>sizeof(real)
        weights.depth_stride = source.strides[1] // <Py_ssize_t>sizeof(real)
        PyBuffer_Release(&source)
        assert weights.output_stride == 1 or weights.depth_stride == 1 or weights.depth <= 1
    for gate in range(weights.gates):
        weights.gate_rows[gate] = <Py_ssize_t>gate_order[gate] * units
        assert weights.gate_rows[gate] + units <= rows
    return weights


cdef inline void leave_unpacked(Weights* weights) noexcept:
    """Marks weights that will be used only once, so that they are not packed beforehand.

    Call it before `place_weights`. `weights` must then not move.
    """
    if weights.packed.format == REAL_FORMAT:
        weights.packed.format = UNPACKED_FORMAT


cdef inline void round_gradients(Weights* weights) noexcept:
    """Makes the backward products take shorts, if they are wide enough to gain."""
    if weights.depth >= LEAST_ROUNDED_DEPTH:
        weights.gradient_format = SHORT_FORMAT


cdef inline bint round_weights(Weights* weights, int threads) noexcept:
    """Makes the forward product take shorts if it is deep enough to gain, and says if it does.

    Call it before `place_weights`.
    """
    if weights.depth < LEAST_ROUNDED_DEPTH:
        return False
    weights.packed.format = SHORT_FORMAT
    weights.rounders = min(threads, weights.gates * ceil_div(weights.units, LANES))
    return True


cdef inline bint can_join(const Weights* first, const Weights* second) noexcept:
    return first.packed.format == second.packed.format == REAL_FORMAT


cdef void place_weights(Weights* weights, Arena* arena, bint biased) noexcept:
    cdef Py_ssize_t strip_count = weights.gates * ceil_div(weights.units, LANES)
    cdef const real* factors = weights.packed.factors
    weights.packed = take_in_format(arena, weights.packed.format, strip_count, weights.depth)
    weights.packed.factors = factors
    weights.packed.unpacked = weights
    weights.unrounded = take_rows(arena, weights.rounders, weights.depth * LANES)
    if biased and strip_count:
        weights.bias.data = take_rows(arena, 1, strip_count * LANES).data


cdef void place_joined(Weights* first, Weights* second, Arena* arena, bint biased) noexcept:
    """Lays out two matrices of reals as one, so that one product can run through both.

    `first_rows` of the first may then go on into the second.
    """
    first.depth += second.depth
    place_weights(first, arena, biased)
    first.depth -= second.depth
    first.packed = first_rows(&first.packed, first.depth)
    second.packed = first_rows(&first.packed, second.depth)
    second.packed.strips.data += first.depth * LANES


cdef inline Range strips_of(const Weights* weights, Range blocks) noexcept nogil:
    return Range(blocks.start * weights.gates, blocks.stop * weights.gates)


cdef inline Range source_rows(const Weights* weights, Py_ssize_t strip) noexcept nogil:
    """The rows of the source that a strip's lanes hold."""
    cdef Py_ssize_t unit = strip // weights.gates * LANES
    cdef Py_ssize_t first = weights.gate_rows[strip % weights.gates] + unit
    return Range(first, first + min(<Py_ssize_t>LANES, weights.units - unit))


cdef inline Py_ssize_t packed_column(const Weights* weights, int gate, size_t unit) noexcept nogil:
    return (unit // LANES * weights.gates + gate) * LANES + unit % LANES


cdef inline void fill_from_weights(
    const Weights* weights, real* target, Py_ssize_t strip, Range terms
) noexcept nogil:
    """Packs the rows `terms` of one strip into `target`, from the weights' source."""
    cdef Range rows = source_rows(weights, strip)
    fill_strip(
        target,
        weights.source + rows.start * weights.output_stride + terms.start * weights.depth_stride,
        rows.stop - rows.start, weights.output_stride, terms.stop - terms.start,
        weights.depth_stride,
    )


cdef bint products_vanish(const real* values, Py_ssize_t count, real factor) noexcept nogil:
    cdef vec most = splat(0)
    cdef vec product
    cdef Py_ssize_t i
    for i in range(ceil_div(count, LANES)):
        product = splat(factor) * load_up_to(values + i * LANES, count - i * LANES, 0)
        most = most + vmax(-product, product)
    return first_lane(sum_lanes(most)) == 0


cdef inline bint all_zero(const real* values, Py_ssize_t count) noexcept nogil:
    return products_vanish(values, count, 1)


cdef inline bint all_finite(const real* values, Py_ssize_t count) noexcept nogil:
    return products_vanish(values, count, 0)


cdef struct PackJob:
    const Weights* weights
    const real* biases[2]  # laid out like the source's rows, to be summed; either may be NULL
    bint checks_values
    atomic_llong infinite_strips


cdef inline void divide_rows(real* strip, const real* factors, Py_ssize_t depth) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(depth):
        store(strip + k * LANES, load(strip + k * LANES) * splat(1 / factors[k]))


cdef void pack_strip(void* given, Py_ssize_t strip, int thread) noexcept nogil:
    cdef PackJob* job = <PackJob*>given
    cdef const Weights* weights = job.weights
    cdef Range rows = source_rows(weights, strip)
    cdef Py_ssize_t lanes = rows.stop - rows.start
    cdef real* reals = row_at(weights.packed.strips, strip)
    if weights.rounders:
        reals = row_at(weights.unrounded, thread)
    if weights.scales != NULL:
        fill_integer_strip(&weights.packed, strip, <char*>weights.source, weights.scales, rows)
    elif weights.packed.format != UNPACKED_FORMAT:
        fill_from_weights(weights, reals, strip, Range(0, weights.depth))
        if job.checks_values and not all_finite(reals, weights.depth * LANES):
            atomic_fetch_add(&job.infinite_strips, 1)
    if weights.rounders:
        if weights.packed.factors != NULL:
            divide_rows(reals, weights.packed.factors, weights.depth)
        round_strip(&weights.packed, strip, reals)
    cdef vec bias = splat(0)
    cdef int index
    if weights.bias.data != NULL:
        for index in range(2):
            if job.biases[index] != NULL:
                bias = bias + load_up_to(job.biases[index] + rows.start, lanes, 0)
        store(weights.bias.data + strip * LANES, bias)


cdef bint pack_weights(
    const Weights* weights, const real* bias, const real* other_bias, bint checks_values,
    int threads,
) noexcept nogil:
    """Fills what `place_weights` laid out. Returns whether it has found all the weights finite."""
    cdef PackJob job = PackJob(weights, [bias, other_bias], checks_values, 0)
    cdef Py_ssize_t strips = weights.packed.strip_count
    if weights.packed.format == UNPACKED_FORMAT:  # there is only the bias to pack
        checks_values = False
        threads = 1
    threads = weights.rounders or threads
    run_tasks(pack_strip, &job, strips, useful_threads(threads, 16.0 * strips * weights.depth))
    return checks_values and atomic_load(&job.infinite_strips) == 0
