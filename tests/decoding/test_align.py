"""`decoder.align` finds the words of known texts."""

import numpy as np
import pytest
from support import AWKWARD, assert_same_on_any_threads
from support.ngrams import clean_rows

import cyops
from cyops import CTCDecoder

VOCAB = ["<pad>", "<unk>", "|", *"ABÉS'"]
DECODER = CTCDecoder.from_vocab(VOCAB)


def labels_of(text):
    return [VOCAB.index(letter) for letter in text]


@pytest.mark.parametrize("text", ["AB|A", "B", "", "A|A|A"])
@pytest.mark.parametrize("rows", [5, 6, 40])
def test_against_each_choice_of_the_outer_delimiters(rng, text, rows):
    logits = rng.normal(0, 3, (rows, len(VOCAB)))
    choices = [text, "|" + text, text + "|", "|" + text + "|"] if text else ["", "|"]
    paths = {choice: cyops.ctc_align(logits, None, labels_of(choice), None) for choice in choices}
    choice = max(paths, key=lambda choice: paths[choice].log_prob[0])
    (found,) = DECODER.align(logits, None, [text.replace("|", " ")])
    assert found.score == pytest.approx(paths[choice].log_prob[0], abs=1e-9)
    assert (found.text, found.labels.tolist()) == (text.replace("|", " "), labels_of(choice))
    if text:
        own = np.flatnonzero(found.labels != 2)
        assert found.words[0].start == paths[choice].start[own[0]]
        assert found.words[-1].stop == paths[choice].stop[own[-1]]


@pytest.mark.parametrize("said", ["AB|ÉSS", "|AB|ÉSS|"])
@pytest.mark.parametrize(
    "text",
    ["AB ÉSS", " ab\té\u00df\r\n", "|aB|E\u0301ss", labels_of("AB|ÉSS"), labels_of("|AB|ÉSS|")],
)
def test_any_form_of_a_text_gives_the_decoders_words(said, text):
    logits = clean_rows(said, VOCAB)
    (found,), ((want,),) = DECODER.align(logits, None, [text]), DECODER(logits)
    assert (found.text, found.labels.tolist()) == ("AB ÉSS", want.labels.tolist())
    assert [word[:3] for word in found.words] == [word[:3] for word in want.words]
    assert np.allclose([word[3] for word in found.words], [word[3] for word in want.words])


def test_batch_mates_padding_and_threads_change_nothing(rng):
    lod, texts = [900, 0, 2, 700, 0], ["ab sa " * 40, "a", "abs", "b" * 99, ""]
    logits = rng.normal(0, 3, (sum(lod), len(VOCAB))).astype(np.float32)
    found = DECODER.align(logits, lod, texts)
    alone = zip(cyops.unpack(logits, lod), texts, strict=True)
    assert found == [DECODER.align(x, None, [text])[0] for x, text in alone]
    assert [(h.text, h.score, h.words, len(h.labels)) for h in found[1:3]] == [
        ("", -np.inf, [], 0)
    ] * 2
    assert found[4].score == 0
    padded = cyops.pad(logits, lod, batch_first=True, value=np.nan)
    assert DECODER.align(padded, lod, iter(texts), batch_first=True) == found
    for hold in AWKWARD.values():
        assert DECODER.align(hold(logits), lod, texts) == found
    assert_same_on_any_threads(lambda: [h.score for h in DECODER.align(logits, lod, texts)])
    assert DECODER.align(logits[:0], [], []) == []


@pytest.mark.parametrize(
    ("said", "text"),
    [("ন\u09df|ন", "ন\u09df ন"), ("οδος", "ΟΔΟΣ"), ("il", "İl"), ("aB", "Ab")],
)
def test_letters_of_other_scripts(said, text):
    vocab = ["<pad>", "য", "\u09bc", "\u03c3", *dict.fromkeys("|" + said)]
    (found,) = CTCDecoder.from_vocab(vocab).align(clean_rows(said, vocab), None, [text])
    assert found.text == said.replace("|", " ")


def test_subwords_need_their_labels():
    vocab = ["<blk>", "▁the", "▁caf", "<0xC3>", "<0xA9>"]
    decoder, logits = CTCDecoder.from_vocab(vocab), clean_rows(vocab[1:], vocab)
    words = decoder.align(logits, None, [np.arange(1, 5)])[0].words
    assert [word[:3] for word in words] == [("the", 0, 1), ("café", 2, 7)]
    with pytest.raises(ValueError, match=r"texts\[0\] must be the tokeniser's labels"):
        decoder.align(logits, None, ["the café"])


@pytest.mark.parametrize("said", ["_a_a_", "^a_a^", "_a^a", "^_a_^a^^", "__a^a", "^", "_^"])
@pytest.mark.parametrize("blanks", [True, False])
def test_a_perfect_path_scores_0_with_either_delimiter(said, blanks):
    decoder = CTCDecoder.from_vocab(["<blk>", "▁", "<0x20>", "a"])
    logits = 5 * clean_rows(said, "-_^a")[:: 1 if blanks else 2]
    ((want,),) = decoder(logits)
    texts = [want.labels]
    if said in ("_a_a_", "^a_a^", "^"):  # one delimiter at each end needs no mention
        texts += [want.text, want.labels[1:-1]]
    for text in texts:
        (found,) = decoder.align(logits, None, [text])
        assert found.score == pytest.approx(0, abs=1e-9)
        assert [word[:3] for word in found.words] == [word[:3] for word in want.words]
        assert not blanks or found.labels.tolist() == want.labels.tolist()


def test_without_a_delimiter_each_letter_is_a_word():
    decoder = CTCDecoder.from_vocab(["", "北", "京"])
    (found,) = decoder.align(clean_rows("北京", "_北京"), None, ["北 京"])
    assert (found.text, [word[:3] for word in found.words]) == (
        "北京",
        [("北", 0, 1), ("京", 2, 3)],
    )


@pytest.mark.parametrize(
    ("texts", "error", "message"),
    [
        (["ab, a"], ValueError, r"texts\[0\] must have only letters .* got ','"),
        ("a", TypeError, "texts must be a list"),
        (["a", "b"], ValueError, "one for each of the 1 sequences, got 2"),
        ([3], ValueError, r"texts\[0\] must be a string or 1-D labels"),
        ([["A", "B"]], TypeError, r"texts\[0\] must hold integers"),
        ([[3, 0]], ValueError, r"texts\[0\] must be classes .* other than the blank.* at index 1"),
        ([[8]], ValueError, r"texts\[0\] must be classes from 0 to 7"),
    ],
)
def test_bad_texts(texts, error, message):
    with pytest.raises(error, match=message):
        DECODER.align(np.zeros((9, len(VOCAB))), None, texts)
