# What a text adds to the score of its paths: the language model, word bonuses and hot words.
#
# A word earns its score when it closes. Until then the text holds a promise, an estimate that lets
# texts be compared in the middle of a word. Functions return the gain in earnings plus promise.

cdef enum:  # marks among a token's bytes; UTF-8 never has them
    PIECE_END = 0xFC        # after a lone byte: a PART_BREAK, unless that ends a two-byte letter
    PUNCTUATION_END = 0xFD  # a PART_BREAK after a part that any hot word may have beside it
    PART_BREAK = 0xFE       # hot phrases are matched part by part: see _decoding/hotwords.py
    WORD_BREAK = 0xFF       # the delimiter

# Beyond this cost, a text would sooner skip the letters of a word than end it.
cdef double PROHIBITIVE = 12

# A word is likelier in context than alone, so a promise has only a share of its 1-gram's score.
cdef double PROMISED_SHARE = 0.55

cdef enum TokenShape:  # where its word breaks are
    INSIDE_WORD   # it has none, but has letters
    ONLY_BREAK
    OPENS_WORD    # one, before its letters
    OTHER_SHAPE

cdef struct HotPhrase:  # some first parts of a hot phrase; number 0 has none
    int32_t fallback    # its longest proper ending that is a HotPhrase too
    float completed     # words in the phrases that end here
    float begun         # words so far of the longest phrase that may go on
    bint ends_word      # whether its last part is the last of a word

cdef struct Scoring:
    Py_ssize_t classes, blank
    const uint8_t* spellings
    const int64_t* spelling_offsets  # (classes + 1,)
    bint spaced                      # whether a text has spaces between its words
    const NgramTables* model         # or NULL
    bint closed                      # whether words outside it are PROHIBITIVE
    int order                        # of the histories: at least 2
    double lm_weight, word_bonus, unknown_penalty, hotword_weight
    const HotPhrase* phrases         # or NULL
    HashTable hot_prefixes           # (phrase, start of a part): words matched, and the next phrase
    Py_ssize_t beam, token_beam
    double beam_threshold, token_threshold

cdef struct OpenCharacter:  # one whose bytes have not all come
    uint64_t shown_before
    uint8_t missing          # bytes; 0 if no character is open
    uint8_t lowest, highest  # that the next may be
    uint8_t first            # its first byte, which stays once it is whole

cdef struct TextState:
    uint64_t shown   # the hash of all of it, as `words_of` will decode it
    OpenCharacter character
    uint64_t word    # the hash of the open word
    int64_t letters  # in that word
    uint64_t part    # the hash of its open part
    double promise
    int32_t phrase
    bint hot         # whether the open part may become a hot one
    bint warm, cold  # whether the word holds a whole hot one; more than that and punctuation
    bint unlisted    # whether no word of the model starts like it
    uint32_t next_bytes  # those with which a word of the model goes on
    WordHistory history
    # What closing the word would give, once `weigh_word` has worked that out.
    bint weighed
    int32_t next_phrase
    uint64_t listed_as
    double earnings


cdef TextState empty_text(const Scoring* rules) noexcept nogil:
    cdef TextState text
    memset(&text, 0, sizeof(text))
    text.shown = 1
    text.word = text.part = EMPTY_WORD
    renew_promise(rules, &text)
    if rules.model:
        text.history = first_history(rules.model)
    return text


cdef inline const HashSlot* hot_match(
    const Scoring* rules, const TextState* text, bint whole
) noexcept nogil:
    """The longest match of a hot phrase that takes in the open part, as a `whole` one or not."""
    cdef int32_t phrase = text.phrase
    cdef const HashSlot* slot
    while rules.phrases and text.part != EMPTY_WORD:
        slot = look_up(rules.hot_prefixes, hash_pair(phrase, text.part))
        if slot != NULL and (slot.extra.phrase != 0 or not whole):
            return slot
        if phrase == 0:
            break
        phrase = rules.phrases[phrase].fallback
    return NULL


cdef inline float unlisted_score(const NgramTables* model, bint hot) noexcept nogil:
    return max(model.unknown_score, model.rarest_score) if hot else model.unknown_score


cdef inline double close_part(
    const Scoring* rules, TextState* text, bint is_punctuation
) noexcept nogil:
    """Returns the earnings of the hot phrases that it ends."""
    cdef const HashSlot* hot = hot_match(rules, text, True)
    if text.part != EMPTY_WORD:
        text.phrase = hot.extra.phrase if hot else 0
        text.warm = rules.phrases[text.phrase].ends_word if hot else text.warm
        text.cold |= hot == NULL and not is_punctuation
        text.part = EMPTY_WORD
    return rules.hotword_weight * rules.phrases[text.phrase].completed if hot else 0


cdef void weigh_word(const Scoring* rules, TextState* text) noexcept nogil:
    cdef const NgramTables* model = rules.model
    cdef const HashSlot* slot
    cdef float alone
    cdef TextState closed = text[0]
    text.weighed = True
    text.earnings = close_part(rules, &closed, False)
    cdef bint is_hot = closed.warm and not closed.cold
    if closed.phrase and rules.spaced:  # a phrase's spaces are parts too
        closed.part = hash_byte(EMPTY_WORD, WORD_BREAK)
        close_part(rules, &closed, True)
    text.next_phrase = closed.phrase
    text.listed_as = text.word
    if model:
        slot = NULL if text.unlisted else look_up(model.words, text.word)
        alone = slot.score if slot else unlisted_score(model, is_hot)
        if not slot:
            text.listed_as = model.unknown
            text.earnings -= 0 if is_hot else rules.unknown_penalty * text.letters
        text.earnings += rules.word_bonus + rules.lm_weight * word_log_prob(
            model, &text.history, text.listed_as, alone
        )


cdef inline double closing_earnings(const Scoring* rules, TextState* text) noexcept nogil:
    if text.letters and not text.weighed:
        weigh_word(rules, text)
    return text.earnings if text.letters else 0


cdef inline bint may_end(const Scoring* rules, TextState* text) noexcept nogil:
    return closing_earnings(rules, text) - text.promise > -PROHIBITIVE


cdef inline void break_character(TextState* text) noexcept nogil:
    """Ends an unfinished UTF-8 character. Its bytes show as one U+FFFD, whichever they were."""
    text.shown = hash_byte(hash_byte(hash_byte(text.character.shown_before, 0xEF), 0xBF), 0xBD)
    text.character.missing = 0


cdef inline void show_byte(TextState* text, uint8_t byte) noexcept nogil:
    """Adds a byte to the text as it will be shown, by the rules of UTF-8.

    A byte that cannot start a character opens one that no byte can continue.
    """
    cdef OpenCharacter* character = &text.character
    if character.missing and not character.lowest <= byte <= character.highest:
        break_character(text)
    if character.missing:
        character.missing -= 1
        character.lowest = 0x80
        character.highest = 0xBF
    elif byte >= 0x80:
        character.shown_before = text.shown
        character.first = byte
        character.missing = 1 + (byte >= 0xE0) + (byte >= 0xF0)
        character.lowest = 0xA0 if byte == 0xE0 else 0x90 if byte == 0xF0 else 0x80
        character.highest = 0x9F if byte == 0xED else 0x8F if byte == 0xF4 else 0xBF
        if byte < 0xC2:
            character.highest = 0
    text.shown = hash_byte(text.shown, byte)


cdef inline double close_word(const Scoring* rules, TextState* text) noexcept nogil:
    """Returns the word's earnings. The promise is left as it was."""
    cdef double earnings = closing_earnings(rules, text)
    if text.letters:
        remember_word(&text.history, text.listed_as, rules.order)
        if text.character.missing:
            break_character(text)
        if rules.spaced:
            text.shown = hash_byte(text.shown, c" ")
        text.phrase = text.next_phrase
        text.word = text.part = EMPTY_WORD
        text.letters = 0
        text.unlisted = text.warm = text.cold = False
        text.next_bytes = UINT32_MAX
    return earnings


cdef inline double spell_token(
    const Scoring* rules, TextState* text, Py_ssize_t label
) noexcept nogil:
    """Returns the earnings of all that the token closes. The promise is left as it was."""
    cdef double earnings = 0
    cdef Py_ssize_t i
    cdef uint8_t byte
    for i in range(rules.spelling_offsets[label], rules.spelling_offsets[label + 1]):
        byte = rules.spellings[i]
        if byte == WORD_BREAK:
            earnings += close_word(rules, text)
        elif byte >= PIECE_END:
            if byte != PIECE_END or not 0xC3 <= text.character.first < 0xE0:
                earnings += close_part(rules, text, byte == PUNCTUATION_END)
        else:
            show_byte(text, byte)
            text.word = hash_byte(text.word, byte)
            text.part = hash_byte(text.part, byte)
            text.letters += byte & 0xC0 != 0x80 or text.letters == 0
            text.weighed = False
            text.unlisted |= text.next_bytes & byte_bit(byte) == 0
            text.next_bytes = UINT32_MAX
    return earnings


cdef inline void renew_promise(const Scoring* rules, TextState* text) noexcept nogil:
    """The score of the likeliest word that the open one may become, and a share of hot words'."""
    cdef const NgramTables* model = rules.model
    cdef const HashSlot* slot
    cdef const HashSlot* hot = hot_match(rules, text, False)
    if text.part == EMPTY_WORD:
        text.promise = rules.hotword_weight * rules.phrases[text.phrase].begun if text.phrase else 0
        text.hot = rules.phrases != NULL
    else:
        text.promise = rules.hotword_weight * hot.score if hot else 0
        text.hot = hot != NULL
    cdef bint is_hot = text.hot and not text.cold
    if text.letters == 0:
        text.next_bytes = UINT32_MAX
    elif model:
        slot = NULL if text.unlisted else look_up(model.prefixes, text.word)
        text.unlisted = slot == NULL
        text.next_bytes = slot.extra.next_bytes if slot else 0
        text.promise += rules.word_bonus + rules.lm_weight * M_LN10 * (
            PROMISED_SHARE * slot.score if slot else unlisted_score(model, is_hot)
        )
        if not slot and not is_hot:
            text.promise -= rules.unknown_penalty * text.letters


cdef inline TokenShape token_shape(const Scoring* rules, Py_ssize_t label) noexcept nogil:
    cdef const uint8_t* spelling = rules.spellings + rules.spelling_offsets[label]
    cdef Py_ssize_t size = rules.spelling_offsets[label + 1] - rules.spelling_offsets[label]
    cdef bint opens = size > 0 and spelling[0] == WORD_BREAK
    cdef Py_ssize_t i
    for i in range(opens, size):
        if spelling[i] >= PIECE_END:
            return OTHER_SHAPE
    if not opens:
        return INSIDE_WORD if size else OTHER_SHAPE
    return ONLY_BREAK if size == 1 else OPENS_WORD


cdef inline double most_gain(
    const Scoring* rules, TextState* text, TokenShape shape, uint8_t first_byte
) noexcept nogil:
    """A quick bound on a token's gain, by which most extensions can be turned down."""
    cdef double gain, opening = max(rules.word_bonus, 0)
    if shape == OTHER_SHAPE:
        return INFINITY
    if shape == INSIDE_WORD:
        gain = opening if text.letters == 0 else 0
        if text.hot:
            return gain + rules.hotword_weight
        if rules.model != NULL and text.next_bytes & byte_bit(first_byte) == 0:
            gain = rules.word_bonus + rules.lm_weight * M_LN10 * rules.model.unknown_score
            gain -= rules.unknown_penalty * (text.letters + 1) + text.promise
        return gain
    gain = closing_earnings(rules, text) - text.promise
    if rules.phrases:
        gain += rules.hotword_weight * rules.phrases[text.next_phrase].begun
    return gain + opening + rules.hotword_weight if shape == OPENS_WORD else gain


cdef double end_text(const Scoring* rules, TextState* text) noexcept nogil:
    """Closes the last word, and returns what the score gains if the sentence ends here."""
    cdef double gain = close_word(rules, text) - text.promise
    if rules.model:
        gain += rules.lm_weight * end_log_prob(rules.model, &text.history)
    return gain


@cython.final
cdef class Scorer:
    cdef Scoring rules
    cdef tuple held  # the memory that `rules` points into

    def __init__(
        self, list spellings, *, blank, spaced, Ngrams model, list phrases, list hot_parts,
        lm_weight, word_bonus, unknown_penalty, hotword_weight,
        beam, beam_threshold, token_beam, token_threshold,
    ):
        cdef bytes joined = b"".join(spellings)
        offsets = np.cumsum([0, *map(len, spellings)], dtype=np.int64)
        phrase_array = np.array(phrases, "i4,f4,f4,i4").view(np.int32)
        slots = slots_for(2 * sum([len(step[1]) for step in hot_parts]))
        self.held = joined, offsets, phrase_array, slots, model
        self.rules.classes = len(spellings)
        self.rules.blank = blank
        self.rules.spellings = joined
        self.rules.spelling_offsets = <int64_t*>view_of(offsets).data
        self.rules.spaced = spaced
        self.rules.model = NULL if model is None else &model.tables
        self.rules.order = 2 if model is None else max(2, model.tables.order)
        self.rules.closed = model is not None and (
            unknown_penalty - lm_weight * M_LN10 * model.tables.unknown_score > PROHIBITIVE
        )
        self.rules.lm_weight = lm_weight
        self.rules.word_bonus = 0 if model is None else word_bonus
        self.rules.unknown_penalty = unknown_penalty
        self.rules.hotword_weight = hotword_weight if hot_parts else 0
        self.rules.phrases = <HotPhrase*>view_of(phrase_array).data if hot_parts else NULL
        self.rules.hot_prefixes = table_in(slots)
        self.rules.beam = beam
        self.rules.token_beam = token_beam
        self.rules.beam_threshold = beam_threshold
        self.rules.token_threshold = token_threshold
        for phrase, part, next_phrase, before, after in hot_parts:
            self.add_hot_part(phrase, part, next_phrase, before, after)

    cdef add_hot_part(
        self, int32_t phrase, bytes part, int32_t next_phrase, double before, double after
    ):
        cdef uint64_t key = EMPTY_WORD
        cdef HashSlot* slot = NULL
        cdef float matched
        cdef Py_ssize_t i
        for i in range(len(part)):
            key = hash_byte(key, part[i])
            matched = before + (after - before) * (i + 1.0) / len(part)
            slot = raise_score(self.rules.hot_prefixes, hash_pair(phrase, key), matched)
        slot.extra.phrase = next_phrase
