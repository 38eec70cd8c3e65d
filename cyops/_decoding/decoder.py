"""The beam decoder of CTC outputs, its streams and its results."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from copy import copy
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._checks import Array, clean, compute_dtype, integer, number
from .._lod import Indices, LoD, LoDLike
from .._ops.ctc import row_normalisers
from .._ops.ctc_arguments import checked_blank, ragged_logits
from .._stream import Stream
from .._threads import get_num_threads
from .hotwords import HotSpeller, automaton
from .ngram_model import NGramModel
from .spelling import spellings_of, split_tokens, strings, warn_if_unsuited
from .transcripts import Transcriber
from .vocabulary import checked_tokens, read_vocab, warn_if_misread

if TYPE_CHECKING:
    from .._kernels.beam_search import Beam

_LARGEST_WEIGHT = 1e6  # keeps every score finite
_LARGEST_COUNT = 2**31  # more than memory allows, so larger counts mean the same
_MORE_CLASSES = (
    "; if the last is the blank, as in NeMo, use from_vocab with blank=len(vocab), and if the "
    "tokeniser has added tokens, pass its get_vocab()"
)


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
    occurs, it adds `hotword_weight` for each of its words. Punctuation bounds a hot word too, and
    so does each character of a script without spaces.

    After each row the search keeps at most `beam` prefixes, within `beam_threshold` of the best
    one's score. It extends them by at most `token_beam` labels, within `token_threshold` of the
    row's likeliest class; a hot word's may lie `hotword_weight` further back. Nothing is pruned
    until the prefixes times the classes first exceed `beam`. Under a closed model, such as one
    without `<unk>`, both thresholds count from what it allows.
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
        tokens = checked_tokens("tokens", tokens)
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
        self._config: dict[str, Any] = {
            "tokens": tokens,
            "word_delimiter": word_delimiter,
            "lm": lm,
            "hotwords": hotwords,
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
        spellings, unspelled = self._make_scorer(**self._config)
        if unspelled:
            raise ValueError(
                f"hotwords must be words that the tokens can spell, got {unspelled[0]!r}"
            )
        warn_if_misread(tokens, blank, word_delimiter, needs_words=lm is not None)
        if lm is not None:
            warn_if_unsuited(spellings, lm._ngrams.parts[1], spaced=word_delimiter is not None)

    @classmethod
    def from_vocab(cls, vocab: Mapping[str, int] | Iterable[str], **options: Any) -> CTCDecoder:
        """From a vocabulary as its makers ship it: a dict from token to class, or a list.

        It finds the blank, the tokens that spell nothing and how words are marked. `options` are
        the constructor's, and win. `blank=len(vocab)` appends a blank.
        """
        return cls(**read_vocab(vocab, options))

    def _make_scorer(
        self,
        tokens: tuple[str, ...],
        word_delimiter: str | None,
        lm: NGramModel | None,
        hotwords: tuple[str, ...],
        **numbers: Any,
    ) -> tuple[list[bytes], list[str]]:
        """Returns the tokens' spellings, and the hot words that they cannot spell."""
        from .._kernels.beam_search import Scorer

        texts = split_tokens(tokens, numbers["blank"], word_delimiter)
        spellings, spaced = spellings_of(texts), word_delimiter is not None
        speller = HotSpeller(texts, spellings, word_delimiter) if hotwords else None
        found = {text: speller.phrase(text) for text in hotwords if speller and text.strip()}
        phrases, hot_parts = automaton(filter(None, found.values()), spaced)
        self._scorer = Scorer(
            speller.spellings if speller else spellings,
            spaced=spaced,
            model=None if lm is None else lm._ngrams,
            phrases=phrases,
            hot_parts=hot_parts,
            **numbers,
        )
        return spellings, [text for text, phrase in found.items() if phrase is None]

    def __call__(
        self,
        logits: ArrayLike,
        lod: LoDLike = None,
        *,
        nbest: int = 1,
        batch_first: bool | None = None,
    ) -> list[list[CTCHypothesis]]:
        """For each sequence of `logits`, up to `nbest` hypotheses, the best first.

        `logits` are ragged, or padded if `batch_first` says in which order. The log-softmax is
        applied here. A row with NaN, `+inf` or only `-inf` is a `ValueError`.
        """
        return self._search(*self._checked(logits, lod, batch_first), nbest, None)

    def align(
        self,
        logits: ArrayLike,
        lod: LoDLike,
        texts: Iterable[str | ArrayLike],
        *,
        batch_first: bool | None = None,
    ) -> list[CTCHypothesis]:
        """For each sequence, the likeliest path that says its text, with that path's score.

        A text is its labels or, where each token is one letter, a string in any letter case.
        Delimiters at its ends are optional. Too few rows give a score of `-inf` and no words.
        """
        from .._kernels.beam_search import timed_words

        logits, lod, normalisers = self._checked(logits, lod, batch_first)
        if isinstance(texts, (str, bytes)) or not isinstance(texts, Iterable):
            raise TypeError(f"texts must be a list, one for each sequence, got {texts!r}")
        blank, delimiter = self._config["blank"], self._config["word_delimiter"]
        tokens = split_tokens(self._config["tokens"], blank, delimiter)
        transcriber = Transcriber(tokens, blank, delimiter)
        known = [transcriber.read(f"texts[{n}]", text) for n, text in enumerate(texts)]
        if len(known) != len(lod):
            raise ValueError(
                f"texts must have one for each of the {len(lod)} sequences, got {len(known)}"
            )
        found = []
        for score, *marks in transcriber.paths(logits, lod, normalisers, known) if known else ():
            words = timed_words(self._scorer, *marks, word_type=CTCWord)
            text = ("" if delimiter is None else " ").join(word.text for word in words)
            found.append(CTCHypothesis(text, score, marks[0], words))
        return found

    def stream(self) -> CTCDecoderStream:
        return CTCDecoderStream(self)

    def _checked(
        self, logits: ArrayLike, lod: LoDLike, batch_first: bool | None, *, is_stream: bool = False
    ) -> tuple[Array, LoD, Array]:
        """Ragged logits, their lod and their normalisers."""
        classes = len(self._config["tokens"])
        logits = clean("logits", logits, compute_dtype(logits=logits))
        shape = logits.shape
        if shape == (0,):  # an empty list has no width
            logits = logits.reshape(0, classes)
        elif len(shape) < 2 or shape[-1] != classes or (is_stream and len(shape) > 2):
            hint = _MORE_CLASSES if len(shape) > 1 and shape[-1] > classes else ""
            raise ValueError(
                f"logits must have shape (rows, {classes}), a column for each of the tokens, "
                f"got {shape}{hint}"
            )
        logits, lod = ragged_logits(logits, lod, batch_first)
        normalisers = row_normalisers(logits)
        bad = np.isnan(normalisers[:, 1])
        if bad.any():
            raise ValueError(
                f"logits must not have NaN, +inf or only -inf in a row, as row {bad.argmax()} has"
            )
        return logits, lod, normalisers

    def _search(
        self, logits: Array, lod: LoD, normalisers: Array, nbest: int, stream: Beam | None
    ) -> list[list[CTCHypothesis]]:
        from .._kernels.beam_search import search

        found = search(
            self._scorer,
            logits,
            normalisers,
            lod.offsets,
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
        self._config = config
        self._make_scorer(**config)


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
        self, beam: Beam, logits: ArrayLike, nbest: int, ends: bool
    ) -> tuple[list[CTCHypothesis], Beam]:
        rows, beam = self._decoder._checked(logits, None, None, is_stream=True), beam.copy()
        (hypotheses,) = self._decoder._search(*rows, nbest, beam)
        return hypotheses, type(beam)() if ends else beam

    def __deepcopy__(self, memo: Any) -> CTCDecoderStream:
        return copy(self)  # a beam belongs to its decoder, and both are immutable
