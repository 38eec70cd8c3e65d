# ONNX's activation functions, each with its slope.
#
# The tape keeps one value for an activation. That is its output where the slope follows from the
# output ("direct" ones), and otherwise its input, from which backward works out both.

cdef enum:  # in the order of ACTIVATIONS
    SIGMOID
    TANH
    RELU
    IDENTITY
    AFFINE
    LEAKY_RELU
    THRESHOLDED_RELU
    SCALED_TANH
    HARD_SIGMOID
    ELU
    SOFTSIGN
    SOFTPLUS
    INDIRECT

cdef tuple ACTIVATIONS = (
    "sigmoid", "tanh", "relu", "identity", "affine", "leakyrelu", "thresholdedrelu", "scaledtanh",
    "hardsigmoid", "elu", "softsign", "softplus",
)

cdef struct Activation:
    int kind
    int direct  # the kind, or INDIRECT
    real alpha
    real beta
    real clip   # bounds the input; may be infinite


cdef Activation make_activation(tuple description, real clip):
    name, alpha, beta = description
    cdef int kind = ACTIVATIONS.index(name)
    cdef bint direct = kind <= IDENTITY and clip == INFINITY
    return Activation(kind, kind if direct else INDIRECT, alpha, beta, clip)


cdef inline vec direct_slope(int kind, vec y) noexcept nogil:
    if kind == SIGMOID:
        return madd(-y, y, y)
    if kind == TANH:
        return madd(-y, y, splat(1))
    if kind == RELU:
        return if_less(splat(0), y, splat(1), splat(0))
    return splat(1)


cdef vec evaluate(const Activation* f, vec unclipped, vec* slope) noexcept nogil:
    """Returns the value of any activation, and writes its slope."""
    cdef vec zero = splat(0)
    cdef vec one = splat(1)
    cdef vec alpha = splat(f.alpha)
    cdef vec beta = splat(f.beta)
    cdef vec v = clamp(unclipped, -f.clip, f.clip)
    cdef vec y = v
    cdef vec inner
    if f.kind <= IDENTITY:
        if f.kind == SIGMOID:
            y = vsigmoid(v)
        elif f.kind == TANH:
            y = vtanh(v)
        elif f.kind == RELU:
            y = vmax(zero, v)
        slope[0] = direct_slope(f.kind, y)
    elif f.kind == AFFINE:
        y = madd(alpha, v, beta)
        slope[0] = alpha
    elif f.kind == LEAKY_RELU:
        y = if_less(v, zero, alpha * v, v)
        slope[0] = if_less(zero, v, one, alpha)
    elif f.kind == THRESHOLDED_RELU:
        slope[0] = if_less(alpha, v, one, zero)
        y = if_less(alpha, v, v, if_less(v, splat(INFINITY), zero, v))  # NaN fails both tests
    elif f.kind == SCALED_TANH:
        inner = vtanh(beta * v)
        y = alpha * inner
        slope[0] = alpha * beta * direct_slope(TANH, inner)
    elif f.kind == HARD_SIGMOID:
        y = clamp(madd(alpha, v, beta), 0, 1)
        slope[0] = if_less(zero, y, if_less(y, one, alpha, zero), zero)
    elif f.kind == ELU:
        inner = alpha * vexpm1(v)
        y = if_less(v, zero, inner, v)
        slope[0] = if_less(zero, v, one, inner + alpha)
    elif f.kind == SOFTSIGN:
        y = clamp(v, -1e30, 1e30)  # inf / inf would be NaN
        inner = one + vabs(y)
        y = y / inner
        slope[0] = one / (inner * inner)
    else:  # SOFTPLUS
        y = softplus_from(v, vexp_nonpositive(-vabs(v)))
        slope[0] = vsigmoid(v)
    slope[0] = if_less(splat(f.clip), vabs(unclipped), zero, slope[0])
    return y


cdef inline vec activate(const Activation* f, int direct, vec v) noexcept nogil:
    """Applies `f`. `direct` is f.direct, passed apart so that a caller can make it a constant."""
    cdef vec unused_slope
    if direct == SIGMOID:
        return vsigmoid(v)
    if direct == TANH:
        return vtanh(v)
    if direct == RELU:
        return vmax(splat(0), v)
    if direct == IDENTITY:
        return v
    return evaluate(f, v, &unused_slope)


cdef inline vec activate_and_save(
    const Activation* f, int direct, vec v, real* record, Py_ssize_t offset
) noexcept nogil:
    cdef vec y = activate(f, direct, v)
    if record != NULL:
        store(record + offset, v if direct == INDIRECT else y)
    return y


cdef inline vec from_saved(const Activation* f, int direct, vec kept, vec* slope) noexcept nogil:
    """The output and the slope, from what `activate_and_save` kept."""
    cdef vec indirect_slope  # apart, so that `slope` can stay in a register
    if direct == INDIRECT:
        kept = evaluate(f, kept, &indirect_slope)
        slope[0] = indirect_slope
    else:
        slope[0] = direct_slope(direct, kept)
    return kept
