# The labels of the paths that the search keeps, as a tree of marks that point to earlier ones.

cdef struct LabelMark:
    int64_t before       # the previous label's mark, or -1
    int64_t start, stop  # rows
    float probability    # summed over those rows
    int32_t label        # -1 before the first label

cdef struct BestPath:
    double log_prob
    LabelMark last  # joins the trail when a later label needs it

cdef struct Growable:  # memory that keeps its content
    void* data
    Py_ssize_t capacity

cdef struct LabelTrail:
    Growable marks
    Py_ssize_t count
    Py_ssize_t limit  # the count at which the unused marks are next dropped


cdef inline bint make_room(Growable* array, Py_ssize_t count, size_t item_size) noexcept nogil:
    """Grows the array to hold `count` items. Returns False if memory has run out."""
    cdef void* data
    if count > array.capacity:
        data = realloc(array.data, (count + count // 2) * item_size)
        if data == NULL:
            return False
        array[0] = Growable(data, count + count // 2)
    return True


cdef bint copy_items(
    Growable* target, const Growable* source, Py_ssize_t count, size_t item_size
) noexcept nogil:
    if not make_room(target, count, item_size):
        return False
    if count:
        memcpy(target.data, source.data, count * item_size)
    return True


cdef inline int64_t leave_mark(LabelTrail* trail, const LabelMark* mark) noexcept nogil:
    """Adds a mark to the trail, which must have room. Returns its number, or -1 for no label."""
    if mark.label < 0:
        return -1
    (<LabelMark*>trail.marks.data)[trail.count] = mark[0]
    trail.count += 1
    return trail.count - 1


cdef void compact_trail(LabelTrail* trail, int64_t* places) noexcept nogil:
    """Keeps the marks whose `places` are not 0, and those before them. Writes where they went."""
    cdef LabelMark* marks = <LabelMark*>trail.marks.data
    cdef Py_ssize_t i, kept = 0
    (places - 1)[0] = -1
    for i in range(trail.count - 1, -1, -1):
        if places[i]:
            places[marks[i].before] = -1
    for i in range(trail.count):
        if places[i]:
            places[i] = kept
            marks[kept] = marks[i]
            marks[kept].before = places[marks[i].before]
            kept += 1
    trail.count = kept
    trail.limit = 2 * kept + 1024  # so each mark is moved a few times, on average


cdef Py_ssize_t copy_marks(
    const LabelTrail* trail, const LabelMark* last, LabelMark* end
) noexcept nogil:
    """Counts a path's marks and, unless `end` is NULL, writes them in order before it."""
    cdef const LabelMark* mark = last if last.label >= 0 else NULL
    cdef Py_ssize_t count = 0
    while mark:
        count += 1
        if end:
            end[-count] = mark[0]
        mark = <LabelMark*>trail.marks.data + mark.before if mark.before >= 0 else NULL
    return count
