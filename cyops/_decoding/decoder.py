"""The beam decoder of CTC outputs, its streams and its results."""

import math
from collections.abc import Iterable
from copy import copy
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._checks import Array, clean, compute_dtype, integer, number, warn
from .._lod import Indices, LoDLike, ragged_lod
from .._ops.ctc import checked_blank, row_normalisers
from .._stream import Stream
from .._threads import get_num_threads
from .hotwords import automaton
from .ngram_model import NGramModel
from .spelling import Speller, checked_tokens, strings

if TYPE_CHECKING:
    from .._kernels.beam_search import Beam

_LARGEST_WEIGHT = 1e6  # keeps every score finite
_LARGEST_COUNT = 2**31  # more than memory allows, so larger counts mean the same


class CTCWord(NamedTuple):
    """A word of a hypothesis. Rows are counted from the start of its sequence."""

    text: str
    start: int  # the first row of its first label
    stop: int  # the row after its last label
    confidence: float  # the mean probability of its labels, over their rows


class CTCHypothesis(NamedTuple):
    """A text, with the labels and words of its best path."""

    text: str
    score: float
    labels: Indices
    words: list[CTCWord]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, CTCHypothesis)
            and (self.text, self.score, self.words) == (other.text, other.score, other.words)
            and np.array_equal(self.labels, other.labels)
        )

    def __ne__(self, other: object) -> bool:
        return not self == other


def _within(name: str, value: Any, low: float, high: float) -> float:
    if not low <= number(name, value) <= high:
        raise ValueError(f"{name} must be from {low:g} to {high:g}, got {value}")
    return float(value)


def _count(name: str, value: Any) -> int:
    return min(integer(name, value, minimum=1), _LARGEST_COUNT)


class CTCDecoder:
    """A prefix beam search for the likeliest texts. Immutable, and may be shared by threads.

    `tokens` has a string for each class; `""` spells nothing, and nor does the blank. Words are the
    joined tokens, split at `word_delimiter`; with None, each token is a word.

    A text's score is the logarithm of the sum of its paths' probabilities. With an `lm` it adds
    `lm_weight * lm.score(words)`, `word_bonus` for each word, and `-unknown_penalty` for each
    letter of a word outside the model. Each time that one of `hotwords`, a word or a phrase,
    occurs, it adds `hotword_weight` for each of its words.

    After each row the search keeps at most `beam` prefixes, within `beam_threshold` of the best
    one's score. It extends them by at most `token_beam` labels, within `token_threshold` of the
    row's likeliest class; a hot word's may lie `hotword_weight` further back. Nothing is pruned
    until the prefixes times the classes first exceed `beam`.
    """

    __slots__ = ("_config", "_scorer")

    def __init__(
        self,
        tokens: Iterable[str],
        *,
        blank: int = 0,
        word_delimiter: str | None = " ",
        lm: NGramModel | None = None,
        lm_weight: float = 0.5,
        word_bonus: float = 1.5,
        beam: int = 100,
        hotwords: Iterable[str] = (),
        hotword_weight: float = 7.0,
        unknown_penalty: float = 1.0,
        beam_threshold: float = 8.0,
        token_beam: int = 32,
        token_threshold: float = 5.0,
    ) -> None:
        from .._kernels.beam_search import Scorer

        tokens = checked_tokens(tokens)
        blank = checked_blank(blank, len(tokens), "tokens")
        if word_delimiter is not None and not isinstance(word_delimiter, str):
            raise TypeError(f"word_delimiter must be a string or None, got {word_delimiter!r}")
        if word_delimiter == "":
            raise ValueError("word_delimiter must not be empty; with None each token is a word")
        if lm is not None and not isinstance(lm, NGramModel):
            raise TypeError(f"lm must be an NGramModel(path) or None, got {type(lm).__name__}")
        if isinstance(hotwords, (str, dict)):
            raise TypeError(f"hotwords must be a list of strings, got {type(hotwords).__name__}")
        hotwords = strings("hotwords", hotwords)
        numbers: dict[str, Any] = {
            "blank": blank,
            "lm_weight": _within("lm_weight", lm_weight, 0, _LARGEST_WEIGHT),
            "word_bonus": _within("word_bonus", word_bonus, -_LARGEST_WEIGHT, _LARGEST_WEIGHT),
            "beam": _count("beam", beam),
            "hotword_weight": _within("hotword_weight", hotword_weight, 0, _LARGEST_WEIGHT),
            "unknown_penalty": _within("unknown_penalty", unknown_penalty, 0, _LARGEST_WEIGHT),
            "beam_threshold": _within("beam_threshold", beam_threshold, 0, math.inf),
            "token_beam": _count("token_beam", token_beam),
            "token_threshold": _within("token_threshold", token_threshold, 0, math.inf),
        }

        speller = Speller(tokens, blank, word_delimiter)
        phrases, hot_words = automaton(speller.words_of(text) for text in hotwords if text.strip())
        if lm is not None:
            speller.warn_if_unsuited(lm._ngrams.parts[1])
        if (lm is not None or hot_words) and not speller.ends_words:
            warn(f"no token holds the word_delimiter {word_delimiter!r}, so each text is one word")
        self._config: dict[str, Any] = numbers | {
            "tokens": tokens,
            "word_delimiter": word_delimiter,
            "lm": lm,
            "hotwords": hotwords,
        }
        self._scorer = Scorer(
            speller.spellings,
            spaced=word_delimiter is not None,
            model=None if lm is None else lm._ngrams,
            phrases=phrases,
            hot_words=hot_words,
            **numbers,
        )

    def __call__(
        self, logits: ArrayLike, lod: LoDLike = None, *, nbest: int = 1
    ) -> list[list[CTCHypothesis]]:
        """For each sequence of the ragged `logits`, up to `nbest` hypotheses, the best first.

        The log-softmax is applied here. A row with NaN, `+inf` or only `-inf` is a `ValueError`.
        """
        return self._search(logits, lod, nbest, None)

    def stream(self) -> "CTCDecoderStream":
        return CTCDecoderStream(self)

    def _checked(self, logits: ArrayLike) -> Array:
        array = clean("logits", logits, compute_dtype(logits=logits))
        classes = len(self._config["tokens"])
        if array.shape == (0,):  # an empty list has no width
            return array.reshape(0, classes)
        if array.shape[1:] != (classes,):
            raise ValueError(
                f"logits must have shape (rows, {classes}), a column for each of the tokens, "
                f"got {array.shape}"
            )
        return array

    def _search(
        self, logits: ArrayLike, lod: LoDLike, nbest: int, stream: "Beam | None"
    ) -> list[list[CTCHypothesis]]:
        from .._kernels.beam_search import search

        logits = self._checked(logits)
        offsets = ragged_lod(lod, len(logits), data="logits").offsets
        normalisers = row_normalisers(logits)
        bad = np.isnan(normalisers[:, 1])
        if bad.any():
            raise ValueError(
                f"logits must not have NaN, +inf or only -inf in a row, as row {bad.argmax()} has"
            )
        found = search(
            self._scorer,
            logits,
            normalisers,
            offsets,
            stream=stream,
            nbest=_count("nbest", nbest),
            word_type=CTCWord,
            threads=get_num_threads(),
        )
        return [list(map(CTCHypothesis._make, hypotheses)) for hypotheses in found]

    def __repr__(self) -> str:
        shown = ("blank", "word_delimiter", "lm", "beam")
        options = ", ".join(f"{name}={self._config[name]!r}" for name in shown)
        return f"<CTCDecoder of {len(self._config['tokens'])} tokens, {options}>"

    def __getstate__(self) -> dict[str, Any]:
        return dict(self._config)

    def __setstate__(self, config: dict[str, Any]) -> None:
        CTCDecoder.__init__(self, **config)


class CTCDecoderStream(Stream):
    """The search of one sequence, with the same results however it is cut into pushes."""

    __slots__ = _constants = ("_decoder",)

    def __init__(self, decoder: CTCDecoder) -> None:
        from .._kernels.beam_search import Beam

        if not isinstance(decoder, CTCDecoder):
            raise TypeError(f"decoder must be a CTCDecoder, got {type(decoder).__name__}")
        self._decoder = decoder
        super().__init__(Beam())

    def push(self, logits: ArrayLike) -> CTCHypothesis:
        """Takes the next (rows, classes), and returns the best hypothesis if they were the last."""
        return self._advance(self._search, logits, 1, False)[0]

    def flush(self, nbest: int = 1) -> list[CTCHypothesis]:
        """Ends the sequence and returns its hypotheses. The next push starts a new sequence."""
        return self._advance(self._search, [], nbest, True)

    def _search(
        self, beam: "Beam", logits: ArrayLike, nbest: int, ends: bool
    ) -> tuple[list[CTCHypothesis], "Beam"]:
        beam = beam.copy()
        (hypotheses,) = self._decoder._search(logits, None, nbest, beam)
        return hypotheses, type(beam)() if ends else beam

    def __deepcopy__(self, memo: Any) -> "CTCDecoderStream":
        return copy(self)  # a beam belongs to its decoder, and both are immutable
