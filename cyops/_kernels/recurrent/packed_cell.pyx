# Builds a Cell from Python's `Formula` and `CellWeights`.


cdef void set_sizes(Cell* cell, Py_ssize_t units, Py_ssize_t outputs) noexcept:
    cell.units = units
    cell.outputs = outputs
    cell.saved_h = cell.traits.saved_per_block * whole_vectors(units)
    cell.record_size = cell.saved_h + whole_vectors(outputs)


cdef void describe_cell(Cell* cell, formula, weights) except *:
    """Fills in all but formats and memory. It asserts the shapes, on which the kernels rely."""
    set_kind(cell, formula)
    cell.reverse = formula.reverse
    cell.update_keeps_state = formula.update_keeps_state
    cell.gate = make_activation(formula.gate, formula.clip)
    cell.candidate = make_activation(formula.candidate, formula.clip)
    cell.output = make_activation(formula.output, INFINITY)
    cell.is_projected = weights.weight_hr is not None
    cdef Py_ssize_t rows
    rows, cell.inputs = weights.weight_ih.shape
    cdef Py_ssize_t units = rows // cell.traits.gates
    set_sizes(cell, units, weights.weight_hr.shape[0] if cell.is_projected else units)

    cdef tuple gate_order = formula.gate_order
    assert len(gate_order) == cell.traits.gates and rows == cell.traits.gates * cell.units
    assert weights.weight_hh.shape == (rows, cell.outputs)
    assert weights.bias_ih is None or weights.bias_ih.shape == weights.bias_hh.shape == (rows,)
    if cell.is_projected:
        assert cell.traits.has_cell_state and weights.weight_hr.shape[1] == cell.units
    if weights.weight_peephole is not None:
        assert cell.traits.has_cell_state and len(weights.weight_peephole) == 3 * cell.units

    cdef int early = cell.traits.gates - cell.traits.late_gates
    cell.weights[INPUT] = describe_weights(weights.weight_ih, cell.units, gate_order)
    cell.weights[HIDDEN] = describe_weights(weights.weight_hh, cell.units, gate_order[:early])
    if cell.traits.late_gates:
        cell.weights[SECOND] = describe_weights(weights.weight_hh, cell.units, gate_order[early:])
    elif cell.is_projected:
        cell.weights[SECOND] = describe_weights(weights.weight_hr, cell.outputs, (0,))


cdef object choose_formats(Cell* cell, weights, bint unpacked, bint rounds, int threads):
    """Returns the input's factors, if it has any, for the caller to hold."""
    cdef int index
    factors = None
    if rounds:
        assert REAL_BITS == 32
        for index in range(MATRICES):
            round_gradients(&cell.weights[index])
    if rounds and not unpacked:
        round_weights(&cell.weights[HIDDEN], threads)
        round_weights(&cell.weights[SECOND], threads)
        # Few inputs may be raw features that span many decades, and their product costs little.
        if 3 * cell.inputs >= cell.outputs and round_weights(&cell.weights[INPUT], threads):
            factors = input_factors(weights.weight_ih)
            cell.weights[INPUT].packed.factors = rows_of(factors).data
    cell.is_joined = (
        cell.inputs <= MOST_JOINED_INPUTS and cell.units <= MOST_JOINED_UNITS
        and not cell.traits.keeps_product_apart
        and can_join(&cell.weights[INPUT], &cell.weights[HIDDEN])
    )
    for index in range(MATRICES if unpacked and not cell.is_joined else 0):
        leave_unpacked(&cell.weights[index])
    return factors


cdef size_t place_cell(Cell* cell, char* memory, bint biased, bint peepholes) noexcept:
    """Lays out the packed weights and returns their end, which without `memory` is their size."""
    cdef Arena arena = Arena(<uintptr_t>memory)
    cdef int index
    if cell.is_joined:
        place_joined(&cell.weights[INPUT], &cell.weights[HIDDEN], &arena, biased)
    for index in range(SECOND if cell.is_joined else INPUT, MATRICES):
        place_weights(
            &cell.weights[index], &arena,
            biased and (index == INPUT or cell.traits.keeps_product_apart),
        )
    if peepholes:
        cell.peepholes = take_rows(&arena, 3, cell.units)
    return arena.next


cdef void pack_cell(
    Cell* cell, const real* input_bias, const real* hidden_bias, const real* peepholes, int threads
) noexcept nogil:
    cdef const real* joined_bias = hidden_bias
    if cell.traits.keeps_product_apart:
        joined_bias = NULL
    pack_weights(&cell.weights[INPUT], input_bias, joined_bias, False, threads)
    cell.has_finite_recurrence = pack_weights(
        &cell.weights[HIDDEN], hidden_bias, NULL, True, threads
    )
    pack_weights(&cell.weights[SECOND], hidden_bias, NULL, False, threads)
    cdef Range blocks = Range(0, ceil_div(cell.units, LANES))
    cdef int index
    for index in range(3 if peepholes != NULL else 0):
        load_blocks(
            row_at(cell.peepholes, index), peepholes + index * cell.units, blocks, cell.units
        )


@cython.final
cdef class PackedCell:
    cdef Cell cell
    cdef Buffer memory
    cdef object weights  # which the backward pass reads
    cdef object factors


cdef PackedCell packed_cell(formula, weights, bint unpacked, bint rounds, int threads):
    cdef PackedCell packed = PackedCell.__new__(PackedCell)
    cdef Cell* cell = &packed.cell
    packed.weights = weights
    describe_cell(cell, formula, weights)
    packed.factors = choose_formats(cell, weights, unpacked, rounds, threads)
    cdef const real* input_bias = rows_of(weights.bias_ih).data
    cdef const real* hidden_bias = rows_of(weights.bias_hh).data
    cdef const real* peepholes = rows_of(weights.weight_peephole).data
    packed.memory = Buffer(place_cell(cell, NULL, input_bias != NULL, peepholes != NULL))
    place_cell(cell, packed.memory.data, input_bias != NULL, peepholes != NULL)
    with nogil:
        pack_cell(cell, input_bias, hidden_bias, peepholes, threads)
    return packed


shorts_are_faster = SHORTS_ARE_FASTER == 1


def pack_layers(directions, weights, bint unpacked, bint rounds, int threads):
    cdef Py_ssize_t k, count = len(directions)
    cells = tuple([
        packed_cell(directions[k % count], weights[k], unpacked, rounds, threads)
        for k in range(len(weights))
    ])
    return [cells[k * count : (k + 1) * count] for k in range(len(cells) // count)]
