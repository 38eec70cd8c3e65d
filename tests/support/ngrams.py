"""Made-up language models, and their scores in plain Python."""

import math
import random

import numpy as np

import cyops

SMALL = """\\data\\
ngram 1=7
ngram 2=4
ngram 3=2

\\1-grams:
-3.5\t<unk>\t0
-99\t<s>\t-0.5
-1\t</s>\t0
-0.75\ta\t-0.25
-1.25\tab\t0
-1.5\tnaïve\t0.125
-2\t北京\t-1

\\2-grams:
-0.25\t<s> a\t-0.125
-0.5\ta ab\t0
-0.375\tab </s>\t0
-1.125\tnaïve 北京\t-0.5

\\3-grams:
-0.0625\t<s> a ab
-0.875\tnaïve 北京 a

\\end\\
"""


def load(folder, text, name="model.arpa"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return cyops.NGramModel(folder / name)


def random_ngrams(words, order, sentences=30):
    """{n-gram: (score, back-off)} of all that occur in some random sentences, and the sentences."""
    draw = random.Random(order).random  # the one method that Python promises to keep the same
    corpus = [
        [words[int(draw() ** 2 * len(words))] for _ in range(1 + int(7 * draw()))]
        for _ in range(sentences)
    ]
    found = [(word,) for word in ["<unk>", *words]]
    for sentence in corpus:
        marked = ("<s>", *sentence, "</s>")
        found += [
            marked[i : i + n] for n in range(1, order + 1) for i in range(len(marked) - n + 1)
        ]
    return {ngram: (round(-3 * draw(), 4), round(0.2 - draw(), 4)) for ngram in found}, corpus


def arpa_text(ngrams):
    order = max(map(len, ngrams))
    sections = [[ngram for ngram in ngrams if len(ngram) == n + 1] for n in range(order)]
    lines = ["\\data\\", *(f"ngram {n}={len(found)}" for n, found in enumerate(sections, 1))]
    for n, section in enumerate(sections, 1):
        lines += ["", f"\\{n}-grams:"]
        for ngram in section:
            score, backoff = ngrams[ngram]
            lines.append(f"{score}\t{' '.join(ngram)}" + f"\t{backoff}" * (n < order))
    return "\n".join([*lines, "", "\\end\\", ""])


def twin_score(ngrams, words):
    order = max(map(len, ngrams))

    def last_word(ngram):
        if ngram in ngrams:
            return ngrams[ngram][0]
        return ngrams.get(ngram[:-1], (0, 0))[1] + last_word(ngram[1:])

    marked = ("<s>", *(word if (word,) in ngrams else "<unk>" for word in words), "</s>")
    ends = range(2, len(marked) + 1)
    return math.log(10) * sum(last_word(marked[max(0, end - order) : end]) for end in ends)


def closed_model(folder, words, start=-99):
    """Of these words alone, all equally likely, and without <unk>."""
    ngrams = {(word,): (-1, 0) for word in [*words, "</s>"]}
    return load(folder, arpa_text({("<s>",): (start, 0)} | ngrams))


def clean_rows(said, tokens, blank=0):
    """Each token has a logit of 9 and the rest 0, with a blank row after it."""
    path = [label for token in said for label in (list(tokens).index(token), blank)]
    logits = np.zeros((len(path), len(tokens)))
    logits[np.arange(len(path)), path] = 9
    return logits
