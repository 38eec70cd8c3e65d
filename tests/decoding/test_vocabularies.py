"""`from_vocab` reads vocabularies as they are shipped, and the constructor warns of mistakes."""

import pickle
import unicodedata
from collections import defaultdict
from string import ascii_lowercase

import numpy as np
import pytest
from support.ngrams import clean_rows, closed_model
from support.paths import every_path, normalised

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
    "appended pad": (["<unk>", "▁a", "b", "<pad>"], 3, ["▁a", "<unk>", "b"], "ab"),
    "brackets": (
        ["<pad>", "▁a", "[0]", "[...]", "<=>", "[SEP]", "<|0.00|>", "<0.02>", "<extra_id_1>"],
        0,
        ["▁a", "[0]", "[SEP]", "[...]", "<|0.00|>", "<0.02>", "<=>", "<extra_id_1>"],
        "a[0][...]<=>",
    ),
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


def test_a_class_that_a_dict_skips_spells_nothing():
    decoder = CTCDecoder.from_vocab({"<pad>": 0, "|": 1, "a": 2, "b": 4})
    assert best(decoder, "aa?b|b", "_|a?b").text == "aab b"


def byte_characters(maker):
    """The character for each byte, in order."""
    latin = [chr(n).isprintable() and (n < 0x80 or maker != "icefall") for n in range(256)]
    latin[0x20] = maker != "GPT-2"
    spare = map(chr, range(0x100, 0x200))
    if maker == "fairseq":
        return [chr(n if latin[n] else n + 0x100) for n in range(256)]
    if maker == "icefall":
        spare = (own for own in spare if unicodedata.normalize("NFKC", own) == own)
    return [chr(n) if latin[n] else next(spare) for n in range(256)]


@pytest.mark.parametrize(
    ("maker", "space", "options"),
    [
        ("GPT-2", "Ġ", {}),
        ("GPT-2", "Ġ", {"word_delimiter": "Ġ"}),
        ("GPT-2", "</w>", {}),
        ("fairseq", "▁", {}),
        ("icefall", "▁", {}),
    ],
)
def test_byte_level_pieces(tmp_path, maker, space, options):
    characters, words = byte_characters(maker), ["café", "北京", "🙂|"]
    spelled = ["".join(characters[byte] for byte in word.encode()) for word in words]
    said = [piece for word in spelled for piece in (word[:-2], word[-2], word[-1] + space)]
    said += ["añadido€"]  # an added token, which is plain text
    alone = [own for own in characters if own != " " and (own != "Ġ" or space != "</w>")]
    more = [f"{n}{space}" for n in range(20)]
    vocab = [*dict.fromkeys(["<pad>", *alone, *said, *more])]
    assert best(CTCDecoder.from_vocab(vocab, **options), said, vocab).text == (
        "café 北京 🙂| añadido€"
    )
    plain = best(CTCDecoder.from_vocab(vocab, **options), said[:6], vocab).score
    hot = CTCDecoder.from_vocab(vocab, hotwords=words[:2], **options)
    assert best(hot, said[:6], vocab).score == pytest.approx(plain + 2 * 7, abs=0.1)
    with_lm = CTCDecoder.from_vocab(vocab, lm=closed_model(tmp_path, words), **options)
    assert best(with_lm, said[:9], vocab).text == " ".join(words)


@pytest.mark.parametrize(("text", "count"), [("кот", 1), ("кот, кот…", 2), ("скот который", 0)])
def test_a_hot_word_in_bytes_is_not_found_inside_other_words(text, count):
    said = [f"<0x{byte:02X}>" for byte in text.encode()]
    plain, hot = (
        best(CTCDecoder.from_vocab(BYTES, hotwords=words), said, BYTES) for words in ([], ["кот"])
    )
    assert (hot.text, round((hot.score - plain.score) / 7)) == (text, count)


def test_a_few_byte_level_pieces_with_their_delimiter():
    vocab = ["<pad>", "Ġcaf", "Ã©", "Ã", "©"]
    decoder = CTCDecoder.from_vocab(vocab, word_delimiter="Ġ")
    assert best(decoder, ["Ġcaf", "Ã©", "Ġcaf", "Ã", "©"], vocab).text == "café café"


@pytest.mark.parametrize("letters", [range(0xA1, 0x180), range(0xA1, 0x100), range(0x100, 0x130)])
def test_latin_letters_are_not_taken_for_bytes(letters):
    vocab = ["<pad>", "|", *map(chr, letters)]
    assert best(CTCDecoder.from_vocab(vocab), vocab[-9:], vocab).text == "".join(vocab[-9:])


@pytest.mark.parametrize(
    "pieces", ["C3 A9 FF 61", "E0 9F A0 80", "ED 9F A0 C0", "F0 8F 90 F4", "EF BF BD 20"]
)
def test_broken_bytes_that_show_alike_are_one_text(rng, pieces):
    data = b"_" + bytes.fromhex(pieces)
    vocab = ["<blk>", *(f"<0x{byte:02X}>" for byte in data[1:])]
    logits, want = rng.normal(0, 1, (5, 5)), defaultdict(float)
    for log_prob, spans in every_path(normalised(logits), 0):
        text = bytes(data[span[0]] for span in spans).decode(errors="replace")
        want[" ".join(text.split())] += np.exp(log_prob)
    decoder = CTCDecoder.from_vocab(vocab, word_delimiter=" ", beam=10**4)
    (found,) = decoder(logits, nbest=10**4)
    assert sorted(h.text for h in found) == sorted(want)
    assert {h.text: np.exp(h.score) for h in found} == pytest.approx(want, rel=1e-12)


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
        (["<s>", "<pad>", "</s>", "<unk>", "|", "a"], ValueError, "blank must .* 0 .* or class 1"),
        (["<unk>", "<pad>", "▁a"], ValueError, "blank must be given"),
        (["<s>", "|", "a", "[PAD]"], ValueError, "blank must be given"),
        (["blank", "", "a"], ValueError, "blank must be given"),
        ({"<pad>": 1, "a": 2}, ValueError, "blank must be given"),
        ({"<s>": 0, "a": 2}, ValueError, "blank must be given"),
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
        (["", "Ġcaf", "Ã©"], {"word_delimiter": "Ġ"}, "byte-level pieces .*from_vocab"),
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
