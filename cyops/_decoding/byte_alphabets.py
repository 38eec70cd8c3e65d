"""Byte-level BPE, whose tokens write each byte of UTF-8 as one printable character."""

from collections.abc import Iterable, Sequence
from itertools import chain, count
from unicodedata import is_normalized

Alphabet = dict[str, int]  # the byte of each character
GPT2_SPACE = "Ġ"
_ASCII = range(0x21, 0x7F)
_LATIN = (*_ASCII, *range(0xA1, 0xAD), *range(0xAE, 0x100))
_SLACK = 8  # a vocabulary may differ from its alphabet by this many characters, as tokens get added


def _alphabet(kept: Sequence[int], stand_ins: Iterable[int]) -> Alphabet:
    """The `kept` bytes stand for themselves, and the others take the `stand_ins` in turn."""
    others = sorted(set(range(256)) - set(kept))
    return dict(zip(map(chr, chain(kept, stand_ins)), [*kept, *others], strict=False))


_GPT2 = _alphabet(_LATIN, count(0x100))
_FAIRSEQ = {chr(byte if byte in (0x20, *_LATIN) else 0x100 + byte): byte for byte in range(256)}
_ICEFALL = _alphabet((0x20, *_ASCII), (n for n in count(0x100) if is_normalized("NFKC", chr(n))))


def alphabet_of(tokens: Sequence[str], delimiter: object) -> Alphabet:
    """Returns the alphabet in which the tokens write bytes, or an empty one for ordinary tokens.

    An alphabet is recognised by its characters for 0x80 to 0xBF, as no language has just those.
    """
    if delimiter == GPT2_SPACE:
        return _GPT2
    used = {character for character in set("".join(tokens)) if not character.isascii()}
    for alphabet in (_GPT2, _FAIRSEQ, _ICEFALL):
        unused = [byte for own, byte in alphabet.items() if 0x80 <= byte < 0xC0 and own not in used]
        if max(len(unused), len(used - alphabet.keys())) <= _SLACK:
            return alphabet
    return {}


def as_text(data: Iterable[int]) -> str:
    """Returns bytes as a string, with those outside ASCII written as by `surrogateescape`.

    A byte that UTF-8 never uses becomes the replacement character.
    """
    return "".join(chr(n) if n < 0x80 else chr(0xDC00 + n) if n < 0xF5 else "\ufffd" for n in data)


def translated(token: str, alphabet: Alphabet) -> str:
    """Returns the bytes that a token stands for, as `as_text` writes them.

    SentencePiece's word mark is kept. A token with characters outside the alphabet was added to the
    vocabulary as plain text, so it is returned unchanged.
    """
    parts = token.split("▁")
    if not all(character in alphabet for part in parts for character in part):
        return token
    return "▁".join(as_text(alphabet[character] for character in part) for part in parts)
