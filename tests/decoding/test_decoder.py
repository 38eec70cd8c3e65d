import copy
import pickle
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import AWKWARD, assert_same_on_any_threads, run_python
from support.memory import measures_growth
from support.ngrams import SMALL, arpa_text, load, random_ngrams, twin_score
from support.paths import every_path, normalised

from cyops import CTCDecoder, ctc_align, ctc_loss, unpack

LETTERS = ["", " ", "a", "b", "c"]
WORDS = ["a", "b", "ab", "ba", "aa", "abc", "cab", "bac", "cc"]
NGRAMS, CORPUS = random_ngrams(WORDS, 3)
VOCABULARIES = {  # tokens, blank, delimiter and hot phrases
    "letters": (["<pad>", " ", "a", "b"], 0, " ", ["a b", "b", "b b a", "bab"]),
    "silent class": (["a", "|", "", "b", "_"], -1, "|", ["ab"]),
    "pieces": (["▁a", "b", "", "▁ab", "▁"], 2, "▁", ["ab a", "abb"]),
    "inner delimiters": (["", "a--b", "a--", "b", "--c--"], 0, "--", ["c a"]),
    "twins": (["", "a", "a", " b"], 0, " ", ["aa b"]),
    "no delimiter": (["", "a", "b", "ab"], 0, None, ["ba", "aab"]),
}


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    return load(tmp_path_factory.mktemp("model"), arpa_text(NGRAMS))


def words_along(spans, tokens, delimiter, log_probs):
    """Each word's text, start, stop and confidence."""
    words = [[]]
    for span in spans:
        token = tokens[span[0]]
        for n, piece in enumerate([token, ""] if delimiter is None else token.split(delimiter)):
            words += [[]] * (n > 0)
            words[-1] += [(piece, span)] * (piece != "")
    described = []
    for pieces, own in (zip(*word, strict=True) for word in words if word):
        rows = [log_probs[t, label] for label, start, stop in own for t in range(start, stop)]
        described.append(("".join(pieces), own[0][1], own[-1][2], np.exp(rows).sum() / len(rows)))
    return described


def hot_count(words, phrases):
    return sum(len(p) for p in phrases for i in range(len(words)) if words[i : i + len(p)] == p)


def spoken(text, rng, noise=1.0, tokens=LETTERS):
    """Logits that say `text`, with a blank after each token."""
    path = [label for token in text for label in (tokens.index(token), 0)]
    logits = rng.normal(0, noise, (len(path), len(tokens)))
    logits[np.arange(len(path)), path] += 4
    return logits.astype(np.float32)


@pytest.mark.parametrize("name", VOCABULARIES)
@pytest.mark.parametrize("extras", ["none", "lm", "hot words", "both"])
def test_against_every_path(rng, lm, name, extras):
    tokens, blank, delimiter, hotwords = VOCABULARIES[name]
    with_lm = extras in ("lm", "both")
    hotwords = hotwords if extras in ("hot words", "both") else []
    phrases = [text.split() for text in hotwords]
    if delimiter is None:
        phrases = [["b", "a"], ["a", "ab"]][: len(hotwords)]
    if with_lm:  # hot words outside the model have a test of their own
        kept = [i for i, phrase in enumerate(phrases) if set(phrase) <= set(WORDS)]
        hotwords, phrases = [hotwords[i] for i in kept], [phrases[i] for i in kept]
    logits = rng.normal(0, 3, (9 - len(tokens), len(tokens)))
    log_probs, paths = normalised(logits), defaultdict(list)
    for log_prob, spans in every_path(log_probs, blank % len(tokens)):
        timed = words_along(spans, tokens, delimiter, log_probs)
        words = [word[0] for word in timed]
        score = log_prob + 1.25 * hot_count(words, phrases)
        if with_lm:
            score += 0.7 * twin_score(NGRAMS, words) + 0.4 * len(words)
            score -= 0.3 * sum(len(word) for word in words if word not in WORDS)
        paths[(" " if delimiter else "").join(words)].append((log_prob, score, spans, timed))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the tokens can spell")
        decoder = CTCDecoder(
            tokens,
            blank=blank,
            word_delimiter=delimiter,
            lm=lm if with_lm else None,
            lm_weight=0.7,
            word_bonus=0.4,
            unknown_penalty=0.3,
            hotwords=hotwords,
            hotword_weight=1.25,
            beam=10**4,
        )
    (found,) = decoder(logits, nbest=10**30)
    assert sorted(h.text for h in found) == sorted(paths)
    assert [h.score for h in found] == sorted((h.score for h in found), reverse=True)
    for text, score, labels, words in found:
        want = np.logaddexp.reduce([path[1] for path in paths[text]])
        assert abs(score - want) < (1e-5 if with_lm else 1e-12)  # the model holds float32
        _, _, spans, timed = max(paths[text])
        assert labels.tolist() == [span[0] for span in spans]
        assert [word[:3] for word in words] == [word[:3] for word in timed]
        assert np.allclose([word.confidence for word in words], [word[3] for word in timed])


def test_a_pruned_search_keeps_the_best_path_and_most_of_the_sum(rng):
    logits = spoken("abc" * 700, rng)  # long enough to drop marks and variants
    logits[logits > 2] += 5
    (best,) = CTCDecoder(LETTERS, word_delimiter=None, token_threshold=30)(logits)[0]
    aligned = ctc_align(logits, None, best.labels, None)
    assert [(w.start, w.stop) for w in best.words] == list(zip(*aligned[:2], strict=True))
    assert np.allclose([word.confidence for word in best.words], aligned.confidence)
    exact = -ctc_loss(np.float64(logits), None, best.labels, None)[0]
    assert aligned.log_prob[0] < exact - 1 < best.score < exact + 1e-3


@pytest.mark.parametrize("options", [{"beam": 1}, {"beam": 2, "beam_threshold": 0}])
def test_the_narrowest_search_is_greedy(rng, options):
    logits = spoken("ab cab a", rng, 0.1)
    decoder = CTCDecoder(LETTERS, token_beam=1, token_threshold=0, **options)
    assert [h.text for h in decoder(logits, nbest=5)[0]] == ["ab cab a"]


@pytest.mark.parametrize("beam", [1, 2, 7, 50])
def test_ties_and_masks_fill_no_more_than_the_beam(beam):
    logits = np.zeros((30, 5))
    logits[::3, 0] = logits[:, 4] = -np.inf
    logits[::4, 2] = np.finfo(float).min
    (found,) = CTCDecoder(LETTERS, beam=beam)(logits, nbest=99)
    assert 1 <= len({h.text for h in found}) == len(found) <= beam
    assert all(np.isfinite(h.score) and "c" not in h.text for h in found)


def test_word_pieces_of_8000_classes(rng, lm):
    tokens = ["", "▁a", "b", "▁c", "ab", "a", *(f"{'▁' * (i % 2)}x{i}" for i in range(7994))]
    logits = 4 * spoken(["▁a", "b", "▁c", "ab", "▁x7991", "x4"], rng, 0.2, tokens)
    decoder = CTCDecoder(tokens, word_delimiter="▁", lm=lm)
    words = decoder(logits)[0][0].words
    assert [word[:3] for word in words] == [("ab", 0, 3), ("cab", 4, 7), ("x7991x4", 8, 11)]
    assert len(decoder(rng.normal(size=(20, 8000)), nbest=20)[0]) == 20


def test_hot_words_win_against_the_model_and_the_sound(tmp_path, rng):
    lm = load(tmp_path, SMALL.replace("-3.5\t<unk>", "-2\tb"))  # unknown words score -100
    tokens, logits = [*LETTERS, *"nïve"], np.full((12, 9), -30.0)
    logits[:, :5] = 5 * spoken("a ab a", rng, 0)
    logits[6] = [-9, -9, -9, 7, 0, *[-30] * 4]  # c lies beyond token_threshold

    def best(**options):
        return CTCDecoder(tokens, lm=lm, beam=8, hotword_weight=10, **options)(logits)[0][0]

    assert best().text == best(hotwords=["ac naïve"]).text == "a ab a"
    assert best(hotwords=["AC"]).text == best(hotwords=[" a  ac a", ""]).text == "a ac a"
    as_rarest = lm.score("a ac a") + 98 * np.log(10)
    sound = -ctc_loss(logits, None, [2, 1, 2, 4, 1, 2], None)[0]
    assert best(hotwords=["ac"]).score == pytest.approx(sound + as_rarest / 2 + 14.5, abs=0.5)


def test_words_outside_the_model_stay_possible(rng, lm):
    logits = 3 * spoken("ab cbcbca a", rng, 0.1)
    assert CTCDecoder(LETTERS, lm=lm)(logits)[0][0].text == "ab cbcbca a"


@pytest.fixture(scope="module")
def decoder(lm):
    return CTCDecoder(LETTERS, lm=lm, beam=16, hotwords=["cab a", "cb"], hotword_weight=2)


@pytest.fixture
def speech(rng):
    return spoken(" ".join(word for words in CORPUS * 4 for word in words), rng, 1.5)


def test_any_chunks_give_the_same_hypotheses(rng, decoder, speech):
    assert len(speech) > 2500  # beyond two rounds of dropping variants
    stream, (want,) = decoder.stream(), decoder(speech, nbest=5)
    for cuts in (range(len(speech))[:300], np.sort(rng.integers(0, len(speech), 30))):
        pushed = [stream.push(rows) for rows in np.split(speech, cuts)]
        assert pushed[20] == decoder(speech[: cuts[20]])[0][0]
        assert stream.push([]) == pushed[-1] == want[0] != want[1]
        assert stream.flush(nbest=5) == want
    assert stream.flush() == decoder([])[0]


def test_old_doubts_do_not_crowd_out_new_ones(tmp_path):
    """Thirty toss-ups have enough variants to fill the beam. Then a worse sound must be kept."""
    ngrams = {(word,): (-1, 0) for word in ["<s>", "</s>", "a", "b", "ca", "cb", "cc"]}
    lm = load(tmp_path, arpa_text(ngrams | {("cb", "cc"): (-0.01, 0), ("ca",): (-1, -9)}))
    a_or_b, space, c, blank = (
        [0, 0, 20, 20, 0],
        [0, 20, 0, 0, 0],
        [0, 0, 0, 0, 20],
        [20, 0, 0, 0, 0],
    )
    logits = [a_or_b, space] * 30 + [c, [0, 0, 20, 18, 0], space, c, blank, c]
    assert CTCDecoder(LETTERS, lm=lm, beam=8)(logits)[0][0].text.endswith(" cb cc")


@pytest.mark.parametrize("with_lm", [False, True])
def test_one_endless_word_is_searched_as_well_as_its_pieces(rng, lm, with_lm):
    logits, options = rng.normal(0, 2, (4000, 4)), {"lm": lm, "word_bonus": 0} if with_lm else {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no token holds")
        decoder = CTCDecoder(["", "a", "b", "c"], **options, unknown_penalty=0)
    whole = decoder(logits)[0][0].labels
    pieces = np.concatenate([found[0].labels for found in decoder(logits, [200] * 20)])
    assert ctc_loss(logits, None, whole, None) < ctc_loss(logits, None, pieces, None) + 5


@pytest.mark.parametrize("token_beam", [3, 200, 50_000])
def test_the_likeliest_labels_of_many_are_tried(rng, token_beam):
    logits = np.append(-9, rng.permutation(49_999) / 50_000)
    tokens = ["", *map(str, range(49_999))]
    decoder = CTCDecoder(tokens, word_delimiter=None, beam=200, token_beam=token_beam)
    found = [h.labels[0] for h in decoder([logits], nbest=200)[0]]
    assert found == np.argsort(-logits)[: min(200, token_beam)].tolist()


def numbers_of(found):
    return [
        (h.text, h.score, h.labels, np.array([w[1:] for w in h.words])) for f in found for h in f
    ]


def test_batch_mates_and_threads_change_nothing(decoder, speech):
    lod = [0, 700, 1, 300, len(speech) - 1001]
    assert decoder(speech, lod, nbest=3) == [decoder(x, nbest=3)[0] for x in unpack(speech, lod)]
    assert_same_on_any_threads(lambda: numbers_of(decoder(speech, lod, nbest=2)))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(decoder, [speech[:500]] * 6)) == [decoder(speech[:500])] * 6
    assert decoder(speech[:0], []) == []


def test_input_as_users_hold_it(decoder, speech):
    x = speech[:40].astype(np.float16).astype(np.float32)
    for hold in [*AWKWARD.values(), np.float16]:
        assert decoder(hold(x)) == decoder(x)
    assert decoder(list(x)) == decoder(np.float64(x))
    for wider in (x.tolist(), np.float64(x) + 1000):
        ((best,),), ((want,),) = decoder(wider), decoder(x)
        assert (best.text, best.score) == (want.text, pytest.approx(want.score, abs=1e-4))


def test_pickles(decoder, speech):
    found = decoder(speech[:200], nbest=3)
    data = pickle.dumps((decoder, found))
    assert b"_decoding" not in data and b"_kernels" not in data
    twin, found_again = pickle.loads(data)
    assert twin(speech[:200], nbest=3) == found_again == found
    assert copy.deepcopy(decoder)(speech[:200], nbest=3) == found


def test_refused_rows_leave_a_stream_as_it_was(decoder, speech):
    stream = decoder.stream()
    stream.push(speech[:30])
    for value in (np.nan, np.inf, -np.inf):
        with pytest.raises(ValueError, match=r"NaN, \+inf or only -inf in a row, as row 1 has"):
            stream.push([[0] * 5, [value] * 5])
    for shape in [(3, 4), (5,), (1, 3, 5)]:
        with pytest.raises(ValueError, match=r"logits must have shape \(rows, 5\)"):
            stream.push(np.zeros(shape))
    with pytest.raises(ValueError, match="nbest must be at least 1"):
        stream.flush(nbest=0)
    assert stream.push(speech[30:60]) == decoder(speech[:60])[0][0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tokens": {"a": 1, "": 0}}, TypeError, r"sorted\(tokens, key=tokens.get\)"),
        ({"tokens": ["", b"a"]}, TypeError, "tokens must hold strings, got b'a' at index 1"),
        ({"tokens": ["", "\ud800"]}, ValueError, "tokens must be valid Unicode"),
        ({"tokens": []}, ValueError, "blank must be below the 0 classes of tokens"),
        ({"blank": -6}, ValueError, "blank must be at least -5"),
        ({"word_delimiter": ""}, ValueError, "word_delimiter must not be empty"),
        ({"word_delimiter": 1}, TypeError, "word_delimiter must be a string or None"),
        ({"lm": "model.arpa"}, TypeError, r"lm must be an NGramModel\(path\)"),
        ({"lm_weight": np.nan}, ValueError, "lm_weight must be from 0 to"),
        ({"word_bonus": "1"}, TypeError, "word_bonus must be a number"),
        ({"beam": 0}, ValueError, "beam must be at least 1"),
        ({"beam_threshold": -10}, ValueError, "beam_threshold must be from 0 to inf"),
        ({"hotwords": "cab"}, TypeError, "hotwords must be a list of strings, got str"),
        ({"hotwords": ["a cat"]}, ValueError, "that the tokens can spell, got 'a cat'"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        CTCDecoder(**{"tokens": LETTERS} | options)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ("_ ABC", "can spell few of the model's words .*: the letter case differs"),
        ("_ xyz", "can spell few of the model's words"),
        ("_|abc", "no token holds the word_delimiter ' '"),
    ],
)
def test_tokens_that_do_not_suit_the_model(lm, tokens, message):
    with pytest.warns(UserWarning, match=message):
        CTCDecoder(tokens, lm=lm)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        CTCDecoder(LETTERS, lm=lm)


@measures_growth
def test_a_streams_memory_grows_only_with_its_text():
    code = """
        import numpy as np, cyops
        from support.memory import growth
        rows = np.tile([0.0, -30, -30, -30], (2000, 1))
        rows[::20] = [-30, -30, 0, 0]  # a toss-up between a and b
        rows[10::20] = [-30, 0, -30, -30]
        stream = cyops.CTCDecoder("_ ab", beam=40).stream()
        assert growth(lambda: stream.push(rows), 3, 87) < 6  # MiB, for an hour and 18,000 labels
        assert len(stream.flush()[0].words) == 9000
    """
    run_python(code, MALLOC_MMAP_THRESHOLD_="65536")  # or glibc keeps freed megabytes, by chance
