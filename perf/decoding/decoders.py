"""The decoders behind one interface. Each runs in a process of its own."""

import math
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np

import cyops
from perf.decoding.data import Array

Decode = Callable[[Array, Array], list[str]]  # from log-probabilities and lengths to texts

LM_WEIGHT, WORD_BONUS = 0.5, 1.5  # pyctcdecode's defaults, and ours
BLANK, DELIMITER = 0, "|"
WIDE_FLASHLIGHT = "flashlight, all tokens, threshold 50"  # what closed models need


@cache
def our_model(path: Path) -> cyops.NGramModel:
    return cyops.NGramModel(path)


def vocabulary(path: Path) -> list[str]:
    with path.open() as file:
        while file.readline() != "\\1-grams:\n":
            pass
        words = [line.split()[1] for line in iter(file.readline, "\n")]
    return [word for word in words if not word.startswith("<")]


def greedy(path: Path, tokens: tuple[str, ...], beam: int) -> Decode:
    def decode(x: Array, lengths: Array) -> list[str]:
        sequences = cyops.unpack(*cyops.ctc_greedy_decode(x, lengths))
        return ["".join(tokens[i] for i in labels).replace(DELIMITER, " ") for labels in sequences]

    return decode


def ours(path: Path, tokens: tuple[str, ...], beam: int, **options: Any) -> Decode:
    decoder = cyops.CTCDecoder(
        tokens, word_delimiter=DELIMITER, lm=our_model(path), beam=beam, **options
    )
    return lambda x, lengths: [found[0].text for found in decoder(x, lengths)]


@cache
def flashlight_lexicon(path: Path, tokens: tuple[str, ...]) -> tuple[list[str], Any, Any]:
    from flashlight.lib.text.decoder import SmearingMode, Trie
    from flashlight.lib.text.decoder.kenlm import KenLM
    from flashlight.lib.text.dictionary import Dictionary

    words = [word for word in vocabulary(path) if set(word) <= set(tokens)] + ["<unk>"]
    lm, trie = KenLM(str(path), Dictionary(words)), Trie(len(tokens), tokens.index(DELIMITER))
    start = lm.start(False)
    for number, word in enumerate(words[:-1]):
        trie.insert([*map(tokens.index, word + DELIMITER)], number, lm.score(start, number)[1])
    trie.smear(SmearingMode.MAX)
    return words, lm, trie


def flashlight(
    path: Path, tokens: tuple[str, ...], beam: int, token_beam: int, threshold: float = 10
) -> Decode:
    from flashlight.lib.text.decoder import CriterionType, LexiconDecoder, LexiconDecoderOptions

    words, lm, trie = flashlight_lexicon(path, tokens)
    options = LexiconDecoderOptions(
        beam_size=beam,
        beam_size_token=token_beam,
        beam_threshold=threshold,
        lm_weight=LM_WEIGHT * math.log(10),  # its model's scores are to the base 10
        word_score=WORD_BONUS,
        unk_score=-math.inf,
        sil_score=0,
        log_add=True,
        criterion_type=CriterionType.CTC,
    )
    silence = tokens.index(DELIMITER)
    decoder = LexiconDecoder(options, trie, lm, silence, BLANK, len(words) - 1, [], False)

    def best_text(x: Array) -> str:
        decoder.decode_begin()
        decoder.decode_step(x.ctypes.data, *x.shape)
        decoder.decode_end()
        return " ".join(words[i] for i in decoder.get_best_hypothesis(0).words if i >= 0)

    return lambda x, lengths: [best_text(rows) for rows in cyops.unpack(x, lengths)]


@cache
def pyctcdecode_decoder(path: Path, tokens: tuple[str, ...]) -> Any:
    from pyctcdecode import build_ctcdecoder

    # It wants one empty label. The other silent classes are never likely, and get unused letters.
    labels = [token or chr(0xE000 + i) * (i != BLANK) for i, token in enumerate(tokens)]
    return build_ctcdecoder(labels, str(path), vocabulary(path), LM_WEIGHT, WORD_BONUS)


def pyctcdecode(path: Path, tokens: tuple[str, ...], beam: int) -> Decode:
    decode = partial(pyctcdecode_decoder(path, tokens).decode, beam_width=beam)
    return lambda x, lengths: [decode(rows) for rows in cyops.unpack(x, lengths)]


# By name: the package that it needs, and its maker.
DECODERS: dict[str, tuple[str, Callable[..., Decode]]] = {
    "cyops": ("cyops", ours),
    "cyops, 2 hot words": ("cyops", partial(ours, hotwords=["DASHWOOD", "AMIABLE"])),
    "flashlight, 8 tokens a row": ("flashlight", partial(flashlight, token_beam=8)),
    "flashlight, 4 tokens a row": ("flashlight", partial(flashlight, token_beam=4)),
    WIDE_FLASHLIGHT: ("flashlight", partial(flashlight, token_beam=32, threshold=50)),
    "pyctcdecode": ("pyctcdecode", pyctcdecode),
    "greedy": ("cyops", greedy),
}


def timed_texts(name: str, model: Path, speech: Path, beam: int) -> tuple[float, list[str]]:
    """The CPU time of decoding a set of utterances, and their texts."""
    cyops.set_num_threads(1)
    with np.load(speech) as file:
        x, lengths, tokens = file["log_probs"], file["lengths"], tuple(file["tokens"].tolist())
    decode = DECODERS[name][1](model, tokens, beam)
    start = process_time()
    texts = decode(x, lengths)
    return process_time() - start, texts
