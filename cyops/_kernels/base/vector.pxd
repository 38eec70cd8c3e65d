# simd.h as Cython sees it: `vec` poses as a number, so that + - * / act on whole vectors.

from libc.math cimport INFINITY

cdef extern from "base/simd.h" nogil:
    ctypedef double real  # float or double
    ctypedef double vec   # LANES reals

    enum:
        LANES
        REGISTERS
        VECTOR_FILLS_LINE
        HAS_FOUR_COLUMNS
        COLUMNS_AT_ONCE
        QUAD
        REAL_BITS
        EXPONENT_BIAS
    const real ROUNDER

    vec splat(real x)
    vec lane_numbers()
    real first_lane(vec v)
    vec load(const real* source)
    void store(real* target, vec v)
    vec load_part(const real* source, Py_ssize_t count, vec fill)
    void store_part(real* target, Py_ssize_t count, vec v)
    void prefetch(const real* address)
    void prefetch_to_l2(const real* address)
    real* step_row(real** row, Py_ssize_t stride)
    Py_ssize_t held_offset(Py_ssize_t offset)
    Py_ssize_t held_row_offset(const Py_ssize_t* offsets, int i, int count, Py_ssize_t stride)
    vec load_once(const real* source)
    vec in_register(vec v)
    vec if_less(vec a, vec b, vec yes, vec no)
    vec if_equal(vec a, vec b, vec yes, vec no)
    vec madd(vec a, vec b, vec c)
    vec vmin(vec a, vec b)
    vec vmax(vec a, vec b)
    vec square_root(vec v)
    vec zip_low(vec a, vec b)
    vec zip_high(vec a, vec b)
    vec even_quads(vec a, vec b)
    vec odd_quads(vec a, vec b)
    void load_four_columns(vec* columns, const real* source, Py_ssize_t stride)
    vec previous_lanes(vec low, vec v)
    vec next_lanes(vec v, vec high)
    vec sum_lanes(vec v)
    vec max_lanes(vec v)
    real max_of_first(vec v, Py_ssize_t count)
    vec power_of_two(vec rounded)
    vec exponent_of(vec v)


cdef inline Py_ssize_t whole_vectors(Py_ssize_t count) noexcept nogil:
    """Rounds a count of reals up to a multiple of LANES."""
    return (count + LANES - 1) // LANES * LANES


cdef inline vec load_up_to(const real* source, Py_ssize_t left, real fill) noexcept nogil:
    """Loads a vector from a row that has `left` reals to go. Any other lanes get `fill`."""
    return load(source) if left >= LANES else load_part(source, left, splat(fill))


cdef inline void store_up_to(real* target, Py_ssize_t left, vec v) noexcept nogil:
    if left >= LANES:
        store(target, v)
    else:
        store_part(target, left, v)


cdef inline void copy_reals(real* target, const real* source, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i = 0
    while i + LANES <= count:
        store(target + i, load(source + i))
        i += LANES
    if i < count:
        store_part(target + i, count - i, load_part(source + i, count - i, splat(0)))


cdef inline void transpose(vec* square) noexcept nogil:
    """Transposes LANES vectors in registers: whole quads first, and then the lanes of each."""
    cdef vec mixed[LANES]
    cdef int i, low
    cdef int width = QUAD
    while width < LANES:
        for i in range(LANES // 2):
            low = i // QUAD * 2 * QUAD + i % QUAD
            mixed[i] = even_quads(square[low], square[low + QUAD])
            mixed[i + LANES // 2] = odd_quads(square[low], square[low + QUAD])
        for i in range(LANES):
            square[i] = mixed[i]
        width *= 2
    width = 1
    while width < QUAD:
        for i in range(LANES // 2):
            low = 2 * i // QUAD * QUAD + i % (QUAD // 2)
            mixed[2 * i] = zip_low(square[low], square[low + QUAD // 2])
            mixed[2 * i + 1] = zip_high(square[low], square[low + QUAD // 2])
        for i in range(LANES):
            square[i] = mixed[i]
        width *= 2


cdef inline void load_columns(vec* columns, const real* source, Py_ssize_t stride) noexcept nogil:
    """columns[k][lane] = source[lane * stride + k], for k below COLUMNS_AT_ONCE."""
    cdef int i
    if HAS_FOUR_COLUMNS:
        load_four_columns(columns, source, stride)
    else:
        for i in range(LANES):
            columns[i] = load(source + i * stride)
        transpose(columns)


cdef inline Py_ssize_t place_of_max(vec values, vec places, Py_ssize_t count) noexcept nogil:
    """The lowest place of the lanes that hold the maximum. `count` is as in `max_of_first`."""
    places = if_less(values, splat(max_of_first(values, count)), splat(INFINITY), places)
    return <Py_ssize_t>-max_of_first(-places, count)
