"""Vocabularies as their makers ship them, and the mistakes that are made in passing them."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._checks import integer, warn
from .._ops.ctc_arguments import checked_blank
from .byte_alphabets import GPT2_SPACE, alphabet_of, as_text, translated
from .spelling import strings

_BLANKS = ("<blk>", "<blank>", "[blank]", "<ctc_blank>")
_LIKELY_BLANKS = ("", "<pad>", "[pad]")  # if there is none of those
_BLANK_WORDS = ("blank", "blk", "eps", "ε", "ϵ")  # at class 0, these are taken to name the blank
_LONE_MARKS = (" ", "|", "▁", "<space>", "<SPACE>")  # tokens that may stand between words
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A learned piece, such as [0] or [...], never has letters between its brackets. <0.00> is a time.
_NAME = re.compile(r"<\|.*\|>|<\d+\.\d+>|(?=.*[^\W\d_])(<.+>|\[.+\])")
_CONTINUATION = re.compile(r"##[^#].*|###")
_FILE_LINE = re.compile(r"(?s).*\n|.+\s-?[0-9.]+")
_UNSURE_MARKS = (GPT2_SPACE, "_")  # either may be text
_RARE = 0.05  # a mark in a smaller share of the tokens does not outweigh one that stands alone
_MOST_GAPS = 1000  # classes that a dict may leave out

# Marks that the search does not know: how a token shows one, and the token with spaces instead.
_TRANSLATIONS: dict[str, tuple[Callable[[str], Any], Callable[[str], str]]] = {
    "##": (
        _CONTINUATION.fullmatch,
        lambda token: token[2:] if _CONTINUATION.fullmatch(token) else " " + token,
    ),
    "@@": (
        re.compile(r"[^@]+@@").fullmatch,
        lambda token: token[:-2] if token.endswith("@@") and token[:-2] else token + " ",
    ),
}


def is_special(token: str) -> bool:
    """Returns whether a token is a name, like <unk> or [SEP], rather than text."""
    return bool(_NAME.fullmatch(token)) and not _BYTE_PIECE.match(token)


def checked_tokens(name: str, tokens: Any) -> tuple[str, ...]:
    """Returns the tokens as a tuple. Refuses a collection that may not be in the classes' order."""
    advice = "pass the dict itself to CTCDecoder.from_vocab, or sorted(tokens, key=tokens.get)"
    if isinstance(tokens, (Mapping, set, frozenset)):
        raise TypeError(
            f"{name} must be a list in the order of the classes, got {type(tokens).__name__}; "
            f"for a dict from tokens to classes, {advice}"
        )
    source = getattr(tokens, "mapping", None) or {}  # of a dict's keys or values
    for numbers in (source.values(), source.keys()) if isinstance(source, Mapping) else ():
        are_classes = all(hasattr(n, "__index__") and n < 2 * len(source) for n in numbers)
        if are_classes and len({*numbers}) == len(source) and [*numbers] != sorted(numbers):
            raise ValueError(
                f"{name} must be in the order of the classes, but their dict is not; {advice}"
            )
    return strings(name, tokens)


def _listed(vocab: Any) -> list[str | None]:
    """Returns the token of each class, with None for a class that a dict skips."""
    if isinstance(vocab, str) or hasattr(vocab, "__fspath__"):
        raise TypeError(f"vocab must be a dict or a list, as from json.load, got {str(vocab)!r}")
    if not isinstance(vocab, Mapping):
        tokens = list(checked_tokens("vocab", vocab))
        if len(tokens) > 1 and all(map(_FILE_LINE.fullmatch, tokens[:-1])):
            raise ValueError(f"vocab must hold only tokens, got a file's lines, like {tokens[0]!r}")
        return [*tokens]
    by_class: dict[int, str] = {}
    for token, value in zip(strings("vocab's keys", vocab), vocab.values(), strict=True):
        if isinstance(value, Mapping):
            raise TypeError(f"vocab must be that of one language, such as vocab[{token!r}]")
        label = integer(f"vocab[{token!r}]", value, minimum=0)
        if by_class.setdefault(label, token) != token or label >= len(vocab) + _MOST_GAPS:
            raise ValueError(f"vocab must number its classes from 0, got {label} for {token!r}")
    return [by_class.get(label) for label in range(max(by_class, default=-1) + 1)]


def _possible_blanks(tokens: Sequence[str]) -> list[int]:
    named = [label for label, token in enumerate(tokens) if token.lower() in _BLANKS]
    return named or [label for label, token in enumerate(tokens) if token.lower() in _LIKELY_BLANKS]


def _found_blank(listed: Sequence[str | None]) -> int:
    tokens = [token or "" for token in listed]
    gaps = [label for label, token in enumerate(listed) if token is None]
    blanks = [label for label in _possible_blanks(tokens) if label not in gaps] or gaps
    if len(blanks) != 1:
        raise ValueError(
            f"blank must be given, as vocab has {len(blanks)} classes like <pad>, <blk> or ''; "
            f"if the blank comes after them all, as in NeMo, pass blank=len(vocab)"
        )
    blank, first = blanks[0], tokens[0].lower()
    is_appended = first in ("<unk>", "[unk]") and all(map(is_special, tokens[blank:]))
    is_sure = blank == 0 or tokens[blank].lower() in _BLANKS or is_appended
    if not is_sure and (is_special(first) or first in ("", "blank", "blk", "eps")):
        raise ValueError(
            f"blank must be given, as it may be class 0 ({tokens[0]!r}), which models from fairseq "
            f"use, or class {blank} ({tokens[blank]!r}); it is the likeliest class in silence"
        )
    return blank


def _possible_marks(tokens: Sequence[str]) -> list[str]:
    """The ways in which the tokens may mark words."""
    pieces = [token for token in tokens if len(token) > 1 and not is_special(token)]
    counts = {mark: sum(mark in piece for piece in pieces) for mark in ("▁", " ", "</w>")}
    counts |= {mark: sum(piece[0] == mark for piece in pieces) for mark in _UNSURE_MARKS}
    counts |= {mark: sum(map(bool, map(has, pieces))) for mark, (has, _) in _TRANSLATIONS.items()}
    commonest = max(counts, key=counts.__getitem__)
    marks = [mark for mark in _LONE_MARKS if mark in tokens]
    if counts[commonest]:
        is_rare = counts[commonest] < _RARE * len(tokens)
        return [commonest, *(mark for mark in marks if is_rare and mark != commonest)]
    # An OCR model's alphabet has a bar as one symbol among others.
    if "{" in tokens and "}" in tokens and not {"<pad>", "[PAD]"} & set(tokens):
        return [" "] if " " in marks else [*marks, "none"] * bool(marks)
    return marks


def _spelled(token: str, delimiter: str | None) -> str:
    """Returns the byte that a piece like <0xC3> stands for, or any other token unchanged."""
    if piece := _BYTE_PIECE.fullmatch(token):
        if delimiter is None:
            raise ValueError("word_delimiter must be given: a byte piece cannot be a word")
        text = as_text(bytes.fromhex(piece[1]))
        return delimiter if text == " " else text
    return token


def read_vocab(vocab: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Works out the keyword arguments of `CTCDecoder` from a vocabulary and the user's options."""
    listed = _listed(vocab)
    tokens = [token or "" for token in listed]
    if alphabet := alphabet_of(tokens, options.get("word_delimiter")):
        tokens = [translated(token, alphabet) for token in tokens]
        if isinstance(options.get("word_delimiter"), str):
            options = {**options, "word_delimiter": translated(options["word_delimiter"], alphabet)}
    if "blank" in options:
        blank = integer("blank", options["blank"])
        tokens += [""] * (blank == len(tokens))
        blank = checked_blank(blank, len(tokens), "vocab")
    else:
        blank = _found_blank(listed)
    has_disambiguators = tokens[blank] == "<blk>"  # sherpa's #0, #1 and so on
    tokens[blank] = tokens[blank] if is_special(tokens[blank]) else ""

    marks = [options["word_delimiter"]] if "word_delimiter" in options else _possible_marks(tokens)
    if len(marks) > 1 or ("word_delimiter" not in options and {*marks} & {*_UNSURE_MARKS}):
        raise ValueError(
            f"word_delimiter must be given, as vocab may mark words with {marks[0]!r} or otherwise"
        )
    delimiter = marks[0] if marks else None
    if alphabet and delimiter is None:
        raise ValueError("word_delimiter must be given: a byte piece cannot be a word")
    for label, token in enumerate(tokens):
        is_silent = is_special(token) or (has_disambiguators and re.fullmatch(r"#\d+", token))
        tokens[label] = "" if is_silent and token != delimiter else _spelled(token, delimiter)
    if isinstance(delimiter, str) and delimiter in _TRANSLATIONS:
        tokens = [token and _TRANSLATIONS[delimiter][1](token) for token in tokens]
        delimiter = " "
    return {**options, "tokens": tokens, "blank": blank, "word_delimiter": delimiter}


def warn_if_misread(
    tokens: Sequence[str], blank: int, delimiter: str | None, needs_words: bool
) -> None:
    """Warns if the tokens show signs that the constructor's defaults do not suit them."""
    cure = "or use CTCDecoder.from_vocab"
    first, blanks = tokens[0], _possible_blanks(tokens) or [len(tokens) - 1] * (tokens[-1] == "_")
    if blank == 0 and blanks and blanks[0] != 0:
        is_text = first.lstrip("▁").isalnum() or first in (*_LONE_MARKS, "'")
        if (is_text and first.lower() not in _BLANK_WORDS) or tokens[blanks[0]].lower() in _BLANKS:
            warn(f"blank is 0, so {first!r} is never written: pass blank={blanks[0]}, {cure}")
    texts = [token for label, token in enumerate(tokens) if label != blank]
    if piece := next(filter(_BYTE_PIECE.fullmatch, texts), None):
        warn(f"byte pieces like {piece!r} are written as they stand: use CTCDecoder.from_vocab")
    elif alphabet_of(texts, delimiter):
        warn("byte-level pieces are written as they stand: use CTCDecoder.from_vocab")
    if delimiter is not None and not any(delimiter in token for token in texts):
        problem = f"no token holds the word_delimiter {delimiter!r}, so each text is one word"
        marks = _possible_marks(texts)
        if marks and marks[0] in _TRANSLATIONS:
            warn(f"{problem}: for pieces with {marks[0]}, use CTCDecoder.from_vocab")
        elif len(marks) == 1:
            warn(f"{problem}: pass word_delimiter={marks[0]!r}, {cure}")
        elif needs_words:
            warn(f"{problem}: pass word_delimiter=None to make each token a word")
