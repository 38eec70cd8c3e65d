"""Known texts as labels, and the likeliest paths that say them."""

import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._checks import Array, whole_numbers
from .._lod import Indices, LoD
from .._ops.ctc import aligned
from .._ops.ctc_arguments import checked_labels
from .._ragged import pack
from .vocabulary import is_special


class Transcript(NamedTuple):
    labels: list[int]  # without delimiters at the ends
    outer: int  # how many delimiters may stand at either end


class Transcriber:
    def __init__(self, tokens: list[list[str]], blank: int, delimiter: str | None) -> None:
        """`tokens` has each token's text, cut where words end, as `split_tokens` returns it."""
        self._classes, self._blank, self._delimiter = len(tokens), blank, delimiter
        self._spaces = [n for n, texts in enumerate(tokens) if delimiter and texts == ["", ""]]
        # An extra class, which stands for the likeliest of the delimiters in each row.
        self._any_space = len(tokens)
        self._letters: dict[str, int] = {}
        self._subword = ""
        for label, texts in enumerate(tokens):
            text = (delimiter or "").join(texts)
            if any(texts) and not is_special(text):
                self._letters.setdefault(text, label)
                if len(text) > 1 or unicodedata.category(text) == "Cs":
                    self._subword = text

    def read(self, name: str, text: Any) -> Transcript:
        outer = min(1, len(self._spaces))
        if isinstance(text, str):
            return Transcript(self._spell(name, text), outer)
        labels = whole_numbers(name, text)
        if labels.ndim != 1:
            raise ValueError(f"{name} must be a string or 1-D labels, got shape {labels.shape}")
        checked_labels(labels, None, 1, self._classes, self._blank, name)
        (kept,) = np.isin(labels, self._spaces, invert=True).nonzero()
        start, stop = (int(kept[0]), int(kept[-1]) + 1) if len(kept) else (0, 0)
        return Transcript(labels[start:stop].tolist(), max(outer, start, len(labels) - stop))

    def _spell(self, name: str, text: str) -> list[int]:
        if self._subword:
            raise ValueError(
                f"{name} must be the tokeniser's labels, not a string: tokens like "
                f"{self._subword!r} can spell a text in many ways"
            )
        labels: list[int] = []
        for word in text.replace(self._delimiter or " ", " ").split():
            if labels and self._delimiter is not None:
                labels += [self._any_space] if self._spaces else self._word(name, " ")
            elif labels and " " in self._letters:
                labels.append(self._letters[" "])
            labels += self._word(name, word)
        return labels

    def _word(self, name: str, word: str) -> list[int]:
        """Returns the labels that spell a word.

        The word is tried as it is, then in other letter cases and Unicode normal forms, and at last
        letter by letter.
        """
        lower = word.replace("\u0130", "i").lower()  # or a Turkish capital would keep its dot
        for cased in (word, lower, word.upper()):
            for form in (cased, *(unicodedata.normalize(form, cased) for form in ("NFC", "NFD"))):
                if all(letter in self._letters for letter in form):
                    return [self._letters[letter] for letter in form]
        if len(word) == 1:
            raise ValueError(f"{name} must have only letters that the tokens spell, got {word!r}")
        letters = unicodedata.normalize("NFC", word)
        return [label for letter in letters for label in self._word(name, letter)]

    def paths(
        self, logits: Array, lod: LoD, normalisers: Array, texts: list[Transcript]
    ) -> Iterator[tuple[float, Indices, Indices, Indices, Array]]:
        """Yields each sequence's score, and its labels with their starts, stops and confidences.

        To make the outer delimiters optional, each sequence gets extra rows at both ends, in which
        a delimiter and the blank cost nothing. Delimiters that the path leaves in the extra rows
        are dropped from the result.
        """
        margins = np.array([2 * text.outer for text in texts])  # a repeat needs a blank row
        wide_lod = LoD(lod.lengths + 2 * margins)
        real = np.arange(len(logits)) + (2 * margins.cumsum() - margins).repeat(lod.lengths)
        wide = np.full((wide_lod.offsets[-1], self._classes + 1), -np.inf, logits.dtype)
        wide[:, [self._blank, self._any_space]] = 0
        wide[real, :-1] = logits
        wide[real, -1] = logits[:, self._spaces].max(axis=1, initial=-np.inf)
        wide_normalisers = np.zeros((len(wide), 2))
        wide_normalisers[real] = normalisers
        labels, label_lod = pack([self._with_outer_spaces(text) for text in texts])
        batch = (wide, wide_lod, labels, label_lod, self._blank)
        starts, stops, confidence, scores = aligned(*batch, wide_normalisers)
        for n, rows in enumerate(lod.lengths.tolist()):
            own = np.arange(*label_lod.offsets[n : n + 2])
            start, stop = (np.clip(ends[own] - margins[n], 0, rows) for ends in (starts, stops))
            said = start < stop
            heard, start, stop = labels[own][said], start[said], stop[said]
            if (is_space := heard == self._any_space).any():
                choices = logits[np.ix_(lod.offsets[n] + start[is_space], self._spaces)]
                heard[is_space] = np.take(self._spaces, choices.argmax(axis=1))
            yield scores[n].item(), heard, start, stop, confidence[own][said]

    def _with_outer_spaces(self, text: Transcript) -> Indices:
        outer = [self._any_space] * text.outer
        return np.array(outer + text.labels + outer if text.labels else outer, np.int64)
