"""All streams keep one contract, for failure, threads and copying."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_same_bits
from support.interrupts import interrupted, traced
from support.pickles import stored_pickle

import cyops

X = np.random.default_rng(0).normal(size=(9, 5))
STREAMS = {
    "row_conv": lambda: cyops.RowConvStream(X[:3]),
    "conv1d": lambda: cyops.Conv1d(5, 4, 3, stride=2, padding=2, rng=0).stream(),
    "decoder": lambda: cyops.CTCDecoder(["", " ", "a", "b", "c"]).stream(),
}


@pytest.fixture(params=STREAMS)
def make(request):
    return STREAMS[request.param]


def the_rest(stream):
    return [stream.push(X[4:]), stream.flush()]


def test_a_refused_push_takes_no_rows(make):
    stream, clean = make(), make()
    assert_same_bits(stream.push(X[:4]), clean.push(X[:4]))
    with pytest.raises(ValueError, match="must have"):
        stream.push(X[:, :4])
    assert_same_bits(the_rest(stream), the_rest(clean))


def test_an_interrupt_at_any_line_loses_and_repeats_no_row(make):
    stream, clean = make(), make()
    for call in (lambda s: s.push(X[:4]), lambda s: s.push(X[4:]), lambda s: s.flush()):
        line = 0
        while (got := interrupted(lambda call=call: call(stream), line, "")) is None:
            line += 1
        assert line > 20
        assert_same_bits(got, call(clean))


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy])
def test_a_copy_goes_on_independently(make, clone):
    stream = make()
    stream.push(X[:4])
    other = clone(stream)
    assert_same_bits(the_rest(stream), the_rest(other))


@pytest.mark.parametrize("name", ["row_conv", "conv1d"])
def test_pickles_of_this_release_and_of_earlier_ones_go_on(name):
    stream = STREAMS[name]()
    stream.push(X[:4])
    others = [pickle.loads(pickle.dumps(stream)), stored_pickle("streams")[name]]
    want = np.concatenate(the_rest(stream))
    for other in others:
        assert_same_bits(np.concatenate(the_rest(other)), want)


def test_threads_take_turns(make):
    stream, clean, rows = make(), make(), np.tile(X, (40, 1))
    with ThreadPoolExecutor(3) as pool:
        got = list(pool.map(stream.push, [rows] * 30))
    want = [clean.push(rows) for _ in got]
    assert sorted(map(pickle.dumps, got)) == sorted(map(pickle.dumps, want))
    assert_same_bits(stream.flush(), clean.flush())


def test_a_call_from_within_a_call_is_refused(make):
    """As from a signal handler, which runs between any two lines."""
    stream, refusals = make(), []

    def handler(frame, event, _):
        if frame.f_code.co_name == "get_num_threads":
            with pytest.raises(RuntimeError, match="during its own call") as refusal:
                stream.flush()
            refusals.append(refusal)

    got = traced(lambda: stream.push(X), handler)
    assert refusals
    assert_same_bits(got, make().push(X))


def test_a_first_push_that_runs_out_of_memory_takes_no_rows():
    """The second row's 400 million prefixes are more than a beam can index."""
    tokens = ["", *map(str, range(20_000))]
    decoder = cyops.CTCDecoder(tokens, word_delimiter=None, beam=10**9)
    stream, rows = decoder.stream(), np.zeros((2, len(tokens)))
    with pytest.raises(MemoryError, match="smaller beam"):
        stream.push(rows)
    assert stream.push(rows[:1]) == decoder(rows[:1])[0][0]
