# A back-off n-gram model. Its tables hold base-10 logarithms, as ARPA files do.

cdef enum:
    HIGHEST_ORDER = 8
    UNLISTED_UNKNOWN = -100  # the score of <unk> in a model without it, as in KenLM
    IMPOSSIBLE = -90         # a score below this is a toolkit's way to write a probability of 0

MAX_ORDER = HIGHEST_ORDER

cdef struct WordHistory:
    uint64_t last[HIGHEST_ORDER - 1]  # last[i] is the hash of the last i + 1 words

cdef struct NgramTables:
    int order
    HashTable words
    HashTable ngrams    # of two words or more
    HashTable prefixes  # for each start of a word, the best score among the words that have it
    uint64_t start, end, unknown  # <s>, </s> and <unk>
    float unknown_score
    float rarest_score  # of the words that are possible


cdef inline uint32_t byte_bit(uint8_t byte) noexcept nogil:
    """A byte's bit in a set of the bytes that may follow a prefix.

    Those sets spare most of the look-ups that would fail.
    """
    return 1U << byte % 32


cdef inline void remember_word(WordHistory* history, uint64_t word, int order) noexcept nogil:
    cdef int i
    for i in range(order - 2, 0, -1):
        history.last[i] = hash_pair(history.last[i - 1], word)
    history.last[0] = word


cdef WordHistory first_history(const NgramTables* model) noexcept nogil:
    cdef WordHistory history
    memset(&history, 0, sizeof(history))
    history.last[0] = model.start
    return history


cdef double word_log_prob(
    const NgramTables* model, const WordHistory* history, uint64_t word, float alone
) noexcept nogil:
    """The natural logarithm of the word's probability. `alone` is its score without history."""
    cdef const HashSlot* slot
    cdef double backoffs = 0
    cdef int i
    for i in range(model.order - 1):
        __builtin_prefetch(home_slot(model.ngrams, hash_pair(history.last[i], word)))
    for i in range(model.order - 2, -1, -1):
        slot = look_up(model.ngrams, hash_pair(history.last[i], word))
        if slot:
            return M_LN10 * (backoffs + slot.score)
        slot = look_up(model.ngrams if i else model.words, history.last[i])
        if slot:
            backoffs += slot.extra.backoff
    return M_LN10 * (backoffs + alone)


cdef double end_log_prob(const NgramTables* model, const WordHistory* history) noexcept nogil:
    cdef const HashSlot* slot = look_up(model.words, model.end)
    return word_log_prob(model, history, model.end, slot.score) if slot else 0


@cython.final
cdef class Ngrams:
    cdef NgramTables tables
    cdef readonly tuple parts
    cdef object prefixes

    def __init__(self, int order, bytes vocabulary, words, ngrams):
        self.parts = order, vocabulary, words, ngrams
        self.tables.order = order
        self.tables.words = table_in(words)
        self.tables.ngrams = table_in(ngrams)
        self.tables.start = self.marker(b"<s>")
        self.tables.end = self.marker(b"</s>")
        self.tables.unknown = self.marker(b"<unk>")
        cdef const HashSlot* slot = look_up(self.tables.words, self.tables.unknown)
        self.tables.unknown_score = slot.score if slot else UNLISTED_UNKNOWN
        self.index_prefixes(vocabulary)

    cdef uint64_t marker(self, bytes word) except? 0:
        cdef uint64_t key = hash_word(word)
        return key if look_up(self.tables.words, key) else hash_word(word.upper())

    cdef index_prefixes(self, bytes vocabulary):
        slots = slots_for(len(vocabulary) + 1)
        cdef HashTable table = table_in(slots)
        cdef uint64_t key
        cdef uint8_t byte
        cdef Py_ssize_t count = 0
        cdef float score
        self.tables.rarest_score = 0
        for word in vocabulary.splitlines():
            score = look_up(self.tables.words, hash_word(word)).score
            if score > IMPOSSIBLE:
                self.tables.rarest_score = min(self.tables.rarest_score, score)
            key = EMPTY_WORD
            for byte in <bytes>word:
                raise_score(table, key, score).extra.next_bytes |= byte_bit(byte)
                key = hash_byte(key, byte)
                count += look_up(table, key) == NULL
            raise_score(table, key, score)
        self.prefixes = rehashed(slots, 2 * count)
        self.tables.prefixes = table_in(self.prefixes)

    def has(self, bytes word):
        cdef uint64_t key = self.tables.unknown if word == b"<UNK>" else hash_word(word)
        return look_up(self.tables.words, key) != NULL

    def score(self, list words):
        cdef const NgramTables* model = &self.tables
        cdef WordHistory history = first_history(model)
        cdef const HashSlot* slot
        cdef uint64_t key
        cdef double total = 0
        for word in words:
            slot = look_up(model.words, hash_word(word))
            key = hash_word(word) if slot else model.unknown
            total += word_log_prob(
                model, &history, key, slot.score if slot else model.unknown_score
            )
            remember_word(&history, key, model.order)
        return total + end_log_prob(model, &history)
