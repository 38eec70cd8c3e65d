# Where large weights make up for small features, rounding loses those features, or the other
# weights. So a power of two moves from each column of the weights to its feature.

from libc.math cimport ilogbf, ldexpf, pow

cdef object new_factors
from cyops._kernels.host import empty as new_factors

cdef enum:
    EVEN_SPREAD = 8  # columns whose sizes are within this factor stay as they are
    MOST_BINADES = 40


cdef void measure_columns(real* sizes, const Weights* weights) noexcept nogil:
    """Each column's sum of magnitudes, in the order of the rows, filled out to whole vectors."""
    cdef vec square[LANES]
    cdef vec total
    cdef Py_ssize_t first, block, k, i, count
    memset(sizes, 0, whole_vectors(weights.depth) * sizeof(real))
    for first from 0 <= first < weights.units by LANES:
        count = min(<Py_ssize_t>LANES, weights.units - first)
        for block in range(ceil_div(weights.depth, LANES)):
            k = block * LANES
            fill_strip(
                <real*>square,
                weights.source + first * weights.output_stride + k * weights.depth_stride,
                min(<Py_ssize_t>LANES, weights.depth - k), weights.depth_stride, count,
                weights.output_stride,
            )
            total = load(sizes + k)
            for i in range(count):
                total = total + vabs(square[i])
            store(sizes + k, total)


cdef bint sizes_to_factors(real* sizes, Py_ssize_t count, Py_ssize_t rows) noexcept nogil:
    """In place, unless the sizes are even or near overflow. The largest factor is 1."""
    cdef real least = INFINITY, most = 0
    cdef Py_ssize_t k
    for k in range(count):
        most = max(most, sizes[k])
        least = min(least, sizes[k]) if sizes[k] > 0 else least
    # Of many columns with few rows, some are this much smaller than the others by chance.
    cdef double chance = pow(count, 1.0 / rows)
    if not (least * chance * <double>EVEN_SPREAD < most < 1e38 and all_finite(sizes, count)):
        return False
    cdef int binades
    for k in range(count):
        binades = ilogbf(1.41 * max(sizes[k], least) / most)  # to the nearest power
        sizes[k] = ldexpf(1, max(binades, -MOST_BINADES))
    return True


cdef struct FactorJob:
    Weights weights
    real* factors
    bint are_needed


cdef void find_factors(void* given, Py_ssize_t _task, int _thread) noexcept nogil:
    """A task, so that it runs in the kernels' floating-point mode."""
    cdef FactorJob* job = <FactorJob*>given
    measure_columns(job.factors, &job.weights)
    job.are_needed = sizes_to_factors(job.factors, job.weights.depth, job.weights.units)


def input_factors(matrix):
    """For x @ matrix.T = (x * factors) @ (matrix / factors).T; or None, if it needs none."""
    cdef FactorJob job
    job.weights = describe_weights(matrix, matrix.shape[0], (0,))
    factors = new_factors((whole_vectors(job.weights.depth),), matrix.dtype)
    job.factors = rows_of(factors).data
    with nogil:
        run_tasks(find_factors, &job, 1, 1)
    return factors[: job.weights.depth] if job.are_needed else None
