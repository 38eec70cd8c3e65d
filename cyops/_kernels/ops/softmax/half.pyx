# float16 and bfloat16, held as their bits, to and from float32. Rounding is to nearest even.
# No subnormal float32 takes part in arithmetic, and selection is by masks so that loops vectorise.

from libc.stdint cimport uint16_t, uint32_t

cpdef enum:  # how the elements of an array are stored
    AS_REAL
    AS_FLOAT16
    AS_BFLOAT16

cdef enum:
    FLOAT_INFINITY = 0x7f800000
    HALF_INFINITY = 0x7c00
    HALF_REBIAS = (127 - 15) << 23

cdef union FloatBits:
    float value
    uint32_t bits


cdef inline uint32_t half_select(bint condition, uint32_t yes, uint32_t no) noexcept nogil:
    return no ^ ((yes ^ no) & -<uint32_t>condition)


cdef inline uint32_t half_round(uint32_t bits, int dropped) noexcept nogil:
    return (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped


cdef inline uint32_t from_float16(uint32_t half) noexcept nogil:
    cdef int magnitude = half & 0x7fff
    cdef FloatBits subnormal
    subnormal.value = <float>magnitude * <float>(1.0 / (1 << 24))
    cdef uint32_t bits = (magnitude << 13) + HALF_REBIAS
    bits = half_select(magnitude >= HALF_INFINITY, bits | FLOAT_INFINITY, bits)
    return half_select(magnitude < 0x400, subnormal.bits, bits) | (half & 0x8000) << 16


cdef inline uint32_t to_float16(uint32_t bits) noexcept nogil:
    cdef int magnitude = bits & 0x7fffffff
    cdef FloatBits subnormal
    subnormal.bits = magnitude
    subnormal.value += <float>0.5  # the last place of the sum is that of a subnormal float16
    cdef uint32_t half = min(half_round(magnitude - HALF_REBIAS, 13), <uint32_t>HALF_INFINITY)
    half = half_select(magnitude < HALF_REBIAS + (1 << 23), subnormal.bits & 0x7ff, half)
    return half_select(magnitude > FLOAT_INFINITY, 0x7e00, half) | (bits >> 16 & 0x8000)


cdef inline uint32_t to_bfloat16(uint32_t bits) noexcept nogil:
    cdef bint is_nan = <int>(bits & 0x7fffffff) > FLOAT_INFINITY
    return half_select(is_nan, bits >> 16 | 0x40, half_round(bits, 16))


cdef void widen_halves(
    void* floats, const uint16_t* source, Py_ssize_t count, int storage
) noexcept nogil:
    cdef FloatBits* target = <FloatBits*>floats
    cdef Py_ssize_t i
    for i in range(count):
        target[i].bits = (
            from_float16(source[i]) if storage == AS_FLOAT16 else <uint32_t>source[i] << 16
        )


cdef void round_to_halves(
    uint16_t* target, const void* floats, Py_ssize_t count, int storage
) noexcept nogil:
    cdef const FloatBits* source = <const FloatBits*>floats
    cdef Py_ssize_t i
    for i in range(count):
        target[i] = (
            to_float16(source[i].bits) if storage == AS_FLOAT16 else to_bfloat16(source[i].bits)
        )


def round_to_bfloat16(const uint32_t[::1] floats, uint16_t[::1] out):
    with nogil:
        round_to_halves(&out[0], &floats[0], out.shape[0], AS_BFLOAT16)


def widen_bfloat16(const uint16_t[::1] bits, float[::1] out):
    with nogil:
        widen_halves(&out[0], &bits[0], out.shape[0], AS_BFLOAT16)
