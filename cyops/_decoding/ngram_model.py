"""A back-off language model, read from an ARPA file."""

from collections.abc import Iterable
from typing import Any

from .._checks import clean
from .._formats.files import FilePath, file_name
from .spelling import encoded, strings

_PICKLE_VERSION = 1  # of the tables' layout and hashes


class NGramModel:
    """An n-gram model from an ARPA file in UTF-8, compressed if its name ends in .gz, .bz2 or .xz.

    Its order is at most 8. A damaged file raises `ValueError`, with the line. The model is
    immutable, and may be shared by threads and by decoders.
    """

    __slots__ = ("_ngrams",)

    def __init__(self, path: FilePath) -> None:
        from .arpa import read_arpa

        self._ngrams = read_arpa(file_name(path))

    @property
    def order(self) -> int:
        return self._ngrams.parts[0]

    def score(self, words: str | Iterable[str]) -> float:
        """The natural logarithm of a sentence's probability, with `<s>` before and `</s>` after.

        A string is split at ASCII white space. A word outside the model counts as `<unk>`.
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
