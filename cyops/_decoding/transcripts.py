"""Known texts as labels, and the likeliest paths that say them."""

import math
import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._checks import Array, whole_numbers
from .._lod import Indices, LoD
from .._ops.ctc import aligned
from .._ops.ctc_arguments import checked_labels
from .._ragged import pack
from .vocabulary import is_special


class Transcriber:
    def __init__(self, tokens: list[list[str]], blank: int, delimiter: str | None) -> None:
        """Of `split_tokens`."""
        self._classes, self._blank, self._delimiter = len(tokens), blank, delimiter
        self._spaces = [n for n, texts in enumerate(tokens) if delimiter and texts == ["", ""]]
        self._letters: dict[str, int] = {}
        self._subword = ""
        for label, texts in enumerate(tokens):
            text = (delimiter or "").join(texts)
            if any(texts) and not is_special(text):
                self._letters.setdefault(text, label)
                if len(text) > 1 or unicodedata.category(text) == "Cs":
                    self._subword = text

    def labels(self, name: str, text: Any) -> list[int]:
        """Without delimiters at its ends."""
        if isinstance(text, str):
            return self._spell(name, text)
        labels = whole_numbers(name, text)
        if labels.ndim != 1:
            raise ValueError(f"{name} must be a string or 1-D labels, got shape {labels.shape}")
        checked_labels(labels, None, 1, self._classes, self._blank, name)
        (kept,) = np.isin(labels, self._spaces, invert=True).nonzero()
        return labels[kept[0] : kept[-1] + 1].tolist() if len(kept) else []

    def _spell(self, name: str, text: str) -> list[int]:
        if self._subword:
            raise ValueError(
                f"{name} must be the tokeniser's labels, not a string: tokens like "
                f"{self._subword!r} can spell a text in many ways"
            )
        labels: list[int] = []
        for word in text.replace(self._delimiter or " ", " ").split():
            if labels and self._delimiter is not None:
                labels += self._spaces[:1] or self._word(name, " ")
            elif labels and " " in self._letters:
                labels.append(self._letters[" "])
            labels += self._word(name, word)
        return labels

    def _word(self, name: str, word: str) -> list[int]:
        """As it is if the tokens can spell it so; else in another form, or letter by letter."""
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
        self, logits: Array, lod: LoD, texts: list[list[int]]
    ) -> Iterator[tuple[float, Indices, Indices, Indices, Array]]:
        """For each sequence its score, and its labels with their starts, stops and confidences.

        To make the outer delimiters optional, each sequence gets a row at either end, where a
        delimiter is as likely as the blank. Those that stay in these rows are dropped again.
        """
        extra = len(self._spaces[:1])
        if extra:
            space = self._spaces[0]
            texts = [[space, *labels, space] if labels else [space] for labels in texts]
            row = np.full(self._classes, -np.inf, logits.dtype)
            row[[self._blank, space]] = 0
            logits = np.insert(logits, lod.offsets.repeat(2)[1:-1], row, axis=0)
        labels, label_lod = pack([np.array(labels, np.int64) for labels in texts])
        found = aligned(logits, LoD(lod.lengths + 2 * extra), labels, label_lod, self._blank)
        for n, rows in enumerate(lod.lengths.tolist()):
            own = np.arange(*label_lod.offsets[n : n + 2])
            start, stop = (np.clip(ends[own] - extra, 0, rows) for ends in found[:2])
            score = min(0.0, found.log_prob[n].item() + 2 * extra * math.log(2))
            said = start < stop
            yield score, labels[own][said], start[said], stop[said], found.confidence[own][said]
