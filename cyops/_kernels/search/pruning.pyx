# Which prefixes go on to the next row.
#
# A variant is a prefix with the same future as a better one: they differ only in words that the
# model has forgotten. It can hardly win, but it may be wanted as a runner-up. Left alone, variants
# multiply until they fill the beam, and the search of a long sequence turns greedy.
#
# Under a closed model, the best prefix may be in a word that it can never finish. So the thresholds
# count from the best prefix that may end as it is, the fallback, which always keeps its place. And
# what the best prefix has just lost against the sound widens them for one row, to let it catch up.

cdef enum:
    VARIANT_ROWS = 1024  # a variant lives at least this long, and less than twice as long


cdef double nth_largest(double* values, Py_ssize_t count, Py_ssize_t n) noexcept nogil:
    """Returns the value of rank `n`, where 0 is the largest. It reorders the values."""
    cdef Py_ssize_t above, equal, i
    cdef double pivot, value
    while True:
        pivot = values[hash_pair(count, n) % count]  # as if at random, whatever their order
        above = 0
        for i in range(count):
            value = values[i]
            values[i] = values[above]
            values[above] = value
            above += value > pivot
        if n < above:
            count = above
            continue
        equal = above
        for i in range(above, count):
            value = values[i]
            values[i] = values[equal]
            values[equal] = value
            equal += value == pivot
        if n < equal:
            return pivot
        values += equal
        count -= equal
        n -= equal


cdef struct Cutoff:
    # Tells the few largest of some values, which `makes_cut` must be shown in order.
    double least
    Py_ssize_t ties  # how many that equal `least` are still to be chosen


cdef Cutoff cutoff_of(
    const double* values, Py_ssize_t count, Py_ssize_t wanted, double* scratch
) noexcept nogil:
    memcpy(scratch, values, count * sizeof(double))
    cdef Cutoff cutoff = Cutoff(nth_largest(scratch, count, wanted - 1), wanted)
    cdef Py_ssize_t i
    for i in range(count):
        cutoff.ties -= values[i] > cutoff.least
    return cutoff


cdef inline bint makes_cut(Cutoff* cutoff, double value) noexcept nogil:
    cdef bint is_tie = value == cutoff.least
    cutoff.ties -= is_tie
    return (value > cutoff.least) | (is_tie & (cutoff.ties >= 0))


cdef void index_futures(BeamState* beam) noexcept nogil:
    """Indexes the best prefix of each future."""
    cdef const BeamPrefix* prefixes = prefixes_of(beam)
    cdef int32_t* entry
    cdef Py_ssize_t i
    clear_index(beam, beam.count)
    for i in range(beam.count):
        entry = index_entry(beam, prefixes[i].future, &prefixes.future, sizeof(BeamPrefix))
        if entry[0] == 0 or prefixes[i].score > prefixes[entry[0] - 1].score:
            entry[0] = i + 1


cdef inline bint is_variant(const BeamState* beam, Py_ssize_t i) noexcept nogil:
    cdef const BeamPrefix* prefixes = prefixes_of(beam)
    return index_entry(beam, prefixes[i].future, &prefixes.future, sizeof(BeamPrefix))[0] != i + 1


cdef void drop_stale_variants(BeamState* beam, double* ranks) noexcept nogil:
    """Drops the variants whose forebears were variants last time, so that all share one trail."""
    cdef BeamPrefix* prefixes = prefixes_of(beam)
    cdef Py_ssize_t i
    cdef bint variant
    index_futures(beam)
    for i in range(beam.count):
        variant = is_variant(beam, i)
        if variant and prefixes[i].stale:
            ranks[i] = -INFINITY
        prefixes[i].stale = variant


cdef Py_ssize_t find_fallback(BeamState* beam) noexcept nogil:
    """The number of the best prefix at which the text may end, or 0 if there is none."""
    cdef BeamPrefix* prefixes = prefixes_of(beam)
    cdef Py_ssize_t fallback = 0, i
    cdef double score = -INFINITY
    for i in range(beam.count):
        if prefixes[i].score > score and may_end(beam.rules, &prefixes[i].text):
            fallback = i
            score = prefixes[i].score
    return fallback


cdef void narrow_beam(BeamState* beam, double* ranks, Py_ssize_t fallback) noexcept nogil:
    """Sets the rank of each prefix that loses its place in the beam to -inf.

    A quarter of the places go to the best prefixes, and the rest to the best that are not variants.
    """
    cdef Py_ssize_t count = beam.count, places = beam.rules.beam, i
    cdef Cutoff best = cutoff_of(ranks, count, (places + 3) // 4, ranks + count)
    index_futures(beam)
    for i in range(count):
        if makes_cut(&best, ranks[i]) or (i == fallback and places > 1):
            ranks[i] = INFINITY
        elif is_variant(beam, i):
            ranks[i] = -INFINITY
    cdef Cutoff rest = cutoff_of(ranks, count, places, ranks + count)
    for i in range(count):
        ranks[i] = ranks[i] if makes_cut(&rest, ranks[i]) else -INFINITY
    beam.spread = prefixes_of(beam).score - min(best.least, rest.least)


cdef void prune_beam(BeamState* beam, double hoped_for) noexcept nogil:
    cdef BeamPrefix* prefixes = prefixes_of(beam)
    cdef double* ranks = <double*>beam.numbers.data  # -inf for a prefix that goes
    cdef Py_ssize_t best = 0, kept = 0, i
    for i in range(beam.count):
        if prefixes[i].score > prefixes[best].score:
            best = i
    if best:
        prefixes[0], prefixes[best] = prefixes[best], prefixes[0]
    cdef Py_ssize_t fallback = find_fallback(beam) if beam.rules.closed else 0
    cdef double floor = min(prefixes[fallback].score, prefixes.score - beam.slack) - beam.threshold
    if beam.rules.closed:
        beam.slack = max(prefixes.score - prefixes[fallback].score, hoped_for - prefixes.score)
    for i in range(beam.count):
        ranks[i] = prefixes[i].score if prefixes[i].score >= floor else -INFINITY
        kept += ranks[i] > -INFINITY
    if beam.row % VARIANT_ROWS == 0:
        drop_stale_variants(beam, ranks)
    beam.spread = INFINITY
    if kept > beam.rules.beam:
        narrow_beam(beam, ranks, fallback)
    for i in range(beam.count - 1, 0, -1):
        if ranks[i] == -INFINITY:
            beam.count -= 1
            if i < beam.count:
                prefixes[i] = prefixes[beam.count]


cdef bint drop_unused_marks(BeamState* beam) noexcept nogil:
    if not make_room(&beam.numbers, beam.trail.count + 1, sizeof(int64_t)):
        return False
    cdef BeamPrefix* prefixes = prefixes_of(beam)
    cdef int64_t* places = <int64_t*>beam.numbers.data + 1  # the mark -1 has a place too
    cdef Py_ssize_t i
    memset(places, 0, beam.trail.count * sizeof(int64_t))
    for i in range(beam.count):
        places[prefixes[i].blank_path.last.before] = -1
        places[prefixes[i].label_path.last.before] = -1
    compact_trail(&beam.trail, places)
    for i in range(beam.count):
        prefixes[i].blank_path.last.before = places[prefixes[i].blank_path.last.before]
        prefixes[i].label_path.last.before = places[prefixes[i].label_path.last.before]
    return True
