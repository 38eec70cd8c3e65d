"""Tokens, and the words that they can spell."""

import re
from collections.abc import Iterable
from typing import Any

from .._checks import warn

# Marker bytes, which UTF-8 never uses. They must agree with search/scorer.pyx.
PIECE_END, PUNCTUATION_END, PART_BREAK, WORD_BREAK = b"\xfc", b"\xfd", b"\xfe", b"\xff"
_SAMPLE = 200  # how many of a model's words are tried to see whether the tokens suit it
_FEWEST_LETTERS = 4  # a model with fewer single letters is not taken for a model of letters


def strings(name: str, values: Any) -> tuple[str, ...]:
    if isinstance(values, bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of strings, got {type(values).__name__}")
    values = tuple(values)
    for index, value in enumerate(values):
        if not isinstance(value, str):
            raise TypeError(f"{name} must hold strings, got {value!r} at index {index}")
    return tuple(map(str, values))


def encoded(name: str, text: str) -> bytes:
    """Returns `text` in UTF-8. It may hold single bytes, written as by `surrogateescape`."""
    if not text.isascii() and re.search("[\ud800-\udc7f\udcf5-\udfff]", text):
        raise ValueError(f"{name} must be valid Unicode, got {text!r}")
    return text.encode(errors="surrogateescape")


def split_tokens(tokens: Iterable[str], blank: int, delimiter: str | None) -> list[list[str]]:
    """Each token's text, cut where words end."""
    texts = ["" if label == blank else token for label, token in enumerate(tokens)]
    return [[text, ""] if delimiter is None else text.split(delimiter) for text in texts]


def spellings_of(tokens: list[list[str]]) -> list[bytes]:
    """Returns each token from `split_tokens` as bytes, with `WORD_BREAK` where a word ends."""
    return [WORD_BREAK.join(encoded("tokens", text) for text in texts) for texts in tokens]


class Pieces:
    """The pieces of text between the tokens' word breaks, and where in a word each may stand."""

    def __init__(self, spellings: Iterable[bytes]) -> None:
        self._breaks: dict[bytes, set[tuple[bool, bool]]] = {}  # before and after each piece
        for spelling in spellings:
            pieces = spelling.split(WORD_BREAK)
            for n, piece in enumerate(pieces):
                self._breaks.setdefault(piece, set()).add((n > 0, n < len(pieces) - 1))
        self._longest = max(map(len, self._breaks))

    def _fits(self, piece: bytes, is_first: bool, is_last: bool) -> bool:
        breaks = self._breaks.get(piece, ())
        return any(before <= is_first and after <= is_last for before, after in breaks)

    def of(self, word: bytes) -> list[bytes] | None:
        """Returns pieces that join to make `word`, preferring long ones, or None if none do."""
        next_cut = {len(word): len(word)}
        for start in reversed(range(len(word))):
            for stop in range(min(len(word), start + self._longest), start, -1):
                if stop in next_cut and self._fits(word[start:stop], start == 0, stop == len(word)):
                    next_cut[start] = stop
                    break
        if 0 not in next_cut:
            return None
        pieces, start = [], 0
        while start < len(word):
            pieces.append(word[start : next_cut[start]])
            start = next_cut[start]
        return pieces


def warn_if_unsuited(spellings: list[bytes], vocabulary: bytes, spaced: bool) -> None:
    """Warns if a language model does not suit the tokens. `vocabulary` has a word on each line."""
    pieces, lines = Pieces(spellings), vocabulary.splitlines()
    sample = [word.decode() for word in lines[:: len(lines) // _SAMPLE + 1]]
    sample = [word for word in sample if word.lower() not in ("<s>", "</s>", "<unk>")]
    missed = [word for word in sample if not pieces.of(word.encode())]
    letters = [word for word in sample if len(word) == 1 and pieces.of(2 * word.encode())]
    has_words = any(len(word) > 1 and word[0] + word[-1] != "<>" for word in sample)
    if 2 * len(missed) > len(sample):
        advice = "check their letter case and script"
        advice = advice if spaced else "each token is a word here, so use a model of tokens"
        for case in (str.lower, str.upper):
            if 2 * sum(bool(pieces.of(case(word).encode())) for word in missed) > len(missed):
                advice = "the letter case differs, so change that of the tokens"
        share = 1 - len(missed) / len(sample)
        warn(
            f"the tokens can spell few of the model's words (about {share:.0%}; "
            f"not {missed[0]!r}): {advice}"
        )
    elif spaced and not has_words and len(letters) >= max(_FEWEST_LETTERS, len(sample) / 2):
        warn(
            "the model's words are single letters, so it will part all letters by spaces: "
            "use a model of words, pass word_delimiter=None to make each token a word, or put "
            "the delimiter before each token that is one"
        )
