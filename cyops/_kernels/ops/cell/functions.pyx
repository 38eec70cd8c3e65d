# What an instruction does to each element. Unlike a layer's activations, these take any number,
# and give C's results for zeros, infinities and NaN.

cdef enum Opcode:  # in the order of CELL_OPCODES
    OP_COPY
    OP_ADD
    OP_SUBTRACT
    OP_MULTIPLY
    OP_DIVIDE
    OP_MULTIPLY_ADD
    OP_MINIMUM
    OP_MAXIMUM
    OP_LESS
    OP_AT_MOST
    OP_EQUAL
    OP_WHERE
    OP_ABS
    OP_SQRT
    OP_EXP
    OP_LOG
    OP_LOG1P
    OP_POWER
    OP_SIGMOID
    OP_SIGMOID_GRAD
    OP_TANH
    OP_TANH_GRAD
    OP_SOFTPLUS
    OP_NORMAL_CDF
    # The rest work on whole rows.
    OP_FILL
    OP_LOAD
    OP_STORE
    OP_SPREAD
    OP_SUM
    OP_LARGEST
    OP_PRODUCT

CELL_OPCODES = (
    "copy", "add", "subtract", "multiply", "divide", "multiply_add", "minimum", "maximum", "less",
    "at_most", "equal", "where", "abs", "sqrt", "exp", "log", "log1p", "power", "sigmoid",
    "sigmoid_grad", "tanh", "tanh_grad", "softplus", "normal_cdf", "fill", "load", "store",
    "spread", "sum", "largest", "product",
)

# The Chebyshev series in 2 * t - 1 of cdf(-x) * exp(x**2 / 2) / t, where t = 4 / (4 + x).
cdef double[22] NORMAL_TAIL = [
    0.24261280114151915, 0.18792720420989265, 0.05554838891881276, 0.012129438315111521,
    0.0017314801240606202, 8.014961859953749e-05, -2.5136847908026697e-05, -4.725842254926741e-06,
    2.5258922136865774e-07, 1.536333687349456e-07, -8.452550300172939e-10, -5.171627015435708e-09,
    -2.8206509081173767e-11, 1.9435038070971737e-10, -2.485356047851177e-12,
    -7.936207374645758e-12, 4.606201711176235e-13, 3.2821541166777413e-13, -4.353840663163703e-14,
    -1.2268185079261061e-14, 3.232846081541394e-15, 3.0451658804315853e-16,
]


cdef inline vec exp_of_any(vec x) noexcept nogil:
    """`vexp` stops short of overflow and loses digits near underflow, so x is moved inwards."""
    cdef vec high = splat(80), low = splat(-60)
    cdef vec shift = if_less(high, x, splat(1), if_less(x, low, splat(-20), splat(0)))
    cdef vec factor = if_less(x, low, splat(2.061153622438558e-09), splat(1))  # exp(-20)
    return vexp(x - shift) * if_less(high, x, splat(M_E), factor)


cdef inline vec log_of_any(vec x) noexcept nogil:
    cdef vec limit = splat(1e30)
    cdef vec y = vlog(if_less(limit, x, x * splat(0.25), x))
    y = if_less(limit, x, y + splat(2 * M_LN2), y)
    y = if_less(x, splat(INFINITY), y, x)
    return if_less(splat(0), x, y, if_equal(x, splat(0), splat(-INFINITY), splat(NAN)))


cdef inline vec log1p_of_any(vec x) noexcept nogil:
    """log(1 + x), plus what rounding 1 + x has lost times the logarithm's slope."""
    cdef vec total = splat(1) + x
    cdef vec lost = (x - (total - splat(1))) / total
    return log_of_any(total) + if_equal(lost, lost, lost, splat(0))


cdef inline vec nearest_whole(vec x) noexcept nogil:
    """Rounds x, which must not be negative, to a whole number."""
    cdef vec whole_from = splat(2.0 ** (23 if REAL_BITS == 32 else 52))
    return if_less(x, whole_from, (x + whole_from) - whole_from, x)


cdef inline vec power_of_any(vec x, vec y) noexcept nogil:
    cdef vec one = splat(1), size = vabs(y), half = size * splat(0.5)
    cdef vec result = if_equal(vabs(x), one, one, exp_of_any(y * log_of_any(vabs(x))))
    cdef vec signed_result = if_equal(nearest_whole(half), half, result, -result)
    cdef vec fractional = if_equal(x, splat(-INFINITY), result, splat(NAN))
    signed_result = if_equal(nearest_whole(size), size, signed_result, fractional)
    return if_equal(y, splat(0), one, if_less(x, splat(0), signed_result, result))


cdef inline vec normal_cdf(vec x) noexcept nogil:
    cdef vec t = splat(4) / (splat(4) + vabs(x))
    cdef vec twice = madd(splat(4), t, splat(-2))
    cdef vec newer = splat(0), older = splat(0)
    cdef int term
    for term in range(9 if REAL_BITS == 32 else 21, 0, -1):  # Clenshaw's sum
        newer, older = madd(twice, newer, splat(NORMAL_TAIL[term]) - older), newer
    cdef vec series = madd(splat(0.5) * twice, newer, splat(NORMAL_TAIL[0]) - older)
    cdef vec tail = t * series * vexp_nonpositive(splat(-0.5) * x * x)
    return if_less(x, splat(0), tail, splat(1) - tail)


cdef inline vec element_result(Opcode opcode, vec a, vec b, vec c) noexcept nogil:
    """`opcode` is a constant once inlined. A comparison gives 1 or 0."""
    cdef vec zero = splat(0), one = splat(1)
    if opcode == OP_ADD:
        return a + b
    elif opcode == OP_SUBTRACT:
        return a - b
    elif opcode == OP_MULTIPLY:
        return a * b
    elif opcode == OP_DIVIDE:
        return a / b
    elif opcode == OP_MULTIPLY_ADD:
        return madd(a, b, c)
    elif opcode == OP_MINIMUM:
        return if_equal(b, b, vmin(b, a), b)
    elif opcode == OP_MAXIMUM:
        return if_equal(b, b, vmax(b, a), b)
    elif opcode == OP_LESS:
        return if_less(a, b, one, zero)
    elif opcode == OP_AT_MOST:
        return if_less(a, b, one, if_equal(a, b, one, zero))
    elif opcode == OP_EQUAL:
        return if_equal(a, b, one, zero)
    elif opcode == OP_WHERE:
        return if_equal(a, zero, c, b)
    elif opcode == OP_ABS:
        return vabs(a) + zero  # which turns -0 into 0
    elif opcode == OP_SQRT:
        return square_root(a)
    elif opcode == OP_EXP:
        return exp_of_any(a)
    elif opcode == OP_LOG:
        return log_of_any(a)
    elif opcode == OP_LOG1P:
        return log1p_of_any(a)
    elif opcode == OP_POWER:
        return power_of_any(a, b)
    elif opcode == OP_SIGMOID:
        return vsigmoid(a)
    elif opcode == OP_SIGMOID_GRAD:
        return a * direct_slope(SIGMOID, b)
    elif opcode == OP_TANH:
        return vtanh(a)
    elif opcode == OP_TANH_GRAD:
        return a * direct_slope(TANH, b)
    elif opcode == OP_SOFTPLUS:
        return softplus_from(a, vexp_nonpositive(-vabs(a)))
    elif opcode == OP_NORMAL_CDF:
        return normal_cdf(a)
    return a
