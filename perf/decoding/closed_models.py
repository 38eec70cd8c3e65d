"""Small trigram models without <unk>, as command recognisers have, that lack some spoken words."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

ORDER = 3
DISCOUNT = 0.5  # the share of each history's probability that goes to shorter ones


def some_words(transcripts: Iterable[str], share: float, seed: int = 0) -> set[str]:
    """Random words that together make up that share of what is spoken."""
    counts = Counter(" ".join(transcripts).split())
    words = np.random.default_rng(seed).permutation(sorted(counts)).tolist()
    covered = np.cumsum([0, *(counts[word] for word in words)])
    return set(words[: covered.searchsorted(share * counts.total())])


def write_closed_model(path: Path, transcripts: Iterable[str], left_out: Collection[str]) -> None:
    """Writes a model of the transcripts' n-grams, without those that have a `left_out` word."""
    sentences = [("<s>", *text.split(), "</s>") for text in transcripts]
    counts = Counter(
        words[start : start + order]
        for words in sentences
        for order in range(1, ORDER + 1)
        for start in range(len(words) - order + 1)
    )
    total = sum(map(len, sentences))
    sections: list[list[str]] = [[] for _ in range(ORDER)]
    for ngram, count in counts.items():
        if not any(word in left_out for word in ngram):
            score = math.log10((1 - DISCOUNT) * count / counts.get(ngram[:-1], total))
            backoff = f"\t{math.log10(DISCOUNT):.4f}" if len(ngram) < ORDER else ""
            sections[len(ngram) - 1].append(f"{score:.4f}\t{' '.join(ngram)}{backoff}\n")
    with path.open("w") as file:
        file.write("\\data\\\n")
        file.writelines(f"ngram {n}={len(lines)}\n" for n, lines in enumerate(sections, 1))
        for n, lines in enumerate(sections, 1):
            file.writelines([f"\n\\{n}-grams:\n", *lines])
        file.write("\n\\end\\\n")
