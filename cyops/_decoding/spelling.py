"""Tokens, and the words that they can spell."""

from collections.abc import Iterable, Mapping
from typing import Any

from .._checks import warn

WORD_BREAK = b"\xff"  # as in search/scorer.pyx
_SAMPLE = 200  # of a model's words, to see whether the tokens suit it


def strings(name: str, values: Any) -> tuple[str, ...]:
    if isinstance(values, bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of strings, got {type(values).__name__}")
    values = tuple(values)
    for index, value in enumerate(values):
        if not isinstance(value, str):
            raise TypeError(f"{name} must hold strings, got {value!r} at index {index}")
    return tuple(map(str, values))


def encoded(name: str, text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{name} must be valid Unicode, got {text!r}") from None


def checked_tokens(tokens: Any) -> tuple[str, ...]:
    if isinstance(tokens, (Mapping, set, frozenset)):
        raise TypeError(
            f"tokens must be a list in the order of the classes, got {type(tokens).__name__}; "
            f"for a dict from tokens to classes, pass sorted(tokens, key=tokens.get)"
        )
    return strings("tokens", tokens)


class Speller:
    """Splits tokens into the pieces that words are made of."""

    def __init__(self, tokens: tuple[str, ...], blank: int, delimiter: str | None) -> None:
        self.delimiter = delimiter
        texts = ["" if label == blank else token for label, token in enumerate(tokens)]
        split = [[text, ""] if delimiter is None else text.split(delimiter) for text in texts]
        self.spellings = [WORD_BREAK.join(encoded("tokens", p) for p in parts) for parts in split]
        self.ends_words = any(len(parts) > 1 for parts in split)
        self._pieces = {piece for parts in split for piece in parts}
        self._longest = max(map(len, self._pieces))

    def pieces_of(self, text: str) -> list[str] | None:
        """Pieces that join to `text`, with the longest first, or None if there are none."""
        next_cut = {len(text): len(text)}
        for start in reversed(range(len(text))):
            for stop in range(min(len(text), start + self._longest), start, -1):
                if stop in next_cut and text[start:stop] in self._pieces:
                    next_cut[start] = stop
                    break
        if 0 not in next_cut:
            return None
        pieces, start = [], 0
        while start < len(text):
            pieces.append(text[start : next_cut[start]])
            start = next_cut[start]
        return pieces

    def spells(self, word: str) -> bool:
        if self.delimiter is None:
            return word in self._pieces
        return self.pieces_of(word) is not None

    def words_of(self, phrase: str) -> list[str]:
        """A hot phrase's words, in a letter case that the tokens have."""
        for text in (phrase, phrase.lower(), phrase.upper()):
            if self.delimiter is None:
                words = self.pieces_of(text) or self.pieces_of("".join(text.split()))
            else:
                words = " ".join(text.split(self.delimiter)).split()
            if words and all(map(self.spells, words)):
                return words
        raise ValueError(f"hotwords must be words that the tokens can spell, got {phrase!r}")

    def warn_if_unsuited(self, vocabulary: bytes) -> None:
        """`vocabulary` has a model's words, one on each line."""
        lines = vocabulary.splitlines()
        sample = [word.decode() for word in lines[:: len(lines) // _SAMPLE + 1]]
        sample = [word for word in sample if word.lower() not in ("<s>", "</s>", "<unk>")]
        missed = [word for word in sample if not self.spells(word)]
        if 2 * len(missed) > len(sample):
            advice = "check their letter case and script"
            for case in (str.lower, str.upper):
                if 2 * sum(self.spells(case(word)) for word in missed) > len(missed):
                    advice = "the letter case differs, so change that of the tokens"
            share = 1 - len(missed) / len(sample)
            warn(
                f"the tokens can spell few of the model's words (about {share:.0%}; "
                f"not {missed[0]!r}): {advice}"
            )
