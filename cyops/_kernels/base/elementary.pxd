# exp, log, sigmoid and tanh on vectors, to a few units in the last place. NaN goes through.

from libc.math cimport M_LN2, M_LOG2E, M_SQRT2

from cyops._kernels.base.vector cimport *


cdef inline vec clamp(vec x, real low, real high) noexcept nogil:
    return vmin(splat(high), vmax(splat(low), x))


cdef inline vec reduce_exponent(vec x, real rate, vec* scale) noexcept nogil:
    """Returns r and sets the power of two `scale`, with exp(rate * x) = scale * exp(rate * r).

    |rate| is a power of two. |rate * x| must not exceed EXPONENT_BIAS * ln 2; |rate * r| < 0.35.
    """
    cdef vec rounded = madd(x, splat(rate * M_LOG2E), splat(ROUNDER))
    cdef vec n = rounded - splat(ROUNDER)
    scale[0] = power_of_two(rounded)
    # ln 2 in two parts, the first so short that its product with n is exact.
    cdef vec r = madd(n, splat(-0.693359375 / rate), x)
    return madd(n, splat(2.1219444005469058277e-4 / rate), r)


cdef inline vec taylor_tail(vec r) noexcept nogil:
    """(exp(r) - 1 - r) / r**2 for a reduced r."""
    cdef int degree = 6 if REAL_BITS == 32 else 13
    cdef double coefficient = 1.0 / 720 if REAL_BITS == 32 else 1.0 / 6227020800.0  # 1 / degree!
    cdef vec series = splat(coefficient)
    cdef int power
    for power in range(degree, 2, -1):
        coefficient *= power
        series = madd(series, r, splat(coefficient))
    return series


cdef inline vec reduced_expm1(vec x, vec* scale) noexcept nogil:
    """Returns e and sets the power of two `scale`, with exp(x) = scale * (1 + e) and |e| < 0.42."""
    cdef vec r = reduce_exponent(x, 1, scale)
    return madd(taylor_tail(r), r * r, r)


cdef inline vec vexp_nonpositive(vec x) noexcept nogil:
    """exp(x) for x <= 0. What would be subnormal is exactly 0."""
    cdef vec scale
    cdef vec e = reduced_expm1(vmax(splat(-EXPONENT_BIAS * M_LN2), x), &scale)
    return madd(scale, e, scale)


cdef inline vec vexp(vec x) noexcept nogil:
    """exp(x), which stops growing just short of overflow."""
    return vexp_nonpositive(vmin(splat(EXPONENT_BIAS * M_LN2), x))


cdef inline vec vexpm1(vec x) noexcept nogil:
    """exp(x) - 1, accurate near 0. It stops growing at x = 40."""
    cdef vec scale
    cdef vec e = reduced_expm1(clamp(x, -40, 40), &scale)
    return madd(scale, e, scale - splat(1))


cdef inline vec log_of_ratio(vec s, int terms) noexcept nogil:
    """log((1 + s) / (1 - s)), as the first terms of its series."""
    cdef vec series = splat(2.0 / (2 * terms - 1))
    cdef int term
    for term in range(terms - 1, 0, -1):
        series = madd(series, s * s, splat(2.0 / (2 * term - 1)))
    return series * s


cdef inline vec vlog(vec x) noexcept nogil:
    """log(x) for positive, normal x, up to a quarter of the largest number."""
    cdef vec n = exponent_of(x * splat(M_SQRT2))
    cdef vec m = x * power_of_two(splat(ROUNDER) - n)
    cdef vec s = (m - splat(1)) / (m + splat(1))  # |s| <= 0.172
    return madd(n, splat(M_LN2), log_of_ratio(s, 5 if REAL_BITS == 32 else 11))


cdef inline vec vlog1p(vec x) noexcept nogil:
    """log(1 + x) for x from 0 to 1, accurate near 0."""
    return log_of_ratio(x / (x + splat(2)), 7 if REAL_BITS == 32 else 16)


cdef inline vec vabs(vec x) noexcept nogil:
    return vmax(-x, x)


cdef inline vec softplus_from(vec x, vec tail) noexcept nogil:
    """log(1 + exp(x)), given the tail exp(-|x|)."""
    return vmax(splat(0), x) + vlog1p(tail)


cdef inline vec chord_slope(vec r, real rate) noexcept nogil:
    """(exp(rate * r) - 1) / r for a reduced r. In float32, a minimax fit that is a term shorter."""
    if REAL_BITS == 64:
        return madd(taylor_tail(splat(rate) * r), splat(rate * rate) * r, splat(rate))
    cdef real square = rate * rate
    cdef vec series = splat(0.008338073 * square * square * rate)
    series = madd(series, r, splat(0.0418726 * square * square))
    series = madd(series, r, splat(0.16666831 * square * rate))
    series = madd(series, r, splat(0.499994 * square))
    return madd(series, r, splat(rate))


cdef inline vec vexp2(vec x, bint is_moderate) noexcept nogil:
    """2**x, which overflows to infinity. What would be subnormal is exactly 0.

    It is quicker, with the same bits, if |x| is known to be below EXPONENT_BIAS.
    """
    cdef vec power = x if is_moderate else clamp(x, -EXPONENT_BIAS, EXPONENT_BIAS + 1)
    cdef vec rounded = power + splat(ROUNDER)
    cdef vec r = power - (rounded - splat(ROUNDER))
    return power_of_two(rounded) * madd(chord_slope(r, M_LN2), r, splat(1))


cdef inline vec vsigmoid(vec x) noexcept nogil:
    cdef vec scale
    cdef vec r = reduce_exponent(clamp(x, -EXPONENT_BIAS * M_LN2, 40), -1, &scale)
    return splat(1) / madd(scale, madd(chord_slope(r, -1), r, splat(1)), splat(1))


cdef inline vec vtanh(vec x) noexcept nogil:
    cdef vec scale
    cdef vec r = reduce_exponent(clamp(x, -20, 20), 2, &scale)
    cdef vec expm1 = madd(scale * r, chord_slope(r, 2), scale - splat(1))
    return expm1 / (expm1 + splat(2))
