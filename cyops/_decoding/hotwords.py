"""Hot phrases as an Aho-Corasick automaton, which the search steps through.

It goes by the *parts* of words, so that a hot word is found beside punctuation and in scripts
without spaces. A part is a punctuation mark, one character of such a script, a space, or what lies
between. An apostrophe counts as a letter, as it does to speech models.
"""

import re
import unicodedata
from collections.abc import Iterable

from .spelling import PART_BREAK, PIECE_END, PUNCTUATION_END, WORD_BREAK, Pieces, encoded

# Thai, Lao, Myanmar, Khmer, kana and Han; and Hangul, which joins endings to its words.
# It is slow to compile, so that waits for the first hot word.
_UNSPACED = (
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U0003ffff]"
)

Phrase = list[list[bytes]]  # the parts of each word


def parted(name: str, text: str, spaced: bool) -> bytes:
    """Returns `text` in UTF-8, with marker bytes between its parts.

    Punctuation makes a part only if `spaced`. Otherwise each token is a word, which may be a phone
    like `a:`.
    """
    marked = []
    for character in text:
        own = encoded(name, character)
        if spaced and unicodedata.category(character)[0] in "PS" and character not in "'\u2019":
            own = PART_BREAK + own + PUNCTUATION_END
        elif re.match(_UNSPACED, character):
            own = PART_BREAK + own + PART_BREAK
        elif len(own) == 1 and own >= b"\xe0":  # a byte piece, which may start either of those
            own = PART_BREAK + own
        elif len(own) == 1 and b"\x80" <= own < b"\xc0":  # or end it
            own += PIECE_END
        marked.append(own)
    return b"".join(marked)


class HotSpeller:
    """The tokens with breaks between their parts, and the phrases that they can spell."""

    def __init__(self, tokens: list[list[str]], plain: list[bytes], delimiter: str | None) -> None:
        """`tokens` comes from `split_tokens`, and `plain` is `spellings_of(tokens)`."""
        self._delimiter, self._spaced = delimiter, delimiter is not None
        self.spellings = [
            WORD_BREAK.join(parted("tokens", text, self._spaced) for text in texts)
            for texts in tokens
        ]
        self._pieces = Pieces(plain)
        self._tokens = Pieces(encoded("tokens", texts[0]) for texts in tokens)
        self._characters = set("".join(text for texts in tokens for text in texts))

    def phrase(self, text: str) -> Phrase | None:
        """Returns the parts of each word, in a letter case that the tokens can spell, or None."""
        for cased in (text, text.lower(), text.upper()):
            words = self._words(cased)
            if words and all(self._pieces.of(encoded("hotwords", word)) for word in words):
                return [*map(self._parts, words)]
        return None

    def _parts(self, word: str) -> list[bytes]:
        """Splits a word into its parts. A character that no token holds is spelled byte by byte."""
        spelled = "".join(
            own if own in self._characters else own.encode().decode("ascii", "surrogateescape")
            for own in word
        )
        breaks = b"[\xfd\xfe]|(?<![\xc3-\xdf][\x80-\xbf])\xfc"  # as `spell_token` takes them
        parts = re.split(breaks, parted("hotwords", spelled, self._spaced))
        return [part.replace(PIECE_END, b"") for part in parts if part]

    def _words(self, text: str) -> list[str]:
        if self._delimiter is not None:
            return text.replace(self._delimiter, " ").split()
        for stretches in ([text], text.split(), ["".join(text.split())]):
            found = [self._tokens.of(encoded("hotwords", stretch)) for stretch in stretches]
            if all(found):
                return [token.decode(errors="replace") for some in found for token in some or ()]
        return []


def automaton(
    phrases: Iterable[Phrase], spaced: bool
) -> tuple[list[tuple[int, float, float, bool]], list[tuple[int, bytes, int, float, float]]]:
    """Returns the automaton's states and steps, as `Scorer` takes them.

    Each state stands for the first few parts of a phrase, and each step adds one part.
    """
    onward: list[dict[bytes, int]] = [{}]
    matched = [0.0]  # words in each state; a word's parts share it evenly
    whole: dict[int, int] = {}  # words in the states that are phrases
    word_ends = set()
    for words in phrases:
        state = 0
        for before, parts in enumerate(words):
            space = [(0, WORD_BREAK)] if spaced and before else []
            for count, part in [*space, *enumerate(parts, 1)]:
                state = onward[state].setdefault(part, len(onward))
                if state == len(onward):
                    onward.append({})
                    matched.append(0)
                matched[state] = max(matched[state], before + count / len(parts))
            word_ends.add(state)
        whole[state] = max(whole.get(state, 0), len(words))

    states, steps = [(0, 0.0, 0.0, False)] * len(onward), []
    queue = [0]  # the shortest first, so that a state's endings come before it
    for state in queue:
        for part, longer in onward[state].items():
            ending = states[state][0]
            while ending and part not in onward[ending]:
                ending = states[ending][0]
            fallback = onward[ending].get(part, 0) if state else 0
            _, completed, begun, _ = states[fallback]
            begun = matched[longer] if onward[longer] else begun
            states[longer] = (
                fallback,
                completed + whole.get(longer, 0),
                begun,
                longer in word_ends,
            )
            steps.append((state, part, longer, matched[state], matched[longer]))
            queue.append(longer)
    return states, steps
