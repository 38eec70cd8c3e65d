"""Where a hot word begins and ends, and which ones the tokens can spell."""

import pickle

import numpy as np
import pytest
from support.ngrams import clean_rows, closed_model

from cyops import CTCDecoder

LETTERS = ["", " ", *"acKClnorw,.'\"-sOB+"]
HAN = ["", " ", *"我叫张章三丰啊，ab", "张三"]  # noqa: RUF001


def with_doubt(said, tokens, likelier, meant):
    logits = clean_rows(said, tokens)
    logits[logits[:, tokens.index(likelier)] > 0, tokens.index(meant)] = 8.5
    return logits


def bonus(said, tokens, hotwords, **options):
    """In words."""
    logits = 5 * clean_rows(said, tokens)
    plain, hot = (
        CTCDecoder(tokens, hotwords=words, **options)(logits)[0][0] for words in ([], hotwords)
    )
    assert (plain.text, plain.words) == (hot.text, hot.words)
    return round((hot.score - plain.score) / 7, 4)


@pytest.mark.parametrize("text", ["oral Carla, now", 'no "Carla".', "an-Carla"])
def test_punctuation_bounds_a_hot_word_and_stays(text):
    found = CTCDecoder(LETTERS, hotwords=["Karla"])(with_doubt(text, LETTERS, "C", "K"))
    assert found[0][0].text == text.replace("C", "K")


def test_a_hot_word_with_punctuation_needs_no_place_in_the_model(tmp_path):
    decoder = CTCDecoder(LETTERS, lm=closed_model(tmp_path, ["oral", "now"]), hotwords=["Karla"])
    assert decoder(with_doubt("oral Carla, now", LETTERS, "C", "K"))[0][0].text == "oral Karla, now"


@pytest.mark.parametrize(
    ("text", "hotwords", "words"),
    [
        ("Karla, Karla.", ["Karla"], 2),
        ("Karlas oKarla", ["Karla"], 0),
        ("O'Baron, now", ["O'Baron"], 1),
        ("O'Baro now", ["O'Baron"], 0),
        ("O' Baron Karla's", ["O'Baron", "Karla"], 0),
        ("an-Baron an- Baron an - Baron", ["an-Baron"], 1),
        ("an-Baron", ["an - Baron", "an Baron"], 0),
        ("C++ C+ C", ["C++"], 1),
        ("no Karla, now", ["no Karla", "Karla, now"], 4),
        ("a a a a", ["a a", "a a a"], 12),
    ],
)
def test_each_word_of_a_phrase_earns_the_weight_once(text, hotwords, words):
    assert bonus(text, LETTERS, hotwords) == words


@pytest.mark.parametrize("delimiter", [" ", None])
def test_scripts_without_spaces(delimiter):
    decoder = CTCDecoder(HAN, word_delimiter=delimiter, hotwords=["张三丰"])
    assert decoder(with_doubt("我叫章三丰啊", HAN, "章", "张"))[0][0].text == "我叫张三丰啊"
    for said in ("我张三丰啊", ["我", "张三", "丰", "啊"]):
        assert bonus(said, HAN, ["张三丰"], word_delimiter=delimiter) == (1 if delimiter else 2)


def test_a_hot_word_decides_where_its_spaces_go():
    for said, hotword in [("张 三", "张三"), ("张三", "张 三")]:
        assert (bonus(said, HAN, [hotword]), bonus(hotword, HAN, [hotword])) == (
            0,
            len(hotword) - 1,
        )


@pytest.mark.parametrize("word", ["an", "an-", "Baron", "an-Baron-an", "an-Baron'", "张"])
def test_a_closed_model_lets_no_fragment_of_a_hot_word_through(tmp_path, word):
    tokens, lm = [*LETTERS, "张", "三"], closed_model(tmp_path, ["no", "now"])
    decoder = CTCDecoder(tokens, lm=lm, hotwords=["an-Baron", "张三"])
    assert word not in decoder(clean_rows(f"no {word} now", tokens))[0][0].text.split()


def test_other_words_beside_such_a_script():
    assert bonus("我ab啊 aab啊", HAN, ["ab"]) == 1


@pytest.mark.parametrize(
    ("text", "hotword"),
    [("我张三我", "张三"), ("三张a", "三张"), ("สวัสดีคร", "วัส"), ("a€a", "a€"), ("aé a", "aé")],
)
def test_a_hot_word_in_byte_pieces(text, hotword):
    vocab = ["<blk>", "▁", "我", "三", *(f"<0x{byte:02X}>" for byte in range(256))]
    spelled = [[c] if c in vocab else [vocab[4 + byte] for byte in c.encode()] for c in text]
    logits = 5 * clean_rows([token for tokens in spelled for token in tokens], vocab)
    plain, hot = (CTCDecoder.from_vocab(vocab, hotwords=h)(logits)[0][0] for h in ([], [hotword]))
    assert (hot.text, hot.score) == (text, pytest.approx(plain.score + 7))


def test_spaces_in_a_phrase_part_its_tokens():
    tokens = ["", "t", "ʃ", "tʃ", "ɛ", "ɛ:"]
    decoder = CTCDecoder(tokens, word_delimiter=None, hotwords=["t ʃ ɛ"])
    words = decoder(clean_rows("tʃɛ", tokens))[0][0].words
    assert [word.text for word in words] == ["t", "ʃ", "ɛ"]
    assert bonus(["t", "ʃ", "ɛ:"], tokens, ["t ʃ ɛ"], word_delimiter=None) == 0


def test_a_phrase_of_5000_words(rng):
    text = " ".join(rng.choice(["a", "no", "now"], 5000))
    assert bonus(text, LETTERS, [text], beam=4) == 5000


@pytest.mark.parametrize("tokens", [["", "▁a", "▁b"], ["", "a▁", "b"], ["", "a", "c▁b"]])
def test_pieces_that_cannot_join_spell_no_hot_word(tokens):
    with pytest.raises(ValueError, match="that the tokens can spell, got 'ab'"):
        CTCDecoder(tokens, word_delimiter="▁", hotwords=["ab"])


def test_a_pickle_with_such_a_hot_word_still_loads():
    """Earlier releases accepted it, and never found it."""
    decoder = CTCDecoder(["", "▁a", "▁b"], word_delimiter="▁", hotwords=["a b"])
    data = pickle.dumps(decoder, 0).replace(b"Va b\n", b"Vab\n")
    assert pickle.loads(data)(9 * np.eye(3))[0][0].text == "a b"
