"""Under a model without <unk>, one bad word costs no more than itself."""

from string import ascii_lowercase

import numpy as np
import pytest
from support.ngrams import clean_rows, closed_model

from cyops import CTCDecoder

TOKENS = ["", " ", *ascii_lowercase]
COMMAND = "go forward ten meters"
SENTENCE = "please walk quickly through the narrow garden and then stop beside our fountain"


@pytest.mark.parametrize("beam", [10, 100])
@pytest.mark.parametrize(
    "heard",
    [
        "go forwerd ten meters",
        "go vorward ten meters",
        "go forard ten meters",
        "go forwaxrd ten meters",
        "go forwardten meters",
        "go forward ten meter",
    ],
)
def test_a_misheard_word_is_mended(tmp_path, heard, beam):
    decoder = CTCDecoder(TOKENS, lm=closed_model(tmp_path, COMMAND.split()), beam=beam)
    assert decoder(clean_rows(heard, TOKENS))[0][0].text == COMMAND


@pytest.mark.parametrize("beam", [5, 10, 100])
@pytest.mark.parametrize("left_out", SENTENCE.split())
def test_the_neighbours_of_a_missing_word_stay(tmp_path, rng, left_out, beam):
    before, after = SENTENCE.split(f"{left_out} " if left_out == "the" else left_out)
    lm = closed_model(tmp_path, [word for word in SENTENCE.split() if word != left_out])
    logits = 1.5 * clean_rows(SENTENCE, TOKENS) + rng.normal(size=(2 * len(SENTENCE), len(TOKENS)))
    text = CTCDecoder(TOKENS, lm=lm, beam=beam)(logits)[0][0].text
    assert text.startswith(before.strip()) and text.endswith(after.strip())
    assert len(text.split()) <= len(SENTENCE.split()) + 1


def test_chunks_change_nothing(tmp_path):
    decoder = CTCDecoder(TOKENS, lm=closed_model(tmp_path, COMMAND.split()), beam=8)
    logits, stream = clean_rows("go forth ten mters go", TOKENS), decoder.stream()
    for row in logits:
        stream.push([row])
    assert stream.flush(nbest=8) == decoder(logits, nbest=8)[0]


@pytest.mark.parametrize("start", [-99, -98.9998, -98.8])
def test_a_hot_word_is_no_rarer_than_the_words_that_are_possible(tmp_path, start):
    decoder = CTCDecoder(TOKENS, lm=closed_model(tmp_path, ["a", "ca"], start), hotwords=["cat"])
    assert decoder(clean_rows("a cat", TOKENS))[0][0].text == "a cat"


def test_rows_that_forbid_the_blank_or_the_model(tmp_path):
    logits = np.where(clean_rows("go xx go", TOKENS) > 0, 0, -np.inf)
    lm = closed_model(tmp_path, COMMAND.split())
    (best,) = CTCDecoder(TOKENS, lm=lm, beam=4)(logits)[0]
    assert best.text == "go xx go"
    assert best.score == pytest.approx(lm.score(best.text) / 2 + 3 * 1.5 - 2)
