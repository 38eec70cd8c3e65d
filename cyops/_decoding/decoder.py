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
    """One word of a `CTCHypothesis`. Rows are counted from the start of the sequence.

    Attributes
    ----------
    text : str
        The word.
    start : int
        The first row of the word's first label.
    stop : int
        The row after the word's last label.
    confidence : float
        The mean probability over the rows of the labels that give the word its letters.

    Examples
    --------
    >>> logits = 9.0 * np.eye(4)[[0, 2, 3, 3, 0]]
    >>> (word,) = cyops.CTCDecoder(["", " ", "h", "i"])(logits)[0][0].words
    >>> word.text, word.start, word.stop
    ('hi', 1, 4)
    """

    text: str
    start: int
    stop: int
    confidence: float


class CTCHypothesis(NamedTuple):
    """A text that a `CTCDecoder` has found or aligned.

    A path gives one class to each row, and many paths spell the same text.

    Attributes
    ----------
    text : str
        The words, joined by spaces, or by nothing if the decoder's `word_delimiter` is None.
    score : float
        The natural logarithm of the summed probabilities of the text's paths that the search kept,
        plus the terms of any language model and hot words. From `CTCDecoder.align`, it is the
        log-probability of the best path alone.
    labels : ndarray of int64
        The labels of the best of those paths.
    words : list of CTCWord
        The words, with their rows on that path.

    Examples
    --------
    >>> logits = 9.0 * np.eye(4)[[0, 2, 3, 3, 0]]
    >>> best = cyops.CTCDecoder(["", " ", "h", "i"])(logits)[0][0]
    >>> best.text, best.labels.tolist()
    ('hi', [2, 3])
    """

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
    """Finds the likeliest texts for a CTC model's output, by prefix beam search.

    The search reads the output row by row, and keeps the best *prefixes*, which are the texts so
    far. To make a decoder from a model's own vocabulary, use `from_vocab`. A decoder is immutable,
    can be pickled, and may be shared by threads.

    Parameters
    ----------
    tokens : iterable of str
        The text of each class, in the order of the classes. An empty string spells nothing, and nor
        does the blank.
    blank : int, default 0
        The class that stands for no label. A negative number counts from the last class.
    word_delimiter : str or None, default " "
        The joined tokens are split into words wherever a token holds this string. With None, each
        token is a word.
    lm : NGramModel, optional
        A language model of words.
    lm_weight : float, default 0.5
        With `lm`, a text's score gains this times `lm.score(words)`. It is pyctcdecode's `alpha`.
    word_bonus : float, default 1.5
        With `lm`, the score gains this for each word. It is pyctcdecode's `beta`.
    beam : int, default 100
        The most prefixes that are kept after a row.
    hotwords : iterable of str, optional
        Words or phrases to favour. The tokens must be able to spell each of them, as it is or in
        lower or upper case.
    hotword_weight : float, default 7.0
        Each time that a whole hot word or phrase occurs, the score gains this for each of its
        words.
    unknown_penalty : float, default 1.0
        With `lm`, the score loses this for each letter of a word that is not in the model. Without
        the penalty, several words run together would cost only as much as one unknown word.
    beam_threshold : float, default 8.0
        How far a prefix's score may lie below the best. Raise it to get more runners-up.
    token_beam : int, default 32
        The most labels that may start in one row.
    token_threshold : float, default 5.0
        How far the log-probability of such a label may lie below the best of its row. A label
        within a hot word may lie `hotword_weight` further below.

    Notes
    -----
    **Hot words.** A hot word that is not in the language model has no `unknown_penalty`. It is
    scored as `<unk>`, but as no rarer than the model's rarest word.

    Punctuation bounds a hot word as a space does. An apostrophe counts as a letter, so list
    `Karla's` as well as `Karla`. In Chinese, Japanese, Korean, Thai, Lao, Khmer and Burmese, a hot
    word is found anywhere within a word. If the tokens are bytes, that also holds for other scripts
    with three bytes to a letter, such as Devanagari.

    **Pruning.** The search is exact until the number of prefixes times the number of classes first
    exceeds `beam`. From then on, the two beams and the two thresholds apply, and a score is a
    little below the sum over all the text's paths.

    A long sequence is searched as well as a short one, but its runners-up differ only near its end.
    The search drops a prefix that has long differed from a better one only in words that the
    language model has forgotten, because such prefixes would fill the beam.

    **Closed models.** A language model is *closed* if an unknown word costs more than 12 after
    weighting, as it does in a model without `<unk>`. The models of command recognisers are usually
    closed. The search then measures both thresholds from what the model allows, so that a word that
    is misheard, or missing from the model, does not spoil its neighbours. That takes about three
    times as long.

    Examples
    --------
    >>> decoder = cyops.CTCDecoder(["", " ", "a", "b"])
    >>> logits = 9.0 * np.eye(4)[[2, 2, 1, 3, 0, 3]]
    >>> decoder(logits)[0][0].text
    'a bb'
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
        """Makes a decoder from a vocabulary as a model's makers ship it.

        This works out the blank, the tokens that spell nothing, and how words are marked.

        Parameters
        ----------
        vocab : dict or list of str
            A dict from each token to its class, or the tokens in the order of their classes.
        **options
            Keyword arguments of `CTCDecoder`, which override what is worked out. `blank=len(vocab)`
            adds a blank after the last token, as NeMo's models need.

        Returns
        -------
        CTCDecoder
            The decoder.

        Raises
        ------
        ValueError
            If the vocabulary leaves a doubt. The message asks for `blank` or `word_delimiter`.

        Notes
        -----
        - The blank is `<blk>` or `<blank>`. Failing those, it is `<pad>`, `[PAD]` or the empty
          string. Failing those too, it is the one class that a dict skips.
        - Some tokens spell nothing: names, which have letters in brackets, like `<unk>` and
          `[SEP]`; times, like `<0.02>`; sherpa's `#0`, `#1` and so on; and the classes that a dict
          skips. A piece without letters, like `[0]`, is text.
        - Words may be marked by SentencePiece's `▁`, WordPiece's `##`, a final `@@` or `</w>`, or a
          token `" "`, `"|"` or `<space>`. If there is no mark, each token is a word.
        - Byte pieces, like `<0xC3>`, are joined into characters. Bytes that are not UTF-8 come out
          as the replacement character, U+FFFD.
        - Byte-level BPE writes each byte as a character, so that `Ã©` stands for `é`. The alphabets
          of GPT-2, fairseq and icefall are recognised if the vocabulary has nearly all of their
          characters for the bytes 0x80 to 0xBF. `word_delimiter="Ġ"` always selects GPT-2's.

        Examples
        --------
        >>> decoder = cyops.CTCDecoder.from_vocab({"<pad>": 0, "|": 1, "A": 2, "B": 3})
        >>> decoder(9.0 * np.eye(4)[[2, 1, 3]])[0][0].text
        'A B'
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
        """Sets `_scorer`, and returns the tokens' spellings and the hot words they cannot spell."""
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
        """Finds the likeliest texts of each sequence. Sequences run in parallel, without the GIL.

        Parameters
        ----------
        logits : array_like
            The score of each class in each row. It is ragged, `(rows, classes)`, or padded and 3-D.
            The log-softmax is applied here, so log-probabilities serve as well.
        lod : LoD, array_like of int or None
            The length of each sequence. None means that a ragged batch is one sequence, or that a
            padded batch has no padding.
        nbest : int, default 1
            The most hypotheses to return for each sequence.
        batch_first : bool, optional
            Required for padded logits: True for `(batch, steps, classes)`, and False for
            `(steps, batch, classes)`.

        Returns
        -------
        list of list of CTCHypothesis
            For each sequence, up to `nbest` hypotheses with different texts, the best first.

        Raises
        ------
        ValueError
            If a row has NaN, `+inf` or only `-inf`.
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
        """Finds the rows of each word of a known text.

        The language model and the hot words play no part.

        Parameters
        ----------
        logits, lod : array_like
            As in a call of the decoder.
        texts : iterable of str or of array_like
            The text of each sequence, as its labels. If each token is one letter, a text may
            instead be a string, in any letter case.
        batch_first : bool, optional
            As in a call of the decoder.

        Returns
        -------
        list of CTCHypothesis
            One hypothesis for each sequence. Its score is the log-probability of the likeliest path
            that spells the text. With too few rows for the text, the score is `-inf` and there are
            no words.

        Notes
        -----
        Delimiters before the first word and after the last are optional. If several classes are
        delimiters, any of them may stand in those places, or for a space in a string.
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
        """Returns a new `CTCDecoderStream`, to decode one sequence that arrives in chunks."""
        return CTCDecoderStream(self)

    def _checked(
        self, logits: ArrayLike, lod: LoDLike, batch_first: bool | None, *, is_stream: bool = False
    ) -> tuple[Array, LoD, Array]:
        """Returns the logits as a ragged batch, their lod, and their `row_normalisers`."""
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
    """Decodes one sequence that arrives in chunks. `CTCDecoder.stream` makes such a stream.

    The hypotheses and their scores are the same however the sequence is split.

    Parameters
    ----------
    decoder : CTCDecoder
        The decoder whose tokens and options to use.

    Notes
    -----
    Memory and the cost of a push grow with the text so far, so flush at pauses. A stream can be
    copied, but not pickled.

    Examples
    --------
    >>> stream = cyops.CTCDecoder(["", " ", "a", "b"]).stream()
    >>> stream.push(9.0 * np.eye(4)[[2, 0]]).text
    'a'
    >>> stream.push(9.0 * np.eye(4)[[3]]).text
    'ab'
    >>> [hypothesis.text for hypothesis in stream.flush()]
    ['ab']
    """

    __slots__ = _constants = ("_decoder",)

    def __init__(self, decoder: CTCDecoder) -> None:
        from .._kernels.beam_search import Beam

        if not isinstance(decoder, CTCDecoder):
            raise TypeError(f"decoder must be a CTCDecoder, got {type(decoder).__name__}")
        self._decoder = decoder
        super().__init__(Beam())

    def push(self, logits: ArrayLike) -> CTCHypothesis:
        """Takes the next chunk of the sequence, and returns the best text so far.

        Parameters
        ----------
        logits : array_like
            The next rows, `(rows, classes)`. There may be any number of them, or none.

        Returns
        -------
        CTCHypothesis
            The hypothesis that would be the best if the sequence ended here.
        """
        return self._advance(self._search, logits, 1, False)[0]

    def flush(self, nbest: int = 1) -> list[CTCHypothesis]:
        """Ends the sequence. The next push starts a new one.

        Parameters
        ----------
        nbest : int, default 1
            The most hypotheses to return.

        Returns
        -------
        list of CTCHypothesis
            The hypotheses for the whole sequence, the best first.
        """
        return self._advance(self._search, [], nbest, True)

    def _search(
        self, beam: Beam, logits: ArrayLike, nbest: int, ends: bool
    ) -> tuple[list[CTCHypothesis], Beam]:
        rows, beam = self._decoder._checked(logits, None, None, is_stream=True), beam.copy()
        (hypotheses,) = self._decoder._search(*rows, nbest, beam)
        return hypotheses, type(beam)() if ends else beam

    def __deepcopy__(self, memo: Any) -> CTCDecoderStream:
        return copy(self)  # a beam belongs to its decoder, and both are immutable
