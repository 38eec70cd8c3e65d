"""`from_vocab` reads vocabularies as they are shipped, and the constructor warns of mistakes."""

import pickle
from string import ascii_lowercase

import pytest
from support.ngrams import clean_rows, closed_model

from cyops import CTCDecoder

pytestmark = pytest.mark.filterwarnings("error")

WAV2VEC2 = ["<pad>", "<s>", "</s>", "<unk>", "|", *"EHWASNOT'"]
BYTES = ["<blk>", "<sos/eos>", "<unk>", "▁caf", "▁", "s", *(f"<0x{n:02X}>" for n in range(256))]
WORDPIECE = ["[PAD]", "[UNK]", "[CLS]", "the", "play", "##ing", "#", "###", "|"]
SHIPPED = {  # the vocabulary, its blank, what is said, and the text
    "wav2vec2": (WAV2VEC2, 0, [*"HE|WAS|", "<unk>", *"NOT|"], "HE WAS NOT"),
    "fine-tuned": (["a", "|", "{", "}", "[UNK]", "[PAD]"], 5, "a|a{", "a a{"),
    "letters": (["a", "c", "t", " ", ""], 4, "a cat", "a cat"),
    "bytes": (BYTES, 0, ["▁caf", "<0xC3>", "<0xA9>", "<0x20>", "s", "<0x21>"], "café s!"),
    "bad bytes": (BYTES, 0, ["▁", "<0xA9>", "▁", "<0xFF>", "▁caf", "<0xC3>"], "� � caf�"),
    "WordPiece": (WORDPIECE, 0, ["the", "play", "##ing", "#", "###"], "the playing ##"),
    "suffixes": (["<blank>", "play@@", "ing", "the"], 0, ["the", "play@@", "ing"], "the playing"),
    "word ends": (["<pad>", "the</w>", "c", "</w>"], 0, ["the</w>", "c", "</w>"], "the c"),
    "sherpa": (["<blk>", "<pad>", "▁A", "B", "#0", "#1"], 0, ["▁A", "#0", "B", "▁A"], "AB A"),
    "ESPnet": (["<blank>", "<space>", "a", "<sos/eos>"], 0, ["a", "<space>", "a"], "a a"),
    "OCR": (["<BLANK>", "a", "{", "|", "}", "<", ">", " "], 0, "a|a <>", "a|a <>"),
}


def best(decoder, said, tokens, blank=0):
    return decoder(clean_rows(said, tokens, blank))[0][0]


@pytest.mark.parametrize("name", SHIPPED)
@pytest.mark.parametrize("form", ["list", "dict", "keys"])
def test_shipped_vocabularies(name, form):
    tokens, blank, said, text = SHIPPED[name]
    classes = {token: label for label, token in enumerate(tokens)}
    vocab = {"list": tokens, "dict": dict(sorted(classes.items())), "keys": classes.keys()}[form]
    decoder = CTCDecoder.from_vocab(vocab)
    found = best(decoder, said, tokens, blank)
    assert found.text == " ".join(word.text for word in found.words) == text
    assert best(pickle.loads(pickle.dumps(decoder)), said, tokens, blank) == found


def test_without_a_mark_each_token_is_a_word():
    found = best(CTCDecoder.from_vocab({"北": 1, "京": 2}), "北京", "_北京")
    assert (found.text, len(found.words)) == ("北京", 2)


def test_a_blank_after_the_last_token_is_appended():
    vocab = [" ", "a", "b"]
    assert best(CTCDecoder.from_vocab(vocab, blank=3), "a b", " ab_", 3).text == "a b"
    assert vocab == [" ", "a", "b"]
    with pytest.raises(ValueError, match=r"shape \(rows, 3\).*blank=len\(vocab\)"):
        best(CTCDecoder.from_vocab(vocab, blank=-1), "a b", " ab_", 3)


def test_options_win(tmp_path):
    decoder = CTCDecoder.from_vocab(WAV2VEC2, blank=1, word_delimiter=None, beam=3)
    assert best(decoder, "HE|WAS", WAV2VEC2, 1).text == "HE|WAS"
    assert "beam=3" in repr(decoder)
    decoder = CTCDecoder.from_vocab(BYTES, lm=closed_model(tmp_path, ["café", "cafés"]))
    logits = clean_rows(["▁caf", "<0xC3>", "<0xA8>"], BYTES)
    logits[4, BYTES.index("<0xA9>")] = 1
    assert decoder(logits)[0][0].text == "café"


@pytest.mark.parametrize(
    ("vocab", "error", "message"),
    [
        ([" ", "a"], ValueError, r"blank must be given.*blank=len\(vocab\)"),
        (["<pad>", "[PAD]", "a"], ValueError, "blank must be given"),
        ({}, ValueError, "blank must be given"),
        (["", " ", "|", "a"], ValueError, "word_delimiter must be given"),
        (["", "{", "|", "}"], ValueError, "word_delimiter must be given"),
        (["<pad>", "Ġthe", "s"], ValueError, "word_delimiter must be given"),
        (["<pad>", "_the", "s"], ValueError, "word_delimiter must be given"),
        (["<pad>", "|", "t s", *ascii_lowercase], ValueError, "word_delimiter must be given"),
        (["", "a", "<0xC3>"], ValueError, "word_delimiter must be given"),
        (["<blk> 0", "▁A 1", ""], ValueError, "a file's lines"),
        (["<blk>\n", "a\r\n", "b"], ValueError, "a file's lines"),
        ({"": 0, "a": 0}, ValueError, "number its classes from 0, got 0 for 'a'"),
        ({"": 0, "a": 10**12}, ValueError, "number its classes from 0"),
        ({"eng": {"<pad>": 0}}, TypeError, r"one language, such as vocab\['eng'\]"),
        ({0: "<pad>"}, TypeError, "vocab's keys must hold strings"),
        ("vocab.json", TypeError, "json.load"),
    ],
)
def test_what_from_vocab_cannot_tell(vocab, error, message):
    with pytest.raises(error, match=message):
        CTCDecoder.from_vocab(vocab)


@pytest.mark.parametrize("make", [CTCDecoder, CTCDecoder.from_vocab])
def test_a_dicts_view_must_be_in_the_order_of_the_classes(make):
    for view in ({"a": 1, "": 0}.keys(), {1: "a", 0: ""}.values()):
        with pytest.raises(ValueError, match="in the order of the classes"):
            make(view)
    assert best(make({"": 0, "a": 1}.keys()), "a", "_a").text == "a"
    assert best(make({"": 90, "a": 7}.keys()), "a", "_a").text == "a"  # counts, not classes


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        (["a", "c", "t", " ", ""], {}, "'a' is never written: pass blank=4, or use .*from_vocab"),
        ([" ", "a", "_"], {}, "pass blank=2"),
        (["<unk>", " ", "a", "<blk>"], {}, "pass blank=3"),
        (WAV2VEC2, {}, r"pass word_delimiter='\|', or use .*from_vocab"),
        (["", "▁a", "b"], {}, "pass word_delimiter='▁'"),
        (BYTES, {"word_delimiter": "▁"}, "byte pieces .*from_vocab"),
        (WORDPIECE, {}, "pieces with ##, use .*from_vocab"),
    ],
)
def test_the_constructor_names_the_cure(tokens, options, message):
    with pytest.warns(UserWarning, match=message) as caught:
        CTCDecoder(tokens, **options)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        (WAV2VEC2, {"word_delimiter": "|"}),
        (["<s>", "<pad>", "|", "a"], {"word_delimiter": "|"}),
        (["-", "", "|", "a"], {"word_delimiter": "|"}),
        (["blank", "北", "{", "|", "}"], {}),
        (["", "A", "C", "G", "T"], {}),
        (["~", "", " ", "a"], {}),
        ("NACGT", {}),
    ],
)
def test_right_uses_get_no_warning(tokens, options):
    assert best(CTCDecoder(tokens, **options), tokens[-1], tokens).text == tokens[-1]


def test_a_model_of_letters(tmp_path):
    tokens, lm = ["", " ", *"theca"], closed_model(tmp_path, [*"theca", "<space>"])
    with pytest.warns(UserWarning, match="single letters.*word_delimiter=None"):
        CTCDecoder(tokens, lm=lm)
    assert best(CTCDecoder(tokens, lm=lm, word_delimiter=None), "cat", tokens).text == "cat"
    opening = ["", *("▁" + letter for letter in "theca")]
    assert best(CTCDecoder.from_vocab(opening, lm=lm), opening[1:3], opening).text == "t h"
