import bz2
import gzip
import json
import lzma
import math
import pickle
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import TESTS, run_python
from support.memory import measures_memory
from support.ngrams import SMALL, arpa_text, load, random_ngrams, twin_score

from cyops import CTCDecoder, NGramModel

WORDS = [f"w{i}" for i in range(12)]
KENLM = json.loads(Path(__file__).with_name("kenlm_scores.json").read_text("utf-8"))
TURTLE = Path("/usr/share/pocketsphinx/test/data/turtle.lm.bin")
ENGLISH = TESTS.parent / "build/speech/en-us.arpa"
SMALL_SCORES = {  # worked out from the file
    "": -0.5 - 1,
    "a ab": -0.25 - 0.0625 - 0.375,
    "a a": -0.25 + (-0.125 - 0.25 - 0.75) + (-0.25 - 1),
    "naïve 北京 a": (-0.5 - 1.5) - 1.125 - 0.875 + (-0.25 - 1),
    "naïve 北京": (-0.5 - 1.5) - 1.125 + (-0.5 - 1 - 1),
    "naïve zebra ab": (-0.5 - 1.5) + (0.125 - 3.5) - 1.25 - 0.375,
}


def assert_scores(model, scores, tolerance=1e-12):
    for sentence, score in scores.items():
        assert model.score(sentence) == pytest.approx(score * math.log(10), rel=tolerance), sentence


@pytest.mark.parametrize("order", range(1, 9))
@pytest.mark.parametrize("pruned", [False, True])
def test_backing_off(tmp_path, order, pruned):
    ngrams, corpus = random_ngrams(WORDS, order, sentences=200)
    if pruned:  # then an n-gram may lack its start or its end
        ngrams = {k: v for i, (k, v) in enumerate(ngrams.items()) if len(k) == 1 or i % 3}
    model = load(tmp_path, arpa_text(ngrams))
    assert model.order == order
    for a, b in zip(corpus[:20], corpus[20:], strict=False):
        for words in (a, a + b, [*a, "other", *b]):
            assert model.score(words) == pytest.approx(twin_score(ngrams, words), abs=1e-5)


@pytest.mark.parametrize(("suffix", "opener"), [("", open), (".gz", gzip.open)])
def test_a_path_outside_ascii(tmp_path, suffix, opener):
    with opener(path := tmp_path / f"言語 модель.arpa{suffix}", "wt", encoding="utf-8") as file:
        file.write(arpa_text(random_ngrams(WORDS, 5)[0]))
    assert_scores(NGramModel(path), KENLM["random"], 1e-6)


def test_kenlms_scores_of_a_random_5_gram_model(tmp_path):
    assert_scores(load(tmp_path, arpa_text(random_ngrams(WORDS, 5)[0])), KENLM["random"], 1e-6)


@pytest.mark.skipif(
    not (TURTLE.exists() and shutil.which("sphinx_lm_convert")),
    reason="needs Debian's pocketsphinx-testdata and sphinxbase-utils",
)
def test_kenlms_scores_of_sphinxs_turtle_model(tmp_path):
    path = tmp_path / "turtle.arpa"
    subprocess.run(["sphinx_lm_convert", "-i", TURTLE, "-o", path, "-ofmt", "arpa"], check=True)
    assert_scores(NGramModel(path), KENLM["turtle"], 1e-6)


@pytest.mark.skipif(not ENGLISH.exists(), reason="needs python -m perf.decoding.data")
def test_kenlms_scores_of_sphinxs_english_model():
    assert_scores(NGramModel(ENGLISH), KENLM["english"], 1e-6)


AS_PEOPLE_HOLD_IT = {
    "clean": lambda text: text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "BOM": lambda text: "\ufeff" + text,
    "spaces": lambda text: text.replace("\t", "   "),
    "tabs": lambda text: text.replace(" ", "\t"),
    "margins": lambda text: text.replace("\n", " \t\n  "),
    "title": lambda text: "My model\n\nIt starts at \\data\\ below\nngram 1=3\n" + text,
    "Latin-1 title": lambda text: b"Mod\xe8le\n" + text.encode(),
    "spaced counts": lambda text: text.replace("=", " =    ").replace("ngram", "ngram  "),
    "no back-offs of 0": lambda text: text.replace("\t0\n", "\n"),
    "last back-offs": lambda text: text.replace("<s> a ab", "<s> a ab\t-2"),
    "no empty lines": lambda text: text.replace("\n\n", "\n"),
    "more empty lines": lambda text: text.replace("\n", "\n\n"),
    "no last line end": str.rstrip,
    "exponents": lambda text: re.sub(r"-[\d.]+(?=\s)", lambda m: f"{float(m[0]):E}", text),
    "other numbers": lambda text: text.replace("-0.", "-.").replace("\t0.", "\t+0."),
    "long numbers": lambda text: text.replace("25\t", "25" + "0" * 30 + "\t"),
    "-inf": lambda text: text.replace("-99", "-inf"),
    "capital markers": lambda text: re.sub(r"<.*?>|\\.*|ngram", lambda m: m[0].upper(), text),
    "an empty order": lambda text: text.replace("3=2", "3=2\nngram 4=0"),
}


@pytest.mark.parametrize("way", AS_PEOPLE_HOLD_IT)
def test_files_as_people_hold_them(tmp_path, way):
    assert_scores(load(tmp_path, AS_PEOPLE_HOLD_IT[way](SMALL)), SMALL_SCORES)


@pytest.mark.parametrize(
    ("name", "module"), [("a.arpa.gz", gzip), ("A.GZ", gzip), ("a.arpa.bz2", bz2), ("a.xz", lzma)]
)
def test_compressed_files(tmp_path, name, module):
    data = module.compress(SMALL.encode())
    assert_scores(load(tmp_path, data, name), SMALL_SCORES)
    for damaged in (data[:-20], data[:-8] + bytes(8), data[:10] + b"\xff" * 99, SMALL):
        with pytest.raises(ValueError, match=rf"line \d+ or later: bad {module.__name__} data"):
            load(tmp_path, damaged, name)


def test_repeated_markers_are_read_as_kenlm_reads_them(tmp_path):
    """The scores are KenLM's: it keeps the last <unk> in either case, and else the first."""
    text = "\n".join([
        "\\data\\", "ngram 1=7", "ngram 2=3",
        "\\1-grams:", "-3 <unk> -0.5", "-99 <s> -0.25", "0 </s> -0.25", "-1 </s> 0",
        "-2 <UNK> -0.125", "-1 a 0", "-1 b 0",
        "\\2-grams:", "-0.5 <UNK> a", "-0.75 <unk> a", "-0.1 <s> b",
        "\\end\\",
    ])  # fmt: skip
    model = load(tmp_path, text)
    scores = {"zz": -2.375, "zz a": -2.75, "<UNK> a": -2.75, "<unk> b": -3.375, "b": -0.1}
    assert {s: model.score(s) / math.log(10) for s in scores} == pytest.approx(scores)
    assert "<unk>" in model and "<UNK>" in model
    assert "with 5 words" in repr(model)


def test_a_model_without_markers(tmp_path):
    model = load(tmp_path, "\\data\\\nngram 1=1\n\\1-grams:\n-0.5 a\n\\end\\")
    assert_scores(model, {"": 0, "a a": -1, "a b": -100.5})


def test_only_spaces_and_tabs_end_a_word(tmp_path):
    words = ["a\u00a0b", "\u3000", "\u2028", "\x85", "\x1c", "#", "\\end\\", "-1", "مرحبا", "🙂"]
    ngrams, corpus = random_ngrams(words, 2)
    model = load(tmp_path, arpa_text(ngrams))
    assert all(word in model for word in words) and "a" not in model
    for sentence in corpus:
        assert model.score(" ".join(sentence)) == pytest.approx(twin_score(ngrams, sentence))


def test_lines_are_counted_through_a_large_file(tmp_path):
    words = [f"wörd{i}" for i in range(40_000)]
    text = arpa_text({(word,): (-i / 1024, 0) for i, word in enumerate(words)}).replace(
        "\n", "\r\n"
    )
    assert_scores(load(tmp_path, text), {words[i]: -i / 1024 for i in range(0, 40_000, 97)})
    with pytest.raises(ValueError, match="line 39005: this 1-gram is listed for the second time"):
        load(tmp_path, text.replace("wörd39000", "wörd7"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1=7", "1=8", "line 15: the section ends after 7 1-grams, but the header counts 8"),
        ("2=4", "2=3", "line 19: there are more 2-grams than the header counts"),
        ("3=2", "3=0", "line 22: there are more 3-grams"),
        ("1=7", "1=0", "line 2: a model needs at least one word"),
        ("2=4", "2=-4", r"line 3: expected \\1-grams:, got 'ngram 2=-4'"),
        ("2=4", "2=" + "9" * 25, "line 3: a model may have at most 1,000,000,000 n-grams"),
        ("ngram 2=4\n", "", "line 3: expected the count of 2-grams"),
        ("ngram 3=2\n", "", r"line 20: expected \\end\\, got"),
        ("3=2", "3=2" + "".join(f"\nngram {n}=1" for n in range(4, 10)), "line 10: .* at most 8"),
        ("\\data\\", "", "line 25: .*not an ARPA file"),
        ("\\data\\", "\n" * 20_000, "line 10001: .*not an ARPA file"),
        ("\\2-grams:", "\\3-grams:", r"line 15: expected \\2-grams:"),
        ("\\end\\\n", "", r"line 24: expected \\end\\, got the end of the file"),
        ("\\end\\\n", "\\end\\\n" + SMALL, "line 26: expected nothing after"),
        ("-0.75", "-0,75", "line 10: expected a number for the score, got '-0,75'"),
        ("-0.75", "nan", "line 10: expected a number"),
        ("-0.75", "-1_0", "line 10: expected a number"),
        ("-0.75", "-1e99", "line 10: expected a number"),
        ("-0.75", "0.75", "line 10: a score is a logarithm of at most 0"),
        ("\t0.125", "\tinf", "line 12: expected a number for the back-off"),
        ("a ab\t0", "a", "line 17: expected a score, a 2-gram and perhaps a back-off"),
        ("a ab\t0", "a " * 99, "line 17: expected a score, a 2-gram"),
        ("a ab\t0", "a ab a", "line 17: expected a number for the back-off, got 'a'"),
        ("a ab\t0", "a b", "line 17: the word 'b' is not among the 1-grams"),
        ("a ab\t0", "<s> a", "line 17: this 2-gram is listed for the second time"),
        ("\tab\t", "\t" + "b" * 10**6 + "\t", "line 11: a line may have at most 65536 bytes"),
        ("\tab\t", "\t" + "b" * 1025 + "\t", "line 11: a word may have at most 1024 bytes"),
        ("ngram 2", "\n" * 10**6 + "ngram 2", "line 10003: at most 10000 lines in a row may be"),
        ("-0.75", "\n" * 10**6 + "-0.75", "line 10010: at most 10000 lines in a row may be"),
        ("\\data\\", "iARPA\n\n\\data\\", "line 1: .*IRSTLM.*compile-lm"),
        ("\\data\\", "\nqARPA 3 256 256 256\n\\data\\", "line 2: .*IRSTLM.*compile-lm"),
        ("\\data\\", "x" * 10**6, "line 1: a line may have at most 65536 bytes"),
    ],
    ids=lambda value: value[:24],
)
def test_damage_is_reported_with_its_line(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=f"model.arpa, {message}"):
        load(tmp_path, SMALL.replace(old, new))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"mmap lm http://kheafield.com/code format version 5\n\0\0", "KenLM binary.*use the ARPA"),
        (b"Trie Language Model\x03\xff", "Sphinx binary"),
        (gzip.compress(b"", mtime=0), r"must end in \.gz"),
        (bz2.compress(b""), r"must end in \.bz2"),
        (lzma.compress(b""), r"must end in \.xz"),
        (SMALL.encode("utf-16"), "UTF-16"),
        (SMALL.replace("北京", "x").encode("latin-1"), "line 12: the word .* is not in UTF-8"),
        (b"", "line 1: .*not an ARPA file"),
    ],
    ids=range(8),
)
def test_other_formats_are_named(tmp_path, data, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, data)


def test_every_truncation_is_refused(tmp_path):
    data = SMALL.rstrip().encode()
    for size in range(len(data)):
        with pytest.raises(ValueError, match=r"line \d+"):
            load(tmp_path, data[:size])


@pytest.mark.filterwarnings("ignore:the tokens can spell")
def test_mutated_files_are_refused_or_usable(tmp_path):
    rng, loaded = random.Random(0), 0
    junk = [*(bytes([byte]) for byte in b"\0\t\n\r \\-.09e=a\x80\xff"), b"", b"1e29", b"-inf"]
    for _ in range(300):
        data = bytearray(SMALL.encode())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randrange(3)] = rng.choice(junk) * rng.choice([1, 1, 1, 40])
        try:
            model = load(tmp_path, bytes(data))
        except ValueError as error:
            assert re.search(r", line \d+: ", str(error))
        else:
            loaded += 1
            found = CTCDecoder("_ab ", lm=model)([[0, 1, 0, 0], [0, 0, 1, 1]] * 3)
            assert math.isfinite(model.score("a ab zebra") + found[0][0].score)
    assert loaded > 5


def test_the_headers_counts_get_no_memory(tmp_path):
    (tmp_path / "a").write_text(SMALL.replace("1=7", "1=900000000"), "utf-8")
    (tmp_path / "b").write_text(SMALL.replace("3=2", "3=900000000"), "utf-8")
    run_python(f"""
        import pathlib, tracemalloc, pytest, cyops
        tracemalloc.start()  # NumPy reports even the pages that are never touched
        for path in pathlib.Path({str(tmp_path)!r}).iterdir():
            with pytest.raises(ValueError, match="the header counts 900000000"):
                cyops.NGramModel(path)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    """)


def one_grams(lines):
    text = "".join(lines)
    return f"\\data\\\nngram 1={len(lines)}\n\\1-grams:\n{text}\\end\\\n".encode()


@measures_memory
@pytest.mark.parametrize(
    ("name", "module", "lines"),
    [
        ("long words.gz", gzip, lambda: [f"-1 {n:04}{'a' * 996}\n" for n in range(6000)]),
        ("repeats.gz", gzip, lambda: ["-1 <unk>\n"] * 3_000_000),
        ("long words.xz", lzma, lambda: [f"-1 {n:04}{'abc' * 332}\n" for n in range(3000)]),
    ],
)
def test_a_small_file_that_swells_is_refused(tmp_path, name, module, lines):
    (tmp_path / name).write_bytes(module.compress(one_grams(lines())))
    run_python(f"""
        import pytest, cyops
        from support.memory import peak_growth
        def load():
            with pytest.raises(ValueError, match="line .* times the file's size.*decompress it"):
                cyops.NGramModel({str(tmp_path / name)!r})
        assert peak_growth(load) < 100e6
    """)


def test_the_same_model_loads_once_it_is_decompressed(tmp_path):
    data = one_grams([f"-1 {n:04}{'a' * 996}\n" for n in range(1000)])
    with pytest.raises(ValueError, match="decompress it"):
        load(tmp_path, gzip.compress(data), "model.gz")
    assert "0999" + "a" * 996 in load(tmp_path, data)


def test_a_pickle_needs_no_file(tmp_path):
    data = pickle.dumps(load(tmp_path, SMALL))
    (tmp_path / "model.arpa").unlink()
    assert_scores(pickle.loads(data), SMALL_SCORES)
    assert b"_decoding" not in data and b"_kernels" not in data


def test_bad_arguments(tmp_path):
    model = load(tmp_path, SMALL)
    with pytest.raises(FileNotFoundError):
        NGramModel(tmp_path / "missing.arpa")
    with pytest.raises(TypeError, match="path must be a file's name"):
        NGramModel(0)
    with pytest.raises(TypeError, match="words must hold strings, got 1 at index 1"):
        model.score(["a", 1])
    with pytest.raises(AttributeError):
        model.order = 2
