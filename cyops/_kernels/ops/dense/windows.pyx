# The left side of a dense product: for each row of the result, a window of the input's rows.
#
# A window is `taps` rows of one sequence, side by side. Rows beyond the sequence's ends are zeros.
# The windows of all sequences are numbered in a row, so that short sequences share a tile.

cdef struct Sequences:  # as in Python's `Layout`
    const int64_t* lengths
    const int64_t* starts
    Py_ssize_t stride

cdef struct Windows:
    Rows x            # (rows, channels), without gaps
    Sequences source  # in x
    Sequences target  # in the result
    Py_ssize_t taps
    Py_ssize_t stride
    Py_ssize_t dilation
    Py_ssize_t before  # tap k of step t is the sequence's row t * stride + k * dilation - before
    int64_t count      # in all sequences

cdef struct WindowCursor:  # starts as zeros
    Py_ssize_t sequence
    Py_ssize_t first  # the number of that sequence's first window

cdef int64_t FIRST_ROW = 0


cdef inline Sequences sequences_in(layout) except *:
    return Sequences(
        <int64_t*>view_of(layout.lengths).data, <int64_t*>view_of(layout.starts).data, layout.stride
    )


cdef void describe_windows(Windows* windows, x, given) except *:
    """Fills the struct from Python's `Windows`. With None, each row of x is a window.

    The struct must not move afterwards, as it may point into itself.
    """
    cdef View view = view_of(x)
    cdef Py_ssize_t sequence
    windows.x = Rows(<real*>view.data, view.width)
    if given is None:
        windows.count = view.bytes // (view.width * sizeof(real))
        windows.source = windows.target = Sequences(&windows.count, &FIRST_ROW, 1)
        windows.taps = windows.stride = windows.dilation = 1
        windows.before = 0
        return
    source, target, windows.taps, windows.stride, windows.dilation, windows.before = given
    windows.source = sequences_in(source)
    windows.target = sequences_in(target)
    windows.count = 0
    for sequence in range(len(target.lengths)):
        windows.count += windows.target.lengths[sequence]


cdef inline Py_ssize_t seek_window(
    const Windows* windows, WindowCursor* at, Py_ssize_t number
) noexcept nogil:
    """Moves to the sequence of a window, and returns the window's step in it."""
    while number < at.first:
        at.sequence -= 1
        at.first -= windows.target.lengths[at.sequence]
    while number >= at.first + windows.target.lengths[at.sequence]:
        at.first += windows.target.lengths[at.sequence]
        at.sequence += 1
    return number - at.first


cdef inline Py_ssize_t row_of_step(
    const Sequences* sequences, Py_ssize_t sequence, Py_ssize_t step
) noexcept nogil:
    return sequences.starts[sequence] + step * sequences.stride


cdef inline Rows windows_in_place(
    const Windows* windows, WindowCursor* at, Range numbers
) noexcept nogil:
    """Some windows as overlapping rows of x itself. NULL data unless they all lie there whole."""
    cdef Py_ssize_t first = seek_window(windows, at, numbers.start) * windows.stride
    first -= windows.before
    cdef Py_ssize_t last = first + (numbers.stop - numbers.start - 1) * windows.stride
    if (
        (windows.taps > 1 and (windows.dilation > 1 or windows.source.stride > 1))
        or numbers.stop > at.first + windows.target.lengths[at.sequence]
        or first < 0
        or last + windows.taps > windows.source.lengths[at.sequence]
    ):
        return Rows(NULL, 0)
    return rows_from(
        windows.x, row_of_step(&windows.source, at.sequence, first),
        windows.stride * windows.source.stride if last > first else 0,
    )


cdef inline void copy_window(
    real* target, const Windows* windows, Py_ssize_t sequence, Py_ssize_t step, Range columns
) noexcept nogil:
    """Some columns of a window. It may write up to a vector beyond them."""
    cdef Py_ssize_t channels = windows.x.stride
    cdef Py_ssize_t length = windows.source.lengths[sequence]
    cdef Py_ssize_t tap = columns.start // channels, channel = columns.start % channels
    cdef Py_ssize_t row = step * windows.stride + tap * windows.dilation - windows.before
    cdef Py_ssize_t left = columns.stop - columns.start
    cdef bint adjacent = windows.dilation == 1 and windows.source.stride == 1
    cdef Py_ssize_t taps, count, i
    cdef const real* source
    while left > 0:
        taps = min(length - row, windows.taps) if adjacent and 0 <= row < length else 1
        count = min(taps * channels - channel, left)
        if 0 <= row < length:
            source = row_at(windows.x, row_of_step(&windows.source, sequence, row)) + channel
            for i from 0 <= i < count by LANES:
                store(target + i, load_up_to(source + i, count - i, 0))
        else:
            for i from 0 <= i < count by LANES:
                store(target + i, splat(0))
        target += count
        left -= count
        row += taps * windows.dilation
        channel = 0
