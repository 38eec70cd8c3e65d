"""Turn CMU Sphinx's binary trigram model of US English into an ARPA file in capitals.

Sphinx's own converter fails on it: the header overstates the bigrams, so this trusts the links.
The file is a trie from an n-gram's last word to its first. Its scores are to the base 1.0001.
"""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

MAGIC = b"Trie Language Model\x03"
CODE_BITS = 16  # of an index into a table of scores
UNIGRAM = np.dtype([("score", "<f4"), ("backoff", "<f4"), ("link", "<u4")])
UNKNOWN = "-9.0000\t<unk>\t0.0000\n"  # the model has none


def packed_columns(file: BinaryIO, count: int, widths: list[int]) -> list[NDArray[Any]]:
    """Read `count` records and a last one, of fields that are packed bit to bit."""
    size = (count + 1) * sum(widths)
    data = np.frombuffer(file.read(-(-size // 8) + 8), np.uint8)
    bits = np.unpackbits(data, count=size, bitorder="little").reshape(count + 1, -1)
    fields = np.split(bits, np.cumsum(widths)[:-1], axis=1)
    return [sum(bit.astype(np.int64) << n for n, bit in enumerate(field.T)) for field in fields]


def parents(links: NDArray[Any]) -> NDArray[Any]:
    """The parent of each record of a level. `links` has each parent's first child."""
    return np.searchsorted(links, np.arange(links[-1]), side="right") - 1


def write_arpa(source: Path, target: Path) -> None:
    with source.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise SystemExit(f"{source} is not a Sphinx trigram model")
        words, pairs, triples, _ = np.fromfile(file, "<u4", 4).tolist()
        tables = np.fromfile(file, "<f4", 3 << CODE_BITS).reshape(3, -1)
        unigrams = np.fromfile(file, UNIGRAM, words + 1)
        word2, backoff2, score2, link2 = packed_columns(
            file, pairs, [words.bit_length(), CODE_BITS, CODE_BITS, triples.bit_length()]
        )
        word3, score3 = packed_columns(file, triples, [words.bit_length(), CODE_BITS])
        names = file.read()[4:].decode().split("\0")[:words]
    names = [name if name in ("<s>", "</s>") else name.upper() for name in names]
    above2 = parents(unigrams["link"])
    above3 = parents(link2[: len(above2) + 1])
    bigrams = [f"{names[a]} {names[b]}" for a, b in zip(word2, above2, strict=False)]
    trigrams = (f"{names[a]} {bigrams[b]}" for a, b in zip(word3, above3, strict=False))
    sections = [
        (names, unigrams["score"], unigrams["backoff"]),
        (bigrams, tables[0, score2], tables[1, backoff2]),
        (trigrams, tables[2, score3]),
    ]
    with target.open("w") as file:
        print("\\data\\", file=file)
        for order, count in enumerate([words + 1, len(above2), len(above3)], 1):
            print(f"ngram {order}={count}", file=file)
        for order, (ngrams, *columns) in enumerate(sections, 1):
            file.write(f"\n\\{order}-grams:\n" + UNKNOWN * (order == 1))
            numbers = (map("{:.4f}".format, (c * np.log10(1.0001)).tolist()) for c in columns)
            for ngram, score, *backoff in zip(ngrams, *numbers, strict=False):
                file.write("\t".join([score, ngram, *backoff]) + "\n")
        print("\n\\end\\", file=file)
