"""Hot phrases as an Aho-Corasick automaton, which the search steps through.

It goes by the *parts* of words, so that a hot word is found beside punctuation and in scripts
without spaces. A part is a punctuation mark, one character of such a script, or what lies between.
"""

import re
import unicodedata
from collections.abc import Iterable

from .spelling import ANY_BREAK, PART_BREAK, PUNCTUATION_END, WORD_BREAK, Pieces, encoded

# Thai, Lao, Myanmar, Khmer, kana and Han; and Hangul, which joins endings to its words.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U0003ffff]"
)
_UNSPACED_LEAD = re.compile("[\udce3-\udced]")  # a byte piece that starts such a character

Phrase = list[list[bytes]]  # the parts of each word


def parted(name: str, text: str, spaced: bool) -> bytes:
    """With breaks between its parts. A token that is a word may be a phone like `a:`."""
    marked = []
    for character in text:
        own = encoded(name, character)
        if spaced and unicodedata.category(character)[0] in "PS":
            own = PART_BREAK + own + PUNCTUATION_END
        elif _UNSPACED.match(character):
            own = PART_BREAK + own + PART_BREAK
        elif _UNSPACED_LEAD.match(character):
            own = PART_BREAK + own
        marked.append(own)
    return b"".join(marked)


class HotSpeller:
    """The tokens with breaks between their parts, and the phrases that they can spell."""

    def __init__(self, tokens: list[list[str]], delimiter: str | None) -> None:
        """Of `split_tokens`."""
        self._delimiter, self._spaced = delimiter, delimiter is not None
        self.spellings = [
            WORD_BREAK.join(parted("tokens", text, self._spaced) for text in texts)
            for texts in tokens
        ]
        self._parts = Pieces(self.spellings)
        self._tokens = Pieces(encoded("tokens", texts[0]) for texts in tokens)

    def phrase(self, text: str) -> Phrase | None:
        """In a letter case that the tokens have, or None if they cannot spell it."""
        for cased in (text, text.lower(), text.upper()):
            marked = [parted("hotwords", word, self._spaced) for word in self._words(cased)]
            words = [[*filter(None, ANY_BREAK.split(word))] for word in marked]
            if words and all(self._parts.of(part) for parts in words for part in parts):
                return words
        return None

    def _words(self, text: str) -> list[str]:
        if self._delimiter is not None:
            return text.replace(self._delimiter, " ").split()
        for stretches in ([text], text.split(), ["".join(text.split())]):
            found = [self._tokens.of(encoded("hotwords", stretch)) for stretch in stretches]
            if all(found):
                return [token.decode(errors="replace") for some in found for token in some or ()]
        return []


def automaton(
    phrases: Iterable[Phrase],
) -> tuple[list[tuple[int, float, float]], list[tuple[int, bytes, int, float, float]]]:
    """The states and steps, as `Scorer` takes them. A state is some first parts of a phrase."""
    onward: list[dict[bytes, int]] = [{}]
    matched = [0.0]  # words in each state; a word's parts share it evenly
    whole: dict[int, int] = {}  # words in the states that are phrases
    for words in phrases:
        state = 0
        for before, parts in enumerate(words):
            for count, part in enumerate(parts, 1):
                state = onward[state].setdefault(part, len(onward))
                if state == len(onward):
                    onward.append({})
                    matched.append(0)
                matched[state] = max(matched[state], before + count / len(parts))
        whole[state] = max(whole.get(state, 0), len(words))

    states, steps = [(0, 0.0, 0.0)] * len(onward), []
    queue = [0]  # the shortest first, so that a state's endings come before it
    for state in queue:
        for part, longer in onward[state].items():
            ending = states[state][0]
            while ending and part not in onward[ending]:
                ending = states[ending][0]
            fallback = onward[ending].get(part, 0) if state else 0
            _, completed, begun = states[fallback]
            begun = matched[longer] if onward[longer] else begun
            states[longer] = (fallback, completed + whole.get(longer, 0), begun)
            steps.append((state, part, longer, matched[state], matched[longer]))
            queue.append(longer)
    return states, steps
