# The yardstick of the benchmarks: nothing but multiply-adds on registers.

cdef enum:
    PEAK_CHAINS = 12  # independent sums, enough to hide the latency of an FMA


cdef real fma_chains(Py_ssize_t repeats, real factor) noexcept nogil:
    cdef vec sums[PEAK_CHAINS]
    cdef vec total = splat(0)
    cdef int chain
    for chain in range(PEAK_CHAINS):
        sums[chain] = splat(chain)
    for _ in range(repeats):
        for chain in range(PEAK_CHAINS):
            sums[chain] = madd(sums[chain], splat(factor), splat(factor))
    for chain in range(PEAK_CHAINS):
        total = total + sums[chain]
    return first_lane(total)


def fma_loop(Py_ssize_t repeats, real factor=0.5):
    """Runs at the peak rate of one core and returns the floating-point operations done."""
    cdef real total
    with nogil:
        total = fma_chains(repeats, factor)
    if total != total:  # using the result keeps the compiler from dropping the loop
        raise FloatingPointError("the sums overflowed")
    return 2 * repeats * PEAK_CHAINS * LANES
