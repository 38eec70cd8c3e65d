# The only place that asks which kind a cell is. The drivers ask its traits.

cdef enum:  # in the order of CELL_KINDS
    ELMAN
    GRU
    LSTM

cdef tuple CELL_KINDS = ("elman", "gru", "lstm")


cdef void set_kind(Cell* cell, formula) except *:
    cell.kind = CELL_KINDS.index(formula.cell)
    if cell.kind == LSTM:
        cell.traits = lstm_traits()
    elif cell.kind == GRU:
        cell.traits = gru_traits(formula.reset_after)
    else:
        cell.traits = elman_traits()


cdef inline void forward_by_kind(
    const Cell* cell, bint defaults, int phase, const ForwardRow* rows, int count, Range blocks
) noexcept nogil:
    if cell.kind == LSTM:
        lstm_forward(cell, defaults, rows, count, blocks)
    elif cell.kind == GRU:
        gru_forward(cell, defaults, phase, rows, count, blocks)
    else:
        elman_forward(cell, defaults, rows, count, blocks)


cdef inline void backward_by_kind(
    const Cell* cell, bint defaults, int phase, BackwardRow row, Range blocks
) noexcept nogil:
    if cell.kind == LSTM:
        lstm_backward(cell, defaults, row, blocks)
    elif cell.kind == GRU:
        gru_backward(cell, defaults, phase, row, blocks)
    else:
        elman_backward(cell, defaults, row, blocks)


cdef void cell_forward(
    const Cell* cell, int phase, const ForwardRow* rows, int count, Range blocks
) noexcept nogil:
    """Applies the elementwise function that follows the product of `phase`."""
    if has_defaults(cell):
        forward_by_kind(cell, True, phase, rows, count, blocks)
    else:
        forward_by_kind(cell, False, phase, rows, count, blocks)


cdef void cell_backward(
    const Cell* cell, int phase, const BackwardRow* row, Range blocks
) noexcept nogil:
    """Makes the deltas that the backward product of `phase` takes."""
    if has_defaults(cell):
        backward_by_kind(cell, True, phase, row[0], blocks)
    else:
        backward_by_kind(cell, False, phase, row[0], blocks)
