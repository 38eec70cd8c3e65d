# simd_integers.h as Cython sees it: `words` poses as a number, so that + - * act on whole vectors.

from cyops._kernels.base.vector cimport real, vec

cdef extern from "base/simd_integers.h" nogil:
    ctypedef unsigned int words  # WORD_LANES of 32 bits
    ctypedef unsigned int chain  # opaque

    enum:
        WORD_LANES
        WORD_REGISTERS
        NARROW_CHAINS
        SHORTS_ARE_FASTER
    const real WHOLE_ROUNDER

    words load_words(const void* source)
    words splat_word(const void* source)
    words held_words(words v)
    chain empty_chain()
    chain add_shorts(chain sums, words a, words b)
    words sum_of_shorts(chain sums)
    chain add_bytes(chain sums, words a, words b)
    words sum_of_bytes(chain sums)
    void store_scaled(void* c, words sums, float row_scale, const void* scales, const void* addend)
    void store_low_bytes(void* target, vec a, vec b)
    void store_low_shorts(void* target, vec a, vec b)
    void store_short_pairs(real* target, Py_ssize_t stride, vec first, vec second)
