# From the prefixes of a beam to hypotheses: whole texts, with their labels and words.

cdef struct BeamOutcome:
    uint64_t shown
    double score
    const BestPath* path  # in the beam, which may be gone once the marks are copied
    Py_ssize_t label_count
    LabelMark* marks

cdef struct OutcomeList:  # all zeros before `conclude_beam`
    BeamOutcome* items
    Py_ssize_t count


cdef int better_outcome_first(const void* first, const void* second) noexcept nogil:
    cdef const BeamOutcome* a = <BeamOutcome*>first
    cdef const BeamOutcome* b = <BeamOutcome*>second
    if a.score != b.score:
        return -1 if a.score > b.score else 1
    return (a.path > b.path) - (a.path < b.path)


cdef bint conclude_beam(BeamState* beam, Py_ssize_t nbest, OutcomeList* found) noexcept nogil:
    """The best texts if the sequence ended here. The search can go on."""
    cdef BeamOutcome* items = <BeamOutcome*>calloc(beam.count, sizeof(BeamOutcome))
    found.items = items
    if items == NULL or not index_room(beam, beam.count):
        return False
    cdef BeamPrefix* prefix
    cdef BeamOutcome* item
    cdef TextState text
    cdef int32_t* entry
    cdef Py_ssize_t count = 0, i
    cdef double score
    clear_index(beam, beam.count)
    for i in range(beam.count):
        prefix = prefixes_of(beam) + i
        text = prefix.text
        score = prefix.score + end_text(beam.rules, &text)
        entry = index_entry(beam, text.shown, &items.shown, sizeof(BeamOutcome))
        if entry[0] == 0:
            items[count] = BeamOutcome(text.shown, -INFINITY, best_path_of(prefix), 0, NULL)
            count += 1
            entry[0] = count
        item = items + entry[0] - 1
        item.score = log_sum(item.score, score)
        if best_path_of(prefix).log_prob > item.path.log_prob:
            item.path = best_path_of(prefix)
    qsort(items, count, sizeof(BeamOutcome), better_outcome_first)
    found.count = min(count, nbest)
    for i in range(found.count):
        item = items + i
        item.label_count = copy_marks(&beam.trail, &item.path.last, NULL)
        item.marks = <LabelMark*>malloc((item.label_count + 1) * sizeof(LabelMark))
        if item.marks == NULL:
            return False
        copy_marks(&beam.trail, &item.path.last, item.marks + item.label_count)
    return True


cdef void free_outcomes(OutcomeList* found) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(found.count):
        free(found.items[i].marks)
    free(found.items)


cdef list words_of(const Scoring* rules, const BeamOutcome* outcome, word_type):
    """Returns the words of an outcome.

    A word takes its rows and its confidence from the labels that give it letters.
    """
    cdef const int64_t* offsets = rules.spelling_offsets
    cdef const LabelMark* mark
    cdef Py_ssize_t size = 0, i, at
    for i in range(outcome.label_count):
        size += offsets[outcome.marks[i].label + 1] - offsets[outcome.marks[i].label]
    cdef Buffer letters = Buffer(size)
    cdef Py_ssize_t length = 0, counted = -1
    cdef int64_t start = 0, stop = 0, rows = 0
    cdef double probability = 0
    cdef list words = []
    new = tuple.__new__

    for i in range(outcome.label_count):
        mark = outcome.marks + i
        for at in range(offsets[mark.label], offsets[mark.label + 1]):
            if rules.spellings[at] < PIECE_END:
                if length == 0:
                    start = mark.start
                    rows = 0
                    probability = 0
                if length == 0 or counted != i:
                    counted = i
                    stop = mark.stop
                    rows += mark.stop - mark.start
                    probability += mark.probability
                letters.data[length] = rules.spellings[at]
                length += 1
            elif length and rules.spellings[at] == WORD_BREAK:
                text = letters.data[:length].decode("utf-8", "replace")
                words.append(new(word_type, (text, start, stop, probability / rows)))
                length = 0
    if length:
        text = letters.data[:length].decode("utf-8", "replace")
        words.append(new(word_type, (text, start, stop, probability / rows)))
    return words


cdef list described_outcomes(const Scoring* rules, const OutcomeList* found, word_type):
    cdef const BeamOutcome* outcome
    cdef int64_t* numbers
    cdef Py_ssize_t n, i
    cdef list described = []
    for n in range(found.count):
        outcome = found.items + n
        labels = np.empty(outcome.label_count, np.int64)
        numbers = <int64_t*>view_of(labels).data
        for i in range(outcome.label_count):
            numbers[i] = outcome.marks[i].label
        words = words_of(rules, outcome, word_type)
        text = (" " if rules.spaced else "").join([(<tuple>word)[0] for word in words])
        described.append((text, outcome.score, labels, words))
    return described


def timed_words(Scorer scorer, labels, start, stop, confidence, *, word_type):
    cdef Buffer marks = Buffer(len(labels) * sizeof(LabelMark))
    cdef BeamOutcome outcome = BeamOutcome(0, 0, NULL, len(labels), <LabelMark*>marks.data)
    for i, (label, first, end, mean) in enumerate(zip(labels, start, stop, confidence)):
        outcome.marks[i] = LabelMark(-1, first, end, mean * (end - first), label)
    return words_of(&scorer.rules, &outcome, word_type)
