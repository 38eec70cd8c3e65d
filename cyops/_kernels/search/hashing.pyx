# Words, n-grams and texts are known by 64-bit hashes alone, and tables are keyed by those.
#
# Pickled models hold tables, so a change here needs a new version in _decoding/ngram_model.py.

cdef extern from * nogil:
    void __builtin_prefetch(const void* address)

cdef enum:
    EMPTY_WORD = 0x2545F491  # the hash of no bytes

cdef union SlotExtra:
    float backoff
    int32_t phrase
    uint32_t next_bytes  # see `byte_bit`

cdef struct HashSlot:
    uint64_t key  # odd, or 0 in a free slot
    float score
    SlotExtra extra

cdef struct HashTable:  # with linear probing; never full
    HashSlot* slots
    uint64_t size       # below 2 ** 32


cdef inline uint64_t hash_byte(uint64_t before, uint8_t byte) noexcept nogil:
    cdef uint64_t product = (before ^ byte) * 0x9E3779B97F4A7C15ULL
    return product ^ product >> 32


cdef inline uint64_t hash_pair(uint64_t before, uint64_t word) noexcept nogil:
    cdef uint64_t product = (before * 0xD6E8FEB86659FD93ULL + word) * 0xBF58476D1CE4E5B9ULL
    return product ^ product >> 32


cdef uint64_t hash_word(bytes word) noexcept:
    cdef uint64_t key = EMPTY_WORD
    cdef uint8_t byte
    for byte in word:
        key = hash_byte(key, byte)
    return key


cdef inline HashSlot* home_slot(HashTable table, uint64_t key) noexcept nogil:
    return table.slots + ((key >> 32) * table.size >> 32)


cdef inline HashSlot* slot_for(HashTable table, uint64_t key) noexcept nogil:
    """The slot with this key, or the free one where it belongs."""
    cdef HashSlot* slot = home_slot(table, key)
    while slot.key != key | 1 and slot.key != 0:
        slot += 1
        if slot == table.slots + table.size:
            slot = table.slots
    return slot


cdef inline HashSlot* look_up(HashTable table, uint64_t key) noexcept nogil:
    cdef HashSlot* slot = slot_for(table, key)
    return slot if slot.key else NULL


cdef inline HashSlot* raise_score(HashTable table, uint64_t key, float score) noexcept nogil:
    """Adds the key, or keeps the larger of its two scores."""
    cdef HashSlot* slot = slot_for(table, key)
    slot.score = max(slot.score, score) if slot.key else score
    slot.key = key | 1
    return slot


cdef object slots_for(Py_ssize_t keys):
    """The memory of an empty table."""
    return np.zeros((keys + keys // 2 + 1, 2), np.uint64)


cdef HashTable table_in(slots) except *:
    return HashTable(<HashSlot*>view_of(slots).data, len(slots))


cdef object rehashed(slots, Py_ssize_t keys):
    """A copy of a table, with room for `keys`."""
    larger = slots_for(keys)
    cdef HashTable old = table_in(slots), new = table_in(larger)
    cdef uint64_t i
    for i in range(old.size):
        if old.slots[i].key:
            slot_for(new, old.slots[i].key)[0] = old.slots[i]
    return larger
