# What every cell has, and what its elementwise functions are given.
#
# A step has one phase or two. Each is a product and then a function of the cell, which gets some
# blocks of a few sequences. `unit` is a block's offset in a row of hidden units; times the number
# of gates, it is its offset in a row of products. `defaults` is a constant that promises sigmoid
# gates, tanh elsewhere and no peepholes.

cdef enum:  # a cell's weights; the last two also name the phases
    INPUT
    HIDDEN
    SECOND  # an LSTM's projection, or the late gates' part of the recurrent weights
    MATRICES

cdef enum:
    # A small cell with few inputs is joined: one product takes x and h, as a product of its own
    # would cost the inputs more in moves than in arithmetic. That changes the order of summation,
    # so it must depend on the cell alone.
    MOST_JOINED_INPUTS = 16
    MOST_JOINED_UNITS = 64

cdef struct Traits:
    # All that the drivers may know about a kind of cell.
    int gates                 # the candidate counts as one
    int late_gates            # the last of them, whose product is in a second phase
    int saved_per_block       # vectors in its record on the tape
    bint has_cell_state
    bint keeps_product_apart  # the recurrent one and its bias are not added to the input's
    bint carries_h            # the old h reaches the new one directly, not only through a product

cdef struct Cell:
    # One direction of one layer.
    int kind
    Traits traits
    bint reverse
    bint is_projected
    bint is_joined
    bint update_keeps_state     # a GRU's update gate weighs the old state, not the candidate
    bint has_finite_recurrence  # so that its product with a zero state is zero
    Activation gate
    Activation candidate
    Activation output  # of the cell state
    Weights weights[MATRICES]
    Rows peepholes     # (3, units): input, forget and output; NULL data for none
    Py_ssize_t inputs
    Py_ssize_t units
    Py_ssize_t outputs  # the size of h: the units, unless projected
    # A step's record on the tape: the cell's own values block by block, then the previous h.
    Py_ssize_t saved_h
    Py_ssize_t record_size

cdef struct Upcoming:
    # The rows that the next chunk reads and the next step writes, or nearby. Only prefetched.
    const real* x
    Py_ssize_t x_per_block
    const real* y

cdef struct ForwardRow:
    real* z         # the input product, plus the recurrent one unless that is kept apart
    const real* zh  # the recurrent product, if it is kept apart
    const real* h   # the previous state
    real* c         # the cell state, updated in place
    real* out       # the new state, or the operand of the second phase
    real* record    # NULL unless training
    real* y         # also receives the new state, without filling; NULL if a projection follows
    real* trace     # receives the cell state, or else h, likewise; may be NULL
    Upcoming upcoming

cdef struct BackwardRow:
    const real* record
    real* dh            # gradient of the new state; with `carries_h`, left as the old one's share
    const real* dm      # gradient of the second phase's operand, or else of the new state
    real* dc
    real* m             # receives the second phase's operand
    real* dz[MATRICES]  # receive the gradients of the products
    real* dp            # receives this step's terms of the peepholes' gradient, block by block


cdef inline bint has_two_phases(const Cell* cell) noexcept nogil:
    return cell.weights[SECOND].gates > 0


cdef inline bint has_defaults(const Cell* cell) noexcept nogil:
    return (
        cell.gate.direct == SIGMOID and cell.candidate.direct == TANH
        and cell.output.direct == TANH and cell.peepholes.data == NULL
    )


cdef inline vec gate(
    const Cell* cell, bint defaults, vec v, real* record, Py_ssize_t offset
) noexcept nogil:
    cdef int direct = SIGMOID if defaults else cell.gate.direct
    return activate_and_save(&cell.gate, direct, v, record, offset)


cdef inline vec candidate(
    const Cell* cell, bint defaults, vec v, real* record, Py_ssize_t offset
) noexcept nogil:
    cdef int direct = TANH if defaults else cell.candidate.direct
    return activate_and_save(&cell.candidate, direct, v, record, offset)


cdef inline vec saved_gate(
    const Cell* cell, bint defaults, const real* saved, vec* slope
) noexcept nogil:
    return from_saved(&cell.gate, SIGMOID if defaults else cell.gate.direct, load(saved), slope)


cdef inline vec saved_candidate(
    const Cell* cell, bint defaults, const real* saved, vec* slope
) noexcept nogil:
    cdef int direct = TANH if defaults else cell.candidate.direct
    return from_saved(&cell.candidate, direct, load(saved), slope)


cdef inline void emit(const Cell* cell, real* result, Py_ssize_t unit, vec v) noexcept nogil:
    """Stores a vector of units in a caller's array, unless that is NULL.

    Cells call it amid their arithmetic, where a store that misses the cache costs little.
    """
    if result != NULL:
        store_up_to(result + unit, cell.units - unit, v)


cdef inline void set_state(const Cell* cell, ForwardRow row, Py_ssize_t unit, vec h) noexcept nogil:
    store(row.out + unit, h)
    emit(cell, row.y, unit, h)


cdef inline void prefetch_upcoming(Upcoming rows, Py_ssize_t block) noexcept nogil:
    """Prefetches one block's share of the rows that come next.

    Cells call it amid their arithmetic, which hides the wait. Fetching whole rows at once would
    stall the core.
    """
    prefetch_to_l2(rows.x + block * rows.x_per_block)
    prefetch_to_l2(rows.y + block * LANES)
