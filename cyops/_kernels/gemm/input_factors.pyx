# Where large weights make up for small features, rounding loses those features, or the other
# weights. So a power of two moves from each column of the weights to its feature.
#
# A column's size is the geometric mean of its weights other than zero. That ignores the sizes of
# the rows, and one large weight cannot make a feature drown the others for every output.

from libc.math cimport ldexpf, lrintf, pow

cdef object new_factors
from cyops._kernels.host import empty as new_factors

cdef enum:
    EVEN_SPREAD = 8    # columns whose sizes are within this factor stay as they are
    MOST_BINADES = 40  # that move

cdef double LARGEST_MOVED = 1e25  # which stays finite over the least factor

cdef struct FactorJob:
    Weights weights
    # For each column, filled out to whole vectors: sums over its weights other than zero.
    real* exponents  # replaced by the factors
    real* magnitudes
    real* counts
    bint are_needed


cdef void measure_columns(const FactorJob* job) noexcept nogil:
    """Adds up each column's statistics in the order of the rows, whatever the layout."""
    cdef const Weights* weights = &job.weights
    cdef vec square[LANES]
    cdef vec size, is_used, exponents, magnitudes, counts
    cdef Py_ssize_t first, k, i, rows
    for first from 0 <= first < weights.units by LANES:
        rows = min(<Py_ssize_t>LANES, weights.units - first)
        for k from 0 <= k < weights.depth by LANES:
            fill_strip(
                <real*>square,
                weights.source + first * weights.output_stride + k * weights.depth_stride,
                min(<Py_ssize_t>LANES, weights.depth - k), weights.depth_stride, rows,
                weights.output_stride,
            )
            exponents = load(job.exponents + k)
            magnitudes = load(job.magnitudes + k)
            counts = load(job.counts + k)
            for i in range(rows):
                size = vabs(square[i])
                is_used = if_less(splat(0), size, splat(1), splat(0))
                exponents = madd(is_used, exponent_of(size), exponents)
                magnitudes = magnitudes + size
                counts = counts + is_used
            store(job.exponents + k, exponents)
            store(job.magnitudes + k, magnitudes)
            store(job.counts + k, counts)


cdef void find_factors(void* given, Py_ssize_t _task, int _thread) noexcept nogil:
    """Decides whether a matrix needs factors, and finds them. The largest factor is 1.

    It is a task so that it runs in the kernels' floating-point mode.
    """
    cdef FactorJob* job = <FactorJob*>given
    cdef Py_ssize_t k, columns = job.weights.depth
    cdef real least = INFINITY, most = 0, lowest = INFINITY, highest = -INFINITY
    measure_columns(job)
    for k in range(columns):
        if job.counts[k]:
            job.exponents[k] /= job.counts[k]
            lowest = min(lowest, job.exponents[k])
            highest = max(highest, job.exponents[k])
            least = min(least, job.magnitudes[k])
            most = max(most, job.magnitudes[k])
    # If there are many columns and few rows, some columns are much smaller by chance alone.
    cdef double spread = pow(columns, 1.0 / job.weights.units) * <double>EVEN_SPREAD
    job.are_needed = (
        least * spread < most < LARGEST_MOVED and pow(2, highest - lowest) > spread
        and all_finite(job.magnitudes, columns)
    )
    if not job.are_needed:
        return
    cdef long binades
    for k in range(columns):
        binades = lrintf((job.exponents[k] if job.counts[k] else lowest) - highest)
        job.exponents[k] = ldexpf(1, max(binades, -MOST_BINADES))


def input_factors(matrix):
    """Returns a factor for each column, or None if the columns are of like size already.

    The product x @ matrix.T is then computed as (x * factors) @ (matrix / factors).T.
    """
    cdef FactorJob job
    job.weights = describe_weights(matrix, matrix.shape[0], (0,))
    sums = new_factors((3, whole_vectors(job.weights.depth)), matrix.dtype)
    cdef Rows rows = rows_of(sums)
    memset(rows.data, 0, 3 * rows.stride * sizeof(real))
    job.exponents = row_at(rows, 0)
    job.magnitudes = row_at(rows, 1)
    job.counts = row_at(rows, 2)
    with nogil:
        run_tasks(find_factors, &job, 1, 1)
    return sums[0, : job.weights.depth].copy() if job.are_needed else None
