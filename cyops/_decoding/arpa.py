"""The outline of an ARPA file: its header and sections. The kernel reads the n-grams."""

import math
import os
import re
from importlib import import_module
from typing import TextIO

from .._kernels.beam_search import MAX_IDLE_LINES, MAX_LINE_BYTES, MAX_ORDER, ArpaReader, Ngrams

MAX_NGRAMS = 10**9
_OPENERS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}  # modules, which a Python may lack
_READ_SIZE = 1 << 18  # characters
# A file may cost this much memory, and this much more for each of its bytes on disk.
_FREE_MEMORY, _MEMORY_PER_BYTE = 64 << 20, 500
# The most bytes that loading takes for each line, while a table grows, and for each byte of a
# word, whose prefixes are stored too.
_LINE_COST, _WORD_BYTE_COST = 120, 75
_COUNT = re.compile(r"ngram\s+([0-9]{1,30})\s*=\s*([0-9]{1,30})")
_ADVICE: dict[str | tuple[str, ...], str] = {  # by how a file starts
    "mmap lm ": "this is a KenLM binary file; use the ARPA file that it was built from",
    "Trie Language Model": "this is a Sphinx binary file; use the model's ARPA file",
    "\x1f\udc8b": "this is gzipped; its name must end in .gz, and it be compressed only once",
    "BZh": "this is compressed by bzip2; its name must end in .bz2",
    "\udcfd7zXZ": "this is compressed by xz; its name must end in .xz",
    ("\udcff\udcfe", "\udcfe\udcff"): "this is in UTF-16; convert it to UTF-8",
}


class _Parser:
    def __init__(self, file: TextIO, size: float) -> None:
        """`size` is the file's size on disk, in bytes, which limits the memory for loading."""
        self.file = file
        self.allowance = _FREE_MEMORY + _MEMORY_PER_BYTE * size
        self.reader = ArpaReader(0)  # until the header is read, it only counts lines
        self.text, self.position = b"", 0

    def fill(self) -> bool:
        """Reads more text if all of it has been used, and returns whether there is any left.

        `self.text` holds whole lines, unless a line is too long.
        """
        if self.position == len(self.text):
            self.allowance -= len(self.text)  # xz may keep all the text that it has given
            cost = _LINE_COST * self.reader.line + _WORD_BYTE_COST * len(self.reader.vocabulary)
            if cost > self.allowance:
                raise ValueError(
                    f"the model could take over {_MEMORY_PER_BYTE} times the file's size in "
                    f"memory; if you trust the file, decompress it first"
                )
            text = self.file.read(_READ_SIZE) + self.file.readline(MAX_LINE_BYTES + 1)
            if self.reader.line == 0:
                for start, advice in _ADVICE.items():
                    if text.startswith(start):
                        raise ValueError(advice)
            if text and not text.endswith("\n"):
                text += "\n"
            self.text, self.position = text.encode(errors="surrogateescape"), 0
        return bool(self.text)

    def next_line(self) -> str | None:
        """Returns the next line, stripped and in lower case, or None at the end of the file."""
        if not self.fill():
            return None
        start, self.position = self.position, self.text.index(b"\n", self.position) + 1
        self.reader.line += 1
        if self.position - 1 - start > MAX_LINE_BYTES:
            raise ValueError(f"a line may have at most {MAX_LINE_BYTES} bytes")
        return self.text[start : self.position].decode(errors="replace").strip().lower()

    def next_filled_line(self) -> str | None:
        for _ in range(MAX_IDLE_LINES + 1):
            if (line := self.next_line()) != "":
                return line
        raise ValueError(f"at most {MAX_IDLE_LINES} lines in a row may be empty")

    def header(self) -> tuple[list[int], str | None]:
        """The count of each order, and the line after them."""
        while (line := self.next_line()) != "\\data\\":
            if line and line.split()[0] in ("iarpa", "qarpa"):
                raise ValueError(
                    "this is IRSTLM's own format, whose numbers mean something else; "
                    "convert it with compile-lm --text=yes"
                )
            if line is None or self.reader.line > MAX_IDLE_LINES:
                raise ValueError("found no line \\data\\ so far, so this is not an ARPA file")
        counts: list[int] = []
        while match := _COUNT.fullmatch((line := self.next_filled_line()) or ""):
            counts.append(int(match[2]))
            if int(match[1]) != len(counts):
                raise _unexpected(f"the count of {len(counts)}-grams", line)
            if len(counts) > MAX_ORDER:
                raise ValueError(f"the order may be at most {MAX_ORDER}")
            if sum(counts) > MAX_NGRAMS:
                raise ValueError(f"a model may have at most {MAX_NGRAMS:,} n-grams")
            if counts == [0]:
                raise ValueError("a model needs at least one word")
        if not counts:
            raise _unexpected("a count such as 'ngram 1=100'", line)
        return counts, line

    def model(self) -> Ngrams:
        counts, line = self.header()
        reader = ArpaReader(sum(counts[1:]))
        reader.line, self.reader = self.reader.line, reader
        for order, count in enumerate(counts, 1):
            reader.begin(count)
            if line != f"\\{order}-grams:":
                if count == 0:
                    continue
                raise _unexpected(f"\\{order}-grams:", line)
            while self.fill():
                self.position = reader.read(self.text, self.position)
                if self.position < len(self.text):
                    break
            line = self.next_line()
            if reader.left:
                raise ValueError(
                    f"the {'file' if line is None else 'section'} ends after "
                    f"{count - reader.left} {order}-grams, but the header counts {count}"
                )
        if line != "\\end\\":
            raise _unexpected("\\end\\", line)
        if (line := self.next_filled_line()) is not None:  # reading on also checks a CRC
            raise _unexpected("nothing after \\end\\", line)
        return Ngrams(*reader.parts())


def _unexpected(expected: str, line: str | None) -> ValueError:
    got = "the end of the file" if line is None else repr(line[:60])
    return ValueError(f"expected {expected}, got {got}")


def read_arpa(path: str) -> Ngrams:
    module = _OPENERS.get(os.path.splitext(path)[1].lower(), "io")
    opener = import_module(module).open
    with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        parser = _Parser(file, os.path.getsize(path) if os.path.isfile(path) else math.inf)
        try:
            return parser.model()
        except ValueError as error:
            raise ValueError(f"{path}, line {max(1, parser.reader.line)}: {error}") from None
        except Exception as error:  # each decompressor has its own types, and none an errno
            if module == "io" or isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            line = parser.reader.line + 1
            raise ValueError(f"{path}, line {line} or later: bad {module} data: {error}") from None
