"""The linear-chain CRF, against every path and against plain log-space recursions."""

import itertools

import numpy as np
import pytest
from support import (
    AWKWARD,
    assert_all_close,
    assert_close,
    assert_gradients,
    assert_same_bits,
    assert_same_on_any_threads,
)

import cyops
from cyops import crf_decode, crf_loss, crf_loss_and_grad, crf_marginals

pytestmark = pytest.mark.kernels
both_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])
logsumexp = np.logaddexp.reduce


def problem(lengths, tags, dtype=np.float64, scale=1.0, seed=0):
    """The emissions, some tags, and the other scores by name; the same numbers in either dtype."""
    rng = np.random.default_rng(seed)

    def draw(*shape):
        return rng.normal(0, scale, shape).astype(np.float32).astype(dtype)

    shared = {"transitions": draw(tags, tags), "start": draw(tags), "end": draw(tags)}
    return draw(sum(lengths), tags), rng.integers(tags, size=sum(lengths)), shared


def everything(emissions, lod, tags, shared, **options):
    return (
        crf_loss(emissions, lod, tags, **shared, **options),
        *crf_loss_and_grad(emissions, lod, tags, **shared, **options),
        *crf_marginals(emissions, lod, **shared, **options),
        *crf_decode(emissions, lod, **shared, **options),
    )


def path_score(emissions, path, transitions, start, end):
    if len(path) == 0:
        return 0.0
    path = np.array(path)
    terms = [emissions[np.arange(len(path)), path], transitions[path[:-1], path[1:]]]
    return np.concatenate([*terms, [start[path[0]], end[path[-1]]]]).sum(dtype=np.float64)


def by_every_path(emissions, shared):
    """log Z, the marginals, the expected transitions and the best score."""
    rows, tags = emissions.shape
    paths = np.array([*itertools.product(range(tags), repeat=rows)])
    scores = np.array([path_score(emissions, path, **shared) for path in paths])
    log_z, marginals, pairs = logsumexp(scores), np.zeros((rows, tags)), np.zeros((tags, tags))
    for path, score in zip(paths, scores, strict=True):
        if score > -np.inf:
            marginals[np.arange(rows), path] += np.exp(score - log_z)
            np.add.at(pairs, (path[:-1], path[1:]), np.exp(score - log_z))
    return log_z, marginals, pairs, scores.max()


def by_recursion(emissions, shared):
    """The same, for a sequence that has a path."""
    emissions = emissions.astype(np.float64)
    transitions, start, end = (part.astype(np.float64) for part in shared.values())
    forward, backward, best = [start + emissions[0]], [end], start + emissions[0]
    for row, mirrored in zip(emissions[1:], emissions[:0:-1], strict=True):
        forward.append(logsumexp(forward[-1][:, None] + transitions) + row)
        backward.append(logsumexp(transitions + mirrored + backward[-1], axis=1))
        best = (best[:, None] + transitions).max(0) + row
    forward, backward = np.array(forward), np.array(backward[::-1])
    log_z = logsumexp(forward[-1] + end)
    onward = (emissions + backward)[1:, None] - log_z
    pairs = np.exp(forward[:-1, :, None] + transitions + onward).sum(0)
    return log_z, np.exp(forward + backward - log_z), pairs, (best + end).max()


def assert_right(emissions, lengths, tags, shared, reference, tolerance=None):
    plain_loss, loss, g, marginals, log_z, path, score = everything(
        emissions, lengths, tags, shared
    )
    assert_same_bits(plain_loss, loss)
    assert all(a.dtype == emissions.dtype for a in (loss, *g, marginals, log_z, score))
    want = {name: np.zeros(part.shape) for name, part in shared.items()}
    for n, rows in enumerate(map(slice, *[cyops.LoD(lengths).offsets[k:] for k in (0, 1)])):
        own, given = emissions[rows], tags[rows]
        if len(own) == 0:
            assert loss[n] == log_z[n] == score[n] == 0
            continue
        want_log_z, want_marginals, pairs, best = reference(own, shared)
        given_score = path_score(own, given, **shared)
        want_loss = np.inf if given_score == -np.inf else want_log_z - given_score
        assert_all_close((log_z[n], score[n], loss[n]), (want_log_z, best, want_loss), tolerance)
        assert_close(marginals[rows], want_marginals, tolerance)
        if best == -np.inf:
            assert (path[rows] == -1).all()
        else:
            assert_close(score[n], path_score(own, path[rows], **shared))
        if want_loss == np.inf:
            assert not g.emissions[rows].any()
            continue
        difference = want_marginals - np.eye(own.shape[1])[given]
        assert_close(g.emissions[rows], difference, tolerance)
        np.add.at(pairs, (given[:-1], given[1:]), -1)
        for name, part in zip(want, (pairs, difference[0], difference[-1]), strict=True):
            want[name] += part
    assert_all_close(g[1:], want, tolerance)


@both_dtypes
@pytest.mark.parametrize("tags", [1, 2, 3, 4])
@pytest.mark.parametrize("forbidden", [None, -np.inf, -10_000, -1e30])
def test_against_every_path(dtype, tags, forbidden):
    lengths = [3, 0, 1, 4, 2, 4, 1]
    for seed in range(4):
        emissions, given, shared = problem(lengths, tags, dtype, 2, seed)
        rng = np.random.default_rng(seed)
        for scores in [emissions, *shared.values()] if forbidden else []:
            scores[rng.random(scores.shape) < 0.25] = forbidden
        if forbidden in (-10_000, -1e30):  # while a path avoids them, they cost no accuracy
            emissions[:, 0] = shared["transitions"][0, 0] = shared["start"][0] = shared["end"][
                0
            ] = 0
        assert_right(emissions, lengths, given, shared, by_every_path)


@both_dtypes
@pytest.mark.parametrize("tags", [5, 7, 8, 9, 15, 16, 17, 33, 57, 100, 530])
def test_any_number_of_tags(dtype, tags):
    lengths = [5, 1, 9, 0, 2] * (4 if tags < 500 else 1)
    emissions, given, shared = problem(lengths, tags, dtype)
    assert_right(emissions, lengths, given, shared, by_recursion)


@both_dtypes
@pytest.mark.parametrize("scale", [20, 100, 3000])
@pytest.mark.parametrize("tags", [3, 19])
def test_differences_beyond_the_range_of_exp(dtype, scale, tags):
    lengths = [12, 3, 30, 7, 7]
    emissions, given, shared = problem(lengths, tags, dtype, scale)
    tolerance = 20 * scale * np.finfo(dtype).eps * (1 if dtype == np.float32 else 10)
    assert_right(emissions, lengths, given, shared, by_recursion, tolerance)


@both_dtypes
@pytest.mark.parametrize("gap", [40, 60, 100, 600, 800, 10_000])
def test_a_path_that_falls_far_behind_and_comes_back(dtype, gap):
    emissions = np.array([[0, -gap], [0, 0], [0, 2 * gap], [0, 0.5], [0, -gap]], dtype)
    shared = {"transitions": np.where(np.eye(2), 0, -np.inf).astype(dtype)}
    shared |= {"start": np.zeros(2, dtype), "end": np.zeros(2, dtype)}
    assert_right(emissions, [5], np.ones(5, int), shared, by_every_path, 1e-5)


@both_dtypes
def test_a_left_to_right_model(dtype):
    emissions, _, shared = problem([60, 45], 40, dtype, 8)
    moves = np.arange(40) - np.arange(40)[:, None]
    shared["transitions"][(moves < 0) | (moves > 1)] = shared["start"][1:] = -np.inf
    shared["end"][:-1] = -np.inf
    given = np.minimum(np.r_[:60, :45], 39)
    # The paths that get to the end lie hundreds of nats behind the others on the way.
    assert_right(
        emissions, [60, 45], given, shared, by_recursion, 1e-4 if dtype is np.float32 else None
    )


@pytest.mark.parametrize("scale", [1, 60])
def test_a_long_sequence_does_not_drift(scale):
    """Two tags whose order does not matter give each row a softmax of its own."""
    emissions, given, shared = problem([100_000], 2, np.float32, scale)
    shared = {name: 0 * part for name, part in shared.items()}
    _, loss, g, marginals, log_z, path, score = everything(emissions, None, given, shared)
    wide = emissions.astype(np.float64)
    want = np.exp(cyops.log_softmax(wide))
    assert_close(marginals, want)
    assert_close(log_z, [logsumexp(wide, axis=1).sum()])
    assert_close(score, [wide.max(1).sum()])
    assert_close(loss, log_z - wide[np.arange(100_000), given].sum())
    np.testing.assert_array_equal(path, wide.argmax(1))
    counts = np.eye(2)[given]
    pairs = want[:-1].T @ want[1:] - counts[:-1].T @ counts[1:]
    np.testing.assert_allclose(g.transitions, pairs, rtol=0, atol=1e-6 * 100_000)


def test_a_long_sequence_in_float32_agrees_with_float64():
    narrow, wide = (problem([100_000], 5, dtype, 3) for dtype in (np.float32, np.float64))
    got, want = (everything(emissions, None, *rest) for emissions, *rest in (narrow, wide))
    assert_all_close(got[:5] + got[6:], want[:5] + want[6:])


def test_finite_differences():
    lengths = [3, 0, 5, 1]
    emissions, given, shared = problem(lengths, 4)
    _, g = crf_loss_and_grad(emissions, lengths, given, **shared)
    inputs = [emissions, *shared.values()]
    assert_gradients(lambda: crf_loss(emissions, lengths, given, **shared), [np.ones(4)], inputs, g)


def test_start_and_end_default_to_zero_and_then_have_no_gradient():
    emissions, given, shared = problem([3, 4], 5)
    zeros = shared | {"start": np.zeros(5), "end": np.zeros(5)}
    loss, g = crf_loss_and_grad(emissions, [3, 4], given, shared["transitions"])
    want_loss, want = crf_loss_and_grad(emissions, [3, 4], given, **zeros)
    assert g.start is None and g.end is None
    assert_same_bits((loss, g), (want_loss, want[:2]))


@pytest.mark.parametrize("tags", [3, 40])
def test_the_lowest_tag_wins_a_tie(tags):
    emissions, transitions = np.zeros((4, tags)), np.zeros((tags, tags))
    assert crf_decode(emissions, None, transitions)[0].tolist() == [0] * 4
    emissions[:, 0] = -1
    transitions[np.diag_indices(tags)] = -1
    assert crf_decode(emissions, None, transitions)[0].tolist() == [2, 1, 2, 1]


@both_dtypes
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("row", [3, 5, 6])
def test_nan_stays_in_its_own_sequence(dtype, bad, row):
    emissions, given, shared = problem([3, 4, 5], 19, dtype)
    emissions[row, 17] = bad
    _, loss, g, marginals, log_z, path, score = everything(emissions, [3, 4, 5], given, shared)
    assert np.isnan([loss[1], log_z[1], score[1]]).all() and (path[3:7] == -1).all()
    assert np.isnan([g.emissions[3:7], marginals[3:7]]).all()
    rows = np.r_[:3, 7:12]
    want = everything(emissions[rows], [3, 5], given[rows], shared)
    got = (loss[::2], g.emissions[rows], marginals[rows], log_z[::2], path[rows], score[::2])
    assert_same_bits(got, (want[1], want[2].emissions, *want[3:]))
    assert_all_close(g[1:], want[2][1:])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["transitions", "start", "end"])
def test_nan_in_a_shared_score_reaches_each_sequence_that_may_use_it(bad, name):
    emissions, given, shared = problem([3, 1, 0], 5)
    shared[name].flat[3] = bad
    _, loss, _, _, log_z, _, score = everything(emissions, [3, 1, 0], given, shared)
    for result in (loss, log_z, score):
        assert np.isnan(result).tolist() == [True, name != "transitions", False]


@both_dtypes
@pytest.mark.parametrize("scale", [1, 100])
def test_batch_mates_change_no_bit(dtype, scale):
    lengths = [*np.random.default_rng(0).integers(0, 12, 21)]
    emissions, given, shared = problem(lengths, 21, dtype, scale)
    _, loss, g, marginals, log_z, path, score = everything(emissions, lengths, given, shared)
    for n, rows in enumerate(map(slice, *[cyops.LoD(lengths).offsets[k:] for k in (0, 1)])):
        one, alone = slice(n, n + 1), everything(emissions[rows], None, given[rows], shared)
        got = (loss[one], g.emissions[rows], marginals[rows], log_z[one], path[rows], score[one])
        assert_same_bits(got, (alone[1], alone[2].emissions, *alone[3:]))


@pytest.mark.parametrize("scale", [1, 30])
def test_same_bits_on_any_threads(scale):
    lengths = [*np.random.default_rng(0).integers(0, 40, 300)]
    emissions, given, shared = problem(lengths, 37, np.float32, scale)
    assert_same_on_any_threads(lambda: crf_loss_and_grad(emissions, lengths, given, **shared))
    assert_same_on_any_threads(lambda: crf_marginals(emissions, lengths, **shared))
    assert_same_on_any_threads(lambda: crf_decode(emissions, lengths, **shared))


@pytest.mark.parametrize("batch_first", [False, True])
def test_padding_is_never_read_and_is_zero_in_results(batch_first):
    lengths = [3, 0, 5, 1]
    emissions, given, shared = problem(lengths, 6, np.float32)

    def pad(rows, value=0):
        return cyops.pad(rows, lengths, batch_first=batch_first, value=value)

    got = everything(
        pad(emissions, np.nan), lengths, pad(given, -100), shared, batch_first=batch_first
    )
    plain_loss, loss, g, marginals, log_z, path, score = everything(
        emissions, lengths, given, shared
    )
    g = g._replace(emissions=pad(g.emissions))
    assert_same_bits(got, (plain_loss, loss, g, pad(marginals), log_z, pad(path), score))


@pytest.mark.parametrize("hold", AWKWARD.values(), ids=AWKWARD)
def test_arrays_as_users_hold_them(hold):
    emissions, given, shared = problem([3, 5], 6, np.float32)
    held = {name: hold(part) for name, part in shared.items()}
    got = everything(hold(emissions), [3, 5], hold(given.astype(np.uint8)), held)
    assert_same_bits(got, everything(emissions, [3, 5], given, shared))


def test_lists_and_mixed_dtypes():
    emissions, given, shared = problem([3, 5], 6)
    want = everything(emissions, [3, 5], given, shared)
    lists = {name: part.tolist() for name, part in shared.items()}
    assert_same_bits(everything(emissions.tolist(), [3, 5], given.tolist(), lists), want)
    assert_same_bits(everything(emissions.astype(np.float32), [3, 5], given, shared), want)


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_no_rows(lengths):
    emissions, given, shared = problem(lengths, 3)
    _, loss, g, marginals, log_z, path, score = everything(emissions, lengths, given, shared)
    assert loss.tolist() == log_z.tolist() == score.tolist() == lengths
    assert marginals.shape == g.emissions.shape == (0, 3) and path.shape == (0,)
    assert g.transitions.shape == (3, 3) and not g.transitions.any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"emissions": np.zeros(5)}, ValueError, r"emissions must be ragged, .* got shape \(5,\)"),
        ({"emissions": np.zeros((5, 0))}, ValueError, "at least one tag"),
        ({"emissions": np.zeros((5, 3), complex)}, TypeError, "emissions must be an array of real"),
        ({"lod": [2, 2]}, ValueError, "lod must sum to the 5 rows of emissions"),
        ({"transitions": np.zeros((3, 4))}, ValueError, r"transitions must have shape .* \(3, 3\)"),
        (
            {"transitions": None},
            TypeError,
            "transitions must be an array of real numbers, got None",
        ),
        ({"start": np.zeros(4)}, ValueError, "start must have shape"),
        ({"end": np.zeros((1, 3))}, ValueError, "end must have shape"),
        ({"tags": [0, 1]}, ValueError, r"tags must have shape .* \(5,\), got \(2,\)"),
        ({"tags": [0, 1, 3, 0, 0]}, ValueError, "tags must be from 0 to 2.*got 3"),
        ({"tags": [0, -100, 1, 0, 0]}, ValueError, "tags must be from 0 to 2.*got -100"),
        ({"tags": [0, 0.5, 1, 0, 0]}, ValueError, "tags must hold whole numbers"),
        ({"tags": list("OBIOO")}, TypeError, "tags must hold integers"),
    ],
)
def test_bad_input(change, error, message):
    emissions, given, shared = problem([2, 3], 3)
    with pytest.raises(error, match=message):
        crf_loss_and_grad(
            **{"emissions": emissions, "lod": [2, 3], "tags": given} | shared | change
        )


@pytest.mark.parametrize("sharpness", [1, 300])
def test_against_hmmlearn(rng, sharpness):
    hmm = pytest.importorskip("hmmlearn.hmm")
    model, lengths = hmm.GaussianHMM(6), [40, 1, 25]
    model.startprob_ = rng.dirichlet(np.ones(6))
    moves = np.triu(rng.random((6, 6)))
    model.transmat_ = moves / moves.sum(1, keepdims=True)
    model.means_, model.covars_ = rng.normal(size=(6, 1)), np.full((6, 1), 1 / sharpness)
    x = rng.normal(size=(sum(lengths), 1))
    emissions = 0.5 * (np.log(sharpness / 2 / np.pi) - sharpness * (x - model.means_.T) ** 2)
    with np.errstate(divide="ignore"):
        shared = {"transitions": np.log(model.transmat_), "start": np.log(model.startprob_)}
    posteriors, log_z = crf_marginals(emissions, lengths, **shared)
    assert_all_close((log_z.sum(), posteriors), model.score_samples(x, lengths), 1e-10)
    path, score = crf_decode(emissions, lengths, **shared)
    want_score, want_path = model.decode(x, lengths)
    assert_close(score.sum(), want_score)
    np.testing.assert_array_equal(path, want_path)


def test_a_log_z_beyond_float32_still_has_marginals():
    marginals, log_z = crf_marginals(np.full((3, 2), 3e38, "f"), None, np.zeros((2, 2), "f"))
    assert log_z == np.inf and (marginals == 0.5).all()
