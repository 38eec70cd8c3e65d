# One row of the prefix beam search.
#
# A prefix stands for all the paths that spell one text and whose last label is the same. Its scores
# are logarithms of sums over those paths, and include what the text has earned and is promised.

cdef enum:
    LONG_WORD = 24  # letters; without delimiters, one word may go on for ever

cdef struct BeamPrefix:
    uint64_t key       # of its text and its last label
    uint64_t future    # of what its later gains depend on
    double score
    double in_blank, in_label  # the two parts of `score`, by the class of the latest row
    double arriving    # from other prefixes, in this row
    double best_arrival
    int64_t arrival_mark
    int32_t label      # -1 before the first
    bint stale         # see `drop_stale_variants`
    BestPath blank_path, label_path
    TextState text

cdef struct RowToken:
    double log_prob
    int32_t label
    TokenShape shape
    uint8_t first_byte
    bint only_if_hot  # whether it is too unlikely for any other word

cdef struct LogitRows:
    const char* data           # (rows, classes)
    bint narrow                # whether they are float32
    const double* normalisers  # (rows, 2)

cdef struct BeamState:  # all zeros before `start_beam`
    const Scoring* rules
    int64_t row
    bint crowded        # whether it has ever been too small for all extensions of all prefixes
    double threshold    # for prefixes, in this row
    double slack        # by which a closed model widens both thresholds: see pruning.pyx
    double spread       # from the best score to the worst, if the beam was full; otherwise inf
    Py_ssize_t count    # of prefixes; the best is the first
    Growable prefixes
    LabelTrail trail
    # Scratch.
    Growable tokens     # RowToken
    Growable numbers    # double or int64_t
    Growable index      # int32_t: a hash table of 1 + the numbers of prefixes
    uint64_t index_mask


cdef inline double log_sum(double a, double b) noexcept nogil:
    cdef double high = max(a, b), gap = min(a, b) - high
    return high + log(1 + exp(gap)) if gap > -37 else high  # the NaN of -inf - -inf gives -inf


cdef inline double row_log_prob(const LogitRows* row, Py_ssize_t label) noexcept nogil:
    cdef double logit = (<float*>row.data)[label] if row.narrow else (<double*>row.data)[label]
    return logit - row.normalisers[0] - row.normalisers[1]


cdef inline BeamPrefix* prefixes_of(const BeamState* beam) noexcept nogil:
    return <BeamPrefix*>beam.prefixes.data


cdef inline BestPath* best_path_of(BeamPrefix* prefix) noexcept nogil:
    if prefix.label_path.log_prob > prefix.blank_path.log_prob:
        return &prefix.label_path
    return &prefix.blank_path


cdef inline void name_prefix(const Scoring* rules, BeamPrefix* prefix, int label) noexcept nogil:
    cdef const TextState* text = &prefix.text
    cdef uint64_t word = text.word
    if text.letters > LONG_WORD and (text.unlisted or rules.model == NULL):
        word = text.part if text.hot else 0  # its other letters cannot matter any more
    prefix.label = label
    prefix.future = hash_pair(
        text.history.last[rules.order - 2] + (<uint64_t>text.phrase << 32) + label, word
    )
    prefix.key = prefix.future ^ text.shown


cdef inline void clear_paths(BeamPrefix* prefix) noexcept nogil:
    prefix.score = prefix.in_blank = prefix.in_label = -INFINITY
    prefix.arriving = prefix.best_arrival = -INFINITY
    prefix.blank_path = prefix.label_path = BestPath(-INFINITY, LabelMark(-1, 0, 0, 0, -1))


cdef bint start_beam(BeamState* beam, const Scoring* rules) noexcept nogil:
    """Gives the beam its one empty prefix.

    Like every function here that returns a bint, it fails only for lack of memory.
    """
    beam.rules = rules
    if not make_room(&beam.prefixes, 1, sizeof(BeamPrefix)):
        return False
    cdef BeamPrefix* prefix = prefixes_of(beam)
    prefix.text = empty_text(rules)
    prefix.stale = False
    name_prefix(rules, prefix, -1)
    clear_paths(prefix)
    prefix.score = prefix.in_blank = prefix.blank_path.log_prob = 0
    beam.count = 1
    beam.spread = INFINITY
    return make_room(&beam.tokens, rules.classes, sizeof(RowToken))


cdef bint copy_beam(BeamState* copy, const BeamState* beam) noexcept nogil:
    """Copies a beam that has started. Even after a failure, `copy` can be freed."""
    copy[0] = beam[0]
    copy.prefixes = copy.trail.marks = copy.tokens = copy.numbers = copy.index = Growable(NULL, 0)
    return (
        copy_items(&copy.prefixes, &beam.prefixes, beam.count, sizeof(BeamPrefix))
        and copy_items(&copy.trail.marks, &beam.trail.marks, beam.trail.count, sizeof(LabelMark))
        and make_room(&copy.tokens, beam.rules.classes, sizeof(RowToken))
    )


cdef void free_beam(BeamState* beam) noexcept nogil:
    free(beam.prefixes.data)
    free(beam.trail.marks.data)
    free(beam.tokens.data)
    free(beam.numbers.data)
    free(beam.index.data)


cdef inline bint index_room(BeamState* beam, Py_ssize_t count) noexcept nogil:
    """Makes room in the index, so that `clear_index` may be called for `count` items."""
    return count < 1 << 28 and make_room(&beam.index, 8 * count, sizeof(int32_t))


cdef inline void clear_index(BeamState* beam, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t size = 4
    while size < 3 * count:
        size *= 2
    memset(beam.index.data, 0, size * sizeof(int32_t))
    beam.index_mask = size - 1


cdef inline int32_t* index_entry(
    const BeamState* beam, uint64_t key, const uint64_t* keys, size_t stride
) noexcept nogil:
    """The entry for `key`, or a free one. Item n has its key `n * stride` bytes after `keys`."""
    cdef int32_t* index = <int32_t*>beam.index.data
    cdef uint64_t i = key & beam.index_mask
    while index[i] and (<uint64_t*>(<char*>keys + (index[i] - 1) * stride))[0] != key:
        i = (i + 1) & beam.index_mask
    return index + i


cdef int likelier_token_first(const void* first, const void* second) noexcept nogil:
    cdef const RowToken* a = <RowToken*>first
    cdef const RowToken* b = <RowToken*>second
    if a.log_prob != b.log_prob:
        return -1 if a.log_prob > b.log_prob else 1
    return a.label - b.label


cdef Py_ssize_t choose_tokens(BeamState* beam, const LogitRows* row) noexcept nogil:
    """Lists the labels that may start in this row, the likeliest first, and counts them."""
    cdef const Scoring* rules = beam.rules
    cdef RowToken* tokens = <RowToken*>beam.tokens.data
    cdef double threshold = max(rules.token_threshold, 1e-9) if beam.crowded else INFINITY
    cdef double usual_floor = -row.normalisers[1] - threshold
    if rules.closed:  # it may forbid the likeliest class, but never the blank
        usual_floor = row_log_prob(row, rules.blank) - threshold - beam.slack
    cdef double floor = usual_floor - rules.hotword_weight, log_prob
    cdef Py_ssize_t most = rules.token_beam if beam.crowded else rules.classes
    cdef Py_ssize_t count = 0, label, i
    for label in range(rules.classes):
        log_prob = row_log_prob(row, label)
        if log_prob > floor and label != rules.blank:
            tokens[count].log_prob = log_prob
            tokens[count].label = label
            count += 1
            if count == 2 * most:
                qsort(tokens, count, sizeof(RowToken), likelier_token_first)
                count = most
                floor = tokens[count - 1].log_prob
    if count > 1:
        qsort(tokens, count, sizeof(RowToken), likelier_token_first)
    for i in range(min(count, most)):
        tokens[i].shape = token_shape(rules, tokens[i].label)
        tokens[i].first_byte = rules.spellings[rules.spelling_offsets[tokens[i].label]]
        tokens[i].only_if_hot = tokens[i].log_prob <= usual_floor
    return min(count, most)


cdef inline double extend_prefix(
    BeamState* beam, BeamPrefix* source, Py_ssize_t token_count, double floor, double reach
) noexcept nogil:
    """Sends a prefix's paths on to those that are a label longer. Returns the raised floor."""
    cdef const Scoring* rules = beam.rules
    cdef BeamPrefix* prefixes = prefixes_of(beam)
    cdef BeamPrefix* target
    cdef const BestPath* path
    cdef int64_t[2] marks = [-2, -2]  # of the source's two paths, once they are on the trail
    cdef int32_t* entry
    cdef RowToken token
    cdef Py_ssize_t i
    cdef double score
    for i in range(token_count):
        token = (<RowToken*>beam.tokens.data)[i]
        score = (source.in_blank if token.label == source.label else source.score) + token.log_prob
        if token.only_if_hot and not source.text.hot and token.shape in (INSIDE_WORD, ONLY_BREAK):
            continue
        if score + most_gain(rules, &source.text, token.shape, token.first_byte) < floor:
            continue
        if score == -INFINITY:
            continue

        target = prefixes + beam.count
        target.text = source.text
        score += spell_token(rules, &target.text, token.label) - source.text.promise
        name_prefix(rules, target, token.label)
        entry = index_entry(beam, target.key, &prefixes.key, sizeof(BeamPrefix))
        if entry[0]:
            target = prefixes + entry[0] - 1
            score += target.text.promise
        else:
            renew_promise(rules, &target.text)
            score += target.text.promise
            if score < floor or (token.only_if_hot and not target.text.hot):
                continue
            clear_paths(target)
            target.stale = source.stale
            beam.count += 1
            entry[0] = beam.count
        target.arriving = log_sum(target.arriving, score)
        floor = max(floor, score - reach)

        path = &source.blank_path if token.label == source.label else best_path_of(source)
        if path.log_prob > target.best_arrival:
            if marks[path == &source.blank_path] == -2:
                marks[path == &source.blank_path] = leave_mark(&beam.trail, &path.last)
            target.best_arrival = path.log_prob
            target.arrival_mark = marks[path == &source.blank_path]
    return floor


cdef inline void settle_prefix(
    const BeamState* beam, BeamPrefix* prefix, const LogitRows* row, double blank
) noexcept nogil:
    """Takes in the row: paths stay on the last label, start it, or go to the blank."""
    cdef BestPath* path = &prefix.label_path
    cdef double label = row_log_prob(row, prefix.label) if prefix.label >= 0 else -INFINITY
    prefix.in_blank = prefix.score + blank
    prefix.in_label = log_sum(prefix.in_label + label, prefix.arriving)
    prefix.score = log_sum(prefix.in_blank, prefix.in_label)
    if path.log_prob > prefix.blank_path.log_prob:
        prefix.blank_path = path[0]
    prefix.blank_path.log_prob += blank
    if prefix.best_arrival > path.log_prob:
        path[0] = BestPath(
            prefix.best_arrival, LabelMark(prefix.arrival_mark, beam.row, 0, 0, prefix.label)
        )
    path.log_prob += label
    if path.log_prob > -INFINITY:
        path.last.stop = beam.row + 1
        path.last.probability += exp(label)
    prefix.arriving = prefix.best_arrival = -INFINITY


cdef bint search_row(BeamState* beam, const LogitRows* row) noexcept nogil:
    cdef const Scoring* rules = beam.rules
    beam.crowded |= beam.count * rules.classes > rules.beam
    beam.threshold = rules.beam_threshold if beam.crowded else INFINITY
    cdef Py_ssize_t token_count = choose_tokens(beam, row), live = beam.count, i
    cdef Py_ssize_t most = live * (token_count + 1)
    if beam.trail.count > beam.trail.limit and not drop_unused_marks(beam):
        return False
    if not (
        index_room(beam, most)
        and make_room(&beam.prefixes, most, sizeof(BeamPrefix))
        and make_room(&beam.numbers, 2 * most, sizeof(double))
        and make_room(&beam.trail.marks, beam.trail.count + 2 * live, sizeof(LabelMark))
    ):
        return False
    cdef BeamPrefix* prefixes = prefixes_of(beam)
    cdef double blank = row_log_prob(row, rules.blank)
    # A full beam will hardly take a prefix that lies much further back than its worst one.
    cdef double reach = min(beam.threshold + beam.slack, beam.spread + 1)
    cdef double floor = prefixes.score + blank - reach
    cdef double hoped_for = prefixes.score - row.normalisers[1]  # with the likeliest class
    if token_count:
        clear_index(beam, most)
        for i in range(live):
            index_entry(beam, prefixes[i].key, &prefixes.key, sizeof(BeamPrefix))[0] = i + 1
        for i in range(live):
            floor = extend_prefix(beam, prefixes + i, token_count, floor, reach)
    for i in range(beam.count):
        settle_prefix(beam, prefixes + i, row, blank)
    beam.row += 1
    prune_beam(beam, hoped_for)
    return True
