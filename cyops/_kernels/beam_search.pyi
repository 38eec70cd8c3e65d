# What Python may call in the module of search/. Words are in UTF-8, and arrays C-contiguous.

from typing import Any

from .._checks import Array
from .._lod import Indices

MAX_ORDER: int
MAX_LINE_BYTES: int
MAX_IDLE_LINES: int

class ArpaReader:
    """Fills a model's tables. A bad line raises `ValueError`, and the reader is then spoilt."""

    line: int  # the number of the last line read, or of the bad one
    left: int  # n-grams that the section has yet to list
    vocabulary: bytearray  # the words so far, one on each line
    def __init__(self, longer_ngrams: int) -> None:
        """Takes the header's count of all but the 1-grams."""

    def begin(self, count: int) -> None:
        """Starts the next order's section."""

    def read(self, text: bytes, position: int) -> int:
        """Reads up to a line that starts with a backslash. `text` must end with a line feed."""

    def parts(self) -> tuple[int, bytes, Array, Array]: ...

class Ngrams:
    """Immutable. `vocabulary` has a word on each line; `words` and `ngrams` are hash tables."""

    parts: tuple[int, bytes, Array, Array]
    def __init__(self, order: int, vocabulary: bytes, words: Array, ngrams: Array) -> None: ...
    def has(self, word: bytes) -> bool: ...
    def score(self, words: list[bytes]) -> float: ...

class Scorer:
    """Immutable: all that a search needs apart from its rows."""

    def __init__(
        self,
        spellings: list[bytes],  # of each class, with the marks of scorer.pyx
        *,
        blank: int,
        spaced: bool,
        model: Ngrams | None,
        phrases: list[tuple[int, float, float, bool]],  # the fields of HotPhrase
        # A phrase, a part, the phrase that they make, and the words in the one and in the other.
        hot_parts: list[tuple[int, bytes, int, float, float]],
        lm_weight: float,
        word_bonus: float,
        unknown_penalty: float,
        hotword_weight: float,
        beam: int,
        beam_threshold: float,
        token_beam: int,
        token_threshold: float,
    ) -> None: ...

class Beam:
    """A stream's search so far. It belongs to one scorer, and to one call at a time."""

    def copy(self) -> Beam: ...

def search(
    scorer: Scorer,
    logits: Array,  # float32 or float64
    normalisers: Array,  # from `ctc_normalisers`, without NaN
    offsets: Indices,
    *,
    stream: Beam | None,  # goes on with the one sequence
    nbest: int,
    word_type: type,
    threads: int,
) -> list[list[tuple[str, float, Indices, list[Any]]]]:
    """For each sequence, the text, score, labels and words of its best hypotheses."""

def timed_words(
    scorer: Scorer,
    labels: Indices,  # and the next three, as `ctc_align` gives them
    start: Indices,
    stop: Indices,
    confidence: Array,
    *,
    word_type: type,
) -> list[Any]: ...
