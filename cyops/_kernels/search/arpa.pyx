# The n-grams of an ARPA file: "score word... [back-off]" on each line.
#
# Unlike the other kernels this trusts nothing in its input. _decoding/arpa.py reads the rest.

from libc.math cimport NAN, fabs

cdef enum:
    ARPA_NEVER = -99  # the format's score for a probability of 0
    ARPA_LINE_BYTES = 1 << 16
    ARPA_WORD_BYTES = 1 << 10  # each byte of a word takes some 70 in the table of prefixes
    ARPA_IDLE_LINES = 10000    # in a row, that hold nothing for the model
    ARPA_QUEUE = 16   # n-grams whose slots are on their way into the cache

MAX_LINE_BYTES = ARPA_LINE_BYTES
MAX_IDLE_LINES = ARPA_IDLE_LINES

cdef uint64_t END_KEY = hash_word(b"</s>")
cdef uint64_t UNKNOWN_KEY = hash_word(b"<unk>")
cdef uint64_t CAPITAL_UNKNOWN_KEY = hash_word(b"<UNK>")  # the same word, as in KenLM

cdef struct ArpaField:
    const uint8_t* start
    const uint8_t* stop
    uint64_t key

cdef struct ArpaEntry:
    HashSlot slot
    Py_ssize_t line
    bint may_repeat


cdef str shown_field(ArpaField field):
    return repr(field.start[:min(field.stop - field.start, 60)].decode("utf-8", "replace"))


cdef inline double plain_decimal(ArpaField field) noexcept:
    """A short number such as -1.25, or else NaN."""
    cdef const uint8_t* at = field.start + (field.start[0] == c"-")
    cdef int64_t digits = 0, scale = 0
    if field.stop - at > 15 or not c"0" <= at[0] <= c"9":
        return NAN
    while at < field.stop:
        if c"0" <= at[0] <= c"9":
            digits = 10 * digits + (at[0] - c"0")
            scale *= 10
        elif at[0] == c"." and scale == 0:
            scale = 1
        else:
            return NAN
        at += 1
    return <double>(-digits if field.start[0] == c"-" else digits) / max(scale, 1)


cdef inline double arpa_number(ArpaField field, str meaning) except? 1:
    cdef double value = plain_decimal(field)
    if value == value:
        return value
    text = field.start[:field.stop - field.start]
    try:
        value = NAN if b"_" in text else float(text)
    except ValueError:
        pass
    if value == -INFINITY:
        return ARPA_NEVER
    if not fabs(value) < 1e30:
        raise ValueError(f"expected a number for {meaning}, got {shown_field(field)}")
    return value


@cython.final
cdef class ArpaReader:
    cdef public Py_ssize_t line
    cdef readonly Py_ssize_t left
    cdef Py_ssize_t empty_lines  # since the last n-gram
    cdef int order
    cdef Py_ssize_t count, room, promised  # of keys in the table that is being filled
    cdef Py_ssize_t longer_ngrams
    cdef object words, ngrams
    cdef HashTable word_table, table
    cdef readonly bytearray vocabulary
    cdef ArpaEntry queue[ARPA_QUEUE]
    cdef int queued

    def __init__(self, Py_ssize_t longer_ngrams):
        self.longer_ngrams = longer_ngrams
        self.words = slots_for(0)
        self.ngrams = slots_for(0)
        self.vocabulary = bytearray()

    def begin(self, Py_ssize_t count):
        self.order += 1
        self.left = count
        if self.order <= 2:
            self.promised = count if self.order == 1 else self.longer_ngrams
            self.count = self.room = 0

    cdef grow(self):
        """Towards the promised size, in steps that the lines read so far have earned."""
        cdef Py_ssize_t room = self.promised
        while room // 4 > max(self.count, 256):
            room //= 4
        if self.order == 1:
            self.words = rehashed(self.words, 2 * room)  # sparse, since all else looks words up
            self.table = self.word_table = table_in(self.words)
        else:
            self.ngrams = rehashed(self.ngrams, room)
            self.table = table_in(self.ngrams)
        self.room = room

    cdef empty_queue(self):
        cdef HashSlot* slot
        cdef int i
        for i in range(self.queued):
            slot = slot_for(self.table, self.queue[i].slot.key)
            if slot.key and not self.queue[i].may_repeat:
                self.line = self.queue[i].line
                raise ValueError(f"this {self.order}-gram is listed for the second time")
            if slot.key == 0 or slot.key == UNKNOWN_KEY | 1:  # KenLM keeps the last <unk>
                slot[0] = self.queue[i].slot
        self.queued = 0

    cdef list_word(self, ArpaField field):
        word = b"<unk>" if field.key == UNKNOWN_KEY else field.start[:field.stop - field.start]
        if len(word) > ARPA_WORD_BYTES:
            raise ValueError(f"a word may have at most {<int>ARPA_WORD_BYTES} bytes")
        try:
            word.decode()
        except UnicodeDecodeError:
            raise ValueError(
                f"the word {shown_field(field)} is not in UTF-8; convert the file, as with iconv"
            ) from None
        self.vocabulary += word + b"\n"

    cdef int add_ngram(self, const ArpaField* fields, int count) except -1:
        cdef int order = self.order, i
        if not order < count <= order + 2:
            raise ValueError(f"expected a score, a {order}-gram and perhaps a back-off")
        if self.left == 0:
            raise ValueError(f"there are more {order}-grams than the header counts")
        cdef ArpaEntry entry
        entry.line = self.line
        entry.slot.score = arpa_number(fields[0], "the score")
        if entry.slot.score > 0:
            raise ValueError(f"a score is a logarithm of at most 0, got {shown_field(fields[0])}")
        entry.slot.extra.backoff = 0
        if count == order + 2:
            entry.slot.extra.backoff = arpa_number(fields[order + 1], "the back-off")
        cdef uint64_t key = fields[1].key
        # A common recipe for KenLM's models adds a second </s>.
        entry.may_repeat = key == UNKNOWN_KEY or (order == 1 and key == END_KEY)
        for i in range(2, order + 1):
            key = hash_pair(key, fields[i].key)
            entry.may_repeat |= fields[i].key == UNKNOWN_KEY
        entry.slot.key = key | 1
        if order == 1:
            if entry.may_repeat:
                self.empty_queue()
            if not (entry.may_repeat and self.count and look_up(self.word_table, key)):
                self.list_word(fields[1])
        else:
            for i in range(1, order + 1):
                if not look_up(self.word_table, fields[i].key):
                    raise ValueError(f"the word {shown_field(fields[i])} is not among the 1-grams")
        if self.count == self.room:
            self.grow()
        self.count += 1
        self.left -= 1
        __builtin_prefetch(home_slot(self.table, key))
        self.queue[self.queued] = entry
        self.queued += 1
        if self.queued == ARPA_QUEUE:
            self.empty_queue()
        return 0

    def read(self, bytes text, Py_ssize_t position):
        cdef const uint8_t* first = text
        cdef const uint8_t* start = first + position
        cdef const uint8_t* at
        cdef ArpaField fields[HIGHEST_ORDER + 3]
        cdef ArpaField* field
        cdef uint64_t key
        cdef int count
        while start < first + len(text):
            at = start
            count = 0
            while True:
                while at[0] == c" " or at[0] == c"\t":
                    at += 1
                if at[0] == c"\n":
                    break
                count = min(count + 1, HIGHEST_ORDER + 3)
                field = &fields[count - 1]
                field.start = at
                key = EMPTY_WORD
                while at[0] > c" " or at[0] not in b" \t\n":
                    key = hash_byte(key, at[0])
                    at += 1
                field.stop = at
                field.key = UNKNOWN_KEY if key == CAPITAL_UNKNOWN_KEY else key
            if at - start > ARPA_LINE_BYTES:
                self.line += 1
                raise ValueError(f"a line may have at most {MAX_LINE_BYTES} bytes")
            if count and fields[0].start[0] == c"\\":
                break
            self.line += 1
            self.empty_lines = 0 if count else self.empty_lines + 1
            if count:
                self.add_ngram(fields, count)
            elif self.empty_lines > ARPA_IDLE_LINES:
                raise ValueError(f"at most {MAX_IDLE_LINES} lines in a row may be empty")
            start = at + 1
        self.empty_queue()
        return start - first

    def parts(self):
        return self.order, bytes(self.vocabulary), self.words, self.ngrams
