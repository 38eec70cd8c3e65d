/* The integer side of simd.h: products of 8-bit and of 16-bit numbers, with exact 32-bit sums.
 *
 * A word is 32 bits: four bytes, two shorts, or one sum. A product multiplies two words part by part
 * and adds up the parts. A chain holds some products in whatever form is quickest, until they join
 * the sums.
 */
#pragma once
#include "simd.h"

#if defined(USE_AVX512)
#define WORDS_AVX512
#define WORD_BYTES 64
#define WORD_REGISTERS 32
#else
#define WORD_BYTES (VECTOR_BYTES < 32 ? VECTOR_BYTES : 32)
#define WORD_REGISTERS 16
#endif
#define WORD_LANES (WORD_BYTES / 4)

typedef uint32_t words __attribute__((vector_size(WORD_BYTES), aligned(4), may_alias));
typedef int32_t signed_words __attribute__((vector_size(WORD_BYTES)));
typedef uint16_t shorts __attribute__((vector_size(WORD_BYTES)));
typedef int16_t signed_shorts __attribute__((vector_size(WORD_BYTES)));
typedef float floats __attribute__((vector_size(WORD_BYTES), aligned(4), may_alias));
typedef uint32_t any_word __attribute__((may_alias));

#if WORD_BYTES == 32 && defined(__AVX2__) && defined(__FMA__)
#define WORDS_AVX2
#elif WORD_BYTES == 16 && defined(__SSE2__)
#define WORDS_SSE2
#endif

/* How the assembler is told VNNI's instructions, where there are any. */
#if defined(WORDS_AVX512) && defined(__AVX512VNNI__)
#define VNNI_PREFIX ""
#elif defined(WORDS_AVX2) && defined(__AVXVNNI__)
#define VNNI_PREFIX "%{vex%} "
#endif

/* Whether one instruction multiplies more shorts than floats. NEON's take four of either. */
#if defined(WORDS_AVX512) || defined(WORDS_AVX2) || defined(WORDS_SSE2)
#define SHORTS_ARE_FASTER 1
#else
#define SHORTS_ARE_FASTER 0
#endif

SIMD words load_words(const void *from) { return *(const words *)from; }
SIMD words splat_word(const void *from) { return (words){0} + *(const any_word *)from; }

/* Fixes a value in a register, so that GCC does not rearrange a tile's sums and run out of them. */
SIMD words held_words(words v) {
#if defined(WORDS_AVX2) || defined(WORDS_SSE2)
    __asm__("" : "+x"(v));
#elif defined(WORDS_AVX512)
    __asm__("" : "+v"(v));
#endif
    return v;
}

/* Whether a chain of bytes has sums of only 16 bits, and so must end every few words. */
#if defined(VNNI_PREFIX) || (defined(USE_NEON) && defined(__ARM_FEATURE_DOTPROD))
#define NARROW_CHAINS 0
#else
#define NARROW_CHAINS 1
#endif

#if defined(VNNI_PREFIX)
typedef words chain;
SIMD chain empty_chain(void) { return (chain){0}; }

/* With the intrinsics, GCC copies each sum to another register and back. */
SIMD chain add_shorts(chain sums, words a, words b) {
    __asm__(VNNI_PREFIX "vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}
SIMD chain add_bytes(chain sums, words a, words b) {
    __asm__(VNNI_PREFIX "vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}
SIMD words sum_of_shorts(chain sums) { return sums; }
SIMD words sum_of_bytes(chain sums) { return sums; }

#elif defined(USE_NEON)
typedef struct { words low, high; } chain;
SIMD chain empty_chain(void) { return (chain){{0}, {0}}; }

SIMD chain add_shorts(chain sums, words a, words b) {
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return (chain){(words)vmlal_s16((int32x4_t)sums.low, vget_low_s16(x), vget_low_s16(y)),
                   (words)vmlal_high_s16((int32x4_t)sums.high, x, y)};
}
SIMD words sum_of_shorts(chain sums) {
    return (words)vpaddq_s32((int32x4_t)sums.low, (int32x4_t)sums.high);
}

#ifdef __ARM_FEATURE_DOTPROD
SIMD chain add_bytes(chain sums, words a, words b) {
    return (chain){(words)vdotq_s32((int32x4_t)sums.low, (int8x16_t)a, (int8x16_t)b), sums.high};
}
SIMD words sum_of_bytes(chain sums) { return sums.low; }
#else
SIMD chain add_bytes(chain sums, words a, words b) {
    int8x16_t x = (int8x16_t)a, y = (int8x16_t)b;
    return (chain){(words)vmlal_s8((int16x8_t)sums.low, vget_low_s8(x), vget_low_s8(y)),
                   (words)vmlal_high_s8((int16x8_t)sums.high, x, y)};
}
SIMD words sum_of_bytes(chain sums) {
    return (words)vpaddq_s32(vpaddlq_s16((int16x8_t)sums.low), vpaddlq_s16((int16x8_t)sums.high));
}
#endif

#else
typedef words chain;
SIMD chain empty_chain(void) { return (chain){0}; }

SIMD words short_products(words a, words b) {
#if defined(WORDS_AVX512)
    return (words)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(WORDS_AVX2)
    return (words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(WORDS_SSE2)
    return (words)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
    return (words)(((signed_words)(a << 16) >> 16) * ((signed_words)(b << 16) >> 16))
         + (words)(((signed_words)a >> 16) * ((signed_words)b >> 16));
#endif
}

/* Sums of shorts may wrap on the way, if the whole fits 32 bits. */
SIMD chain add_shorts(chain sums, words a, words b) {
    return held_words(sums + short_products(a, b));
}
SIMD words sum_of_shorts(chain sums) { return sums; }

/* a has bytes from 0 to 127, and b signed ones. Each half of a word has a sum of only 16 bits. */
SIMD chain add_bytes(chain sums, words a, words b) {
#if defined(WORDS_AVX512)
    shorts pairs = (shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
#elif defined(WORDS_AVX2)
    shorts pairs = (shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
#else
    shorts pairs = ((shorts)a & 255) * (shorts)((signed_shorts)((shorts)b << 8) >> 8)
                 + ((shorts)a >> 8) * (shorts)((signed_shorts)b >> 8);
#endif
    return held_words((words)((shorts)sums + pairs));
}
SIMD words sum_of_bytes(chain sums) { return short_products(sums, (words){0} + 0x10001); }
#endif

/* c = sums * (row_scale * scales) + addend. */
SIMD void store_scaled(void *c, words sums, float row_scale, const void *scales, const void *addend) {
    floats value = __builtin_convertvector((signed_words)sums, floats);
    floats scale = row_scale * *(const floats *)scales;
    floats start = *(const floats *)addend;
#if defined(WORDS_AVX512)
    *(floats *)c = _mm512_fmadd_ps(value, scale, start);
#elif defined(WORDS_AVX2)
    *(floats *)c = _mm256_fmadd_ps(value, scale, start);
#else
    *(floats *)c = value * scale + start;
#endif
}

/* Adding WHOLE_ROUNDER rounds to a whole number and leaves it in the low bits. */
#define WHOLE_ROUNDER ((real)((real_bits)3 << (MANTISSA_BITS - 1)))

/* The low bytes or shorts of the lanes of two vectors. Bytes must be from 0 to 127. */
SIMD void store_low_bytes(void *to, vec a, vec b) {
#if defined(USE_AVX512) && REAL_BITS == 32
    _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)a));
    _mm_storeu_si128((__m128i *)to + 1, _mm512_cvtepi32_epi8((__m512i)b));
#elif defined(USE_AVX2) && REAL_BITS == 32
    __m256i rounder = (__m256i)splat(WHOLE_ROUNDER);
    __m256i pairs = _mm256_packs_epi32((__m256i)a ^ rounder, (__m256i)b ^ rounder);
    __m128i bytes = _mm_packs_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1));
    _mm_storeu_si128(to, _mm_shuffle_epi32(bytes, 0xd8));
#else
    typedef uint8_t narrow __attribute__((vector_size(LANES), aligned(1), may_alias));
    ((narrow *)to)[0] = __builtin_convertvector((uvec)a, narrow);
    ((narrow *)to)[1] = __builtin_convertvector((uvec)b, narrow);
#endif
}
SIMD void store_low_shorts(void *to, vec a, vec b) {
#if defined(USE_AVX512) && REAL_BITS == 32
    _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)a));
    _mm256_storeu_si256((__m256i *)to + 1, _mm512_cvtepi32_epi16((__m512i)b));
#elif defined(USE_AVX2) && REAL_BITS == 32
    __m256i pairs = _mm256_packus_epi32((__m256i)((uvec)a & 0xffff), (__m256i)((uvec)b & 0xffff));
    _mm256_storeu_si256(to, _mm256_permute4x64_epi64(pairs, 0xd8));
#else
    typedef uint16_t narrow __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    ((narrow *)to)[0] = __builtin_convertvector((uvec)a, narrow);
    ((narrow *)to)[1] = __builtin_convertvector((uvec)b, narrow);
#endif
}

/* Words of the low shorts of two vectors' lanes. Each WORD_LANES of them go `stride` reals on. */
SIMD void store_short_pairs(real *to, ptrdiff_t stride, vec first, vec second) {
    union { uvec all; words parts[VECTOR_BYTES / WORD_BYTES]; } pairs;
    pairs.all = ((uvec)first & 0xffff) | ((uvec)second << 16);
    for (int i = 0; i < VECTOR_BYTES / WORD_BYTES; i++) *(words *)(to + i * stride) = pairs.parts[i];
}
