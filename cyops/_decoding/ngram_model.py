"""A back-off language model, read from an ARPA file."""

from collections.abc import Iterable
from typing import Any

from .._checks import clean
from .._formats.files import FilePath, file_name
from .spelling import encoded, strings

_PICKLE_VERSION = 1  # changes with the tables' layout or their hashes


class NGramModel:
    r"""A back-off n-gram language model, read from an ARPA file, for `CTCDecoder`.

    `word in model` tells whether the model lists a word. A model is immutable, can be pickled, and
    may be shared by threads and by decoders.

    Parameters
    ----------
    path : str or path-like
        An ARPA file in UTF-8. It is decompressed if its name ends in `.gz`, `.bz2` or `.xz`.
        KenLM's binary format is not read.

    Raises
    ------
    ValueError
        If the file is damaged, or exceeds a limit. The message gives the line.

    Notes
    -----
    **Variations of the format.** These make no difference: the kind of line ends, a byte order
    mark, spaces in place of tabs, a title, spaces round the counts, missing back-offs, and `<UNK>`
    in capitals. Other variations are read as follows.

    - Without `<unk>`, an unknown word has a probability of 1e-100, as in KenLM. It is then decoded
      only where nothing else fits, or if it is a hot word.
    - If the 1-grams have `</s>` twice, the first counts. If they have both `<unk>` and `<UNK>`, the
      last counts. KenLM does the same.
    - Without `</s>`, the end of a sentence adds nothing to its score.
    - A score of `-inf` is read as -99, the format's own value for a probability of 0.

    **Limits.** The order is at most 8, and there are at most a billion n-grams. A word may have
    1,024 bytes, and a line 65,536. At most 10,000 lines may stand above ``\data\``, and at most
    10,000 successive lines may be empty.

    Words and n-grams are identified by 63-bit hashes. In a model with n of them, the chance that
    two are mistaken for a repeat is `n**2 / 2**64`.

    **Memory.** A model takes 24 bytes for each n-gram, and about 200 for a usual word. While it
    loads, it takes up to 70 bytes for each byte of a word. Memory grows with the lines that have
    been read, whatever the header's counts say.

    Loading stops with a `ValueError` as soon as the model could need more than 64 MiB plus 500
    times the file's size. Only a compressed file of very repetitive text reaches that limit. If you
    trust such a file, decompress it first.

    Examples
    --------
    >>> from pathlib import Path
    >>> lines = ["\\data\\", "ngram 1=3", "\\1-grams:", "-99 <s>", "-1 </s>", "-1 yes", "\\end\\"]
    >>> _ = Path("tiny.arpa").write_text("\n".join(lines))
    >>> model = cyops.NGramModel("tiny.arpa")
    >>> model.order, "yes" in model, round(model.score("yes"), 3)
    (1, True, -4.605)
    """

    __slots__ = ("_ngrams",)

    def __init__(self, path: FilePath) -> None:
        from .arpa import read_arpa

        self._ngrams = read_arpa(file_name(path))

    @property
    def order(self) -> int:
        """The number of words in the model's longest n-grams."""
        return self._ngrams.parts[0]

    def score(self, words: str | Iterable[str]) -> float:
        """Computes the log-probability of a sentence, with `<s>` before it and `</s>` after it.

        Parameters
        ----------
        words : str or iterable of str
            The sentence. A string is split at ASCII white space. A word that is not in the model
            counts as `<unk>`.

        Returns
        -------
        float
            The natural logarithm of the probability. The file's own scores have base 10.
        """
        if isinstance(words, str):
            return self._ngrams.score(encoded("words", words).split())
        return self._ngrams.score([encoded("words", word) for word in strings("words", words)])

    def __contains__(self, word: str) -> bool:
        return isinstance(word, str) and self._ngrams.has(encoded("word", word))

    def __repr__(self) -> str:
        words = self._ngrams.parts[1].count(b"\n")
        return f"<NGramModel of order {self.order}, with {words} words>"

    def __getstate__(self) -> tuple[Any, ...]:
        return _PICKLE_VERSION, *self._ngrams.parts

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        from .._kernels.beam_search import Ngrams

        if state[0] != _PICKLE_VERSION:
            raise ValueError("this NGramModel was pickled by a later cyops; upgrade to load it")
        order, vocabulary, *tables = state[1:]
        self._ngrams = Ngrams(order, vocabulary, *(clean("table", t, t.dtype) for t in tables))
