/* Every difference between instruction sets and element types. No loop over data lives here.
 *
 * REAL_BITS (32 or 64) picks the element type, and the compiler's target picks the vector width.
 * Defining VECTOR_BYTES by hand runs any width on any CPU, through the portable forms.
 */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__)
#error "cyops needs NaN and exact rounding: remove -ffast-math and its parts from CFLAGS"
#endif

#define SIMD static inline __attribute__((always_inline))

#if REAL_BITS == 32
typedef float real;
typedef int32_t real_bits;
#define MANTISSA_BITS 23
#define EXPONENT_BIAS 127
#define BY_TYPE(for_float, for_double) for_float
#else
typedef double real;
typedef int64_t real_bits;
#define MANTISSA_BITS 52
#define EXPONENT_BIAS 1023
#define BY_TYPE(for_float, for_double) for_double
#endif

#if defined(VECTOR_BYTES)
#elif defined(__AVX512F__) && defined(__AVX512BW__)
#define USE_AVX512
#define VECTOR_BYTES 64
#define X86(name) BY_TYPE(_mm512_##name##_ps, _mm512_##name##_pd)
#elif defined(__AVX2__) && defined(__FMA__)
#define USE_AVX2
#define VECTOR_BYTES 32
#define X86(name) BY_TYPE(_mm256_##name##_ps, _mm256_##name##_pd)
#elif defined(__SSE2__)
#define VECTOR_BYTES 16
#define X86(name) BY_TYPE(_mm_##name##_ps, _mm_##name##_pd)
#elif defined(__aarch64__)
#define USE_NEON
#define VECTOR_BYTES 16
#else
#define VECTOR_BYTES 16
#endif

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define LANES (VECTOR_BYTES * 8 / REAL_BITS)
#if VECTOR_BYTES == 64 || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif
#define VECTOR_FILLS_LINE (VECTOR_BYTES == 64)

/* EACH_LANE(f, x) lists f(0, x), f(1, x), ... for every lane. */
#define LANES_2(f, x, i) f(i, x), f(i + 1, x)
#define LANES_4(f, x, i) LANES_2(f, x, i), LANES_2(f, x, i + 2)
#define LANES_8(f, x, i) LANES_4(f, x, i), LANES_4(f, x, i + 4)
#if LANES == 16
#define EACH_LANE(f, x) LANES_8(f, x, 0), LANES_8(f, x, 8)
#elif LANES == 8
#define EACH_LANE(f, x) LANES_8(f, x, 0)
#elif LANES == 4
#define EACH_LANE(f, x) LANES_4(f, x, 0)
#else
#define EACH_LANE(f, x) LANES_2(f, x, 0)
#endif
#define SAME(lane, x) (x)
#define COUNTED(lane, first) ((lane) + (first))
#define QUAD (128 / REAL_BITS) /* lanes in 16 bytes, within which shuffles are cheapest */
#define ZIPPED(lane, at) ((lane) / QUAD * QUAD + (at) + (lane) % QUAD / 2 + (lane) % 2 * LANES)
#define EVERY_OTHER_QUAD(lane, first) (((lane) / QUAD * 2 + (first)) * QUAD + (lane) % QUAD)
#define SWAPPED(lane, distance) (((lane) ^ (distance)) % LANES)

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real_bits ivec __attribute__((vector_size(VECTOR_BYTES)));
typedef real unaligned_vec __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real))));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ivec){__VA_ARGS__})
#endif

SIMD vec splat(real x) { return (vec){EACH_LANE(SAME, x)}; }
SIMD vec lane_numbers(void) { return (vec){EACH_LANE(COUNTED, 0)}; }
SIMD real first_lane(vec v) { return v[0]; }
SIMD vec load(const real *from) { return *(const unaligned_vec *)from; }
SIMD void store(real *to, vec v) { *(unaligned_vec *)to = v; }
SIMD void prefetch(const real *address) { __builtin_prefetch(address); }
SIMD void prefetch_to_l2(const real *address) { __builtin_prefetch(address, 0, 2); }

/* Exactly one load. With `load`, GCC may load again for each use of the value. */
SIMD vec load_once(const real *from) { return *(const volatile unaligned_vec *)from; }

/* Keeps a loaded value in a register, where GCC would load it again for each of a few uses. */
SIMD vec in_register(vec v) {
#if defined(USE_AVX512) || defined(USE_AVX2)
    __asm__("" : "+v"(v));
#endif
    return v;
}

/* Returns *row and moves it on. Left alone, GCC spills a table of an unrolled loop's offsets. */
SIMD real *step_row(real **row, ptrdiff_t stride) {
    real *before = *row;
    *row += stride;
    __asm__("" : "+r"(*row));
    return before;
}

/* Keeps an offset in a register, where GCC would work it out again in each turn of a loop. */
SIMD ptrdiff_t held_offset(ptrdiff_t offset) {
    __asm__("" : "+r"(offset));
    return offset;
}

/* The offset of row i of `count`, given the offsets before it. On Intel cores, address sums compete
 * with multiply-adds, so a hot loop keeps the offsets in registers. An x86 address can double an
 * offset, which saves a register. */
SIMD ptrdiff_t held_row_offset(const ptrdiff_t *offsets, int i, int count, ptrdiff_t stride) {
    return i % 4 == 2 && count > 6 ? 2 * offsets[i / 2] : held_offset(i * stride);
}

/* a < b ? yes : no, lane by lane; a NaN in a or b gives no. */
SIMD vec if_less(vec a, vec b, vec yes, vec no) {
#ifdef USE_AVX512
    return X86(mask_blend)(
        BY_TYPE(_mm512_cmp_ps_mask, _mm512_cmp_pd_mask)(a, b, _CMP_LT_OQ), no, yes);
#else
    ivec less = (ivec)(a < b);
    return (vec)((less & (ivec)yes) | (~less & (ivec)no));
#endif
}

/* a == b ? yes : no, likewise. */
SIMD vec if_equal(vec a, vec b, vec yes, vec no) {
    ivec equal = (ivec)(a == b);
    return (vec)((equal & (ivec)yes) | (~equal & (ivec)no));
}

/* The first count lanes, 0 <= count <= LANES. Memory beyond them is not touched. */
#ifdef USE_AVX2
SIMD __m256i first_lanes(ptrdiff_t count) {
    return (__m256i)((ivec){EACH_LANE(COUNTED, 0)} < (real_bits)count);
}
#endif

SIMD vec load_part(const real *from, ptrdiff_t count, vec fill) {
#if defined(USE_AVX512)
    return X86(mask_loadu)(fill, (1u << count) - 1, from);
#elif defined(USE_AVX2)
    return X86(blendv)(fill, X86(maskload)(from, first_lanes(count)), (vec)first_lanes(count));
#else
    memcpy(&fill, from, count * sizeof(real));
    return fill;
#endif
}

SIMD void store_part(real *to, ptrdiff_t count, vec v) {
#if defined(USE_AVX512)
    X86(mask_storeu)(to, (1u << count) - 1, v);
#elif defined(USE_AVX2)
    X86(maskstore)(to, first_lanes(count), v);
#else
    memcpy(to, &v, count * sizeof(real));
#endif
}

/* a * b + c, rounded once where the instruction set has FMA. */
SIMD vec madd(vec a, vec b, vec c) {
#if defined(USE_AVX512) || defined(USE_AVX2)
    return X86(fmadd)(a, b, c);
#elif defined(USE_NEON)
    return BY_TYPE(vfmaq_f32, vfmaq_f64)(c, a, b);
#else
    return a * b + c;
#endif
}

/* If either argument is NaN, both give the second: put the data there and NaN survives. */
#ifdef X86
SIMD vec vmin(vec a, vec b) { return X86(min)(a, b); }
SIMD vec vmax(vec a, vec b) { return X86(max)(a, b); }
#else
SIMD vec vmin(vec a, vec b) { return if_less(a, b, a, b); }
SIMD vec vmax(vec a, vec b) { return if_less(b, a, a, b); }
#endif

SIMD vec square_root(vec v) {
#ifdef X86
    return X86(sqrt)(v);
#else
    for (int i = 0; i < LANES; i++) v[i] = __builtin_sqrt(v[i]);
    return v;
#endif
}

/* a0 b0 a1 b1 in each quad, from its low or its high half. */
SIMD vec zip_low(vec a, vec b) { return SHUFFLE(a, b, EACH_LANE(ZIPPED, 0)); }
SIMD vec zip_high(vec a, vec b) { return SHUFFLE(a, b, EACH_LANE(ZIPPED, QUAD / 2)); }

/* The even or the odd quads of a, and then those of b. */
SIMD vec even_quads(vec a, vec b) { return SHUFFLE(a, b, EACH_LANE(EVERY_OTHER_QUAD, 0)); }
SIMD vec odd_quads(vec a, vec b) { return SHUFFLE(a, b, EACH_LANE(EVERY_OTHER_QUAD, 1)); }

/* columns[k][lane] = from[lane * stride + k], for k below 4, where that beats a full transposition:
 * AVX2 is slow to shuffle across the halves of a vector, but can load them apart. */
#if defined(USE_AVX2) && REAL_BITS == 32
#define HAS_FOUR_COLUMNS 1
SIMD void load_four_columns(vec *columns, const real *from, ptrdiff_t stride) {
    vec rows[4];
    for (int i = 0; i < 4; i++) { /* GCC 9 lacks _mm256_loadu2_m128 */
        vec low = _mm256_castps128_ps256(_mm_loadu_ps(from + i * stride));
        rows[i] = _mm256_insertf128_ps(low, _mm_loadu_ps(from + (i + 4) * stride), 1);
    }
    for (int half = 0; half < 2; half++) {
        vec a = half ? _mm256_unpackhi_ps(rows[0], rows[1]) : _mm256_unpacklo_ps(rows[0], rows[1]);
        vec b = half ? _mm256_unpackhi_ps(rows[2], rows[3]) : _mm256_unpacklo_ps(rows[2], rows[3]);
        columns[2 * half] = _mm256_shuffle_ps(a, b, 0x44);
        columns[2 * half + 1] = _mm256_shuffle_ps(a, b, 0xee);
    }
}
#else
#define HAS_FOUR_COLUMNS 0
SIMD void load_four_columns(vec *columns, const real *from, ptrdiff_t stride) { __builtin_trap(); }
#endif
#define COLUMNS_AT_ONCE (HAS_FOUR_COLUMNS ? 4 : LANES)

/* In each lane, the lane before it or after it, as if the two vectors were one. */
SIMD vec previous_lanes(vec low, vec v) { return SHUFFLE(low, v, EACH_LANE(COUNTED, LANES - 1)); }
SIMD vec next_lanes(vec v, vec high) { return SHUFFLE(v, high, EACH_LANE(COUNTED, 1)); }

/* The sum or the maximum of all lanes, in every lane. The maximum may drop a NaN. */
#define FOLD(join, distance) \
    if (distance < LANES) v = join(v, SHUFFLE(v, v, EACH_LANE(SWAPPED, distance)))
SIMD vec vadd(vec a, vec b) { return a + b; }
SIMD vec sum_lanes(vec v) { FOLD(vadd, 8); FOLD(vadd, 4); FOLD(vadd, 2); FOLD(vadd, 1); return v; }
SIMD vec max_lanes(vec v) { FOLD(vmax, 8); FOLD(vmax, 4); FOLD(vmax, 2); FOLD(vmax, 1); return v; }

/* The maximum of a vector whose lanes from `count` on are not above the others, in fewer steps. */
SIMD real max_of_first(vec v, ptrdiff_t count) {
    if (count > 8) { FOLD(vmax, 8); }
    if (count > 4) { FOLD(vmax, 4); }
    FOLD(vmax, 2);
    FOLD(vmax, 1);
    return v[0];
}

/* Adding ROUNDER rounds to a whole number n and leaves n's biased exponent in the low bits. */
#define ROUNDER ((real)(((real_bits)3 << (MANTISSA_BITS - 1)) + EXPONENT_BIAS))
typedef BY_TYPE(uint32_t, uint64_t) uvec __attribute__((vector_size(VECTOR_BYTES)));

/* 2^n from n + ROUNDER, for |n| <= EXPONENT_BIAS. The lowest n gives 0, and one above the
 * highest gives infinity. */
SIMD vec power_of_two(vec rounded) { return (vec)((uvec)rounded << MANTISSA_BITS); }

/* floor(log2(v)), for positive, normal v. */
SIMD vec exponent_of(vec v) {
    uvec rounded = (uvec)splat(ROUNDER - EXPONENT_BIAS) + ((uvec)v >> MANTISSA_BITS);
    return (vec)rounded - splat(ROUNDER);
}
