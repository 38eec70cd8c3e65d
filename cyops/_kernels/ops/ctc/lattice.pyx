# The sum over one sequence's alignments, in connectionist temporal classification.
#
# The lattice holds probabilities, not their logarithms, so a step needs no log. Each has an
# exponent of its own, so none underflows, however far it lies below the others. Position i of a
# sequence's labels has two states: the blank before label i, and label i. The last has no label.

from libc.math cimport log, sqrt

cdef enum:
    CTC_TABLE_BYTES = 1 << 19  # a longer lattice is kept in part, and the rest computed twice

cdef struct CtcNumber:  # mantissa * 2 ** exponent; zero has the exponent -inf
    vec mantissa
    vec exponent

cdef struct CtcStates:  # LANES positions
    CtcNumber blank
    CtcNumber label

cdef struct CtcLattice:  # one sequence
    const real* logits
    const real* peaks
    const int64_t* labels
    Py_ssize_t steps, label_count, classes, blank
    Py_ssize_t width        # of a row, in CtcStates
    Py_ssize_t span         # steps in the table
    vec* differs            # (width,): 1 where a label is unlike the one before it
    real* by_position       # (width * LANES,): scratch
    CtcStates* alpha        # (span + 1, width): row 0 precedes the span
    CtcStates* emitted      # (span, width): exp(logit - peak)
    CtcStates* beta         # (width,), with its step's emission
    CtcStates* checkpoints  # (spans, width): row 0 of each span


cdef inline CtcNumber ctc_zero() noexcept nogil:
    return CtcNumber(splat(0), splat(-INFINITY))


cdef inline vec ctc_scaled(CtcNumber a, vec exponent) noexcept nogil:
    """a / 2 ** exponent, for an exponent no less than a's. The NaN of -inf - -inf gives 0."""
    cdef vec shift = vmax(a.exponent - exponent, splat(-EXPONENT_BIAS))
    return a.mantissa * power_of_two(shift + splat(ROUNDER))


cdef inline CtcNumber ctc_add(CtcNumber a, CtcNumber b) noexcept nogil:
    cdef vec exponent = vmax(a.exponent, b.exponent)
    return CtcNumber(ctc_scaled(a, exponent) + ctc_scaled(b, exponent), exponent)


cdef inline CtcNumber ctc_multiply(CtcNumber a, CtcNumber b) noexcept nogil:
    """The product, with its mantissa in [1, 2)."""
    cdef vec mantissa = a.mantissa * b.mantissa
    cdef vec carry = exponent_of(mantissa)
    return CtcNumber(
        mantissa * power_of_two(splat(ROUNDER) - carry), a.exponent + b.exponent + carry
    )


cdef inline CtcNumber ctc_choose(vec condition, CtcNumber yes, CtcNumber no) noexcept nogil:
    return CtcNumber(
        if_less(splat(0), condition, yes.mantissa, no.mantissa),
        if_less(splat(0), condition, yes.exponent, no.exponent),
    )


cdef inline CtcNumber ctc_exp(vec logit, vec peak) noexcept nogil:
    """exp(logit - peak). What the subtraction rounds off is put back, as paths add it up."""
    cdef vec gap = logit - peak
    cdef vec taken = logit - gap
    cdef vec lost = (logit - (gap + taken)) + (taken - peak)
    cdef vec exponent = madd(gap, splat(M_LOG2E), splat(ROUNDER)) - splat(ROUNDER)
    # ln 2 in parts so short that their products with a million are exact, even without FMA.
    cdef vec rest = madd(exponent, splat(-11.0 / 16), gap)
    rest = madd(exponent, splat(-3.0 / 512), rest)
    rest = madd(exponent, splat(7.0 / 32768), rest)
    rest = madd(exponent, splat(-1.42860682030941723e-6), rest) + lost
    # Only a gap that is infinite, or too large for its exponent to be exact, meets these bounds.
    return CtcNumber(vexp(vmin(vmax(rest, splat(-1)), splat(1))), exponent)


cdef void ctc_start(CtcStates* row, Py_ssize_t width, Py_ssize_t position) noexcept nogil:
    """Puts all of the probability on one blank."""
    cdef Py_ssize_t i
    for i in range(width):
        row[i].blank = ctc_zero()
        row[i].label = ctc_zero()
    (<real*>&row[position // LANES].blank.mantissa)[position % LANES] = 1
    (<real*>&row[position // LANES].blank.exponent)[position % LANES] = 0


cdef void ctc_forward(const CtcLattice* lattice, Py_ssize_t first, Py_ssize_t steps) noexcept nogil:
    """Fills the tables for `steps` steps from step `first`."""
    cdef Py_ssize_t width = lattice.width, step, i
    cdef const real* logits
    cdef CtcStates* row
    cdef CtcNumber blank, before, below, arrived
    cdef vec peak
    for step in range(steps):
        logits = lattice.logits + (first + step) * lattice.classes
        for i in range(lattice.label_count):
            lattice.by_position[i] = logits[lattice.labels[i]]
        for i in range(lattice.label_count, width * LANES):
            lattice.by_position[i] = -INFINITY
        peak = splat(lattice.peaks[first + step])
        blank = ctc_exp(splat(logits[lattice.blank]), peak)
        row = lattice.emitted + step * width
        for i in range(width):
            row[i].blank = blank
            row[i].label = ctc_exp(load(lattice.by_position + i * LANES), peak)

    cdef const CtcStates* emitted
    for step in range(steps):
        row = lattice.alpha + step * width
        emitted = lattice.emitted + step * width
        below = ctc_zero()
        for i in range(width):
            before.mantissa = previous_lanes(below.mantissa, row[i].label.mantissa)
            before.exponent = previous_lanes(below.exponent, row[i].label.exponent)
            below = row[i].label
            blank = ctc_add(row[i].blank, before)
            arrived = ctc_add(below, ctc_choose(lattice.differs[i], blank, row[i].blank))
            row[width + i].blank = ctc_multiply(blank, emitted[i].blank)
            row[width + i].label = ctc_multiply(arrived, emitted[i].label)


cdef void ctc_backward(const CtcLattice* lattice, Py_ssize_t steps, real* grad) noexcept nogil:
    """Takes beta back through the tables, and each class's posterior off `grad`."""
    cdef Py_ssize_t width = lattice.width, step, i
    cdef CtcStates* beta = lattice.beta
    cdef CtcStates* row
    cdef CtcNumber blank, label, entered, above
    cdef vec top, blanks, labels, weight
    for step in range(steps - 1, -1, -1):
        row = lattice.alpha + (step + 1) * width
        above = ctc_zero()
        for i in range(width - 1, -1, -1):
            blank = ctc_add(beta[i].blank, beta[i].label)
            entered = ctc_choose(lattice.differs[i], blank, beta[i].blank)
            label.mantissa = next_lanes(entered.mantissa, above.mantissa)
            label.exponent = next_lanes(entered.exponent, above.exponent)
            label = ctc_add(beta[i].label, label)
            above = entered
            beta[i].blank = ctc_multiply(blank, lattice.emitted[step * width + i].blank)
            beta[i].label = ctc_multiply(label, lattice.emitted[step * width + i].label)
            row[i].blank = ctc_multiply(blank, row[i].blank)
            row[i].label = ctc_multiply(label, row[i].label)

    # Each step is divided by its own sum, which cancels the rounding that its states share.
    cdef real scale
    cdef real* target
    for step in range(steps):
        row = lattice.alpha + (step + 1) * width
        top = splat(-INFINITY)
        for i in range(width):
            top = vmax(top, vmax(row[i].blank.exponent, row[i].label.exponent))
        top = max_lanes(top)
        blanks = splat(0)
        labels = splat(0)
        for i in range(width):
            weight = ctc_scaled(row[i].label, top)
            store(lattice.by_position + i * LANES, weight)
            labels = labels + weight
            blanks = blanks + ctc_scaled(row[i].blank, top)
        scale = 1 / first_lane(sum_lanes(blanks + labels))
        target = grad + step * lattice.classes
        target[lattice.blank] -= scale * first_lane(sum_lanes(blanks))
        for i in range(lattice.label_count):
            target[lattice.labels[i]] -= scale * lattice.by_position[i]


cdef Py_ssize_t ctc_place(CtcLattice* lattice, bint with_grad, CtcStates* workspace) noexcept nogil:
    """Lays out the tables and returns the size that they need of the workspace."""
    cdef Py_ssize_t width = lattice.label_count // LANES + 1
    cdef Py_ssize_t span = CTC_TABLE_BYTES // (2 * width * sizeof(CtcStates))
    if with_grad:
        span = max(span, <Py_ssize_t>sqrt(lattice.steps))
    span = max(1, min(lattice.steps, span))
    lattice.width = width
    lattice.span = span
    if workspace:
        lattice.differs = <vec*>workspace
        lattice.by_position = <real*>(lattice.differs + width)
        lattice.beta = workspace + width
        lattice.alpha = lattice.beta + width
        lattice.emitted = lattice.alpha + (span + 1) * width
        lattice.checkpoints = lattice.emitted + span * width
    return (3 + 2 * span + (ceil_div(lattice.steps, span) if with_grad else 0)) * width


cdef double ctc_sum_paths(const CtcLattice* lattice, real* grad) noexcept nogil:
    """The logarithm of the sum over all alignments. Updates `grad`, if any, unless that is -inf."""
    cdef Py_ssize_t width = lattice.width, span = lattice.span, last = lattice.label_count, i
    cdef Py_ssize_t spans = ceil_div(lattice.steps, span), steps
    cdef size_t row_bytes = width * sizeof(CtcStates)
    for i in range(width * LANES):
        (<real*>lattice.differs)[i] = 0 < i < last and lattice.labels[i] != lattice.labels[i - 1]
    ctc_start(lattice.alpha, width, 0)
    for i in range(spans):
        if grad:
            memcpy(lattice.checkpoints + i * width, lattice.alpha, row_bytes)
        steps = min(span, lattice.steps - i * span)
        ctc_forward(lattice, i * span, steps)
        memcpy(lattice.alpha, lattice.alpha + steps * width, row_bytes)

    # Alignments end on the last blank or on the label before it.
    cdef const CtcStates* end = lattice.alpha + last // LANES
    cdef CtcNumber total = (end - 1).label if last >= LANES else ctc_zero()
    total.mantissa = previous_lanes(total.mantissa, end.label.mantissa)
    total.exponent = previous_lanes(total.exponent, end.label.exponent)
    total = ctc_add(total, end.blank)
    cdef double result = (
        log((<real*>&total.mantissa)[last % LANES]) + (<real*>&total.exponent)[last % LANES] * M_LN2
    )
    if grad and result > -INFINITY:
        ctc_start(lattice.beta, width, last)
        for i in range(spans - 1, -1, -1):
            if i < spans - 1:
                memcpy(lattice.alpha, lattice.checkpoints + i * width, row_bytes)
                ctc_forward(lattice, i * span, span)
            steps = min(span, lattice.steps - i * span)
            ctc_backward(lattice, steps, grad + i * span * lattice.classes)
    return result
